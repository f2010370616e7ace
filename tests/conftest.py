import contextlib
import ctypes
import os
import socket
import struct
import sys

import pytest
from aiohttp import web
from hypothesis import HealthCheck, settings
from msgspec.structs import replace

from proxy.observe.log import log
from proxy.server.app import Proxy
from proxy.server.listening import SERVER_OPTIONS
from proxy.wire.servers import SERVERS
from tests.support import Command, Upstream, config_of

settings.register_profile(
    "quick", derandomize=True, database=None, deadline=None, max_examples=100, suppress_health_check=list(HealthCheck)
)
settings.register_profile("full", settings.get_profile("quick"), max_examples=400)
settings.register_profile("long", settings.get_profile("quick"), derandomize=False, max_examples=20_000)
settings.load_profile("quick")
log.put = print  # at once, so that pytest captures it with its test


def pytest_configure():
    """As root on Linux, move into a network of our own, so that no client under test can reach anything else."""
    new_network, set_flags, up = 0x40000000, 0x8914, 1  # CLONE_NEWNET, SIOCSIFFLAGS, IFF_UP
    if sys.platform == "linux" and os.geteuid() == 0 and ctypes.CDLL(None).unshare(new_network) == 0:
        import fcntl

        with socket.socket() as any_socket:
            fcntl.ioctl(any_socket, set_flags, struct.pack("16sH22x", b"lo", up))


def pytest_itemcollected(item):
    if item.path.parent.name == "live":
        item.add_marker("slow")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    if report.skipped and os.environ.get("TESTS_MUST_RUN"):
        report.outcome, report.longrepr = "failed", f"skipped, but TESTS_MUST_RUN is set: {report.longrepr}"
    return report


@pytest.fixture
async def new_upstream():
    runners = []

    async def start(port=0):
        upstream = Upstream()
        app = web.Application(client_max_size=2**27)
        app.router.add_route("*", "/{path:.*}", upstream.handle)
        runners.append(web.AppRunner(app, shutdown_timeout=0.1, **SERVER_OPTIONS))
        await runners[-1].setup()
        site = web.TCPSite(runners[-1], "127.0.0.1", port)
        await site.start()
        upstream.url, upstream.stop = f"http://127.0.0.1:{site.port}", runners[-1].cleanup
        return upstream

    yield start
    for runner in runners:
        await runner.cleanup()


@pytest.fixture
async def upstream(new_upstream):
    return await new_upstream()


@pytest.fixture
async def serve(aiohttp_raw_server, aiohttp_client, upstream):
    """A client of an in-process proxy. Keywords are config keys."""
    proxies = []

    async def start(**settings):
        proxies.append(proxy := Proxy(config_of({"upstreams": {"main": upstream.url}} | settings)))
        client = await aiohttp_client(await aiohttp_raw_server(proxy.handle, auto_decompress=False))
        client.proxy = proxy
        return client

    yield start
    for proxy in proxies:
        await proxy.aclose()


@pytest.fixture
def long_hang_up_delay(monkeypatch):
    """Stretches Ollama's `hang_up_delay` for an in-process proxy, so that a busy machine cannot use it up."""
    ollama = SERVERS["ollama"]
    monkeypatch.setitem(SERVERS, "ollama", replace(ollama, hang_up_delay=ollama.hang_up_delay * 100))


@pytest.fixture
def command(tmp_path):
    """Starts the real command."""
    with contextlib.ExitStack() as stack:
        yield lambda *flags, **options: stack.enter_context(Command(tmp_path, *flags, **options))
