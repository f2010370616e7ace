"""1,000 open streams on all client APIs, through the real command, while all that can go wrong does."""

import asyncio
import platform
import re
import signal
import subprocess
import sys

import aiohttp
import psutil
import pytest

from tests.apis.reading import QUESTIONS, RESPONSES, TOOLS, essence
from tests.server.numbered_upstream import RUNAWAY, words
from tests.support import HI, environment, free_port, sizes, until, wait_for_port

resource = pytest.importorskip("resource")
pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc is asked to return memory"),
]


class Backend:
    def __init__(self):
        self.port = free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self.start()

    def start(self):
        arguments = [sys.executable, "-m", "tests.server.numbered_upstream", str(self.port)]
        self.process = subprocess.Popen(arguments, env=environment(), stderr=subprocess.DEVNULL)
        wait_for_port(self.port, self.process)

    def kill(self):
        self.process.kill()
        self.process.wait()


@pytest.fixture
def backends():
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, 4096), hard))
    both = {"good": Backend(), "doomed": Backend()}
    yield both
    for backend in both.values():
        backend.kill()


def fate(number):
    return {0: "leaves", 1: "doomed", 2: "doomed"}.get(number % 10, "stalls" if number % 100 == 3 else "good")


def path_of(number):
    return list(QUESTIONS)[number // 10 % len(QUESTIONS)]


def needs_mending(number):
    return number % 3 == 0


def runs_away(number):
    return number % 7 == 0


def has_tools(number):
    return number % 11 < 3


async def open_stream(client, wave, number):
    model, path, name = "doomed" if fate(number) == "doomed" else "good", path_of(number), f"{wave}-{number}"
    fields = {"model": model, "stream": True, "name": name, "wave": wave, "flood": fate(number) == "stalls"}
    fields |= {"runs_away": runs_away(number), "thinking_budget_tokens": 100, "thinking": {"type": "adaptive"}}
    fields |= {"tools": TOOLS[path]} if has_tools(number) else {}
    turns = HI["messages"] * (2 if needs_mending(number) else 1)
    fields |= {"input": turns, "store": False} if path == RESPONSES else {"messages": turns}
    response, beginning = await client.post(path, json=fields), b""
    while words(name)[1].encode() not in beginning:
        beginning += await response.content.readline() or pytest.fail(f"it ended early: {beginning}")
    return response, beginning


async def judge(wave, number, response, beginning):
    if fate(number) not in ("good", "doomed"):
        return
    name, data = f"{wave}-{number}", beginning + await response.content.read()
    reasoning, answer, calls, error = essence(path_of(number), data)
    assert reasoning == "".join(words(f"{name}r")) + RUNAWAY * runs_away(number)
    if fate(number) == "good":
        assert (answer, error) == ("".join(words(name)), None)
        assert calls == [["read", {"path": name}]] * has_tools(number)
    else:
        assert "".join(words(name)[:2]).startswith(answer)
        if runs_away(number):  # what broke off was a retry, which is never an error
            assert error is None and re.search(rb'reason": ?"(length|max_tokens|max_output_tokens)"', data)
        else:
            assert "broke off" in error


@sizes("count", 100, 1000)
async def test_every_reply_is_exact_or_a_clear_error_and_nothing_leaks(command, backends, count):
    config = {
        "upstreams": {  # with just enough slots, so that one which leaked would refuse a request
            name: {"url": backends[name].url, "max_concurrent": count * tenths // 10, "max_queue": 0}
            for name, tenths in (("good", 8), ("doomed", 2))
        },
        "routes": [{"match": {"model": name}, "upstream": name} for name in backends],
        "timeouts": {"shutdown": 120, "connect": 120},
    }
    proxy = command(config=config, env={"PYTHONMALLOC": "malloc"})  # as in the image; see docs/deployment.md
    process = psutil.Process(proxy.process.pid)

    async def reload(rules):
        reloads = len(proxy.log("config reloaded"))
        proxy.write(config | {"defaults": rules})
        await until(lambda: len(proxy.log("config reloaded")) > reloads)

    async def wave(number, *, last=False):
        async with aiohttp.ClientSession(proxy.url, connector=aiohttp.TCPConnector(limit=0)) as client:
            streams = await asyncio.gather(*(open_stream(client, number, n) for n in range(count)))
            assert process.num_fds() > 2 * count
            print(f"MiB with all streams open: {process.memory_info().rss >> 20}")
            await reload({"stop": "."})  # which would cut every answer short
            proxy.process.send_signal(signal.SIGTERM if last else signal.SIGHUP)
            for n in range(count):
                if fate(n) == "leaves":
                    streams[n][0].close()
            backends["doomed"].kill()
            async with aiohttp.ClientSession() as other:
                await other.get(f"{backends['good'].url}/go?wave={number}")
            await asyncio.gather(*(judge(number, n, *one) for n, one in enumerate(streams)))
            if last:  # the stalled clients are still there, and a second signal ends the wait for them
                proxy.process.send_signal(signal.SIGTERM)
                assert await asyncio.to_thread(proxy.process.wait, 60) == 0
                return
        await reload({})
        backends["doomed"].start()

    sockets, memory = process.num_fds(), process.memory_info().rss
    for number in range(2):
        await wave(number)
        await until(lambda: process.num_fds() <= sockets, 60)  # idle upstream connections are kept for a while
        await until(lambda: process.memory_info().rss < memory + 20 * 2**20)  # a wave takes some 65 MiB
        print(f"MiB at the start: {memory >> 20}; now: {process.memory_info().rss >> 20}")
    await wave(2, last=True)
    assert len(proxy.log("request")) == 3 * count and not proxy.log("fault")
    assert sum(bool(line["mends"]) for line in proxy.log("request")) == 3 * sum(map(needs_mending, range(count)))
    assert sum(bool(line["thought_cut"]) for line in proxy.log("request")) == 3 * sum(map(runs_away, range(count)))
    assert all(line.startswith("{") for line in proxy.output.read_text().splitlines())
