"""Copilot CLI, VS Code's own library and opencode, each set up with what `think-proxy setup` prints."""

import json
import shlex

from tests.live.llama import always
from tests.live.running_clients import CLIENTS, installed, scratch, settings
from tests.support import DONE, call, chunk, event, program, run, stream

FAILING = [chunk("<think>plan</think>Half"), event({"error": {"message": "the model ran out of memory"}}), DONE]


async def copilot(proxy, home):
    binary = installed("@github/copilot-*/copilot")
    start = shlex.join([str(binary), "-p", "Read note.txt", "--disable-client-telemetry", "--no-custom-instructions"])
    script = f"{await settings('copilot-cli', proxy)}\n{start} --output-format json"
    result = await run("sh", "-c", script, **scratch(home, COPILOT_OFFLINE="true", COPILOT_AUTO_UPDATE="false"))
    events = [json.loads(line) for line in result.stdout.splitlines()]
    result.answers = [one["data"]["content"] for one in events if one["type"] == "assistant.message"]
    return result


async def vscode(proxy):
    installed("@vscode/chat-lib")
    model, _for_titles = json.loads(await settings("vscode", proxy))[0]["models"]
    result = await run(program("node"), CLIENTS / "vscode.cjs", json.dumps(model))
    assert result.returncode == 0, result.stderr
    return [json.loads(line) for line in result.stdout.splitlines()]


def two_rounds(first, second):
    return lambda body: second if any(message["role"] == "tool" for message in body["messages"]) else first


def thinking_then(tool_call):
    return two_rounds(
        stream("<thi", "nk>\nI must ", "read it</think>\n\n", tool_call), stream(*"<think>so</think>Done.")
    )


def assert_round_trip(upstream):
    *_, asked, answered = upstream.bodies[-1]["messages"]
    assert asked["reasoning_content"] == "I must read it" and "think>" not in (asked.get("content") or "")
    assert "FILE-TEXT" in str(answered["content"]) and answered["tool_call_id"] == asked["tool_calls"][0]["id"]


async def test_copilot_cli_makes_a_tool_round_trip(command, upstream, home):
    upstream.script = thinking_then(call("view", json.dumps({"path": str(home / "note.txt")})))
    proxy = command("--upstream", upstream.url, config={"auth": {"api_keys": "KEY"}})
    result = await copilot(proxy, home)
    assert (result.returncode, result.answers) == (0, ["", "Done."]), result.stderr
    assert_round_trip(upstream)
    await proxy.stop()
    assert proxy.log("request")[-1]["profile"] == "copilot"


async def test_copilot_cli_on_an_npu_like_backend(command, upstream, home):
    """An opened block, a call left as text, no role, id or finish, and one slot."""

    def bare(text):
        events = [b"data:%b\n\n" % json.dumps({"choices": [{"delta": {"content": c}}]}).encode() for c in text]
        return [*events, b"data:[DONE]\n\n"]

    written = (
        f"<tool_call>\n<function=view>\n<parameter=path>\n{home}/note.txt\n</parameter>\n</function>\n</tool_call>"
    )
    upstream.script = two_rounds(bare(f"I must read it</think>\n\n{written}"), bare("so</think>\n\nDone."))
    config = {"upstreams": {"npu": {"url": upstream.url, "max_concurrent": 1}}, "defaults": {"think": {"opened": True}}}
    result = await copilot(command(config=config), home)
    assert (result.returncode, result.answers, upstream.most_open) == (0, ["", "Done."], 1), result.stderr
    assert_round_trip(upstream)


async def test_copilot_cli_shows_a_late_error(command, upstream, home):
    upstream.script = FAILING
    result = await copilot(command("--upstream", upstream.url), home)
    assert result.returncode and "the model ran out of memory" in result.stdout + result.stderr


async def test_copilot_cli_on_llama_server(command, inline, home):
    result = await copilot(command("--upstream", inline.url, config=always("<think>\nplan\n</think>\n\nParis")), home)
    assert (result.returncode, result.answers) == (0, ["Paris"]), result.stderr


async def test_vscode_makes_a_tool_round_trip(command, upstream):
    upstream.script = thinking_then(call())
    rounds = await vscode(command("--upstream", upstream.url))
    assert [(one["thinking"], one["text"]) for one in rounds] == [("I must read it", ""), ("so", "Done.")]
    assert_round_trip(upstream)


async def test_vscode_shows_a_late_error(command, upstream):
    upstream.script = FAILING
    (failed,) = await vscode(command("--upstream", upstream.url))
    assert failed["outcome"] != "success" and "the model ran out of memory" in failed["shown"]


async def test_vscode_on_llama_server(command, inline):
    (only,) = await vscode(command("--upstream", inline.url, config=always("<think>\nplan\n</think>\n\nParis")))
    assert (only["outcome"], only["thinking"], only["text"]) == ("success", "plan\n", "Paris")


async def test_opencode_makes_a_tool_round_trip(command, upstream, home):
    binary = installed("opencode-*/bin/opencode")
    upstream.script = thinking_then(call("read", json.dumps({"filePath": str(home / "note.txt")})))
    proxy = command("--upstream", upstream.url, config={"auth": {"api_keys": "KEY"}})
    (home / "opencode.json").write_text(await settings("opencode", proxy))
    offline = {f"OPENCODE_DISABLE_{what}": "true" for what in ("MODELS_FETCH", "AUTOUPDATE", "DEFAULT_PLUGINS")}
    result = await run(binary, "run", "--title", "t", "Read note.txt", **scratch(home, **offline))
    assert (result.returncode, result.stdout.strip()) == (0, "Done."), result.stderr
    assert_round_trip(upstream)
