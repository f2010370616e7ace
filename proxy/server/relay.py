"""Everything that is not rewritten: passed on unchanged and unbuffered, WebSockets too."""

import asyncio
import contextlib
from collections.abc import AsyncIterator

import aiohttp
from aiohttp import WSMsgType, web

from proxy.config.schema import Upstream
from proxy.failure import Failure
from proxy.server.access import is_preflight
from proxy.server.bodies import request_bytes, request_chunks
from proxy.server.headers import NO_BUFFERING, end_to_end, for_upstream
from proxy.server.pool import FAILOVER_STATUSES
from proxy.server.transport import Transport, refusal
from proxy.server.visit import Visit
from proxy.wire.body import Body

_HANDSHAKE = frozenset(f"sec-websocket-{name}" for name in ("key", "version", "extensions", "protocol"))
_SMALL = 2**16
_Socket = web.WebSocketResponse | aiohttp.ClientWebSocketResponse


class Relay:
    def __init__(self, visit: Visit, transport: Transport) -> None:
        self._visit = visit
        self._transport = transport
        self._body: bytes | None = None

    async def model(self) -> str:
        """The model that the request names. A small body, or JSON that may decide the upstream, is read whole."""
        request, config = self._visit.request, self._visit.config
        decides = request.content_type == "application/json" and len(config.servers) > 1
        if request.body_exists and (decides or (request.content_length or _SMALL) < _SMALL):
            self._body = await request_bytes(self._visit)
            with contextlib.suppress(Failure):
                return Body(self._body).model or request.query.get("model", "")
        return request.query.get("model", "")

    async def attempt(self, upstream: Upstream, last: bool) -> web.StreamResponse:
        visit, request = self._visit, self._visit.request
        if request.method == "GET" and request.headers.get("Upgrade", "").lower() == "websocket":
            return await self._socket(upstream)
        body = self._upload() if request.body_exists and self._body is None else self._body
        headers, connect = for_upstream(visit, upstream), visit.config.timeouts.connect
        async with await self._transport.send(
            upstream, request.method, visit.target, headers, body, connect=connect, unpack=False
        ) as answer:
            if answer.status in FAILOVER_STATUSES and not (last or visit.committed):
                raise await refusal(answer)
            response = web.StreamResponse(status=answer.status, headers=end_to_end(answer.headers))
            if is_preflight(visit):  # it came without a key, so it gets no body
                response.content_length = 0
            elif answer.content_length is None:
                response.headers.update(NO_BUFFERING)
            await self._begin(response)
            while True:
                try:
                    data = await answer.content.readany()
                except (aiohttp.ClientError, aiohttp.http.HttpProcessingError):
                    raise Failure.broken_off() from None
                if not data:
                    return response
                await response.write(data)

    async def _upload(self) -> AsyncIterator[bytes]:
        self._visit.committed = True  # what has been sent cannot be sent again
        async for chunk in request_chunks(self._visit):
            self._visit.watchdog.moved = asyncio.get_running_loop().time()
            yield chunk

    async def _begin(self, response: web.StreamResponse) -> None:
        visit = self._visit
        visit.committed = True
        visit.watchdog.disarm()  # a relayed stream may rightly be quiet for hours
        visit.record.first_token = visit.record.elapsed()
        await response.prepare(visit.request)
        visit.record.status = response.status

    async def _socket(self, upstream: Upstream) -> web.StreamResponse:
        visit, limit = self._visit, self._visit.config.limits.request_bytes
        offered = ",".join(visit.request.headers.getall("Sec-WebSocket-Protocol", ())).replace(",", " ").split()
        if not web.WebSocketResponse(protocols=offered).can_prepare(visit.request):
            raise Failure(400, "The WebSocket handshake is not valid")
        headers = for_upstream(visit, upstream, _HANDSHAKE)
        async with await self._transport.open_socket(upstream, visit.target, headers, offered, limit) as theirs:
            # Answering the client's close at once would cancel this handler before the close was passed on.
            chosen = [theirs.protocol] if theirs.protocol else []
            ours = web.WebSocketResponse(protocols=chosen, max_msg_size=limit, autoclose=False)
            await self._begin(ours)
            await asyncio.gather(_pass_messages(ours, theirs), _pass_messages(theirs, ours))
        return ours


async def _pass_messages(source: _Socket, sink: _Socket) -> None:
    with contextlib.suppress(ConnectionError):
        while (message := await source.receive()).type in (WSMsgType.TEXT, WSMsgType.BINARY):
            await (sink.send_str if message.type is WSMsgType.TEXT else sink.send_bytes)(message.data)
        if message.type is WSMsgType.CLOSE:
            for side in (sink, source):
                await side.close(code=message.data or 1000, message=(message.extra or "").encode())
        elif message.type is not WSMsgType.CLOSING:
            await sink.close(code=aiohttp.WSCloseCode.INTERNAL_ERROR)
