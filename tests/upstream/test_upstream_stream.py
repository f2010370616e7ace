"""A chunked body is the same in any cutting, whichever reads skip aiohttp's parser."""

import asyncio
import random

import aiohttp
import pytest

from proxy.upstream.upstream_stream import UpstreamStream
from tests.support import CHAT, STREAM, cut_at

# Some hold what looks like a whole chunk, so that a read which starts inside them looks like one too.
PAYLOADS = [b"a", b"token", b"x" * 26, b"3\r\nabc\r\n", b"\r\n", b"1\r\n1\r\n1\r\n1\r\n"]


def framed(payload):
    return b"%x\r\n%b\r\n" % (len(payload), payload)


async def received(reads):
    async def answer(reader, writer):
        await reader.readuntil(b"\r\n\r\n")
        for data in [b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n", *reads]:
            writer.write(data)
            await asyncio.sleep(0.002)
        writer.close()

    taken = []
    async with await asyncio.start_server(answer, "127.0.0.1", 0) as server:
        url = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"
        async with aiohttp.request("GET", url) as response:
            body = UpstreamStream(response)
            while await body.deliver(lambda data: taken.append(data) or len(taken) % 5 > 0):
                await asyncio.sleep(0.003)  # a slow client
            return b"".join(taken), body.body_complete


@pytest.mark.parametrize("seed", range(12))
async def test_any_cutting(seed):
    chance = random.Random(seed)
    payloads, reads = chance.choices(PAYLOADS, k=20), []
    for chunk in map(framed, payloads):
        inside = [chunk.index(b"\n") + 1, len(chunk) - 2]
        reads += chance.choice([[chunk], [chunk], cut_at(chunk, inside), cut_at(chunk, [chance.randrange(len(chunk))])])
    assert await received([*reads, b"0\r\n\r\n"]) == (b"".join(payloads), True)


@pytest.mark.parametrize(
    "ending", [pytest.param(b"", id="no last chunk"), pytest.param(b"not a size\r\n", id="a malformed chunk")]
)
async def test_a_body_that_breaks_off_keeps_all_that_came(ending):
    assert await received([*[framed(b"a")] * 5, framed(b"b"), ending]) == (b"aaaaab", False)


async def test_a_read_is_handed_over_as_bytes_though_windows_gives_a_bytearray(upstream):
    upstream.script, taken = [b"a", asyncio.Event()], []
    async with aiohttp.request("POST", upstream.url + CHAT, json=STREAM) as response:
        body = UpstreamStream(response)
        await body.deliver(lambda _: False)
        delivery = body.deliver(lambda data: taken.append(data) or len(taken) < 2)
        for _ in range(2):  # the second skips aiohttp's parser
            body.data_received(bytearray(framed(b"b")))
        await delivery
    assert list(map(type, taken)) == [bytes, bytes]
