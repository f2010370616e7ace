"""Connections to upstreams. Each setting here overrides an aiohttp default that is wrong for a proxy."""

import asyncio
import errno
import socket
import time
from collections.abc import AsyncIterable, Awaitable, Callable, Mapping
from contextvars import ContextVar
from functools import cache
from typing import Any
from weakref import WeakSet

import aiohttp
from aiohttp.connector import Connection
from yarl import URL

from proxy.config.schema import Config, Upstream
from proxy.failure import Failure
from proxy.upstream.headers import ABOUT_THE_BODY
from proxy.upstream.masking import mask_of_request
from proxy.upstream.sockets import new_socket
from proxy.upstream.upstream_stream import UpstreamStream
from proxy.wire.servers import ServerName, server_named_by

LONGEST_ERROR_BYTES = 2**20
_NOT_READY = (502, 503)  # from a gateway before it, or from a server that loads its model
_READ_BUFFER = 2**16  # bytes; with twice this unread, aiohttp stops reading the socket
_ADDED_BY_DEFAULT = ("Accept", "Accept-Encoding", "Content-Type", "User-Agent")  # by aiohttp, where they are missing
_STALE_WITHIN_SECONDS = 1  # a kept connection that the upstream had already closed fails in one round trip
_timeout = cache(aiohttp.ClientTimeout)
_is_reused: ContextVar[bool] = ContextVar("is_reused", default=False)
_OWN_SHORTAGES = {
    errno.EMFILE: "file descriptors (ulimit -n)",
    errno.ENFILE: "file descriptors",
    errno.ENOBUFS: "socket buffers",
    errno.ENOMEM: "memory",
}
_REASONS = {  # the first that fits counts
    TimeoutError: "connecting timed out",
    aiohttp.ClientSSLError: "TLS failed; check the certificate, and whether it speaks https",
    aiohttp.ClientConnectorDNSError: "its host name is unknown",
    aiohttp.ClientConnectorError: "nothing accepts connections there",
    aiohttp.ClientConnectionError: "it closed the connection",
    Exception: "it did not answer as an HTTP server",
}


async def read_up_to(response: aiohttp.ClientResponse, limit: int = LONGEST_ERROR_BYTES) -> bytes:
    """Reads an upstream's body until it ends, breaks off, or has reached about the limit, and gives what came."""
    data = bytearray()

    def take(more: bytes) -> bool:
        data.extend(more)
        return len(data) < limit

    await UpstreamStream(response).deliver(take)
    return bytes(data)


def server_name_of(response: aiohttp.ClientResponse) -> ServerName:
    return server_named_by(response.headers.get("Server", ""))


async def refusal(response: aiohttp.ClientResponse) -> Failure:
    """Reads an upstream's error response into a Failure with its status and headers, and with the key masked."""
    mask = mask_of_request(response)
    failure = Failure.reported(mask.in_error(await read_up_to(response)), response.status)
    failure.headers = list(mask.headers_of(response, ABOUT_THE_BODY | {"content-type"}).items())
    return mask.in_failure(failure)  # JSON may spell any character of the key as an escape


async def _only_upgrades(request: aiohttp.ClientRequest, send: aiohttp.ClientHandlerType) -> aiohttp.ClientResponse:
    """Raises Failure for any answer but an upgrade: `ws_connect` would follow a redirect, and lose an error's body."""
    response = await send(request)
    if response.status != 101:
        async with response:
            raise await refusal(response)
    return response


class _Connector(aiohttp.TCPConnector):
    """Tells the task that connects whether it got a connection that had served before."""

    def __init__(self, *, reuse: bool) -> None:
        # aiohttp allows only 100 connections by default
        super().__init__(limit=0, force_close=not reuse, socket_factory=new_socket)
        self._used: WeakSet[object] = WeakSet()

    async def connect(self, *arguments: Any, **options: Any) -> Connection:
        _is_reused.set(False)  # and it stays so for a one-off connection, whose request is never sent again
        connection = await super().connect(*arguments, **options)
        if connection.protocol in self._used:
            _is_reused.set(True)
        else:
            self._used.add(connection.protocol)
        return connection


def _session(*, reuse: bool, **more: Any) -> aiohttp.ClientSession:
    return aiohttp.ClientSession(
        connector=_Connector(reuse=reuse),
        timeout=aiohttp.ClientTimeout(total=None),  # by default, a stream is cut at 300 s
        cookie_jar=aiohttp.DummyCookieJar(),  # by default, one client's cookie goes out with the next one's request
        read_bufsize=_READ_BUFFER,
        **more,
    )


class Transport:
    """The HTTP sessions through which every request to an upstream goes. `Upstreams` has the only one.

    `on_down` is called for an upstream that cannot be reached, or that says that it is not ready.
    """

    def __init__(self, on_down: Callable[[Upstream], None]) -> None:
        self._on_down = on_down
        self._reusing = _session(reuse=True)
        self._one_off = _session(reuse=False)
        self._websockets = _session(reuse=False, middlewares=[_only_upgrades], skip_auto_headers=_ADDED_BY_DEFAULT)

    async def aclose(self) -> None:
        for session in (self._reusing, self._one_off, self._websockets):
            await session.close()

    async def send(
        self,
        upstream: Upstream,
        method: str,
        target: str,
        headers: Mapping[str, str],
        body: bytes | AsyncIterable[bytes] | None,
        connect_seconds: float,
        *,
        unpack: bool = True,
    ) -> aiohttp.ClientResponse:
        """Sends a request, and gives the response once its headers are in. Raises Failure if none comes.

        An upstream may have closed a kept connection unseen. So a request that fails at once on a reused connection is
        sent once more, on a new one. A streamed body cannot be sent twice, so it always gets a new one.
        """

        def through(session: aiohttp.ClientSession) -> Awaitable[aiohttp.ClientResponse]:
            return session.request(
                method,
                URL(upstream.address(target), encoded=True),
                headers=headers,
                skip_auto_headers=[name for name in _ADDED_BY_DEFAULT if name not in headers] or None,  # None is faster
                data=body,
                allow_redirects=False,
                auto_decompress=unpack,
                timeout=_timeout(total=None, connect=connect_seconds),
            )

        can_be_sent_twice = body is None or isinstance(body, bytes)
        began = time.monotonic()
        try:
            try:
                response = await through(self._reusing if can_be_sent_twice else self._one_off)
            except (aiohttp.ServerDisconnectedError, aiohttp.ClientOSError, ConnectionError):
                if not (_is_reused.get() and time.monotonic() - began < _STALE_WITHIN_SECONDS):
                    raise  # the upstream may have run the request
                response = await through(self._one_off)
        except (aiohttp.ClientError, OSError) as error:
            failure = _unreachable(upstream, error)
            if failure.status == 502:
                self._on_down(upstream)
            raise failure from None
        if response.status in _NOT_READY:
            self._on_down(upstream)
        return response

    async def open_socket(
        self, upstream: Upstream, target: str, headers: Mapping[str, str], protocols: list[str], config: Config
    ) -> aiohttp.ClientWebSocketResponse:
        """Opens a WebSocket to an upstream. Raises Failure if that refuses, or cannot be reached."""
        url = URL(upstream.address(target), encoded=True)
        limit = config.limits.request_bytes
        try:
            async with asyncio.timeout(config.timeouts.connect):
                return await self._websockets.ws_connect(url, headers=headers, protocols=protocols, max_msg_size=limit)
        except (aiohttp.ClientError, OSError) as error:
            raise _unreachable(upstream, error) from None


def _error_number(error: Exception) -> int:
    """Gives the errno behind a failed connection, or 0."""
    if isinstance(error, aiohttp.ClientConnectorDNSError):  # a lookup that lacked a socket calls the name unknown
        try:
            socket.socket().close()
        except OSError as shortage:
            error = shortage
    return getattr(error, "errno", None) or 0


def _unreachable(upstream: Upstream, error: Exception) -> Failure:
    """Words why no response came: a 503 if the proxy itself has run out of something, and otherwise a 502."""
    if isinstance(error.__cause__, Failure):  # from reading the client's body
        return error.__cause__
    number = _error_number(error)
    if shortage := _OWN_SHORTAGES.get(number):
        return Failure(503, f"The proxy has run out of {shortage}. Try again shortly", headers=[("Retry-After", "5")])
    reason = next(words for kind, words in _REASONS.items() if isinstance(error, kind))
    if number in (errno.ENETUNREACH, errno.EHOSTUNREACH):
        reason = "the network has no route to it"
    return Failure(502, f"Cannot reach the upstream at {upstream.url}: {reason}. Is it running, and at that address?")
