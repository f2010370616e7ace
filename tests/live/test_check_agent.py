"""`check --agent` and the task benchmark, on real llama-server."""

import json
import sys

from tests.commands.test_check import check
from tests.live.llama import saying
from tests.support import ROOT, program, run


async def test_a_tool_loop_and_the_servers_own_figures(tmp_path, command, splitting):
    """The grammar makes the model write one call for ever. The proxy recovers it, and the loop runs it."""
    call = '<tool_call>{"name": "read_file", "arguments": {"path": "app.ini"}}</tool_call>'
    # llama-server takes a grammar only without tools, so a second proxy takes them out behind the first.
    rules = {"request": {"set": saying(call), "remove": ["tools"]}}
    behind = command("--upstream", splitting.url, config={"defaults": rules})
    result = await check(tmp_path, {"upstreams": {"llama": behind.url}}, "--agent", "--json")
    report = json.loads(result.stdout)
    assert result.returncode == 1 and report["stopped"] is None and report["fit"] is False
    assert {task["fault"] for task in report["tasks"]} == {"loop"}
    assert "port = 7342" in report["tasks"][0]["transcript"][3]["content"]
    assert report["context"] == 65536 and report["second_turn_hit_cache"] is True
    assert report["template_keeps_tools"] is report["template_keeps_calls"] is True
    assert report["prompt_tokens_per_second"] > 0 and report["agents"]["codex"]["first_prompt_seconds"] > 0


async def test_the_benchmark_counts_each_tasks_requests_and_resumes(tmp_path, models):
    results = tmp_path / "tasks.jsonl"
    flags = ["--gguf", models / "tiny.gguf", "--llama-server", program("llama-server"), "--results", results]
    flags += ["--rows", "on, seed 1", "--columns", "alone|think", "--llama-flags=--grammar 'root ::= \"No.\"'"]
    command = [sys.executable, "-m", "benchmarks", "--only", "tasks", *flags]
    first = await run(*command, cwd=ROOT)
    assert (
        "| thinking on | think-proxy | 0 of 12 | 0 |" in first.stdout
        and "| 1.0 | 11 no_call, 1 wrong |" in first.stdout
    )
    results.write_text(results.read_text()[:-100])
    second = await run(*command, cwd=ROOT)
    assert second.stdout.count("thinking on, seed 1") == 1 and "| think-proxy | 0 of 12 |" in second.stdout
