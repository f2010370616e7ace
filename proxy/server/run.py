"""The life of the process: listening, reloading, and shutting down without cutting a reply."""

import asyncio
import contextlib
import errno
import logging
import os
import signal
import socket
import sys
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine
from typing import Any, TypeVar

from aiohttp import web

from proxy import __version__
from proxy.config.load import ConfigError, Source
from proxy.config.schema import Config, Listen
from proxy.observe.log import LibraryHandler, log
from proxy.server.access import is_loopback
from proxy.server.app import Proxy
from proxy.server.memory import trim_memory_when_idle, tune_allocator
from proxy.upstream.upstreams import Upstreams

T = TypeVar("T")
Handler = Callable[[web.BaseRequest], Awaitable[web.StreamResponse]]
_POLL_SECONDS = 0.4
_BACKLOG = 2048
SERVER_OPTIONS: dict[str, Any] = {
    "handler_cancellation": True,  # aiohttp by default lets a handler run on after its client has left
    "auto_decompress": False,  # an unpacked body would be relayed under its old Content-Encoding
    "access_log": None,
}


def run_loop(work: Coroutine[Any, Any, T]) -> T:
    try:
        from uvloop import new_event_loop
    except ImportError:
        return asyncio.run(work)
    with asyncio.Runner(loop_factory=new_event_loop) as runner:
        return runner.run(work)


def client_address(listen: Listen, port: int | None = None) -> str:
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(listen.host, listen.host)
    return f"http://{f'[{host}]' if ':' in host else host}:{port or listen.port}"


@contextlib.asynccontextmanager
async def listening(handle: Handler, listen: Listen) -> AsyncIterator[tuple[web.BaseSite, int]]:
    """Gives the site, and its port."""
    runner = web.ServerRunner(web.Server(handle, **SERVER_OPTIONS), shutdown_timeout=1)
    await runner.setup()
    try:
        try:
            site = _site(runner, listen)
            await site.start()
        except (OSError, UnicodeError) as error:
            problem = f"cannot listen on {listen.host} port {listen.port}: {_why_not_bound(error)}"
            raise ConfigError([f"{problem}. Choose another with --host or --port"]) from None
        yield site, runner.addresses[0][1]
    finally:
        await runner.cleanup()


def _why_not_bound(error: OSError | UnicodeError) -> str:
    """Words the error. `os.strerror` knows neither Windows' numbers for sockets, nor any system's for a lookup."""
    number = getattr(error, "errno", None)
    if isinstance(error, socket.gaierror) or number in (None, errno.EADDRNOTAVAIL, errno.EAFNOSUPPORT):
        return "there is no such address here"
    return "the address is already in use" if number == errno.EADDRINUSE else os.strerror(number or 0)


def _site(runner: web.BaseRunner, listen: Listen) -> web.BaseSite:
    if listen.host == "::" and socket.has_dualstack_ipv6():  # asyncio would shut IPv4 out
        both = socket.create_server(("::", listen.port), family=socket.AF_INET6, dualstack_ipv6=True)
        return web.SockSite(runner, both, backlog=_BACKLOG)
    return web.TCPSite(runner, listen.host, listen.port, backlog=_BACKLOG)


async def serve(source: Source, on_start: Callable[[str], None] | None = None) -> None:
    content = source.read()
    config = source.load(content)
    logging.basicConfig(handlers=[LibraryHandler()], level=logging.WARNING)
    tune_allocator()
    _allow_many_sockets()
    ends_with_terminal = _has_terminal() and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN  # as it is under nohup
    stop, reload = _on_signals("SIGINT", "SIGTERM", "SIGBREAK"), _on_signals("SIGHUP")
    proxy = Proxy(config)
    proxy.config_state.source = source
    async with contextlib.aclosing(proxy), listening(proxy.handle, config.listen) as (site, port):
        address = client_address(config.listen, port)
        upstreams = [upstream.url for upstream in config.servers.values()]
        urls = {"url": f"{address}/v1", "status_page": f"{address}/_proxy/", "upstreams": upstreams}
        log.info("listening; give clients this URL", **urls, version=__version__)
        _warn_of_risks(config, config.listen)
        if on_start:
            on_start(address)
        chores = [
            asyncio.create_task(_reload_on_change(source, content, proxy, reload)),
            asyncio.create_task(_warn_if_no_upstream_answers(config)),
            asyncio.create_task(trim_memory_when_idle(lambda: proxy.open_requests)),
        ]
        chores += [asyncio.create_task(_stop_once_the_terminal_closes(stop))] if ends_with_terminal else []
        await stop.wait()
        for chore in chores:
            chore.cancel()
        stop.clear()
        await site.stop()
        await _drain(proxy, hurry=stop)


def _on_signals(*names: str) -> asyncio.Event:
    """Through `signal.signal`, which unlike the loop's handlers works on Windows too."""
    event, loop = asyncio.Event(), asyncio.get_running_loop()
    for name in names:
        if hasattr(signal, name):
            signal.signal(getattr(signal, name), lambda *_: loop.is_closed() or loop.call_soon_threadsafe(event.set))
    return event


def _has_terminal() -> bool:
    try:
        os.close(os.open("/dev/tty", os.O_RDONLY | getattr(os, "O_NONBLOCK", 0)))
    except OSError:
        return False
    return True


async def _stop_once_the_terminal_closes(stop: asyncio.Event) -> None:
    """Its SIGHUP cannot be told from one that asks for a reload."""
    while _has_terminal():
        await asyncio.sleep(1)
    stop.set()


def _allow_many_sockets() -> None:
    """A stream takes two, and the usual soft limit is 1,024."""
    if sys.platform != "win32":
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        wanted = 10240 if hard == resource.RLIM_INFINITY else hard  # the most that macOS grants
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))


def _warn_of_risks(config: Config, listen: Listen) -> None:
    if not is_loopback(listen.published_on or listen.host) and not config.auth.api_keys:
        log.warning("listening beyond loopback with no keys: whoever can reach it can use it; set auth.api_keys")
    if config.record:
        event = "recording is on: prompts and replies are written to files"
        log.warning(event, folder=config.record, most_bytes=config.limits.recorded_bytes)


async def _warn_if_no_upstream_answers(config: Config) -> None:
    """On connections of its own, so that an upstream which starts a moment later is not remembered as down."""
    async with contextlib.aclosing(Upstreams()) as upstreams:
        listings = (await upstreams.catalog.listings(config)).values()
    if not any(listing.up for listing in listings):
        event = "no upstream answers yet; start the model server, or give its address with --upstream URL"
        log.warning(event, problems=[listing.failure.cause for listing in listings if listing.failure])


async def _reload_on_change(source: Source, loaded: bytes | None, proxy: Proxy, asked: asyncio.Event) -> None:
    """Compares the file's content, which works through bind mounts, renames and symlinks alike.

    A change counts once two looks agree, and an empty file never does: both are an editor at work.
    """
    listen, previous = proxy.router.config.listen, loaded
    while True:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_POLL_SECONDS if source.file else None):
                await asked.wait()
        try:
            content = source.read() if asked.is_set() or (source.file and source.file.is_file()) else None
        except ConfigError:
            content = None
        if asked.is_set() or (content == previous != loaded and content != b""):
            asked.clear()
            loaded = content
            _reload(source, content, proxy, listen)
        previous = content


def _reload(source: Source, content: bytes | None, proxy: Proxy, listen: Listen) -> None:
    try:
        config = source.load(content)
    except ConfigError as error:
        log.error("the config was not reloaded; the old rules stay", problems=error.problems)
        proxy.config_state.note_refusal(error.problems)
        return
    proxy.configure(config)
    proxy.config_state.note_reload(awaits_restart=config.listen != listen)
    log.info("config reloaded")
    _warn_of_risks(config, listen)
    if config.listen != listen:
        log.warning("`listen` has changed, which takes a restart")


async def _drain(proxy: Proxy, hurry: asyncio.Event) -> None:
    """Let replies finish. Those left at the deadline, or at a second signal, end in an error."""
    proxy.closing = True
    proxy.upstreams.pool.stop_reading_ahead()
    seconds, event = proxy.router.config.timeouts.shutdown, "shutting down; a second signal ends the wait"
    log.info(event, open_requests=len(proxy.open_requests), waits_up_to_s=seconds)
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            while proxy.open_requests and not hurry.is_set():
                await asyncio.sleep(0.05)
    proxy.upstreams.pool.end_all("The proxy shut down before the reply was complete")
