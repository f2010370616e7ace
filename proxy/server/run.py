"""The life of the process: it starts, serves until a signal comes, and shuts down without cutting a reply.

Its parts are in `listening.py`, `reloading.py` and `signals.py`.
"""

import asyncio
import contextlib
import logging
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

from proxy import __version__
from proxy.config.load import Source
from proxy.observe.log import LibraryHandler, log
from proxy.server.app import Proxy
from proxy.server.config_warnings import warn_if_no_upstream_answers, warn_of_risks
from proxy.server.listening import allow_many_sockets, client_address, listening
from proxy.server.memory import trim_memory_when_idle, tune_allocator
from proxy.server.reloading import reload_on_change
from proxy.server.signals import event_for_signals, should_end_with_terminal, stop_once_the_terminal_closes

T = TypeVar("T")


def run_loop(work: Coroutine[Any, Any, T]) -> T:
    """Runs a coroutine to its end, on uvloop if that is installed."""
    try:
        from uvloop import new_event_loop
    except ImportError:
        return asyncio.run(work)
    with asyncio.Runner(loop_factory=new_event_loop) as runner:
        return runner.run(work)


async def serve(source: Source, on_start: Callable[[str], None] | None = None) -> None:
    """Runs the proxy until it is told to stop. Raises ConfigError if it cannot start.

    `on_start` is called with the address for clients, once the proxy listens.
    """
    content = source.read()
    config = source.load(content)
    logging.basicConfig(handlers=[LibraryHandler()], level=logging.WARNING)
    tune_allocator()
    allow_many_sockets()
    ends_with_terminal = should_end_with_terminal()
    stop = event_for_signals("SIGINT", "SIGTERM", "SIGBREAK")
    reload = event_for_signals("SIGHUP")
    proxy = Proxy(config)
    proxy.config_state.source = source
    async with contextlib.aclosing(proxy), listening(proxy.handle, config.listen) as (site, port):
        address = client_address(config.listen, port)
        upstreams = [upstream.url for upstream in config.servers.values()]
        urls = {"url": f"{address}/v1", "status_page": f"{address}/_proxy/", "upstreams": upstreams}
        log.info("listening; give clients this URL", **urls, version=__version__)
        warn_of_risks(config, config.listen)
        if on_start:
            on_start(address)
        chores = [
            asyncio.create_task(reload_on_change(source, content, proxy, reload)),
            asyncio.create_task(warn_if_no_upstream_answers(config)),
            asyncio.create_task(trim_memory_when_idle(lambda: proxy.open_requests)),
        ]
        if ends_with_terminal:
            chores.append(asyncio.create_task(stop_once_the_terminal_closes(stop)))
        await stop.wait()
        for chore in chores:
            chore.cancel()
        stop.clear()  # so that a second signal can be told from the first
        await site.stop()
        await _drain(proxy, hurry=stop)


async def _drain(proxy: Proxy, hurry: asyncio.Event) -> None:
    """Lets open replies finish. Those left at the deadline, or at a second signal, end in an error."""
    proxy.closing = True
    proxy.upstreams.pool.stop_reading_ahead()
    seconds = proxy.router.config.timeouts.shutdown
    event = "shutting down; a second signal ends the wait"
    log.info(event, open_requests=len(proxy.open_requests), waits_up_to_s=seconds)
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            while proxy.open_requests and not hurry.is_set():
                await asyncio.sleep(0.05)
    proxy.upstreams.pool.end_all("The proxy shut down before the reply was complete")
