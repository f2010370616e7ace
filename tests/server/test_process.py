"""What shows only in the real command: cancellation, memory, reloading and shutting down."""

import asyncio
import gzip
import json
import signal
import socket
import sys
import zlib

import aiohttp
import psutil
import pytest

from tests.launching import Terminal
from tests.support import (
    CHAT,
    DONE,
    HI,
    STREAM,
    chat,
    chunk,
    environment,
    free_port,
    read,
    stream,
    until,
    wait_for_port,
)

pytestmark = pytest.mark.slow  # they wait for real processes and signals

posix = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX: signals, file modes or sh")
linux = pytest.mark.skipif(sys.platform != "linux", reason="needs prlimit")


@pytest.mark.parametrize("path", [CHAT, "/api/chat", "/v1/messages", "/v1/other"])
@pytest.mark.parametrize("body", [HI | {"stream": False}, STREAM], ids=["whole", "streamed"])
async def test_a_client_that_leaves_cancels_the_upstream_request(command, upstream, path, body):
    proxy = command("--upstream", upstream.url)
    async with aiohttp.ClientSession(proxy.url) as client:
        for before in ([], [chunk("a")]):
            upstream.script = [*before, asyncio.Event()]
            task = asyncio.create_task(chat(client, body, path))
            await until(lambda: upstream.open == 1)
            await asyncio.sleep(0.1)
            task.cancel()
            await until(lambda: upstream.open == 0)
    await until(lambda: [line["status"] for line in proxy.log("request")] == [499, 499])


@pytest.mark.parametrize("path", [CHAT, "/v1/messages", "/v1/other"])
async def test_a_slow_client_slows_the_read(command, upstream, path):
    proxy = command("--upstream", upstream.url)
    upstream.script = [chunk("x" * 1000) * 100] * 2000 + [DONE]  # 200 MB
    memory = psutil.Process(proxy.process.pid).memory_info
    before = memory().rss
    async with aiohttp.ClientSession(proxy.url) as client, client.post(path, json=STREAM) as response:
        await asyncio.sleep(2)
        assert upstream.open == 1 and memory().rss - before < 20 * 2**20
        assert sum([data.count(b"xxxxxxxxxx") async for data in response.content.iter_any()]) > 19_900_000


@linux
async def test_refusals_under_a_memory_cap(command, upstream):
    async def endless():
        for _ in range(2000):
            yield b" " * 2**20

    proxy = command("--upstream", upstream.url)
    process = psutil.Process(proxy.process.pid)
    process.rlimit(psutil.RLIMIT_AS, (process.memory_info().vms + 300 * 2**20,) * 2)
    packer = zlib.compressobj(wbits=31)
    bomb = b"".join(packer.compress(b" " * 2**20) for _ in range(500)) + packer.flush()
    refusals = [
        (413, CHAT, {"data": endless()}),
        (413, "/v1/files", {"data": endless()}),
        (413, CHAT, {"data": endless(), "headers": {"Content-Length": str(2000 * 2**20)}}),
        (413, CHAT, {"data": bomb, "headers": {"Content-Encoding": "gzip"}}),
        (400, CHAT, {"data": gzip.compress(b'{"a":' + b"[" * 60_000_000), "headers": {"Content-Encoding": "gzip"}}),
        (400, CHAT, {"data": b'{"stop":[' + b'"ab",' * 12_000_000 + b'"a"]}'}),
    ]
    for status, path, options in refusals:
        async with aiohttp.ClientSession(proxy.url) as client, client.post(path, **options) as response:
            assert response.status == status, (path, await response.text())
    async with aiohttp.ClientSession(proxy.url) as client:
        assert (await chat(client)).content == "Hi"


async def test_reloading(command, upstream, tmp_path):
    def rules(start):
        return {"upstreams": {"u": upstream.url}, "defaults": {"start_strings": start}}

    async def answer_after(event, count):
        await until(lambda: len(proxy.log(event)) == count)
        return (await chat(client)).content

    proxy, rest = command(config=rules("a")), asyncio.Event()
    async with aiohttp.ClientSession(proxy.url) as client:
        upstream.script = [chunk("-"), rest, *stream("abcd")]
        running = await client.post(CHAT, json=STREAM)
        upstream.script = stream("abcd")
        proxy.write(rules("b"))
        assert await answer_after("config reloaded", 1) == "cd"
        (tmp_path / "new").write_text(json.dumps(rules("c")))
        (tmp_path / "new").replace(proxy.file)
        assert await answer_after("config reloaded", 2) == "d"
        proxy.write("defaults: {stopp: x}")
        assert await answer_after("the config was not reloaded", 1) == "d"
        assert "did you mean `stop`" in proxy.log("the config was not")[0]["problems"][0]
        rest.set()
        assert read(await running.read()).content == "bcd"


@posix
async def test_sighup_reloads(command):
    proxy = command(config={})
    proxy.process.send_signal(signal.SIGHUP)
    await until(lambda: proxy.log("config reloaded"))
    assert proxy.process.poll() is None


@posix
async def test_sigterm_lets_streams_finish_up_to_the_deadline(command, upstream):
    proxy = command(config={"upstreams": {"u": upstream.url}, "timeouts": {"shutdown": 4}})
    rest = asyncio.Event()
    async with aiohttp.ClientSession(proxy.url) as client:
        responses = []
        for wait in (rest, asyncio.Event()):
            upstream.script = [chunk("a"), wait, chunk("b"), DONE]
            responses.append(await client.post(CHAT, json=STREAM))
        proxy.process.terminate()
        await until(lambda: proxy.log("shutting down"))
        with pytest.raises(ConnectionRefusedError):
            socket.create_connection(("127.0.0.1", proxy.port))
        rest.set()
        finished, late = [read(await response.read()) for response in responses]
    assert (finished.content, finished.finish) == ("ab", "stop")
    assert (late.content, late.finish) == ("a", "error") and "shut down" in late.error
    assert await asyncio.to_thread(proxy.process.wait, 20) == 0


@linux
@pytest.mark.parametrize("prefix", [pytest.param([], id="in a terminal"), pytest.param(["nohup"], id="under nohup")])
async def test_closing_its_terminal_ends_it_but_sighup_does_not(prefix, tmp_path):
    command = [*prefix, sys.executable, "-m", "proxy", "--port", port := free_port(), "--upstream", "127.0.0.1:1"]
    with Terminal(command, env=environment(), cwd=tmp_path) as terminal:
        wait_for_port(port, terminal.process)
        if not prefix:
            terminal.process.send_signal(signal.SIGHUP)
            await terminal.shows("config reloaded")
        terminal.close()
        await asyncio.sleep(2) if prefix else await terminal.status()
        assert terminal.process.poll() == (None if prefix else 0)
