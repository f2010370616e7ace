"""Tools as text."""

import json
import re

import pytest
from aiohttp import web
from hypothesis import given
from hypothesis import strategies as st

from proxy.request.text_tools import _AFTER_RESULTS, with_tools_as_text
from proxy.wire.body import Body
from tests.reply.test_asking_again import GOOD, WITH_TOOLS, exchange, written
from tests.request.test_mends import IMAGE, conversations, texts
from tests.support import STREAM, chat, stream

CALLS = [{"id": f"call_{n}", "function": {"name": "read", "arguments": json.dumps({"path": n})}} for n in "ab"]
HISTORY = [
    {"role": "user", "content": "Go"},
    {"role": "assistant", "content": None, "tool_calls": CALLS},
    *({"role": "tool", "tool_call_id": f"call_{n}", "content": n.upper()} for n in "ab"),
]


def as_text(messages, **fields):
    return json.loads(with_tools_as_text(Body(json.dumps({"messages": messages} | fields).encode())).encode())


def test_the_tools_the_calls_and_the_results_become_text():
    body = as_text([*HISTORY, {"role": "user", "content": "And?"}], **WITH_TOOLS, parallel_tool_calls=True)
    system, _, calls, results = body.pop("messages")
    assert not body and system["role"] == "system" and '{"name": "run", "parameters"' in system["content"]
    assert re.sub(r"\n", "", calls["content"]) == written() + written(arguments='{"path": "b"}')
    assert (
        results["content"]
        == "<tool_response>\nA\n</tool_response>\n\n<tool_response>\nB\n</tool_response>\n\n"
        + _AFTER_RESULTS
        + "\n\nAnd?"
    )


def test_results_out_of_order_name_their_call_and_images_stay():
    content = as_text([*HISTORY[:2], HISTORY[3] | {"content": [IMAGE]}, HISTORY[2]])["messages"][-1]["content"]
    assert "call number 2" in content[0]["text"] and content[1] == IMAGE and "call number 1" in content[3]["text"]


def test_under_none_no_tool_is_listed():
    assert "run" not in str(as_text(HISTORY, **WITH_TOOLS, tool_choice="none"))


@given(conversations, st.integers(1, 8))
def test_nothing_is_lost_and_a_request_begins_with_the_previous_one(messages, length):
    whole = as_text(messages, **WITH_TOOLS)["messages"]
    assert [texts(whole, kind) for kind in ("TEXT", "THOUGHT")] == [texts(messages, k) for k in ("TEXT", "THOUGHT")]
    if messages[length:] and messages[length]["role"] == "assistant":
        previous = as_text(messages[:length], **WITH_TOOLS)["messages"]
        assert whole[: len(previous)] == previous


def test_without_parallel_calls_only_the_first_is_sent():
    reply = stream(written(), written("run"))
    assert exchange(reply, rules={"tools_as_text": "always"}, parallel_tool_calls=False).calls == [GOOD]


@pytest.mark.parametrize(
    ("caps", "rules", "is_text", "offers_tools"),
    [
        pytest.param(
            {"supports_tools": True, "supports_tool_calls": True}, {}, False, True, id="the template keeps both"
        ),
        pytest.param({"supports_tools": True, "supports_tool_calls": False}, {}, True, True, id="it drops calls"),
        pytest.param({"supports_tools": False, "supports_tool_calls": False}, {}, True, True, id="it drops both"),
        pytest.param({"supports_tools": False}, {"tools_as_text": "never"}, False, False, id="tools_as_text is never"),
        pytest.param(
            {"supports_tools": False}, {"recover_tool_calls": False}, False, False, id="calls are not recovered"
        ),
        pytest.param({}, {}, False, True, id="nothing is reported"),
    ],
)
async def test_what_the_server_reports_decides(serve, upstream, caps, rules, is_text, offers_tools):
    upstream.pages["/props"] = {"chat_template_caps": caps}
    client = await serve(defaults=rules)
    await chat(client, STREAM | WITH_TOOLS)
    await chat(client, STREAM | {"messages": HISTORY})
    assert ["tools" not in upstream.bodies[0], "tool_calls" not in str(upstream.bodies[1])] == [is_text] * 2
    shown = await (await client.post("/api/show", json={"model": "m"})).json()
    assert ("tools" in shown["capabilities"]) == offers_tools


@pytest.mark.parametrize(
    ("status", "words", "requests"),
    [
        pytest.param(
            400, "registry.ollama.ai/library/m:latest does not support tools", [True, False, False], id="Ollama"
        ),
        pytest.param(
            400,
            '"auto" tool choice requires --enable-auto-tool-choice and --tool-call-parser to be set',
            [True, False, False],
            id="vLLM",
        ),
        pytest.param(500, "tools param requires --jinja flag", [True, False, False], id="llama-server"),
        pytest.param(
            400, "This server does not support tools with a recursive schema", [True, True], id="only some tools"
        ),
        pytest.param(
            400,
            'Bad schema: {"title": "it does not support tools',
            [True, True],
            id="the words are quoted from a schema",
        ),
    ],
)
async def test_only_a_refusal_of_all_tools_is_remembered(serve, upstream, status, words, requests):
    upstream.script = lambda body: web.Response(status=status, text=words) if "tools" in body else stream(written())
    client = await serve()
    for _ in range(2):
        assert (await chat(client, STREAM | WITH_TOOLS)).calls == ([GOOD] if False in requests else [])
    assert ["tools" in body for body in upstream.bodies] == requests


async def test_mistrals_call_ids(serve, upstream):
    refusal = "Tool call IDs should be alphanumeric strings with length 9!"
    upstream.script = lambda body: web.Response(status=500, text=refusal) if "call_a" in str(body) else stream("Hi")
    client, history = await serve(), [HISTORY[0], HISTORY[1] | {"content": ""}, *HISTORY[2:]]
    for _ in range(2):
        assert (await chat(client, STREAM | {"messages": history})).content == "Hi"
    _, calls, *results = upstream.bodies[-1]["messages"]
    ids = [one["id"] for one in calls["tool_calls"]]
    assert ids == [one["tool_call_id"] for one in results] and upstream.bodies[-1] == upstream.bodies[-3]
    assert len(set(ids)) == 2 and all(re.fullmatch("[A-Za-z0-9]{9}", one) for one in ids)
