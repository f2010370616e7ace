import asyncio
from collections import Counter

import pytest
from aiohttp import web

from proxy.upstream import pool
from proxy.upstream import upstreams as upstreams_module
from proxy.upstream.slots import Slots
from proxy.upstream.turns import Ticket
from tests.support import CHAT, DONE, HI, STREAM, chat, chunk, config_of, event, free_port, metric, stream, until


async def queued(client, count):
    async with asyncio.timeout(20):
        while await metric(client, 'queue_depth{upstream="u"}') != count:
            await asyncio.sleep(0.01)


async def test_the_queue_is_fair_and_bounded_and_a_departing_client_leaves_it(serve, upstream):
    free = asyncio.Event()
    upstream.script = [free, *stream("a")]
    client = await serve(upstreams={"u": {"url": upstream.url, "max_concurrent": 1, "max_queue": 3}})
    tasks = []
    for number in range(4):
        tasks.append(asyncio.create_task(chat(client, STREAM | {"user": number})))
        await until(lambda: upstream.open)
        await queued(client, number)
    full = await chat(client)
    assert full.status == 503 and int(full.headers["Retry-After"]) > 0
    tasks.pop(2).cancel()
    await queued(client, 2)
    assert (await client.get("/api/tags")).status == 200  # discovery takes no slot
    free.set()
    assert [got.content for got in await asyncio.gather(*tasks)] == ["a"] * 3
    assert [body["user"] for body in upstream.bodies] == [0, 1, 3] and upstream.most_open == 1


async def test_slots_outlive_a_reload(serve, upstream):
    upstream.script = [chunk("a"), asyncio.Event()]
    one, two = ({"u": {"url": upstream.url, "max_concurrent": count}} for count in (1, 2))
    client = await serve(upstreams=one)
    tasks = [asyncio.create_task(chat(client)) for _ in range(3)]
    await queued(client, 2)
    client.proxy.configure(config_of({"upstreams": two}))
    await until(lambda: upstream.open == 2)
    await queued(client, 1)
    for task in tasks:
        task.cancel()


async def test_a_turn_that_comes_as_the_client_leaves_is_passed_on():
    slots = Slots()
    slots.resize(1)
    first, second, third, fourth = (Ticket(None, "m") for _ in range(4))
    assert slots.take_if_free(first)
    leaving, staying = (asyncio.create_task(slots.wait_for_one(ticket, max_queue=2)) for ticket in (second, third))
    await asyncio.sleep(0)
    slots.give_back(first)
    leaving.cancel()
    await asyncio.wait_for(staying, 20)
    assert not slots.take_if_free(fourth)


async def test_behind_a_scripts_80_jobs_another_profile_waits_for_one_and_is_not_refused(serve, upstream):
    free = asyncio.Event()
    upstream.script = [free, *stream("a")]
    client = await serve(
        upstreams={"u": {"url": upstream.url, "max_concurrent": 1}},
        profiles={"script": {"api_keys": "S"}, "alice": {"api_keys": "A"}},
    )

    def send(key):
        return asyncio.create_task(chat(client, STREAM | {"user": key}, headers={"X-Api-Key": key}))

    jobs = [send("S") for _ in range(80)]
    await until(lambda: sum(job.done() for job in jobs) == 15)
    alice = send("A")
    await until(lambda: sum(job.done() for job in jobs) == 16)
    assert (await send("S")).status == 503
    free.set()
    assert (await alice).content == "a"
    assert Counter(got.status for got in await asyncio.gather(*jobs)) == {200: 64, 503: 16}
    assert [body["user"] for body in upstream.bodies][:3] == ["S", "A", "S"]


@pytest.fixture
async def pair(serve, upstream, new_upstream):
    second = await new_upstream()
    second.script = stream("second")
    upstreams = {"a": f"{upstream.url}/api/v1", "b": {"url": second.url, "api_key": "B", "models": {"m": "m-on-b"}}}
    return await serve(upstreams=upstreams, routes=[{"upstream": ["a", "b"]}], timeouts={"idle": 1}), second


@pytest.mark.parametrize(
    "failing",
    [
        *(
            pytest.param(lambda body, status=status: web.Response(status=status), id=f"status {status}")
            for status in (502, 503, 504)
        ),
        pytest.param([event({"error": {"message": "busy", "status_code": 503}})], id="an error in the stream"),
        pytest.param([b": ping\n\n", "cut"], id="cut after a ping"),
        pytest.param([asyncio.Event()], id="silence"),
    ],
)
async def test_failover_and_rest(pair, upstream, failing):
    client, second = pair
    upstream.script = failing
    for _ in range(2):
        got = await chat(client)
        assert (got.content, got.events[0]["model"]) == ("second", "m")
    assert [request.target for request in upstream.posts] == ["/api/v1/chat/completions"]
    assert (second.bodies[0]["model"], second.posts[0].headers["Authorization"]) == ("m-on-b", "Bearer B")
    assert await metric(client, 'failovers_total{upstream="a"}') == 1


async def test_an_upstream_is_tried_again_after_its_rest(pair, upstream, monkeypatch):
    monkeypatch.setattr(pool, "COOLDOWN_SECONDS", 0)
    upstream.script = web.Response(status=503)
    assert (await chat(pair[0])).content == "second"
    upstream.script = stream("first")
    assert (await chat(pair[0])).content == "first"


@pytest.mark.parametrize(
    ("script", "status"),
    [
        pytest.param(web.Response(status=400), 400, id="status 400"),
        pytest.param(web.Response(status=500), 500, id="status 500"),
        pytest.param([chunk("a"), 0.05, "cut"], 200, id="cut after a token"),
    ],
)
async def test_no_failover_for_other_errors_or_after_the_start(pair, upstream, script, status):
    upstream.script = script
    got = await chat(pair[0])
    assert got.status == status and got.error and not pair[1].requests


async def test_relayed_requests_fail_over_too(pair, upstream):
    await upstream.stop()
    pair[1].script = [DONE]
    assert await (await pair[0].post("/v1/other", json=HI)).read() == DONE


async def test_when_all_fail_each_is_named(serve):
    urls = {name: f"http://127.0.0.1:{free_port()}" for name in "ab"}
    got = await chat(await serve(upstreams=urls, routes=[{"upstream": ["a", "b"]}]))
    assert got.status == 502 and all(url in got.error for url in urls.values())


async def test_with_no_route_a_model_goes_to_the_upstream_that_lists_it(serve, upstream, new_upstream):
    second = await new_upstream()
    second.pages["/v1/models"], second.script = {"data": [{"id": "other"}]}, stream("second")
    client = await serve(upstreams={"a": upstream.url, "b": second.url})
    answers = [(await chat(client, STREAM | {"model": model})).content for model in ("other", "m", "unknown")]
    assert answers == ["second", "Hi", "Hi"]
    await second.stop()
    assert (await client.post(CHAT, json=HI | {"model": "other"})).status == 502  # not another model's answer


async def test_a_full_context_is_no_reason_to_fail_over(pair, upstream):
    upstream.script = [event({"error": {"message": "too long", "code": "context_length_exceeded"}})]
    assert (await pair[0].post("/v1/messages", json=HI)).status == 400 and not pair[1].requests


@pytest.mark.parametrize(
    "modes",
    [pytest.param(("never", "always"), id="relayed first"), pytest.param(("always", "never"), id="translated first")],
)
async def test_failover_and_rest_between_a_relayed_upstream_and_a_translated_one(serve, upstream, new_upstream, modes):
    second = await new_upstream()
    upstream.script, second.script = lambda body: web.Response(status=503), stream("second")
    upstreams = {
        name: {"url": one.url, "translate": mode}
        for name, one, mode in zip("ab", (upstream, second), modes, strict=True)
    }
    client = await serve(upstreams=upstreams, routes=[{"upstream": ["a", "b"]}])
    for _ in range(2):
        response = await client.post("/v1/messages", json=HI)
        assert response.status == 200 and "second" in await response.text()
    assert len(upstream.bodies) == 1 and len(second.bodies) == 2


async def test_each_upstream_gets_the_body_that_fits_it(serve, upstream, new_upstream):
    async def llamas_list(request):
        return web.json_response({"data": [{"id": "m"}]}, headers={"Server": "llama.cpp"})

    llama = await new_upstream()
    llama.pages, upstream.script = dict.fromkeys(["/v1/models", "/props"], llamas_list), web.Response(status=503)
    client = await serve(upstreams={"a": upstream.url, "b": llama.url}, routes=[{"upstream": ["a", "b"]}])
    tools = [{"name": name, "input_schema": {"type": "object"}} for name in "fg"]
    demand = {"tools": tools, "tool_choice": {"type": "tool", "name": "f"}, "stop_sequences": ["X"]}
    await client.post("/v1/messages", json=HI | demand)
    first, second = upstream.bodies[0], llama.bodies[0]
    assert (first["tool_choice"]["function"], len(first["tools"]), first["stop"]) == ({"name": "f"}, 2, ["X"])
    assert (second["tool_choice"], len(second["tools"]), "stop" in second) == ("required", 1, False)


async def test_a_stream_that_pings_have_begun_passes_over_an_upstream_that_is_only_relayed(
    serve, upstream, new_upstream
):
    relayed, last = await new_upstream(), await new_upstream()
    upstream.script, last.script = [0.3, event({"error": {"message": "busy", "code": 503}})], stream("last")
    upstreams = {"a": upstream.url, "b": {"url": relayed.url, "translate": "never"}, "c": last.url}
    client = await serve(upstreams=upstreams, routes=[{"upstream": [*upstreams]}], timeouts={"headers": 0.05})
    text = await (await client.post("/v1/messages", json=STREAM)).text()
    assert "event: ping" in text and '"last"' in text and not relayed.bodies


async def test_names_that_no_upstream_lists_cannot_flood_the_log(serve, upstream, new_upstream, monkeypatch, capsys):
    monkeypatch.setattr(upstreams_module, "MOST_UNLISTED_NAMES", 2)
    client = await serve(upstreams={"a": upstream.url, "b": (await new_upstream()).url})
    for name in ("one", "one", "two", "three"):
        assert (await chat(client, STREAM | {"model": name})).content == "Hi"
    assert capsys.readouterr().out.count("no upstream lists this model") == 2
