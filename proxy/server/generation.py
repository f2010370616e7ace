"""Carries one generation: sends the planned request, and passes each read of the response through the Reply."""

import asyncio
from collections.abc import Awaitable

from aiohttp import ClientResponse, web
from multidict import CIMultiDict

from proxy.apis.base import GenerationJob
from proxy.config.schema import Upstream
from proxy.failure import Failure
from proxy.rewrite.asking import Asking
from proxy.rewrite.plan import Plan
from proxy.rewrite.reply import Reply
from proxy.rewrite.tally import shortened
from proxy.server.outlet import NO_BUFFERING, KeepAlive
from proxy.server.visit import Visit
from proxy.upstream.headers import ABOUT_THE_BODY, end_to_end
from proxy.upstream.inflow import Inflow
from proxy.upstream.masking import key_mask, mask_of_request
from proxy.upstream.transport import refusal

_NOT_RETURNED = ABOUT_THE_BODY | {"content-type", "cache-control", "x-accel-buffering"}
_WAIT_FOR_USAGE_SECONDS = 3  # after the last finish


class Generation:
    def __init__(self, visit: Visit, job: GenerationJob, plan: Plan) -> None:
        self._visit = visit
        self._job = job
        self._plan = plan
        self._writer = job.new_writer(plan.writing)
        self._reply = Reply(plan, self._writer, visit.record.tally)
        self._upstream_headers: CIMultiDict[str] = CIMultiDict()
        self._keep_alive: KeepAlive | None = None  # only a stream has one
        self._now = visit.alarms.now

    async def run(self, upstreams: list[str]) -> web.StreamResponse:
        visit, timeouts = self._visit, self._visit.config.timeouts
        if visit.record.tally.transcripts:
            visit.record.held_text = self._reply.held_text
        if self._plan.writing.stream:
            self._keep_alive = KeepAlive(visit.outlet, self._ping, timeouts.headers, timeouts.keepalive)
        try:
            await visit.serve(upstreams, self._attempt, takes_slot=True)
        except Failure as failure:
            if not self._keep_alive or not (self._reply.started or visit.outlet.response is not None):
                raise
            visit.record.note_failure(failure)
            self._reply.fail(failure)
        finally:
            if visit.record.tally.transcripts:  # a snapshot, so that the inspector does not keep the whole Reply
                visit.record.held_text = shortened(self._reply.held_text()).copy
            if self._keep_alive:
                self._keep_alive.stop()
                self._keep_alive = None
        # The last bytes are written only now, so that a slow client keeps neither the upstream nor its slot.
        if not self._plan.writing.stream:
            return web.Response(body=self._reply.take_output(), headers=self._response_headers())
        response = await self._begin_stream()
        await visit.outlet.finish(response, self._reply.take_output())
        return response

    async def _attempt(self, upstream: Upstream, is_last: bool) -> None:
        reply, asking = self._reply, Asking(self._plan, upstream, self._visit.beliefs)
        while not reply.over:
            try:
                await self._ask(upstream, asking)
            except Failure as failure:
                self._visit.record.note_upstream_error(failure.upstream_words)
                if reply.has_read_an_event:
                    raise
                asking.after_refusal(failure)
            finally:
                if reply.started:
                    self._visit.trip.commit()
            if reply.thought_was_cut:
                asking.after_cut_thought()

    async def _ask(self, upstream: Upstream, asking: Asking) -> None:
        self._reply.read_from(asking)
        async with await self._send(upstream, asking) as response:
            if not 200 <= response.status < 300:
                raise await refusal(response)
            self._upstream_headers = end_to_end(response.headers, _NOT_RETURNED)
            if upstream.api_key:
                headers = key_mask(upstream.api_key).in_headers(self._upstream_headers.items(), response.status)
                self._upstream_headers = CIMultiDict(headers)
            try:
                await self._read_response(Inflow(response))
            except Failure as failure:
                raise mask_of_request(response).in_failure(failure) from None

    def _send(self, upstream: Upstream, asking: Asking) -> Awaitable[ClientResponse]:
        """Separate from `_ask`, so that an edited body is freed while the reply streams."""
        body = asking.body()
        self._visit.record.tally.mends = asking.mends_made
        return self._visit.post_json(upstream, self._job.target, body, is_translated=self._job.is_translated)

    async def _read_response(self, inflow: Inflow) -> None:
        """`_rewrite_and_write` handles the tokens. This loop is woken only for what has to be awaited."""
        reply = self._reply
        while not (reply.over or reply.thought_was_cut):
            reading = self._wait_for_usage(inflow) if reply.choices_ended else inflow.deliver(self._rewrite_and_write)
            if not await reading:
                reply.end(body_complete=inflow.body_complete)
                self._visit.record.note_progress()
            elif self._keep_alive and reply.started and not reply.over:
                await self._begin_stream()
                self._visit.outlet.write(reply.take_output(), self._now())
                await self._visit.wait_for_client()

    async def _wait_for_usage(self, inflow: Inflow) -> bool:
        try:
            async with asyncio.timeout(min(_WAIT_FOR_USAGE_SECONDS, self._visit.config.timeouts.idle / 2)):
                return await inflow.deliver(self._rewrite_and_write)
        except TimeoutError:
            return False

    def _rewrite_and_write(self, data: bytes) -> bool:
        """One read, one write. True if the next read may follow at once."""
        visit, reply, record = self._visit, self._reply, self._visit.record
        now = visit.trip.last_activity = self._now()
        reply.feed(data)
        if record.first_token is None or (record.first_answer is None and record.tally.has_answer):
            record.note_progress()
        if reply.choices_ended or reply.over or reply.thought_was_cut:
            return False
        if not (self._keep_alive and reply.started):
            return True
        return visit.outlet.response is not None and visit.outlet.write(reply.take_output(), now)

    def _response_headers(self) -> CIMultiDict[str]:
        headers = self._upstream_headers if self._reply.started else CIMultiDict()
        headers["Content-Type"] = self._writer.content_type
        headers.setdefault("X-Request-Id", self._visit.record.id)
        return headers

    async def _begin_stream(self) -> web.StreamResponse:
        outlet = self._visit.outlet
        if (response := outlet.response) is None:
            response = web.StreamResponse(headers=self._response_headers())
            response.headers.update({"Cache-Control": "no-cache"} | NO_BUFFERING)
            await outlet.begin(response)
            if self._keep_alive:
                self._keep_alive.restart()
        return response

    async def _ping(self) -> None:
        await self._begin_stream()
        self._visit.outlet.write(self._reply.take_output() + self._writer.ping(), self._now())
