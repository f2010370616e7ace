"""Reading ahead, against a scripted llama-server."""

import asyncio
import time

import pytest
from aiohttp import web

from proxy.server.reading import NOTICE_SECONDS
from proxy.upstream import read_ahead
from tests.server.scripted_llama import (
    ANSWER,
    CALL,
    END_OF_LOOP,
    LOOP,
    NEXT_TURN,
    OTHER_CONVERSATION,
    QUESTION,
    QUIET,
    TITLE,
    Llama,
    with_tools,
)
from tests.support import STREAM, chat, config_of, metric, stream, until


@pytest.fixture
def llama(upstream, monkeypatch):
    monkeypatch.setattr(read_ahead, "QUIET_SECONDS", QUIET)
    return Llama(upstream)


@pytest.fixture
async def reading(serve, llama):
    """A client whose tool loop has ended, while the server is in the middle of reading ahead."""
    llama.may_finish.clear()
    client = await serve()
    await chat(client, END_OF_LOOP)
    await llama.reading()
    return client


async def test_the_next_turn_begins_with_what_was_read_ahead(serve, llama, upstream):
    client = await serve(defaults={"system_prompt": "And kind.", "request": {"set": {"max_tokens": 99}}})
    await chat(client, END_OF_LOOP)
    ahead = await llama.reading()
    await chat(client, NEXT_TURN)
    real = upstream.bodies[-1]
    assert (ahead["messages"][:-1], ahead["tools"]) == (real["messages"][:-1], real["tools"])
    assert (ahead["messages"][-1]["role"], ahead["max_tokens"]) == ("user", 1)


async def test_it_is_counted_apart_from_the_clients_tokens(serve, llama, capsys):
    client = await serve()
    await chat(client, END_OF_LOOP)
    await llama.reading()
    await until(lambda: "'result': 'read'" in capsys.readouterr().out)
    assert await metric(client, 'read_ahead_tokens_total{upstream="main"}') == 700
    assert "think_proxy_tokens_total{" not in await (await client.get("/_proxy/metrics")).text()


async def test_messages_are_predicted_as_claude_code_sends_them_back(serve, llama, upstream):
    use = {"type": "tool_use", "id": "c1", "name": "read", "input": {}}
    result = {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c1", "content": "text"}]}
    loop = [LOOP[1], {"role": "assistant", "content": [use]}, result]
    request = {"model": "m", "max_tokens": 50, "tools": [{"name": "read"}], "stream": True}
    client = await serve()
    await (await client.post("/v1/messages", json=request | {"messages": loop})).read()
    ahead = await llama.reading()
    blocks = [{"type": "thinking", "thinking": "last"}, {"type": "text", "text": "Done"}]
    await client.post(
        "/v1/messages", json=request | {"messages": [*loop, {"role": "assistant", "content": blocks}, QUESTION]}
    )
    assert ahead["messages"][:-1] == upstream.bodies[-1]["messages"][:-1]


@pytest.mark.parametrize(
    ("headers", "rules", "thoughts"),
    [
        pytest.param({}, {}, ["first", "last"], id="most clients return them"),
        pytest.param({"User-Agent": "GitHubCopilotChat/1"}, {}, [], id="VS Code drops them"),
        pytest.param({}, {"reasoning_format": "drop"}, ["first"], id="one that the client never got"),
    ],
)
async def test_which_thoughts_are_expected_back(serve, llama, headers, rules, thoughts):
    await chat(await serve(defaults=rules), END_OF_LOOP, headers=headers)
    messages = (await llama.reading())["messages"]
    assert [message["reasoning_content"] for message in messages if "reasoning_content" in message] == thoughts


@pytest.mark.parametrize(
    ("rules", "body", "reply"),
    [
        pytest.param({"read_ahead": False}, END_OF_LOOP, None, id="switched off"),
        pytest.param({}, OTHER_CONVERSATION, None, id="an answer with no loop"),
        pytest.param({}, NEXT_TURN, None, id="the loop was in an earlier turn"),
        pytest.param({}, END_OF_LOOP | {"cache_prompt": False}, None, id="nothing is cached"),
        pytest.param({}, END_OF_LOOP, stream("Now b", {"tool_calls": [CALL | {"index": 0}]}), id="the loop goes on"),
        pytest.param({}, END_OF_LOOP, stream("Half")[:2], id="the reply broke off"),
    ],
)
async def test_when_nothing_is_read_ahead(serve, llama, rules, body, reply):
    llama.reply = reply or llama.reply
    await chat(await serve(defaults=rules), body)
    assert await llama.count_after_a_pause() == 0


async def test_a_server_that_may_cost_money_reads_nothing_ahead(serve, llama, upstream):
    upstream.stream_headers, upstream.pages = {}, {}
    assert (await chat(await serve(), END_OF_LOOP)).content == "Done"
    assert await llama.count_after_a_pause() == 0


async def test_no_model_is_loaded_for_it(serve, llama, upstream, monkeypatch):
    monkeypatch.setattr(read_ahead, "QUIET_SECONDS", QUIET * 2)
    await chat(await serve(), END_OF_LOOP)
    upstream.pages["/props"] = {"is_sleeping": True}
    assert await llama.count_after_a_pause() == 0


@pytest.mark.parametrize("body", [NEXT_TURN, OTHER_CONVERSATION], ids=["the user answers", "another conversation"])
async def test_one_that_has_not_begun_is_dropped(serve, llama, monkeypatch, body):
    monkeypatch.setattr(read_ahead, "QUIET_SECONDS", 60)
    client = await serve()
    await chat(client, END_OF_LOOP)
    monkeypatch.setattr(read_ahead, "QUIET_SECONDS", QUIET)
    await chat(client, body)
    assert await llama.count_after_a_pause() == 0


async def test_it_does_not_begin_while_a_request_runs(serve, llama):
    client, answer, title_may_end = await serve(), llama.reply, asyncio.Event()
    llama.reply = [title_may_end, *stream("A title")]
    title = asyncio.create_task(chat(client, TITLE))
    await until(lambda: llama.open_at_request)
    llama.reply = answer
    await chat(client, END_OF_LOOP)
    assert await llama.count_after_a_pause() == 0
    title_may_end.set()
    await title
    await llama.reading()


async def test_a_request_that_continues_it_waits_for_it(reading, llama):
    turn = asyncio.create_task(chat(reading, NEXT_TURN))
    await asyncio.sleep(QUIET * 3)
    assert (len(llama.open_at_request), llama.upstream.open) == (1, 1)
    llama.may_finish.set()
    assert (await turn).content == "Done"


@pytest.mark.parametrize(
    ("body", "readings"),
    [
        pytest.param(TITLE, 2, id="it starts again after a title"),
        pytest.param(OTHER_CONVERSATION, 1, id="another conversation"),
        pytest.param(with_tools(*LOOP[:2]), 1, id="a regenerated answer"),
        pytest.param(STREAM | {"messages": [QUESTION, ANSWER, QUESTION]}, 1, id="a plain chat's second turn"),
    ],
)
async def test_any_other_request_makes_it_hang_up(reading, llama, body, readings):
    assert (await chat(reading, body)).content == "Done"
    assert llama.open_at_request[-1] == 0
    await llama.reading(readings)
    assert await llama.count_after_a_pause() == readings


async def test_after_a_hang_up_a_request_waits_until_the_slot_is_free(reading, llama, upstream):
    states = [True, True, False]

    async def slots(request):
        assert len(llama.open_at_request) == 1
        return web.json_response([{"is_processing": False}, {"is_processing": states.pop(0)}])

    upstream.pages["/slots"] = slots
    assert (await chat(reading, OTHER_CONVERSATION)).content == "Done"
    assert states == []


async def test_a_request_does_not_wait_out_the_batches_of_a_client_that_bypasses_the_proxy(reading, upstream):
    async def slots(request):
        await asyncio.sleep(NOTICE_SECONDS)  # for one batch
        return web.json_response([{"is_processing": True}])

    upstream.pages["/slots"] = slots
    assert (await chat(reading, OTHER_CONVERSATION)).content == "Done"
    assert sum(request.target.startswith("/slots") for request in upstream.requests) == 1


async def test_a_server_that_hides_its_slots_is_given_time_to_notice_a_hang_up(reading, upstream):
    del upstream.pages["/slots"]
    began = time.monotonic()
    assert (await chat(reading, OTHER_CONVERSATION)).content == "Done"
    assert time.monotonic() - began > 1


async def test_it_has_its_clients_key_and_origin(serve, llama, upstream):
    client = await serve(upstreams={"main": {"url": upstream.url, "api_key": "UP"}})
    await chat(client, END_OF_LOOP, headers={"Origin": "https://site.example", "Authorization": "Bearer OWN"})
    await llama.reading()
    headers = llama.readings[0].headers
    assert (headers["Origin"], headers["Authorization"]) == ("https://site.example", "Bearer OWN")


async def test_a_failure_is_dropped(serve, llama):
    llama.refusal = web.Response(status=500, text="Roles must alternate")
    client = await serve()
    await chat(client, END_OF_LOOP)
    await llama.reading()
    await chat(client, TITLE)
    assert await llama.count_after_a_pause() == 1


@pytest.mark.parametrize("cause", ["reload", "shutdown", "upstream down", "client left"])
async def test_nothing_is_left_behind(reading, llama, upstream, cause):
    proxy = reading.proxy
    state = proxy.upstreams.pool.read_ahead(main := proxy.router.config.servers["main"])
    if cause == "reload":
        proxy.configure(config_of({"upstreams": {"main": upstream.url}}))
    elif cause == "shutdown":
        await proxy.aclose()
    elif cause == "upstream down":
        proxy.upstreams.forget_models(main)
    else:
        waiting = asyncio.create_task(chat(reading, NEXT_TURN))
        await until(lambda: proxy.open_requests)
        waiting.cancel()
        await until(lambda: not proxy.open_requests)
        llama.may_finish.set()
    await until(lambda: not upstream.open and not state.is_at_work)
    assert (state._reading, state._timer, state._requests) == (None, None, 0)
    assert not [task for task in asyncio.all_tasks() if "ReadAhead" in repr(task)]


async def test_a_request_from_before_a_reload_leaves_no_reading(serve, llama, upstream):
    client, may_end = await serve(), asyncio.Event()
    llama.reply = [may_end, *llama.reply]
    turn = asyncio.create_task(chat(client, END_OF_LOOP))
    await until(lambda: llama.open_at_request)
    client.proxy.configure(config_of({"upstreams": {"main": upstream.url}, "defaults": {"read_ahead": False}}))
    may_end.set()
    await turn
    assert await llama.count_after_a_pause() == 0
