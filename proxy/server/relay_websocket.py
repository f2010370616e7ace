"""Relays a WebSocket: it opens one to the upstream, accepts the client's, and passes messages both ways."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable

import aiohttp
from aiohttp import WSMsgType, web

from proxy.config.schema import Upstream
from proxy.failure import Failure
from proxy.server.client_request import ClientRequest
from proxy.upstream.masking import key_mask

_HANDSHAKE = frozenset(f"sec-websocket-{name}" for name in ("key", "version", "extensions", "protocol"))
_Socket = web.WebSocketResponse | aiohttp.ClientWebSocketResponse


async def relay_websocket(
    request: ClientRequest, upstream: Upstream, target: str, begin: Callable[[web.StreamResponse], Awaitable[None]]
) -> web.StreamResponse:
    """Joins the client to the upstream until either closes. The upstream's key is masked in what it sends.

    The upstream is connected first, so that it chooses the subprotocol, and its refusal can still be an HTTP error.
    `begin` then sends the client's handshake.
    """
    limit = request.config.limits.request_bytes
    headers = request.headers_for(upstream, _HANDSHAKE)
    offered = ",".join(request.http.headers.getall("Sec-WebSocket-Protocol", ())).replace(",", " ").split()
    if not web.WebSocketResponse(protocols=offered).can_prepare(request.http):
        raise Failure(400, "The WebSocket handshake is not valid")
    transport = request.upstreams.transport
    async with await transport.open_socket(upstream, target, headers, offered, request.config) as theirs:
        chosen = [theirs.protocol] if theirs.protocol else []
        # Answering the client's close at once would cancel this handler before the close was passed on.
        ours = web.WebSocketResponse(protocols=chosen, max_msg_size=limit, autoclose=False)
        await begin(ours)
        masked = key_mask(upstream.api_key).in_body
        await asyncio.gather(_pass_messages(ours, theirs, bytes), _pass_messages(theirs, ours, masked))
    return ours


async def _pass_messages(source: _Socket, sink: _Socket, edit: Callable[[bytes], bytes]) -> None:
    """Passes messages one way, through `edit`, and then the close. A broken source closes the sink with an error."""
    with contextlib.suppress(ConnectionError):
        while (message := await source.receive()).type in (WSMsgType.TEXT, WSMsgType.BINARY):
            data = message.data.encode() if message.type is WSMsgType.TEXT else message.data
            await sink.send_frame(edit(data), message.type)
        if message.type is WSMsgType.CLOSE:
            for side in (sink, source):
                await side.close(code=message.data or 1000, message=edit((message.extra or "").encode()))
        elif message.type is not WSMsgType.CLOSING:
            await sink.close(code=aiohttp.WSCloseCode.INTERNAL_ERROR)
