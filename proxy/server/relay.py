"""Everything that is not rewritten. It is passed on unbuffered, and unchanged but for a model's name and a key."""

import asyncio
import contextlib
import re
import zlib
from collections.abc import AsyncIterator, Callable
from functools import partial

import aiohttp
from aiohttp import web

from proxy.config.schema import Upstream
from proxy.failure import Failure
from proxy.rewrite.tally import ERROR_CHARACTERS
from proxy.server.access import is_preflight
from proxy.server.bodies import request_bytes, request_chunks
from proxy.server.outlet import NO_BUFFERING
from proxy.server.visit import Visit
from proxy.server.websocket import relay_websocket
from proxy.upstream.headers import ABOUT_THE_BODY, end_to_end
from proxy.upstream.inflow import Inflow
from proxy.upstream.masking import KeyMask, key_mask, mask_of_request
from proxy.upstream.pool import FAILOVER_STATUSES
from proxy.upstream.transport import LONGEST_ERROR_BYTES, read_up_to, refusal
from proxy.wire.model_mention import FORM, ModelMention

NO_SUCH_ROUTE = (404, 405, 501)
_ALWAYS_READ_BYTES = 2**16
# The POST requests that are known to run no model. Any other may, so it takes a slot.
_RUNS_NO_MODEL = re.compile(
    r"/(?:(?:de)?tokenize|apply-template|count_tokens|input_tokens|props|lora-adapters|slots/\d+|control|cancel|halt"
    r"|load|unload|pull|delete|params|log-level|files)$"
)


class Declined(Exception):
    """The caller has no use for the upstream's answer, and will give its own."""

    def __init__(self, refusal: Failure | None) -> None:
        self.refusal = refusal  # None if the answer was no error


class Relay:
    def __init__(
        self, visit: Visit, declines: Callable[[Upstream, aiohttp.ClientResponse], bool] | None = None
    ) -> None:
        self._visit = visit
        self._transport = visit.upstreams.transport
        self._declines = declines
        self._rest: AsyncIterator[bytes] | None = None  # of the body, if not all of it has been read

    async def run(self, upstreams: list[str] | None = None) -> web.StreamResponse:
        visit = self._visit
        visit.record.api = "relay"
        mention = await self._find_model()
        model, names = await visit.route_without_rules(mention.name)
        takes_slot = visit.request.method == "POST" and not _RUNS_NO_MODEL.search(visit.path)
        response = await visit.serve(upstreams or names, partial(self._attempt, mention, model), takes_slot=takes_slot)
        if not isinstance(response, web.WebSocketResponse):
            await visit.outlet.finish(response)
        return response

    async def _find_model(self) -> ModelMention:
        """Of a large body, no more is read than it takes to find the model, and only if the model matters."""
        visit, request = self._visit, self._visit.request
        mention = partial(ModelMention, visit.target.relayed, content_type=request.content_type)
        if not request.body_exists or visit.sent_body is not None:
            return mention(visit.sent_body)
        is_small = (request.content_length or _ALWAYS_READ_BYTES) < _ALWAYS_READ_BYTES
        is_json = request.content_type == "application/json"
        model_matters = len(visit.config.upstreams) > 1 or visit.router.renames_models
        if model_matters and request.content_type == FORM and not is_small:
            self._rest, data = request_chunks(visit), bytearray()
            async for chunk in self._rest:
                data += chunk
                if len(data) - len(chunk) < _ALWAYS_READ_BYTES and (found := mention(bytes(data))).name:
                    return found
            self._rest = None
            return mention(bytes(data))
        is_curls_default = request.content_type == "application/x-www-form-urlencoded"
        if is_small or (is_json and len(visit.config.servers) > 1) or (model_matters and (is_json or is_curls_default)):
            return mention(await request_bytes(visit))
        self._rest = request_chunks(visit)
        return mention(None)

    async def _attempt(
        self, mention: ModelMention, model: str, upstream: Upstream, is_last: bool
    ) -> web.StreamResponse:
        visit, request = self._visit, self._visit.request
        target, data = mention.renamed(upstream.name_for(model) if mention.name else "")
        if request.method == "GET" and request.headers.get("Upgrade", "").lower() == "websocket":
            return await relay_websocket(visit, upstream, target, self._begin)
        body = self._upload(data or b"", self._rest) if self._rest else data
        headers = visit.headers_for(upstream, frozenset() if data is mention.data else ABOUT_THE_BODY)
        if data and mention.data and request.content_length:
            headers["Content-Length"] = str(request.content_length + len(data) - len(mention.data))
        async with await self._transport.send(
            upstream, request.method, target, headers, body, connect=visit.config.timeouts.connect, unpack=False
        ) as answer:
            if answer.status in FAILOVER_STATUSES and visit.trip.may_fail_over and not is_last:
                raise await refusal(answer)
            if self._declines and self._declines(upstream, answer):
                raise Declined(await refusal(answer) if answer.status >= 400 else None)
            return await self._pass_on(answer, key_mask(upstream.api_key) if upstream.api_key else None)

    async def _pass_on(self, answer: aiohttp.ClientResponse, mask: KeyMask | None) -> web.StreamResponse:
        visit, headers = self._visit, end_to_end(answer.headers).items()
        response = web.StreamResponse(
            status=answer.status, headers=list(mask.in_headers(headers, answer.status) if mask else headers)
        )
        if is_preflight(visit):  # it came without a key, so it gets no body
            response.content_length = 0
            return response
        is_short_body = visit.request.method != "HEAD" and (answer.content_length or 0) <= LONGEST_ERROR_BYTES
        if mask and answer.status >= 400 and is_short_body:
            data, whole = await _masked_error(answer, mask)
            self._note_error(answer.status, data)
            return whole
        if answer.content_length is None:
            response.headers.update(NO_BUFFERING)
        await self._begin(response)
        inflow, now, undecided = Inflow(answer), asyncio.get_running_loop().time, b""

        is_inspected, error = visit.record.tally.transcripts is not None, bytearray()
        keeps_error = is_inspected and answer.status >= 400 and "Content-Encoding" not in answer.headers

        def write(data: bytes) -> bool:
            nonlocal undecided
            if mask:
                data, undecided = mask.split_undecided(undecided + data)
            if keeps_error and len(error) < ERROR_CHARACTERS:
                error.extend(data)
            return visit.outlet.write(data, now())

        while await inflow.deliver(write):
            await visit.wait_for_client()
        if undecided:
            visit.outlet.write(undecided, now())
        if keeps_error:
            self._note_error(answer.status, mask_of_request(answer).in_error(bytes(error)))
        if inflow.broke_off:
            raise Failure.broken_off()
        return response

    def _note_error(self, status: int, data: bytes) -> None:
        if transcripts := self._visit.record.tally.transcripts:
            words = Failure.reported(data, status).upstream_words or ""
            transcripts.note_upstream_error(words)
            transcripts.note_client_error(words)

    async def _upload(self, beginning: bytes, rest: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
        self._visit.trip.commit()  # what has been sent cannot be sent again
        yield beginning
        while True:
            with self._visit.trip.waiting_for_client():
                chunk = await anext(rest, None)
            if chunk is None:
                return
            yield chunk

    async def _begin(self, response: web.StreamResponse) -> None:
        visit = self._visit
        visit.trip.commit()
        visit.trip.lift_idle_limit()  # a relayed stream may rightly be quiet for hours
        visit.record.first_token = visit.record.elapsed()
        await visit.outlet.begin(response)


async def _masked_error(answer: aiohttp.ClientResponse, mask: KeyMask) -> tuple[bytes, web.Response]:
    data = await read_up_to(answer)
    if answer.headers.get("Content-Encoding", "identity") != "identity":
        packed, data = data, b"The upstream's error is packed in a way that the proxy cannot check for its key"
        with contextlib.suppress(zlib.error):
            data = zlib.decompressobj(zlib.MAX_WBITS | 32).decompress(packed, LONGEST_ERROR_BYTES)
    headers = mask.in_headers(end_to_end(answer.headers, ABOUT_THE_BODY).items(), answer.status)
    data = mask.in_error(data)
    return data, web.Response(status=answer.status, body=data, headers=list(headers))
