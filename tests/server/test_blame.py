"""An error names the side that is at fault, and nothing is cut silently."""

import asyncio
import contextlib
import json
import socket

import aiohttp
import psutil
import pytest
from aiohttp import web

from tests.apis.reading import QUESTIONS
from tests.server.test_process import linux, posix
from tests.support import CHAT, DONE, HI, STREAM, chat, chunk, raw, read, stream, until

pytestmark = pytest.mark.slow  # they wait for real time limits

CHUNKED = b"HTTP/1.1 %d OK\r\nTransfer-Encoding: chunked\r\n\r\n"
LARGE = [chunk("x" * 10_000)] * 1500


def framed(data):
    return b"%x\r\n%b\r\n" % (len(data), data)


def writing(*steps):
    """A page that writes bytes to the letter, and then stays connected unless a step is "close"."""

    async def page(request):
        for step in steps:
            request.transport.close() if step == "close" else request.transport.write(step)
            await asyncio.sleep(0.05)
        await asyncio.Event().wait()

    return page


def stalling(port, path, body, missing=0):
    data = json.dumps(body)
    client = socket.create_connection(("127.0.0.1", port))
    client.sendall(
        f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(data) + missing}\r\n\r\n{data}".encode()
    )
    return client


async def test_a_generation_that_dies_on_a_new_connection_is_not_sent_again(serve, upstream):
    async def and_close(request):
        return web.json_response({}, status=404, headers={"Connection": "close"})

    upstream.pages = dict.fromkeys(["/v1/models", "/props", "/api/ps", "/api/v1/models"], and_close)
    upstream.script, client = ["cut"], await serve(defaults={"think": False})  # so no probe leaves a connection open
    assert (await chat(client)).status == 502 and len(upstream.bodies) == 1


async def test_nor_is_one_that_ran_for_a_while_on_a_kept_connection(serve, upstream):
    client = await serve()
    await client.get("/v1/models")
    upstream.script = [1.2, "cut"]
    assert (await chat(client)).status == 502 and len(upstream.bodies) == 1


@pytest.mark.parametrize(
    ("path", "body", "missing"),
    [
        pytest.param(CHAT, STREAM, 0, id="reading a stream"),
        pytest.param(CHAT, HI, 0, id="reading a whole reply"),
        pytest.param("/v1/other", STREAM, 0, id="reading a relayed stream"),
        pytest.param("/v1/other", HI, 99_999, id="sending a relayed body"),
        pytest.param(CHAT, HI, 9, id="sending a chat"),
    ],
)
async def test_a_client_that_stalls_is_named_and_loses_its_slot(command, upstream, path, body, missing):
    proxy = command(config={"upstreams": {"u": {"url": upstream.url, "max_concurrent": 1}}, "timeouts": {"idle": 1}})
    upstream.script = [*LARGE, DONE]
    with stalling(proxy.port, path, body, missing):
        (line,) = await until(lambda: proxy.log("request"))
        assert line["error"].startswith("The client")
        upstream.script = stream("Hi")
        async with aiohttp.ClientSession(proxy.url) as client:
            assert (await chat(client)).content == "Hi"
        await until(lambda: len(proxy.log("request")) == 2)
        assert not proxy.log("Unhandled exception")


@linux
@pytest.mark.parametrize("host", ["127.0.0.1", "localhost"])
async def test_running_out_of_file_descriptors_is_the_proxys_own_fault(command, upstream, host):
    proxy = command("--upstream", upstream.url.replace("127.0.0.1", host))
    process = psutil.Process(proxy.process.pid)
    async with aiohttp.ClientSession(proxy.url) as client:
        await (await client.get("/_proxy/health")).read()
        process.rlimit(psutil.RLIMIT_NOFILE, (3, 3))
        got = await chat(client)
    assert got.status == 503 and "run out of file descriptors" in got.error


@pytest.mark.parametrize("path", [CHAT, "/v1/other"])
@pytest.mark.parametrize("ending", [[], [chunk({}, "stop"), DONE]], ids=["cut", "complete"])
async def test_a_slow_client_gets_all_that_came_before_the_upstream_closed(serve, upstream, path, ending):
    upstream.pages[path] = writing(CHUNKED % 200 + b"".join(map(framed, LARGE + ending)), "close")
    response, data = await (await serve()).post(path, json=STREAM), bytearray()
    with contextlib.suppress(aiohttp.ClientPayloadError):
        while part := await response.content.read(2**16):
            data += part
            await asyncio.sleep(0.002 if len(data) < 14_000_000 else 0)
    if path == CHAT:
        got = read(bytes(data))
        assert (len(got.content), got.finish) == (15_000_000, "stop" if ending else "error")
    else:
        assert len(data) > 14_000_000


@linux
async def test_a_slow_but_steady_client_is_not_taken_for_a_stalled_one(serve, upstream):
    upstream.script = [*LARGE, DONE]
    response, data = await (await serve(timeouts={"idle": 2})).post(CHAT, json=HI), b""
    for _ in range(50):
        data += await response.content.read(30_000)
        await asyncio.sleep(0.1)
    assert len(read(data + await response.content.read()).content) == 15_000_000


@posix
async def test_sigterm_waits_for_a_whole_reply_that_is_being_written(command, upstream):
    upstream.script = [*LARGE, DONE]
    proxy = command("--upstream", upstream.url)
    async with aiohttp.ClientSession(proxy.url) as client, client.post(CHAT, json=HI) as response:
        proxy.process.terminate()
        await asyncio.sleep(3)
        assert len(read(await response.read()).content) == 15_000_000
    assert await asyncio.to_thread(proxy.process.wait, 20) == 0


@pytest.mark.parametrize("status", [200, 500])
@pytest.mark.parametrize("together", [pytest.param(True, id="in one write"), pytest.param(False, id="in two writes")])
@pytest.mark.parametrize("path", [CHAT, "/api/embed"])
async def test_bad_chunk_framing_is_an_error_at_once(serve, upstream, path, together, status):
    steps = [CHUNKED % status + framed(chunk("a")), b"not a size\r\n"]
    upstream.pages[CHAT] = upstream.pages["/v1/embeddings"] = writing(*[b"".join(steps)] if together else steps)
    response = await (await serve(timeouts={"idle": 5})).post(path, json=HI | {"input": "a"})
    assert response.status in (500, 502) and "silent" not in await response.text()


@pytest.mark.parametrize("path", [CHAT, "/v1/other"])
async def test_an_http_1_0_stream_ends_despite_keep_alive(serve, path):
    request = f'POST {path} HTTP/1.0\r\nConnection: keep-alive\r\nContent-Length: 15\r\n\r\n{{"stream":true}}'
    assert (await asyncio.wait_for(raw((await serve()).port, request), 10)).endswith(DONE)


@pytest.mark.parametrize(
    "result",
    [
        pytest.param({"tokens_predicted": 3}, id="a count"),
        pytest.param({"tokens": [1]}, id="the tokens"),
        pytest.param({"content": "a"}, id="the content"),
        pytest.param({}, id="no known field"),
    ],
)
@pytest.mark.parametrize("count", [pytest.param(1, id="one completion"), pytest.param(2, id="two completions")])
async def test_a_completion_has_just_the_fields_that_were_selected(serve, upstream, result, count):
    expected = [result] * count if count > 1 else result
    upstream.script = web.json_response(expected)
    body = {"prompt": "a", "n_cmpl": count, "response_fields": list(result) or ["unknown"]}
    assert await (await (await serve()).post("/completion", json=body)).json() == expected


@pytest.mark.parametrize("number", ["NaN", "-Infinity", "1e999"])
async def test_a_number_that_json_lacks_is_refused_and_not_changed(serve, upstream, number):
    data = f'{{"think": false, "chat_template_kwargs": {{"a": {number}}}}}'
    response = await (await serve()).post(CHAT, data=data)
    assert response.status == 400 and "number" in await response.text() and not upstream.requests


@pytest.mark.parametrize("path", QUESTIONS)
async def test_pings_are_not_taken_for_a_stalled_clients_progress(command, upstream, path):
    timeouts = {"idle": 1, "keepalive": 0.1}
    proxy = command(config={"upstreams": {"u": {"url": upstream.url, "translate": "always"}}, "timeouts": timeouts})
    upstream.script = [*LARGE, DONE]
    with stalling(proxy.port, path, QUESTIONS[path] | {"stream": True}):
        (line,) = await until(lambda: proxy.log("request"), 10)
    assert line["error"].startswith("The client stopped reading")


async def test_a_websocket_that_is_never_answered_times_out(serve, upstream):
    upstream.pages["/socket"] = writing()
    with pytest.raises(aiohttp.WSServerHandshakeError, match="502"):
        await asyncio.wait_for((await serve(timeouts={"connect": 0.1})).ws_connect("/socket"), 5)
