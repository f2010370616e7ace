"""A relayed body that is compressed: it is unpacked and masked if the upstream has a key."""

import asyncio
import gzip
import tracemalloc
import zlib

import aiohttp
import pytest
from aiohttp import web

from tests.support import HI

KEY = "sk-a-long-SECRET"
TEXT = f"started with --api-key {KEY}.".encode()
MASKED = TEXT.replace(KEY.encode(), b"*" * len(KEY))


@pytest.fixture
async def client(serve, upstream):
    return await serve(upstreams={"u": {"url": upstream.url, "api_key": KEY}})


def answering(body, coding="gzip", status=200):
    async def answer(request):
        return web.Response(status=status, body=body, headers={"Content-Encoding": coding})

    return answer


@pytest.mark.parametrize("status", [200, 302, 401, 500])
@pytest.mark.parametrize(
    ("coding", "packed"),
    [
        pytest.param("gzip", gzip.compress(TEXT), id="gzip"),
        pytest.param("X-Gzip, identity", gzip.compress(TEXT), id="gzip by another name"),
        pytest.param("gzip", gzip.compress(TEXT[:30]) + gzip.compress(TEXT[30:]), id="two members of gzip"),
        pytest.param("deflate", zlib.compress(TEXT), id="deflate"),
        pytest.param("deflate", zlib.compress(TEXT, wbits=-15), id="deflate without its header"),
    ],
)
async def test_the_key_is_masked_though_the_upstream_packs_unasked(client, upstream, status, coding, packed):
    upstream.pages["/a"] = answering(packed, coding, status)
    response = await client.get("/a", headers={"Accept-Encoding": "identity"}, auto_decompress=False)
    assert (response.status, await response.read()) == (status, MASKED)
    assert "Content-Encoding" not in response.headers


@pytest.mark.parametrize(
    ("coding", "status", "relayed_status"),
    [
        pytest.param("br", 200, 502, id="brotli"),
        pytest.param("zstd", 200, 502, id="zstd"),
        pytest.param("gzip, gzip", 200, 502, id="packed twice"),
        pytest.param("gzip", 206, 502, id="a range of packed bytes"),
        pytest.param("gzip, gzip", 429, 429, id="an error keeps its status"),
    ],
)
async def test_a_body_that_cannot_be_checked_is_withheld(client, upstream, coding, status, relayed_status):
    upstream.pages["/a"] = answering(gzip.compress(gzip.compress(TEXT)), coding, status)
    response = await client.get("/a", auto_decompress=False)
    assert response.status == relayed_status
    assert b"cannot check for its key" in await response.read()


async def test_a_transfer_coding_is_unpacked_too(client, upstream):
    async def answer(request):
        packed = gzip.compress(TEXT)
        head = b"HTTP/1.1 200 OK\r\nTransfer-Encoding: gzip, chunked\r\n\r\n"
        request.transport.write(head + b"%x\r\n%b\r\n0\r\n\r\n" % (len(packed), packed))
        request.transport.close()
        return web.Response()

    upstream.pages["/a"] = answer
    assert await (await client.get("/a")).read() == MASKED


async def test_a_packed_error_is_read_before_another_upstream_is_tried(serve, upstream):
    upstream.pages["/v1/other"] = answering(gzip.compress(TEXT), status=503)
    upstreams = {"a": {"url": upstream.url, "api_key": KEY}, "b": "http://127.0.0.1:1"}
    client = await serve(upstreams=upstreams, routes=[{"upstream": ["a", "b"]}], inspector=True)
    shown = await (await client.post("/v1/other", json=HI)).read()
    shown += await (await client.get("/_proxy/inspect/requests")).read()
    assert MASKED in shown


@pytest.mark.parametrize(
    ("headers", "asked"),
    [
        pytest.param({"Accept-Encoding": "gzip, br, zstd"}, "gzip", id="a browser, as llama-server's page needs gzip"),
        pytest.param({"Accept-Encoding": "br"}, "identity", id="a client without gzip"),
        pytest.param({"Accept-Encoding": "gzip", "Range": "bytes=5-"}, "identity", id="a range"),
    ],
)
async def test_the_upstream_is_asked_only_for_what_can_be_unpacked(client, upstream, headers, asked):
    await client.get("/a", headers=headers)
    assert upstream.requests[-1].headers["Accept-Encoding"] == asked


@pytest.mark.parametrize(("method", "status"), [("HEAD", 200), ("GET", 304)], ids=["HEAD", "not modified"])
async def test_an_answer_without_a_body_has_nothing_to_withhold(client, upstream, method, status):
    upstream.pages["/a"] = answering(b"unsent", "br", status)
    assert (await client.request(method, "/a", auto_decompress=False)).status == status


async def test_a_packed_stream_is_not_held_back(client, upstream):
    first_part_arrived = asyncio.Event()

    async def answer(request):
        response = web.StreamResponse(headers={"Content-Encoding": "gzip"})
        await response.prepare(request)
        packer = zlib.compressobj(wbits=31)
        await response.write(packer.compress(TEXT[:30]) + packer.flush(zlib.Z_SYNC_FLUSH))
        await first_part_arrived.wait()
        await response.write(packer.compress(TEXT[30:]) + packer.flush())
        return response

    upstream.pages["/a"] = answer
    response = await client.get("/a")
    first_part = await asyncio.wait_for(response.content.readuntil(b"--api-key "), 10)
    first_part_arrived.set()
    assert first_part + await response.read() == MASKED


@pytest.mark.parametrize("packed", [gzip.compress(TEXT)[:-9], b"\x1f\x8b" + TEXT], ids=["cut off", "not gzip"])
async def test_a_damaged_body_cannot_be_taken_for_whole(client, upstream, packed):
    upstream.pages["/a"] = answering(packed)
    with pytest.raises(aiohttp.ClientPayloadError):
        await (await client.get("/a", auto_decompress=False)).read()


async def test_a_body_that_unpacks_to_much_takes_little_memory(client, upstream):
    size = 2**26
    upstream.pages["/a"] = answering(gzip.compress(bytes(size) + TEXT))
    received = 0
    ending = b""
    tracemalloc.start()
    try:
        response = await client.get("/a")
        await asyncio.sleep(0.5)  # a client that is behind
        async for data in response.content.iter_any():
            received += len(data)
            ending = (ending + data)[-len(TEXT) :]
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert (received, ending) == (size + len(TEXT), MASKED)
    assert peak < size / 8
