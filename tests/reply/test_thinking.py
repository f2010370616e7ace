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
        pytest.param({}, {}, {}, id="nothing"),
        pytest.param(
            {},
            {"reasoning_effort": "low"},
            {"reasoning_effort": "low", KWARGS: {"reasoning_effort": "low"}},
            id="an effort",
        ),
        pytest.param({}, {"think": True}, ON, id="think"),
        pytest.param(
            {},
            {KWARGS: {"thinking": True}, "think": False, "reasoning_effort": "none"},
            ON,
            id="the template's switch wins",
        ),
        pytest.param(
            {}, {"thinking": {"type": "disabled"}}, OFF | {"thinking": {"type": "disabled"}}, id="thinking disabled"
        ),
        pytest.param(
            {}, {"reasoning": {"effort": "none"}}, OFF | {"reasoning": {"effort": "none"}}, id="the effort none"
        ),
        pytest.param(
            {"reasoning": "off"}, {"thinking": True, KWARGS: {"reasoning_effort": "high"}}, OFF, id="the rule off wins"
        ),
        pytest.param(
            {"reasoning": True},
            {"reasoning_effort": "high"},
            ON | {"reasoning_effort": "high", KWARGS: ON[KWARGS] | {"reasoning_effort": "high"}},
            id="the rule on keeps the effort",
        ),
        pytest.param(
            {"reasoning": "on", "request": {"remove": ["think", KWARGS]}},
            {},
            {"enable_thinking": True},
            id="removed fields stay out",
        ),
        pytest.param(
            {"reasoning_budget": 9},
            {"thinking_budget_tokens": 0},
            {"thinking_budget_tokens": 9, "thinking_token_budget": 9},
            id="a client's budget of 0",
        ),
        pytest.param(
            {"reasoning_budget": 9},
            {"thinking_budget_tokens": 5},
            {"thinking_budget_tokens": 5, "thinking_token_budget": 5},
            id="a client's lower budget",
        ),
        pytest.param({"reasoning_budget": 9}, {"n": 2}, {"n": 2}, id="no budget for two choices"),
    ],
)
async def test_what_the_upstream_is_sent(serve, upstream, rules, fields, sent):
    await chat(await serve(defaults=rules), STREAM | fields)
    assert upstream.bodies == [STREAM | sent]


@pytest.mark.parametrize(
    ("refused", "status", "requests"),
    [
        pytest.param(["think", KWARGS], 200, 3, id="added fields"),
        pytest.param(["think", "mine"], 400, 2, id="an added field and the client's"),
        pytest.param(["reasoning_effort"], 400, 1, id="the client's field"),
    ],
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
        pytest.param(stream("Paris"), "Paris", "stop", id="an answer"),
        pytest.param(LOOPING, "", "length", id="a loop again"),
        pytest.param(web.Response(status=503, text="gone"), "", "length", id="503"),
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
        pytest.param({"cut_loops": False}, LOOPING[:-1], id="cut_loops is off"),
        pytest.param({"reasoning": "off"}, LOOPING[:-1], id="reasoning is off"),
        pytest.param({"reasoning_format": "none"}, LOOPING[:-1], id="the thought is content"),
        pytest.param({}, [chunk("0,0,0,0\n" * 100)] * 20, id="a repetitive answer"),
        pytest.param({"reasoning_budget": 1}, [chunk("<think>a long thought</think>")], id="a thought that has closed"),
    ],
)
async def test_what_is_not_cut(serve, upstream, rules, parts):
    upstream.script = [*parts, *stream("END")]
    assert (await chat(await serve(defaults=rules))).content.endswith("END") and len(upstream.bodies) == 1


@pytest.mark.parametrize(
    "rules",
    [
        pytest.param({"stop_scope": "answer", "stop": "X"}, id="a stop string"),
        pytest.param({"reasoning_budget": 9}, id="a budget"),
    ],
)
async def test_logprobs_with_tools_are_not_asked_for_in_a_stream(serve, upstream, rules):
    client = await serve(defaults=rules)
    for more in ({"logprobs": True, "tools": [READ_TOOL]}, {"logprobs": True}):
        await chat(client, HI | more)
    assert [body.get("stream") for body in upstream.bodies] == [None, True]


@pytest.mark.parametrize(
    "rules",
    [
        pytest.param({"reasoning_format": "drop"}, id="dropped"),
        pytest.param({"start_strings": "</think>"}, id="before a start string"),
    ],
)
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
    ("opening", "switch", "is_call"),
    [
        pytest.param("", False, True, id="thinking off"),
        pytest.param("", True, False, id="thinking on"),
        pytest.param("<think>", False, False, id="an opening tag"),
    ],
)
def test_with_thinking_off_a_stray_closing_tag_ends_the_reply_after_a_call(opening, switch, is_call, streams):
    text = '<tool_call>{"name": "read", "arguments": {}}</tool_call>\n</think>\n\nMade up.'
    options = {"tools": [READ_TOOL], "think": switch, "stream": streams, "rules": {"think": {"opened": True}}}
    got = read(rewrite(stream(opening, *text), finding="failed", stats=(stats := Stats()), **options))
    assert (bool(got.calls), got.content) == (is_call, "" if is_call else "Made up.")
    assert not (is_call and stats.unopened_tag)
