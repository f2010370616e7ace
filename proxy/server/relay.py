"""Passes on every request that is not rewritten, unbuffered, and unchanged but for a model's name and a key.

`relay_model.py` finds the model, which chooses the upstream, and `relay_websocket.py` takes over for a WebSocket.

An upstream may quote its key, as in an error. So if it has one in the config, its answer is masked on the way, and a
packed answer is unpacked for that. One that cannot be unpacked is not passed on.
"""

import re
from collections.abc import AsyncIterator, Callable
from functools import partial

import aiohttp
from aiohttp import web
from multidict import CIMultiDict

from proxy.config.routing import Routing
from proxy.config.schema import Upstream
from proxy.failure import Failure
from proxy.reply.transcripts import ERROR_CHARACTERS
from proxy.server.client_request import ClientRequest
from proxy.server.client_stream import NO_BUFFERING
from proxy.server.origins import is_preflight
from proxy.server.relay_model import find_model
from proxy.server.relay_websocket import relay_websocket
from proxy.server.request_body import RequestBody
from proxy.upstream.attempt import Attempt
from proxy.upstream.headers import ABOUT_THE_BODY
from proxy.upstream.masking import key_mask, mask_of_request
from proxy.upstream.packed_body import can_be_unpacked, coding_to_ask_for, is_packed, unpacked_pieces
from proxy.upstream.pool import FAILOVER_STATUSES
from proxy.upstream.transport import LONGEST_ERROR_BYTES, read_up_to
from proxy.upstream.upstream_stream import UpstreamStream
from proxy.wire.model_mention import ModelMention

_UNCHECKABLE = "The upstream's answer is packed in a way that the proxy cannot check for its key"
# The POST requests that are known to run no model. Any other may, so it takes a slot.
_RUNS_NO_MODEL = re.compile(
    r"/(?:(?:de)?tokenize|apply-template|count_tokens|input_tokens|props|lora-adapters|slots/\d+|control|cancel|halt"
    r"|load|unload|pull|delete|params|log-level|files)$"
)


class Declined(Exception):
    """The caller has no use for the upstream's answer, and will give its own."""


class Relay:
    """Takes one request to an upstream as it is, and the answer back. `app.py`, `dispatch.py` and `front_door` use it.

    `declines` sees the upstream's answer before the client gets any of it. If it returns True, `Declined` is raised.
    """

    def __init__(
        self, request: ClientRequest, declines: Callable[[aiohttp.ClientResponse], bool] | None = None
    ) -> None:
        self._request = request
        self._http = request.http
        self._record = request.record
        self._declines = declines
        self._has_unread_body = False
        self._mention: ModelMention  # this and the next are set by `_find_route`
        self._routing: Routing

    async def run(self) -> web.StreamResponse:
        """Relays the request to the first of its upstreams that serves it."""
        await self._find_route()
        return await self._request.serve(self._routing, self._attempt)

    async def _find_route(self) -> None:
        """Finds the model and its upstreams. No rule applies to a relayed request."""
        self._record.api = "relay"
        self._mention, self._has_unread_body = await find_model(self._request)
        self._routing = self._request.routing(self._mention.name, with_rules=False)

    async def take_over(self, attempt: Attempt) -> web.StreamResponse:
        """Relays in an attempt that was routed as a generation.

        The route is found anew and the key is checked again, since rules may have set another model for the generation.
        """
        await self._find_route()
        await self._request.require_allowed_model(self._routing, attempt.name)
        return await self._attempt(attempt)

    async def _attempt(self, attempt: Attempt) -> web.StreamResponse:
        """Sends the request to one upstream, and passes its answer on. The pool calls it for each in turn."""
        request = self._request
        http = self._http
        mention = self._mention
        upstream = attempt.upstream
        await attempt.begin(takes_slot=http.method == "POST" and not _RUNS_NO_MODEL.search(request.path))
        target, data = mention.renamed(upstream.name_for(self._routing.model) if mention.name else "")
        if http.method == "GET" and http.headers.get("Upgrade", "").lower() == "websocket":
            return await relay_websocket(request, upstream, target, partial(self._begin, attempt))
        body = _upload(data or b"", request.body, attempt) if self._has_unread_body else data
        headers = self._headers_for(upstream, data)
        async with await request.upstreams.transport.send(
            upstream, http.method, target, headers, body, request.config.timeouts.connect, unpack=False
        ) as answer:
            if answer.status in FAILOVER_STATUSES and attempt.may_fail_over and not attempt.is_last:
                raise await _refusal(answer)
            if self._declines and self._declines(answer):
                raise Declined
            return await self._pass_on(answer, attempt)

    def _headers_for(self, upstream: Upstream, data: bytes | None) -> CIMultiDict[str]:
        """Returns the client's headers, made to fit `data`: what was read of the body, with the model renamed."""
        request = self._request
        http = self._http
        mention = self._mention
        is_as_sent = data is mention.data and not request.has_limited_key
        headers = request.headers_for(upstream, frozenset() if is_as_sent else ABOUT_THE_BODY)
        length_of_upload = http.content_length if self._has_unread_body else None
        if length_of_upload and data and mention.data:  # the new name may be of another length
            headers["Content-Length"] = str(length_of_upload + len(data) - len(mention.data))
        if request.has_limited_key and not mention.is_in_a_form:
            headers["Content-Type"] = "application/json"  # or a server might read the JSON as a form
        if upstream.api_key:
            headers["Accept-Encoding"] = coding_to_ask_for(http.headers)
        return headers

    async def _pass_on(self, answer: aiohttp.ClientResponse, attempt: Attempt) -> web.StreamResponse:
        """Gives the client the upstream's status, headers and body, with the upstream's key masked in them."""
        mask = key_mask(attempt.upstream.api_key)
        must_unpack = bool(attempt.upstream.api_key) and is_packed(answer)  # or the mask would not see the key
        headers = mask.headers_of(answer, ABOUT_THE_BODY if must_unpack else frozenset())
        response = web.StreamResponse(status=answer.status, headers=headers)
        if is_preflight(self._http):  # it came without a key, so it gets no body
            response.content_length = 0
            return response
        is_short_body = self._http.method != "HEAD" and (answer.content_length or 0) <= LONGEST_ERROR_BYTES
        if attempt.upstream.api_key and answer.status >= 400 and is_short_body:
            data = mask.in_error(await _unpacked_error(answer))
            self._note_error(answer.status, data)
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
        undecided = b""  # the end of the latest read, if it may be the beginning of the key
        error = bytearray()
        is_inspected = self._record.stats.transcripts is not None
        is_readable = must_unpack or not is_packed(answer)
        keeps_error = is_inspected and answer.status >= 400 and is_readable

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
        """Keeps an upstream's error for the inspector, if that is on."""
        stats = self._record.stats
        if stats.transcripts:
            words = Failure.reported(data, status).upstream_words or ""
            stats.note_upstream_error(words)
            stats.note_client_error(words)

    async def _begin(self, attempt: Attempt, response: web.StreamResponse) -> None:
        """Sends the response's headers. From then on, no other upstream can take the request."""
        attempt.may_fail_over = False
        attempt.lift_idle_limit()  # a relayed stream may rightly be quiet for hours
        self._record.first_token = self._record.elapsed()
        await self._request.stream.begin(response)


async def _upload(beginning: bytes, rest: RequestBody, attempt: Attempt) -> AsyncIterator[bytes]:
    """Yields what was read of a body, and then the rest as it arrives. A slow client is not the upstream's silence."""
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
