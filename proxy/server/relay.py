"""Everything that is not rewritten. It is passed on unbuffered, and unchanged but for a model's name and a key."""

import asyncio
import contextlib
import re
from collections.abc import AsyncIterator, Awaitable, Callable
from functools import partial

import aiohttp
from aiohttp import WSMsgType, web

from proxy.config.routing import Routing
from proxy.config.schema import Upstream
from proxy.failure import Failure
from proxy.reply.transcripts import ERROR_CHARACTERS
from proxy.server import limited_keys
from proxy.server.access import is_preflight
from proxy.server.client_request import ClientRequest
from proxy.server.client_stream import NO_BUFFERING
from proxy.server.request_body import RequestBody
from proxy.upstream.attempt import Attempt
from proxy.upstream.headers import ABOUT_THE_BODY
from proxy.upstream.masking import key_mask, mask_of_request
from proxy.upstream.packed_body import can_be_unpacked, coding_to_ask_for, is_packed, unpacked_pieces
from proxy.upstream.pool import FAILOVER_STATUSES
from proxy.upstream.transport import LONGEST_ERROR_BYTES, read_up_to
from proxy.upstream.upstream_stream import UpstreamStream
from proxy.wire.model_mention import FORM, ModelMention

_UNCHECKABLE = "The upstream's answer is packed in a way that the proxy cannot check for its key"
_ALWAYS_READ_BYTES = 2**16
# The POST requests that are known to run no model. Any other may, so it takes a slot.
_RUNS_NO_MODEL = re.compile(
    r"/(?:(?:de)?tokenize|apply-template|count_tokens|input_tokens|props|lora-adapters|slots/\d+|control|cancel|halt"
    r"|load|unload|pull|delete|params|log-level|files)$"
)
_HANDSHAKE = frozenset(f"sec-websocket-{name}" for name in ("key", "version", "extensions", "protocol"))
_Socket = web.WebSocketResponse | aiohttp.ClientWebSocketResponse


class Declined(Exception):
    """The caller has no use for the upstream's answer, and will give its own."""


class Relay:
    def __init__(
        self, request: ClientRequest, declines: Callable[[aiohttp.ClientResponse], bool] | None = None
    ) -> None:
        self._request, self._http, self._record = request, request.http, request.record
        self._declines = declines
        self._has_unread_body = False
        self._mention: ModelMention
        self._routing: Routing

    async def run(self) -> web.StreamResponse:
        await self._find_route()
        return await self._request.serve(self._routing, self._attempt)

    async def _find_route(self) -> None:
        self._record.api = "relay"
        self._mention = await self._find_model()
        self._routing = self._request.routing(self._mention.name, with_rules=False)

    async def take_over(self, attempt: Attempt) -> web.StreamResponse:
        """Relays in an attempt that was routed as a generation. Rules may have set another model for that."""
        await self._find_route()
        await self._request.require_allowed_model(self._routing, attempt.name)
        return await self._attempt(attempt)

    async def _find_model(self) -> ModelMention:
        """Of a large body, no more is read than it takes to find the model, and only if the model matters."""
        request, http, config = self._request, self._http, self._request.config
        mention = partial(ModelMention, request.target.relayed, content_type=http.content_type)
        if request.has_limited_key:
            return await self._only_model_named()
        if not http.body_exists or request.body.as_sent is not None:
            return mention(request.body.as_sent)
        is_small = (http.content_length or _ALWAYS_READ_BYTES) < _ALWAYS_READ_BYTES
        is_json = http.content_type == "application/json"
        model_matters = len(config.upstreams) > 1 or request.router.renames_models
        if model_matters and http.content_type == FORM and not is_small:
            data = bytearray()
            while chunk := await request.body.next_chunk():
                data += chunk
                if len(data) - len(chunk) < _ALWAYS_READ_BYTES and (found := mention(bytes(data))).name:
                    self._has_unread_body = True
                    return found
            return mention(bytes(data))
        is_curls_default = http.content_type == "application/x-www-form-urlencoded"
        if is_small or (is_json and len(config.servers) > 1) or (model_matters and (is_json or is_curls_default)):
            return mention(await request.body.read())
        self._has_unread_body = True
        return mention(None)

    async def _only_model_named(self) -> ModelMention:
        """For a key that is limited to some models. The whole body is read, so that it can name no second one."""
        request = self._request
        target = request.target.relayed
        if self._http.method != "POST":
            return ModelMention(target, None, "")
        if self._http.content_type == FORM and limited_keys.takes_a_form(request.path):
            data = await request.body.read()
            mention = ModelMention(target, data, FORM)
            limited_keys.check_form(data, self._http.headers["Content-Type"], mention.name)
            return mention
        return ModelMention(target, (await request.body.json()).encode(), "application/json")

    async def _attempt(self, attempt: Attempt) -> web.StreamResponse:
        request, http, upstream, mention = self._request, self._http, attempt.upstream, self._mention
        await attempt.begin(takes_slot=http.method == "POST" and not _RUNS_NO_MODEL.search(request.path))
        target, data = mention.renamed(upstream.name_for(self._routing.model) if mention.name else "")
        if http.method == "GET" and http.headers.get("Upgrade", "").lower() == "websocket":
            return await _relay_websocket(request, upstream, target, partial(self._begin, attempt))
        body = _upload(data or b"", request.body, attempt) if self._has_unread_body else data
        is_as_sent = data is mention.data and not request.has_limited_key
        headers = request.headers_for(upstream, frozenset() if is_as_sent else ABOUT_THE_BODY)
        if self._has_unread_body and data and mention.data and http.content_length:
            headers["Content-Length"] = str(http.content_length + len(data) - len(mention.data))
        if request.has_limited_key and not mention.is_in_a_form:
            headers["Content-Type"] = "application/json"  # or a server might read the JSON as a form
        if upstream.api_key:
            headers["Accept-Encoding"] = coding_to_ask_for(http.headers)
        async with await request.upstreams.transport.send(
            upstream, http.method, target, headers, body, request.config.timeouts.connect, unpack=False
        ) as answer:
            if answer.status in FAILOVER_STATUSES and attempt.may_fail_over and not attempt.is_last:
                raise await _refusal(answer)
            if self._declines and self._declines(answer):
                raise Declined
            return await self._pass_on(answer, attempt)

    async def _pass_on(self, answer: aiohttp.ClientResponse, attempt: Attempt) -> web.StreamResponse:
        mask = key_mask(attempt.upstream.api_key)
        must_unpack = bool(attempt.upstream.api_key) and is_packed(answer)  # or the mask would not see the key
        headers = mask.headers_of(answer, ABOUT_THE_BODY if must_unpack else frozenset())
        response = web.StreamResponse(status=answer.status, headers=headers)
        if is_preflight(self._http):  # it came without a key, so it gets no body
            response.content_length = 0
            return response
        is_short_body = self._http.method != "HEAD" and (answer.content_length or 0) <= LONGEST_ERROR_BYTES
        if attempt.upstream.api_key and answer.status >= 400 and is_short_body:
            self._note_error(answer.status, data := mask.in_error(await _unpacked_error(answer)))
            return web.Response(status=answer.status, body=data, headers=mask.headers_of(answer, ABOUT_THE_BODY))
        has_body = self._http.method != "HEAD" and answer.status not in (204, 304) and answer.content_length != 0
        if must_unpack and has_body and not can_be_unpacked(answer):
            raise Failure(answer.status if answer.status >= 400 else 502, _UNCHECKABLE)
        if response.content_length is None:
            response.headers.update(NO_BUFFERING)
        await self._begin(attempt, response)
        await self._pass_body_on(answer, attempt, must_unpack=must_unpack)
        return response

    async def _pass_body_on(self, answer: aiohttp.ClientResponse, attempt: Attempt, *, must_unpack: bool) -> None:
        """Writes the body to the client as it arrives, masked. Raises Failure if it is not whole."""
        stream = self._request.stream
        mask = key_mask(attempt.upstream.api_key)
        undecided = b""
        error = bytearray()
        is_inspected = self._record.stats.transcripts is not None
        keeps_error = is_inspected and answer.status >= 400 and (must_unpack or not is_packed(answer))

        def write(data: bytes) -> bool:
            nonlocal undecided
            data, undecided = mask.split_undecided(undecided + data)
            if keeps_error and len(error) < ERROR_CHARACTERS:
                error.extend(data)
            return stream.write(data, attempt.now())

        async def wait_for_the_client() -> None:
            with attempt.pausing_idle_limit():
                await stream.drain()

        broke_off = False
        if must_unpack:
            async for piece in unpacked_pieces(answer):
                if not write(piece):
                    await wait_for_the_client()
        else:
            body = UpstreamStream(answer)
            while await body.deliver(write):
                await wait_for_the_client()
            broke_off = body.broke_off
        if undecided:
            stream.write(undecided, attempt.now())
        if keeps_error:
            self._note_error(answer.status, mask_of_request(answer).in_error(bytes(error)))
        if broke_off:
            raise Failure.broken_off()

    def _note_error(self, status: int, data: bytes) -> None:
        if (stats := self._record.stats).transcripts:
            stats.note_upstream_error(words := Failure.reported(data, status).upstream_words or "")
            stats.note_client_error(words)

    async def _begin(self, attempt: Attempt, response: web.StreamResponse) -> None:
        attempt.may_fail_over = False
        attempt.lift_idle_limit()  # a relayed stream may rightly be quiet for hours
        self._record.first_token = self._record.elapsed()
        await self._request.stream.begin(response)


async def _upload(beginning: bytes, rest: RequestBody, attempt: Attempt) -> AsyncIterator[bytes]:
    attempt.may_fail_over = False  # what has been sent cannot be sent again
    yield beginning
    while True:
        with attempt.pausing_idle_limit():
            chunk = await rest.next_chunk()
        if not chunk:
            return
        yield chunk


async def _refusal(answer: aiohttp.ClientResponse) -> Failure:
    """Reads an error response as `transport.refusal` does, but one that aiohttp was told to leave packed."""
    mask = mask_of_request(answer)
    failure = Failure.reported(mask.in_error(await _unpacked_error(answer)), answer.status)
    failure.headers = list(mask.headers_of(answer, ABOUT_THE_BODY | {"content-type"}).items())
    return mask.in_failure(failure)


async def _unpacked_error(answer: aiohttp.ClientResponse) -> bytes:
    """Reads an error's body, up to a limit. If it cannot be unpacked, a sentence stands in for it."""
    if not is_packed(answer):
        return await read_up_to(answer)
    if not can_be_unpacked(answer):
        return _UNCHECKABLE.encode()
    data = bytearray()
    try:
        async for piece in unpacked_pieces(answer):
            data += piece
            if len(data) >= LONGEST_ERROR_BYTES:
                break
    except Failure:
        return _UNCHECKABLE.encode()
    return bytes(data)


async def _relay_websocket(
    request: ClientRequest, upstream: Upstream, target: str, begin: Callable[[web.StreamResponse], Awaitable[None]]
) -> web.StreamResponse:
    limit, headers = request.config.limits.request_bytes, request.headers_for(upstream, _HANDSHAKE)
    offered = ",".join(request.http.headers.getall("Sec-WebSocket-Protocol", ())).replace(",", " ").split()
    if not web.WebSocketResponse(protocols=offered).can_prepare(request.http):
        raise Failure(400, "The WebSocket handshake is not valid")
    transport = request.upstreams.transport
    async with await transport.open_socket(upstream, target, headers, offered, request.config) as theirs:
        # Answering the client's close at once would cancel this handler before the close was passed on.
        chosen = [theirs.protocol] if theirs.protocol else []
        ours = web.WebSocketResponse(protocols=chosen, max_msg_size=limit, autoclose=False)
        await begin(ours)
        masked = key_mask(upstream.api_key).in_body
        await asyncio.gather(_pass_messages(ours, theirs, bytes), _pass_messages(theirs, ours, masked))
    return ours


async def _pass_messages(source: _Socket, sink: _Socket, edit: Callable[[bytes], bytes]) -> None:
    with contextlib.suppress(ConnectionError):
        while (message := await source.receive()).type in (WSMsgType.TEXT, WSMsgType.BINARY):
            data = message.data.encode() if message.type is WSMsgType.TEXT else message.data
            await sink.send_frame(edit(data), message.type)
        if message.type is WSMsgType.CLOSE:
            for side in (sink, source):
                await side.close(code=message.data or 1000, message=edit((message.extra or "").encode()))
        elif message.type is not WSMsgType.CLOSING:
            await sink.close(code=aiohttp.WSCloseCode.INTERNAL_ERROR)
