import asyncio
import gzip
import os

import aiohttp
import pytest
from aiohttp import web
from yarl import URL

from tests.support import CHAT, HI, chunk, raw, until


async def test_the_upstream_sees_the_same_request(serve, upstream):
    target = "/a%2Fb//c%7e?x=%2f+y&x=%zz&z"
    headers = "X-A: 1\r\nX-A: 2\r\nConnection: close, X-Hop\r\nX-Hop: 1\r\nTE: trailers\r\nContent-Length: 2"
    await raw((await serve()).port, f"PUT /p/copilot{target} HTTP/1.1\r\nHost: localhost\r\n{headers}\r\n\r\nhi")
    (sent,) = upstream.requests
    assert (sent.method, sent.target, sent.body) == ("PUT", target, b"hi")
    host = upstream.url.removeprefix("http://")
    assert sorted(sent.headers.items()) == [("Content-Length", "2"), ("Host", host), ("X-A", "1"), ("X-A", "2")]


async def test_the_client_sees_the_same_response(serve, upstream):
    packed = gzip.compress(b"page")

    async def page(request):
        headers = [("Location", "/b"), ("Set-Cookie", "a=1"), ("Set-Cookie", "b=2"), ("Content-Encoding", "gzip")]
        return web.Response(status=302, body=packed, headers=[*headers, ("Keep-Alive", "timeout=5")])

    upstream.pages["/a"] = page
    client = await serve(upstreams={"u": upstream.url.replace("127.0.0.1", "localhost")})  # jars ignore addresses
    for _ in range(2):
        response = await client.get("/a", allow_redirects=False, auto_decompress=False)
        assert (response.status, await response.read(), response.content_length) == (302, packed, len(packed))
        assert response.headers.getall("Set-Cookie") == ["a=1", "b=2"] and "Keep-Alive" not in response.headers
        client.session.cookie_jar.clear()
    assert [(sent.target, sent.headers.get("Cookie")) for sent in upstream.requests] == [("/a", None)] * 2


@pytest.mark.parametrize(("method", "status"), [("HEAD", 200), ("GET", 204), ("GET", 304)])
async def test_responses_without_a_body(serve, upstream, method, status):
    async def page(request):
        return web.Response(status=status, text="four" if status == 200 else None, headers={"ETag": '"1"'})

    upstream.pages["/a"] = page
    client = await serve()
    for _ in range(2):
        response = await client.request(method, "/a")
        assert (response.status, response.headers["ETag"], await response.read()) == (status, '"1"', b"")
        assert response.content_length == (4 if status == 200 else None)


@pytest.mark.parametrize("path", ["/a", CHAT])
async def test_a_header_that_is_not_utf8_fails_no_request(serve, upstream, path):
    async def page(request):
        request.transport.write(b'HTTP/1.1 200 OK\r\nX-Name: caf\xe9\r\nContent-Length: 16\r\n\r\n{"choices":[{}]}')
        await asyncio.Event().wait()

    upstream.pages[path] = page
    head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nX-Name: caf\xe9\r\nConnection: close\r\nContent-Length: 2"
    answer = await raw((await serve(defaults={"ask_again": 0})).port, f"{head}\r\n\r\n{{}}")
    assert answer.startswith(b"HTTP/1.1 200") and b"X-Name: caf" in answer
    assert upstream.requests[-1].headers["X-Name"].startswith("caf")


@pytest.mark.parametrize("chunked", [pytest.param(None, id="with a length"), pytest.param(True, id="chunked")])
async def test_uploads(serve, upstream, chunked):
    upstream.pages["/v1/audio/transcriptions"] = {"text": "ok"}
    data = os.urandom(900_000)
    response = await (await serve()).post("/v1/audio/transcriptions", data=data, chunked=chunked)
    assert await response.json() == {"text": "ok"} and upstream.requests[0].body == data


@pytest.mark.parametrize("path", ["/v1/messages", "/v1/responses"])
async def test_other_streams_pass_unchanged_unbuffered_and_may_be_quiet(serve, upstream, path):
    rest = asyncio.Event()
    upstream.script = [chunk("<think>a"), rest, 0.6, b"end"]
    response = await (
        await serve(timeouts={"idle": 0.5}, upstreams={"u": {"url": upstream.url, "translate": "never"}})
    ).post(path, json=HI | {"stop": ""})
    assert await response.content.readuntil(b"\n\n") == chunk("<think>a")
    rest.set()
    assert await response.content.read() == b"end" and upstream.bodies == [HI | {"stop": ""}]


async def test_a_cut_response_stays_cut(serve, upstream):
    upstream.script = [b"a", 0.05, "cut"]
    response = await (await serve()).post("/v1/other", json=HI)
    with pytest.raises(aiohttp.ClientPayloadError):
        await response.read()


@pytest.fixture
def closes(upstream):
    """Serves an echo at /ws, and lists the codes with which its sockets closed."""
    codes = []

    async def echo(request):
        socket = web.WebSocketResponse(protocols=["b"], max_msg_size=0)
        await socket.prepare(request)
        try:
            async for message in socket:
                if message.data == "bye":
                    await socket.close(code=4001, message=b"done")
                else:
                    await socket.send_frame(message.data if message.type == 2 else message.data.encode(), message.type)
        finally:
            codes.append(socket.close_code)
        return socket

    upstream.pages["/ws"] = echo
    return codes


async def test_websockets(serve, upstream, closes):
    client, large = await serve(), os.urandom(5 * 2**20)
    socket = await client.ws_connect(URL("/ws?a=%2f", encoded=True), protocols=["a", "b"], max_msg_size=0)
    await socket.send_str("<think>é")
    await socket.send_bytes(large)
    assert (socket.protocol, await socket.receive_str(), await socket.receive_bytes()) == ("b", "<think>é", large)
    await socket.send_str("bye")
    assert tuple(await socket.receive())[1:] == (4001, "done")
    await (await client.ws_connect("/ws")).close(code=4002)
    await until(lambda: 4002 in closes)
    await until(lambda: not client.proxy.open_requests)


async def test_a_refused_websocket_keeps_its_status(serve):
    with pytest.raises(aiohttp.WSServerHandshakeError) as raised:
        await (await serve()).ws_connect("/none")
    assert raised.value.status == 404


@pytest.mark.parametrize("path", [CHAT, "/v1/other"])
async def test_a_client_that_waits_for_100_continue(serve, upstream, path):
    response = await asyncio.wait_for((await serve()).post(path, json=HI, expect100=True), 10)
    assert response.status == 200 and upstream.bodies == [HI]


@pytest.mark.parametrize("line", ["OPTIONS *", "CONNECT localhost:1"])
async def test_a_request_without_a_path_goes_nowhere(serve, upstream, line):
    reader, writer = await asyncio.open_connection("127.0.0.1", (await serve()).port)
    writer.write(f"{line} HTTP/1.1\r\nHost: localhost\r\n\r\n".encode())
    assert b" 404 " in await reader.readline() and not upstream.requests
    writer.close()
