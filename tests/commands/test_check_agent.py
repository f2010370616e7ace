"""`check --agent`, as the real command, on scripted models."""

import asyncio
import json
import signal
import subprocess
import sys

import pytest
from aiohttp import web

from proxy.commands.agent.tasks import TASKS, shows_call
from proxy.commands.agent.tools import Workspace, run_call
from tests.commands.test_check import check
from tests.scripted_agents import SOLUTIONS, able_model, task_of, turn_of
from tests.server.test_process import posix
from tests.support import DONE, call, chunk, environment, event, free_port, stream, until


def props(context=65536, **caps):
    return {"default_generation_settings": {"n_ctx": context}, "chat_template_caps": caps}


def with_timings(model, cached):
    def script(body):
        timings = {"prompt_n": 100, "prompt_ms": 1000, "predicted_n": 10, "predicted_ms": 2000}
        timings["cache_n"] = cached if turn_of(body) else 0
        return [*model(body)[:-1], event({"choices": [], "timings": timings}), DONE]

    return script


@pytest.fixture
def check_agent(tmp_path, upstream):
    return lambda *flags, **config: check(tmp_path, {"upstreams": {"u": upstream.url}} | config, "--agent", *flags)


async def test_a_model_that_does_the_tasks(check_agent, upstream):
    upstream.script = with_timings(able_model, cached=100)
    upstream.pages["/props"] = props(32768, supports_tools=True, supports_tool_calls=True)
    result = await check_agent(auth={"api_keys": "SECRET"})
    assert result.returncode == 0, result.stdout + result.stderr
    assert {
        "Tasks done 12 of 12",
        "Context in use 32,768 tokens",
        "enough for Codex, which needs 18,432",
        "too small for Claude Code, which needs 65,536",
        "Template keeps earlier calls yes",
        "Prompt tokens a second 100",
        "Output tokens a second 5.0",
        "Second turn hit the cache yes",
        "Claude Code: about 2 minutes for its 11,500 tokens",
        "m is fit for agent work: it did 12 of 12 tasks, but its context is too small for Claude Code.",
    } <= {*result.rows}
    assert "--ctx-size 65536" in result.stdout
    assert len(result.stderr.splitlines()) == 13 and "12 of 12  no tool needed" in result.stderr
    assert all(body["stream"] for body in upstream.bodies)


async def test_what_the_server_does_not_report_is_unknown(check_agent, upstream):
    upstream.script = able_model
    result = await check_agent()
    assert result.returncode == 0 and sum(row.endswith(" unknown") for row in result.rows) == 7
    report = json.loads((await check_agent("--json")).stdout)
    unknown = ["context", "template_keeps_tools", "prompt_tokens_per_second", "second_turn_hit_cache"]
    assert [report[key] for key in unknown] == [None] * 4 and report["fit"] is True
    roles = [message["role"] for message in report["tasks"][0]["transcript"]]
    assert roles == ["system", "user", "assistant", "tool", "assistant"]


async def test_a_context_that_no_agent_fits_in_and_a_cache_that_misses(check_agent, upstream):
    upstream.script, upstream.pages["/props"] = with_timings(able_model, cached=3), props(8192)
    result = await check_agent()
    assert result.returncode == 1 and "12 of 12 tasks, but its context is too small." in result.stdout
    assert "Second turn hit the cache no" in result.rows and "prompt cache" in result.stdout


@pytest.mark.parametrize(
    ("script", "fault", "reason"),
    [
        (stream("I cannot do that."), "no_call", "it called no tool, and the answer lacks 7342"),
        (stream(call("list_files", "{}")), "loop", "it made the same call to list_files 3 times"),
        (lambda body: stream(call("search", f'{{"text": "{turn_of(body)}"}}')), "loop", "no answer within 8 turns"),
        ([chunk(f"{n} " * 500) for n in range(200)] + [asyncio.Event()], "cut", "did not end within 4096 tokens"),
        (lambda body: web.json_response({"error": "No\x1b"}, status=400), "refused", "the server refused: No"),
    ],
    ids=["never acts", "repeats a call", "never answers", "never stops writing", "refuses"],
)
async def test_an_unfit_model(check_agent, upstream, script, fault, reason):
    upstream.script = script
    result = await check_agent()
    assert result.returncode == 1 and reason in result.stdout and "\x1b" not in result.stdout
    assert "m is not fit for agent work" in result.stdout and "it did 0 of 12 tasks" in result.stdout
    assert ("Try a larger model" in result.stdout) == (fault != "refused")
    assert {task["fault"] for task in json.loads((await check_agent("--json")).stdout)["tasks"][:-1]} == {fault}


@pytest.mark.parametrize(
    ("rules", "done"),
    [
        pytest.param({}, 12, id="the defaults"),
        pytest.param({"reasoning_format": "none"}, 0, id="the thought stays in the answer"),
    ],
)
async def test_the_configured_rules_apply_and_a_thought_in_the_answer_fails(check_agent, upstream, rules, done):
    upstream.script = lambda body: [chunk("<think>Hm.</think>"), *able_model(body)]
    report = json.loads((await check_agent("--json", defaults=rules)).stdout)
    assert report["tasks_done"] == done and (done or report["tasks"][0]["fault"] == "thought_as_text")


async def test_the_model_can_be_chosen(check_agent, upstream):
    upstream.script, upstream.pages["/v1/models"] = able_model, {"data": [{"id": "m"}, {"id": "other"}]}
    assert (await check_agent("--model", "other")).returncode == 0
    assert {body["model"] for body in upstream.bodies} == {"other"}
    result = await check_agent("--model", "typo")
    assert result.returncode == 1 and 'There is no model "typo"' in result.stderr


async def test_a_server_that_is_down(check_agent):
    result = await check_agent("--json", upstreams={"u": f"127.0.0.1:{free_port()}"})
    assert result.returncode == 1 and result.stderr.startswith("think-proxy: Cannot reach the upstream")
    assert json.loads(result.stdout)["fit"] is None


@pytest.mark.parametrize(
    "failing",
    [
        pytest.param([chunk("Let"), "cut"], id="a cut stream"),
        pytest.param(web.Response(status=503, text="out of memory"), id="a 503"),
    ],
)
async def test_a_server_that_fails_in_the_middle_is_not_held_against_the_model(check_agent, upstream, failing):
    upstream.script = lambda body: failing if task_of(body) == "write a file" else able_model(body)
    result = await check_agent()
    assert result.returncode == 1 and 'The server failed in the task "write a file": ' in result.stderr
    assert {"Tasks done 2 of 12; 10 not run", "No verdict: too few tasks were run."} <= {*result.rows}


@posix
async def test_ctrl_c_prints_what_is_known(upstream):
    upstream.script = lambda body: [asyncio.Event()] if task_of(body) == "search" else able_model(body)
    arguments = [sys.executable, "-m", "proxy", "check", "--agent", "--upstream", upstream.url]
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it, and so would its child
    with subprocess.Popen(arguments, stdout=subprocess.PIPE, stderr=subprocess.PIPE, env=environment()) as process:
        await until(lambda: len(upstream.bodies) == 3)
        process.send_signal(signal.SIGINT)
        output, errors = await asyncio.to_thread(process.communicate, timeout=20)
    assert process.returncode == 130 and b"1 of 12; 11 not run" in output and b"Traceback" not in errors


@pytest.mark.parametrize("task", TASKS, ids=lambda task: task.name)
def test_a_task_needs_its_work_and_its_answer_and_forbids_other_changes(task):
    *calls, answer = SOLUTIONS[task.name]
    workspace = task.new_workspace()
    assert task.fault_in_outcome(workspace, task.prompt)
    for name, arguments in calls:
        run_call(workspace, name, json.dumps(arguments))
    assert task.fault_in_outcome(workspace, answer) is None
    workspace.write_file("app.ini", "")
    assert task.fault_in_outcome(workspace, answer) == "it changed app.ini unasked"


@pytest.mark.parametrize(
    ("name", "answer", "is_right"),
    [
        ("read two files", "Client v2.14.7, server v5.3.61.", True),
        ("no tool needed", "**J**ava**S**cript **O**bject **N**otation", True),
        ("follow a pointer", "370", False),
    ],
)
def test_an_answer_may_be_worded_freely(name, answer, is_right):
    (task,) = [task for task in TASKS if task.name == name]
    assert (task.fault_in_outcome(task.new_workspace(), answer) is None) is is_right


@pytest.mark.parametrize(
    ("answer", "is_call"),
    [
        ("7342\n{'name': 'read_file', 'arguments': {}}", True),
        ('7342 <tool_call>{"name": "other"}', True),
        ('read_file(path="app.ini") gives 7342', True),
        ('I used read_file (and search("port")) to find 7342.', False),
    ],
)
def test_a_call_in_the_answer_is_noticed(answer, is_call):
    assert shows_call(answer) is is_call


@pytest.mark.parametrize(
    ("name", "arguments", "error"),
    [
        ("create_ticket", '{"title": "a", "priority": "2", "urgent": true, "labels": []}', "`$.priority`"),
        ("read_file", '{"path": "/etc/passwd"}', "there is no file"),
        ("read_file", "[" * 100_000, "not valid"),
        ("edit_file", '{"path": "a", "old_text": "x", "new_text": ""}', "occurs 2 times"),
        ("shell", "{}", "there is no tool shell"),
    ],
    ids=range(5),
)
def test_a_bad_call_is_an_error_that_the_model_can_read(name, arguments, error):
    output = run_call(Workspace({"a": "xx"}), name, arguments)
    assert output.startswith("Error: ") and error in output
