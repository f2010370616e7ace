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
from proxy.server.outlet import NO_BUFFERING
from proxy.server.visit import Visit
from proxy.upstream.headers import end_to_end
from proxy.upstream.inflow import Inflow
from proxy.upstream.pool import FAILOVER_STATUSES
from proxy.upstream.transport import refusal
from proxy.wire.body import Body

_HANDSHAKE = frozenset(f"sec-websocket-{name}" for name in ("key", "version", "extensions", "protocol"))
_NO_SUCH_ROUTE = (404, 405, 501)
_SMALL_BODY_BYTES = 2**16
_Socket = web.WebSocketResponse | aiohttp.ClientWebSocketResponse


class NoSuchRoute(Exception):
    """The upstream turned out not to speak the client's API, or to store nothing."""

    def __init__(self, refusal: Failure) -> None:
        self.refusal = refusal


class Relay:
    def __init__(self, visit: Visit, *, may_translate: bool = False) -> None:
        self._visit = visit
        self._transport = visit.upstreams.transport
        self._may_translate = may_translate

    async def run(self, upstreams: list[str] | None = None) -> web.StreamResponse:
        visit = self._visit
        visit.record.api = "relay"
        upstreams = upstreams or (await visit.route(await self._model()))[1]
        return await visit.serve(upstreams, self._attempt, takes_slot=visit.request.method == "POST")

    async def _model(self) -> str:
        """The model that the request names. A small body, or JSON that may decide the upstream, is read whole."""
        request, config = self._visit.request, self._visit.config
        decides = request.content_type == "application/json" and len(config.servers) > 1
        if request.body_exists and (decides or (request.content_length or _SMALL_BODY_BYTES) < _SMALL_BODY_BYTES):
            data = await request_bytes(self._visit)
            with contextlib.suppress(Failure):
                return Body(data).model or request.query.get("model", "")
        return request.query.get("model", "")

    async def _attempt(self, upstream: Upstream, is_last: bool) -> web.StreamResponse:
        visit, request = self._visit, self._visit.request
        if request.method == "GET" and request.headers.get("Upgrade", "").lower() == "websocket":
            return await self._websocket(upstream)
        body = self._upload() if request.body_exists and visit.sent_body is None else visit.sent_body
        headers, connect = visit.headers_for(upstream), visit.config.timeouts.connect
        async with await self._transport.send(
            upstream, request.method, visit.target, headers, body, connect=connect, unpack=False
        ) as answer:
            if answer.status in FAILOVER_STATUSES and visit.trip.may_fail_over and not is_last:
                raise await refusal(answer)
            is_of_no_use = answer.status in _NO_SUCH_ROUTE or self._transport.is_llama_server[upstream.url]
            if self._may_translate and upstream.translate == "auto" and is_of_no_use:
                raise NoSuchRoute(await refusal(answer) if answer.status >= 400 else Failure(501, "It stores nothing"))
            response = web.StreamResponse(status=answer.status, headers=end_to_end(answer.headers))
            if is_preflight(visit):  # it came without a key, so it gets no body
                response.content_length = 0
                return response
            if answer.content_length is None:
                response.headers.update(NO_BUFFERING)
            await self._begin(response)
            inflow, now = Inflow(answer), asyncio.get_running_loop().time
            while await inflow.deliver(lambda data: visit.outlet.write(data, now())):
                await visit.outlet.drain()
            if inflow.broke_off:
                raise Failure.broken_off()
            return response

    async def _upload(self) -> AsyncIterator[bytes]:
        trip = self._visit.trip
        trip.commit()  # what has been sent cannot be sent again
        async for chunk in request_chunks(self._visit):
            trip.last_activity = asyncio.get_running_loop().time()
            yield chunk

    async def _begin(self, response: web.StreamResponse) -> None:
        visit = self._visit
        visit.trip.commit()
        visit.trip.lift_idle_limit()  # a relayed stream may rightly be quiet for hours
        visit.record.first_token = visit.record.elapsed()
        await visit.outlet.begin(response)

    async def _websocket(self, upstream: Upstream) -> web.StreamResponse:
        visit, limit = self._visit, self._visit.config.limits.request_bytes
        offered = ",".join(visit.request.headers.getall("Sec-WebSocket-Protocol", ())).replace(",", " ").split()
        if not web.WebSocketResponse(protocols=offered).can_prepare(visit.request):
            raise Failure(400, "The WebSocket handshake is not valid")
        headers = visit.headers_for(upstream, _HANDSHAKE)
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
