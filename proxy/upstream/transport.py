"""Connections to upstreams. Each setting here overrides an aiohttp default that is wrong for a proxy."""

from collections.abc import AsyncIterable, Mapping
from functools import lru_cache
from typing import Any

import aiohttp
from yarl import URL

from proxy.config.schema import Upstream
from proxy.failure import Failure
from proxy.upstream.headers import ABOUT_THE_BODY, end_to_end

_READ_BUFFER = 2**16  # bytes; with twice this unread, aiohttp stops reading the socket


async def read_up_to(response: aiohttp.ClientResponse, limit: int = 2**20) -> bytes:
    """As much of an upstream's body as came, up to about the limit."""
    data = bytearray()
    try:
        while len(data) < limit and (chunk := await response.content.readany()):
            data += chunk
    except aiohttp.ClientError:
        pass
    return bytes(data)


async def refusal(response: aiohttp.ClientResponse) -> Failure:
    """An upstream's error response, with its status and headers."""
    failure = Failure.reported(await read_up_to(response), response.status)
    failure.headers = list(end_to_end(response.headers, ABOUT_THE_BODY | {"content-type"}).items())
    return failure


async def _only_upgrades(request: aiohttp.ClientRequest, send: aiohttp.ClientHandlerType) -> aiohttp.ClientResponse:
    """`ws_connect` would follow a redirect, and lose an error's body."""
    response = await send(request)
    if response.status != 101:
        async with response:
            raise await refusal(response)
    return response


def _session(*, reuse: bool, **more: Any) -> aiohttp.ClientSession:
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, force_close=not reuse),  # aiohttp allows only 100 by default
        timeout=aiohttp.ClientTimeout(total=None),  # by default, a stream is cut at 300 s
        cookie_jar=aiohttp.DummyCookieJar(),  # by default, one client's cookie goes out with the next one's request
        skip_auto_headers=("Accept", "Accept-Encoding", "Content-Type", "User-Agent"),
        read_bufsize=_READ_BUFFER,
        **more,
    )


@lru_cache(maxsize=8)
def _time_limit(connect: float) -> aiohttp.ClientTimeout:
    return aiohttp.ClientTimeout(total=None, connect=connect)


class Transport:
    def __init__(self) -> None:
        self.is_llama_server: dict[str, bool] = {}  # by URL, as of its latest response
        self._reusing = _session(reuse=True)
        self._one_off = _session(reuse=False)
        self._websockets = _session(reuse=False, middlewares=[_only_upgrades])

    async def close(self) -> None:
        for session in (self._reusing, self._one_off, self._websockets):
            await session.close()

    async def send(
        self,
        upstream: Upstream,
        method: str,
        target: str,
        headers: Mapping[str, str],
        body: bytes | AsyncIterable[bytes] | None = None,
        *,
        connect: float,
        unpack: bool = True,
    ) -> aiohttp.ClientResponse:
        async def through(session: aiohttp.ClientSession) -> aiohttp.ClientResponse:
            response = await session.request(
                method,
                URL(upstream.address(target), encoded=True),
                headers=headers,
                data=body,
                allow_redirects=False,
                auto_decompress=unpack,
                timeout=_time_limit(connect),
            )
            self.is_llama_server[upstream.url] = response.headers.get("Server") == "llama.cpp"
            return response

        try:
            if body is None or isinstance(body, bytes):  # it can be sent twice
                try:
                    return await through(self._reusing)
                except aiohttp.ClientConnectorError:
                    raise
                except (aiohttp.ServerDisconnectedError, aiohttp.ClientOSError, ConnectionError):
                    pass  # the upstream had closed this connection, and nothing came back
            return await through(self._one_off)
        except (aiohttp.ClientError, OSError) as error:
            raise _unreachable(upstream, error) from None

    async def open_socket(
        self, upstream: Upstream, target: str, headers: Mapping[str, str], protocols: list[str], limit: int
    ) -> aiohttp.ClientWebSocketResponse:
        url = URL(upstream.address(target), encoded=True)
        try:
            return await self._websockets.ws_connect(url, headers=headers, protocols=protocols, max_msg_size=limit)
        except (aiohttp.ClientError, OSError) as error:
            raise _unreachable(upstream, error) from None


def _unreachable(upstream: Upstream, error: Exception) -> Failure:
    if isinstance(error.__cause__, Failure):  # from reading the client's body
        return error.__cause__
    reason = "it did not answer as an HTTP server"
    if isinstance(error, TimeoutError):
        reason = "connecting timed out"
    elif isinstance(error, aiohttp.ClientSSLError):
        reason = "TLS failed; check the certificate, and whether it speaks https"
    elif isinstance(error, aiohttp.ClientConnectorDNSError):
        reason = "its host name is unknown"
    elif isinstance(error, aiohttp.ClientConnectorError):
        reason = "nothing accepts connections there"
    elif isinstance(error, aiohttp.ClientConnectionError):
        reason = "it closed the connection"
    return Failure(502, f"Cannot reach the upstream at {upstream.url}: {reason}. Is it running, and at that address?")
