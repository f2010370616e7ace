"""Requests that crowd each other out of the context that llama-server's slots share."""

import asyncio

import pytest
from aiohttp import web

from tests.apis.reading import QUESTIONS
from tests.support import CHAT, STREAM, chat, event, stream, until

FULL = {"error": {"code": 500, "message": "Context size has been exceeded.", "type": "server_error"}}


def question(text):
    return STREAM | {"messages": [{"role": "user", "content": text}]}


@pytest.fixture
def crowd(upstream):
    """The first three requests fail together. Gives each later one's text, and how many were running with it."""
    later, all_are_there, arrived = [], asyncio.Event(), []

    async def answer(request):
        if len(arrived) < 3:
            arrived.append(request)
            if len(arrived) == 3:
                all_are_there.set()
            await all_are_there.wait()
            return web.json_response(FULL, status=500)
        text = (await request.json())["messages"][0]["content"]
        running.append(text)
        later.append((text, len(running)))
        await asyncio.sleep(0.1)
        running.remove(text)
        return web.json_response(FULL, status=500) if text == "too long" else web.Response(body=b"".join(stream("Hi")))

    running = []
    upstream.pages[CHAT] = answer
    return later


async def test_they_are_sent_again_one_at_a_time_and_before_new_ones(serve, crowd):
    client = await serve(defaults={"think": False})
    first = [asyncio.create_task(chat(client, question(text))) for text in "abc"]
    await until(lambda: crowd)
    replies = await asyncio.gather(*first, chat(client, question("new")))
    assert [reply.content for reply in replies] == ["Hi"] * 4
    assert (sorted(crowd[:3]), crowd[3]) == ([("a", 1), ("b", 1), ("c", 1)], ("new", 1))


async def test_one_that_fails_alone_has_a_full_context(serve, crowd):
    client = await serve(defaults={"think": False})
    replies = await asyncio.gather(*(chat(client, question(text)) for text in ("a", "too long", "c")))
    assert [reply.content for reply in replies] == ["Hi", "", "Hi"]
    assert replies[1].error.startswith("prompt is too long") and len(crowd) == 3


async def test_a_client_that_leaves_the_line_holds_up_nobody(serve, crowd):
    client = await serve(defaults={"think": False})
    first = {text: asyncio.create_task(chat(client, question(text))) for text in "abc"}
    await until(lambda: crowd)
    for task in first.values():
        task.cancel()
    assert (await chat(client, question("new"))).content == "Hi"


@pytest.mark.parametrize("path", QUESTIONS)
async def test_an_answer_that_has_begun_ends_in_an_error_that_is_no_full_context(serve, upstream, path):
    client, is_full = await serve(), asyncio.Event()
    upstream.script = [*stream("Hal")[:2], is_full, event(FULL)]
    responses = [await client.post(path, json=QUESTIONS[path] | {"stream": True}) for _ in range(2)]
    is_full.set()
    for response in responses:
        text = await response.text()
        assert "overloaded" in text and "too long" not in text and "context_length" not in text
    assert len(upstream.bodies) == 2
