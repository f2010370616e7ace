"""A server that refuses a stream only by ending it, as llama-cpp-python does."""

from functools import partial

import pytest
from aiohttp import web

from tests.support import CHAT, STREAM, chat, chunk, stream

SILENCE = [b": ping\n\n"]
TOO_LONG = "This model's maximum context length is 1024 tokens. However, you requested 2100 tokens"


def error(words, status):
    return web.json_response({"error": {"message": words}}, status=status)


async def test_the_reason_is_asked_for_without_a_stream(serve, upstream):
    upstream.script = lambda body: SILENCE if body["stream"] else error(TOO_LONG, 400)
    limits = {"max_completion_tokens": 500, "stream_options": {"include_usage": True}}
    got = await chat(await serve(), STREAM | limits)
    assert got.status == 400 and got.error.startswith("prompt is too long")
    assert upstream.bodies[1:] == [STREAM | {"stream": False, "max_tokens": 1}]


async def test_the_reason_leads_to_a_mend(serve, upstream):
    def answer(body):
        if body["messages"][-1]["role"] != "system":
            return stream("Hi")
        return SILENCE if body["stream"] else error("System message must be at the beginning", 500)

    upstream.script = answer
    messages = [*STREAM["messages"], {"role": "system", "content": "Be brief."}]
    assert (await chat(await serve(), STREAM | {"messages": messages})).content == "Hi"


@pytest.mark.parametrize(
    "whole",
    [partial(web.json_response, {"choices": []}), partial(error, "Loading", 503), lambda: ["cut"]],
    ids=["taken", "not ready", "gone"],
)
async def test_silence_with_no_refusal_behind_it_stays_no_reply(serve, upstream, whole):
    upstream.script = lambda body: SILENCE if body["stream"] else whole()
    got = await chat(await serve())
    assert got.status == 502 and "no reply" in got.error


async def test_a_stream_that_had_begun_was_not_refused(serve, upstream):
    upstream.script = [chunk("Hi")]
    await (await (await serve()).post(CHAT, json=STREAM)).read()
    assert len(upstream.posts) == 1


async def test_a_prompt_that_may_have_crashed_the_server_is_not_sent_again(serve, upstream):
    upstream.script = [*SILENCE, 0.02, "cut"]
    assert (await chat(await serve())).status == 502 and len(upstream.posts) == 1
