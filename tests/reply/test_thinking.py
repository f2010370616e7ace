"""The switch, budgets and loops, over real sockets."""

import asyncio
import json

import aiohttp
import pytest
from aiohttp import web

from proxy.reply.stats import Stats
from tests.rewriting import rewrite
from tests.support import HI, READ_TOOL, STREAM, chat, chunk, metric, read, stream, until

KWARGS = "chat_template_kwargs"
ON = {KWARGS: {"enable_thinking": True, "thinking": True}, "enable_thinking": True, "think": True}
OFF = {
    KWARGS: {"enable_thinking": False, "thinking": False},
    "enable_thinking": False,
    "think": False,
    "reasoning_effort": "none",
}
RAMBLING = [chunk("<think>"), *[chunk("and so on, ")] * 20, asyncio.Event]
LOOPING = [*[chunk({"reasoning_content": "Wait, let me check that again.\n"})] * 200, asyncio.Event]


def in_turn(*scripts):
    """A class among the steps stands for an event that never comes."""
    left = list(scripts)

    def next_script(body):
        script = left.pop(0)
        return [step() if step is asyncio.Event else step for step in script] if isinstance(script, list) else script

    return next_script


@pytest.mark.parametrize(
    ("rules", "fields", "sent"),
    [
        ({}, {}, {}),
        ({}, {"reasoning_effort": "low"}, {"reasoning_effort": "low", KWARGS: {"reasoning_effort": "low"}}),
        ({}, {"think": True}, ON),
        ({}, {KWARGS: {"thinking": True}, "think": False, "reasoning_effort": "none"}, ON),
        ({}, {"thinking": {"type": "disabled"}}, OFF | {"thinking": {"type": "disabled"}}),
        ({}, {"reasoning": {"effort": "none"}}, OFF | {"reasoning": {"effort": "none"}}),
        ({"reasoning": "off"}, {"thinking": True, KWARGS: {"reasoning_effort": "high"}}, OFF),
        (
            {"reasoning": True},
            {"reasoning_effort": "high"},
            ON | {"reasoning_effort": "high", KWARGS: ON[KWARGS] | {"reasoning_effort": "high"}},
        ),
        ({"reasoning": "on", "request": {"remove": ["think", KWARGS]}}, {}, {"enable_thinking": True}),
        (
            {"reasoning_budget": 9},
            {"thinking_budget_tokens": 0},
            {"thinking_budget_tokens": 9, "thinking_token_budget": 9},
        ),
        (
            {"reasoning_budget": 9},
            {"thinking_budget_tokens": 5},
            {"thinking_budget_tokens": 5, "thinking_token_budget": 5},
        ),
        ({"reasoning_budget": 9}, {"n": 2}, {"n": 2}),
    ],
)
async def test_what_the_upstream_is_sent(serve, upstream, rules, fields, sent):
    await chat(await serve(defaults=rules), STREAM | fields)
    assert upstream.bodies == [STREAM | sent]


@pytest.mark.parametrize(
    ("refused", "status", "requests"),
    [(["think", KWARGS], 200, 3), (["think", "mine"], 400, 2), (["reasoning_effort"], 400, 1)],
)
async def test_only_added_fields_are_taken_back(serve, upstream, refused, status, requests):
    def strict(body):
        unknown = [name for name in refused if name in body]
        return web.Response(status=400, text=f"Unknown field: '{unknown[0]}'") if unknown else stream("Hi")

    upstream.script = strict
    got = await chat(await serve(defaults={"mend_requests": False}), STREAM | {"reasoning_effort": "none", "mine": 1})
    assert (got.status, len(upstream.bodies)) == (status, requests) and upstream.bodies[-1]["enable_thinking"] is False
    assert status == 200 or refused[-1] in got.error


@pytest.mark.parametrize("body", [HI, STREAM], ids=["whole", "streamed"])
async def test_a_budget_ends_a_thought_within_one_reply_and_one_slot(command, upstream, body):
    upstream.script = in_turn(RAMBLING, [chunk("Paris", "stop", id="other")])
    proxy = command(
        config={
            "upstreams": {"u": {"url": upstream.url, "max_concurrent": 1, "max_queue": 0}},
            "defaults": {"reasoning_budget": 10},
        }
    )
    async with aiohttp.ClientSession(proxy.url) as client:
        got = await chat(client, body)
        assert (got.reasoning, got.content, got.finish) == ("and so on, " * 6, "Paris", "stop")
        assert await metric(client, 'cut_thoughts_total{reason="budget"}') == 1
    assert upstream.bodies[1].items() >= OFF.items()
    assert (await until(lambda: proxy.log("request")))[0]["thought_cut"] == "budget"
    await until(lambda: upstream.open == 0)


@pytest.mark.parametrize(
    ("second", "content", "finish"),
    [
        (stream("Paris"), "Paris", "stop"),
        (LOOPING, "", "length"),
        (web.Response(status=503, text="gone"), "", "length"),
    ],
)
async def test_after_a_loop(serve, upstream, new_upstream, second, content, finish):
    upstream.script, other = in_turn(LOOPING, second), await new_upstream()
    client = await serve(upstreams={"a": upstream.url, "b": other.url}, routes=[{"upstream": ["a", "b"]}])
    got = await chat(client)
    assert (got.content, got.finish, len(upstream.bodies), other.requests) == (content, finish, 2, [])
    assert got.error is None


@pytest.mark.parametrize(
    ("rules", "parts"),
    [
        ({"cut_loops": False}, LOOPING[:-1]),
        ({"reasoning": "off"}, LOOPING[:-1]),
        ({"reasoning_format": "none"}, LOOPING[:-1]),
        ({}, [chunk("0,0,0,0\n" * 100)] * 20),
        ({"reasoning_budget": 1}, [chunk("<think>a long thought</think>")]),
    ],
)
async def test_what_is_not_cut(serve, upstream, rules, parts):
    upstream.script = [*parts, *stream("END")]
    assert (await chat(await serve(defaults=rules))).content.endswith("END") and len(upstream.bodies) == 1


@pytest.mark.parametrize("rules", [{"stop_scope": "answer", "stop": "X"}, {"reasoning_budget": 9}])
async def test_logprobs_with_tools_are_not_asked_for_in_a_stream(serve, upstream, rules):
    client = await serve(defaults=rules)
    for more in ({"logprobs": True, "tools": [READ_TOOL]}, {"logprobs": True}):
        await chat(client, HI | more)
    assert [body.get("stream") for body in upstream.bodies] == [None, True]


@pytest.mark.parametrize("rules", [{"reasoning_format": "drop"}, {"start_strings": "</think>"}])
@pytest.mark.parametrize("body", [HI, STREAM], ids=["whole", "streamed"])
async def test_no_copy_of_withheld_reasoning_is_sent(serve, upstream, rules, body):
    copies = {"reasoning_details": [{"text": "SECRET"}], "thinking_blocks": [{"thinking": "SECRET"}]}
    thought = {"content": [{"type": "thinking", "thinking": [{"type": "text", "text": "SECRET"}]}]}
    upstream.script = stream(
        thought | copies, {"provider_specific_fields": {"a": copies}}, {"content": [{"type": "text", "text": "Hi"}]}
    )
    got = await chat(await serve(defaults=rules), body)
    assert got.content == "Hi" and "SECRET" not in json.dumps(got.events)


async def test_reasoning_goes_back_in_the_field_that_the_server_uses(serve, upstream):
    client = await serve(defaults={"history_reasoning": "restore"})
    for field in ("reasoning", "cot_summary"):
        upstream.script = stream({"reasoning": "a"}, "b")
        await chat(client, STREAM | {"messages": [{"role": "assistant", field: "r"}, *HI["messages"]]})
        assert upstream.bodies[-1]["messages"][0] == {"role": "assistant", "reasoning": "r", "reasoning_content": "r"}


@pytest.mark.parametrize("streams", [True, False])
@pytest.mark.parametrize(
    ("opening", "switch", "is_call"), [("", False, True), ("", True, False), ("<think>", False, False)]
)
def test_with_thinking_off_a_stray_closing_tag_ends_the_reply_after_a_call(opening, switch, is_call, streams):
    text = '<tool_call>{"name": "read", "arguments": {}}</tool_call>\n</think>\n\nMade up.'
    options = {"tools": [READ_TOOL], "think": switch, "stream": streams, "rules": {"think": {"opened": True}}}
    got = read(rewrite(stream(opening, *text), finding="failed", stats=(stats := Stats()), **options))
    assert (bool(got.calls), got.content) == (is_call, "" if is_call else "Made up.")
    assert not (is_call and stats.unopened_tag)
