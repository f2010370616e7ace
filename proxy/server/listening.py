"""Opens the port that clients connect to, and says at which address they find it."""

import contextlib
import errno
import os
import socket
import sys
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any

from aiohttp import web

from proxy.config.load import ConfigError
from proxy.config.schema import Listen

Handler = Callable[[web.BaseRequest], Awaitable[web.StreamResponse]]
_BACKLOG = 2048
SERVER_OPTIONS: dict[str, Any] = {
    "handler_cancellation": True,  # aiohttp by default lets a handler run on after its client has left
    "auto_decompress": False,  # an unpacked body would be relayed under its old Content-Encoding
    "access_log": None,
}


def client_address(listen: Listen, port: int | None = None) -> str:
    """Returns the URL at which a client on this machine reaches the proxy. For `0.0.0.0` or `::`, that is loopback."""
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(listen.host, listen.host)
    if ":" in host:
        host = f"[{host}]"
    return f"http://{host}:{port or listen.port}"


@contextlib.asynccontextmanager
async def listening(handle: Handler, listen: Listen) -> AsyncIterator[tuple[web.BaseSite, int]]:
    """Serves requests with `handle` inside a `with` block, and gives the site and its port.

    It raises ConfigError, with advice, if the address cannot be bound.
    """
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
    """Returns in plain words why an address could not be bound.

    `os.strerror` knows neither Windows' numbers for sockets, nor any system's for a lookup.
    """
    number = getattr(error, "errno", None)
    if isinstance(error, socket.gaierror) or number in (None, errno.EADDRNOTAVAIL, errno.EAFNOSUPPORT):
        return "there is no such address here"
    return "the address is already in use" if number == errno.EADDRINUSE else os.strerror(number or 0)


def _site(runner: web.BaseRunner, listen: Listen) -> web.BaseSite:
    """Makes the site for an address. On `::` it takes IPv4 too, where the system can."""
    if listen.host == "::" and socket.has_dualstack_ipv6():  # asyncio would shut IPv4 out
        both = socket.create_server(("::", listen.port), family=socket.AF_INET6, dualstack_ipv6=True)
        return web.SockSite(runner, both, backlog=_BACKLOG)
    return web.TCPSite(runner, listen.host, listen.port, backlog=_BACKLOG)


def allow_many_sockets() -> None:
    """Raises the limit on open files as far as it may. A stream takes two, and the usual soft limit is 1,024."""
    if sys.platform != "win32":
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        wanted = 10240 if hard == resource.RLIM_INFINITY else hard  # the most that macOS grants
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))
