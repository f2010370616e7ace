"""VS Code's library and Vercel's AI SDK on /v1/responses."""

import json

import pytest

from tests.live.running_clients import CLIENTS, installed, settings
from tests.live.test_clients import assert_round_trip, thinking_then
from tests.support import call, program, run, stream

HALF_A_CALL = stream("So", call(arguments='{"pa'), finish="length")


@pytest.fixture
def proxy(command, upstream):
    return command(config={"upstreams": {"u": {"url": upstream.url, "translate": "always"}}})


async def node(script, argument):
    result = await run(program("node"), CLIENTS / script, argument)
    assert result.returncode == 0, result.stderr
    return [json.loads(line) for line in result.stdout.splitlines()]


async def vscode(proxy):
    installed("@vscode/chat-lib")
    model, _for_titles = json.loads(await settings("vscode", proxy))[0]["models"]
    return await node("vscode.cjs", json.dumps(model | {"url": f"{proxy.url}/v1/responses"}))


async def ai_sdk(proxy):
    installed("@ai-sdk/openai")
    return await node("ai_sdk.mjs", f"{proxy.url}/v1")


async def test_vscode_shows_reasoning_and_returns_it(proxy, upstream):
    upstream.script = thinking_then(call())
    assert [(one["thinking"], one["text"]) for one in await vscode(proxy)] == [("I must read it", ""), ("so", "Done.")]
    assert_round_trip(upstream)


async def test_the_ai_sdk_shows_reasoning_and_returns_it(proxy, upstream):
    upstream.script = thinking_then(call())
    assert await ai_sdk(proxy) == [["I must read it", "", "tool-calls"], ["so", "Done.", "stop"]]
    assert_round_trip(upstream)


async def test_the_ai_sdk_applies_a_patch(proxy, upstream):
    upstream.script = thinking_then(call("apply_patch", '{"type": "create_file", "path": "a.py", "diff": "+a"}'))
    assert (await ai_sdk(proxy))[-1][1] == "Done." and "Patched a.py" in upstream.bodies[-1]["messages"][-1]["content"]


async def test_neither_runs_half_a_call(proxy, upstream):
    upstream.script = HALF_A_CALL
    (only,) = await vscode(proxy)
    assert (only["outcome"], only["calls"]) == ("length", [])
    assert await ai_sdk(proxy) == [["", "So", "length"]]
