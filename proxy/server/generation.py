"""Carries one generation over the network: each request up, and each read of its response down.

What to send and what to make of the response is decided by `Reply`, which touches no socket. This file does the waiting
and the writing, at three levels:

    attempt             One upstream. It takes a slot, and finds out what the model can do
    _run_try            One request. A retry adds a try to the list; a mended request takes the refused one's place
    _rewrite_and_write  One read from the upstream, which becomes one write to the client

A stream's headers wait for the reply's beginning, or for the first ping. Until then an error can be an HTTP status, and
afterwards it is written into the stream.
"""

import asyncio
import contextlib
from functools import partial

from aiohttp import web
from msgspec.structs import replace
from multidict import CIMultiDict

from proxy.apis.base import GenerationJob
from proxy.config.schema import Rules, Upstream
from proxy.error_patterns import SHARED_CONTEXT_FULL
from proxy.failure import Failure
from proxy.reply.upstream_response import UpstreamResponse
from proxy.request.build import UpstreamRequest, Workarounds, build_request, depends_on_capabilities
from proxy.request.plan import make_plan
from proxy.server.client_request import ClientRequest
from proxy.server.client_stream import NO_BUFFERING, keep_alive
from proxy.server.full_context import with_context_and_advice
from proxy.server.probe_exchange import WAIT_FOR_USAGE_SECONDS
from proxy.server.probing import Prober
from proxy.server.prompt_cache import PromptCache
from proxy.server.silent_refusal import Post, refusal_of_the_whole
from proxy.upstream.attempt import Attempt
from proxy.upstream.headers import ABOUT_THE_BODY
from proxy.upstream.masking import key_mask, mask_of_request
from proxy.upstream.shared_context import Share
from proxy.upstream.transport import refusal, server_name_of
from proxy.upstream.upstream_stream import UpstreamStream
from proxy.wire.models import Capabilities

_NOT_RETURNED = ABOUT_THE_BODY | {"content-type", "cache-control", "x-accel-buffering"}


class Generation:
    """Holds one client's reply while it is made: the plan, the `Reply`, and the task that pings the client.

    `Dispatch` makes one for a request. The pool calls `attempt` for each upstream that it tries. `Dispatch` then calls
    `after_failure` if none has served, and `stop_pinging` in any case.
    """

    def __init__(self, request: ClientRequest, job: GenerationJob, rules: Rules) -> None:
        self._request = request
        self._stream = request.stream
        self._record = request.record
        self._target = job.target
        self._cache = request.upstreams.capabilities
        plan = make_plan(job.dialect, job.body, job.needs, rules, request.config.limits)
        self.plan = plan
        self._prompt_cache = PromptCache(request, job, plan, job.new_writer(plan.writing))
        self._writer = self._prompt_cache.writer
        self._reply = request.new_reply(plan, self._writer)
        self._upstream_headers: CIMultiDict[str] = CIMultiDict()
        self._pinging: asyncio.Task[None] | None = None
        self._model: Capabilities  # at the upstream of the current attempt
        if self._record.stats.transcripts:
            self._record.held_text = self._reply.held_text

    async def attempt(self, attempt: Attempt) -> web.StreamResponse:
        """Has one upstream make the whole reply, and returns the client's response. Raises Failure."""
        request = self._request
        plan = self.plan
        upstream = attempt.upstream
        if plan.writing.stream and not self._pinging:
            timeouts = request.config.timeouts
            ping = partial(self._write, with_ping=True)
            self._pinging = asyncio.create_task(keep_alive(self._stream, ping, timeouts.headers, timeouts.keepalive))
        await attempt.begin(takes_slot=True, outline=self._prompt_cache.outline)
        capabilities = self._cache.with_observed(upstream, await self._capabilities(upstream))
        request.upstreams.catalog.refresh_if_old(upstream, request.credentials)  # for the log's `served_model`
        prober = Prober(request, plan, self._target, attempt, capabilities)
        if plan.has_fixed_temperature:
            capabilities = replace(capabilities, thinks_now=await prober.model_thinks())
        attempt.last_activity = attempt.now()
        self._model = capabilities
        self._reply.begin_at(capabilities)
        workarounds = await self._run_tries(attempt, prober)
        self._reply.complete()
        self._prompt_cache.after_reply(attempt, capabilities, workarounds)
        return await self._response()

    async def _run_tries(self, attempt: Attempt, prober: Prober) -> Workarounds:
        """Asks the model as often as the reply needs. Gives the workarounds with which the first try was taken."""
        share = self._request.upstreams.share_of_context(attempt.upstream, self._model.name)
        try:
            while upstream_request := self._reply.next_request():
                if upstream_request.retries:
                    attempt.may_fail_over = False  # the next upstream would repeat text that the client may have
                    await self._write_if_begun()
                else:
                    workarounds = upstream_request.workarounds
                await self._run_try(upstream_request, attempt, prober, share)
        finally:
            share.leave()
        return workarounds

    async def _run_try(self, upstream_request: UpstreamRequest, attempt: Attempt, prober: Prober, share: Share) -> None:
        """Carries one request and its response, and keeps what those show about the model."""
        upstream = attempt.upstream
        finding = await prober.finding_for(upstream_request)
        if not share.may_run:
            with attempt.pausing_idle_limit(), self._record.waiting("queue", attempt.name):
                await share.wait_for_turn()
        response = self._reply.begin_try(upstream_request, finding)
        try:
            with share.running():
                await self._carry(response, attempt)
            if response.needs_late_probe:
                await self._write_if_begun()
                response.settle(await prober.late_finding_for(upstream_request))
        except Failure as failure:
            if share.had_company and SHARED_CONTEXT_FULL.is_in(failure.message):
                failure = failure.as_crowded_out()
                share.ask_to_run_alone()
            elif failure.is_full_context and self._model.server.loads_as_asked:
                failure = await with_context_and_advice(
                    failure, self._request, upstream, self.plan.model, upstream_request
                )
            self._reply.end_try(failure)
        else:
            self._reply.end_try()
        self._record.note_progress()
        prober.compare_with(response)
        name = upstream.name_for(self.plan.model)
        if upstream_request.workarounds.tools_as_text:
            self._cache.observe(upstream, name, refuses_tools=True)
        if response.reasoning_field:
            self._cache.observe(upstream, name, reasoning_field=response.reasoning_field)

    async def _capabilities(self, upstream: Upstream) -> Capabilities:
        """Returns what the model can do here. The upstream is asked no more about itself than this request needs."""
        plan = self.plan
        cache = self._cache
        credentials = self._request.credentials
        if not depends_on_capabilities(plan):
            return await cache.of_server(upstream, plan.model, credentials)
        capabilities = await cache.for_request(upstream, plan.model, credentials)
        if capabilities.is_loaded or cache.is_complete(upstream, plan.model):
            return capabilities
        with self._record.waiting("loading", self._record.upstream):
            return await cache.after_loading(upstream, plan.model, credentials, self._request.config.timeouts.idle)

    async def _response(self) -> web.StreamResponse:
        """Returns the response for a complete reply: a stream with its rest written, or one whole body."""
        if self.plan.writing.stream:
            return await self._write()
        return web.Response(body=self._reply.take_output(), headers=self._response_headers())

    async def after_failure(self, failure: Failure) -> web.StreamResponse:
        """Ends the reply once no upstream is left to try.

        The reply falls back on what it has, if it can. Otherwise the failure is raised if it can still be an HTTP
        error, and is written into the stream if it cannot.
        """
        remaining = self._reply.fall_back(failure)
        if not remaining:
            return await self._response()
        has_begun = self._reply.started or self._stream.response is not None
        if not (self._pinging and has_begun):  # only a stream is pinged
            raise remaining
        self._record.note_failure(remaining)
        self._reply.fail(remaining)
        return await self._write()

    def stop_pinging(self) -> None:
        if self._pinging:
            self._pinging.cancel()
            self._pinging = None

    async def _carry(self, response: UpstreamResponse, attempt: Attempt) -> None:
        """Sends one try's request, and reads its response to the end. Raises Failure, with no key in it."""
        upstream = attempt.upstream
        target = response.request.own_path or self._target
        post = partial(self._request.post_json, upstream, target, is_translated=self.plan.client.is_translated)
        async with await post(response.request.take_body()) as http:
            if not 200 <= http.status < 300:
                raise await refusal(http)
            response.server_name = server_name_of(http)
            # A response with no known header says nothing against a kind of server that sends none.
            if self._model.server.header or response.server_name != "other":
                self._cache.observe(upstream, upstream.name_for(self.plan.model), server_name=response.server_name)
            self._upstream_headers = key_mask(upstream.api_key).headers_of(http, _NOT_RETURNED)
            body = UpstreamStream(http)
            try:
                await self._read(body, response, attempt)
                advice = self._model.server.how_to_stop_interruptions
                if advice and response.is_done_without_a_finish:
                    raise Failure(502, f"The upstream cut this reply short for another request. To stop that, {advice}")
            except Failure as failure:
                if response.had_no_event:
                    reason = await self._silent_refusal(response.request, post)
                    if reason:
                        raise reason from None
                if body.lost_connection:
                    self._request.upstreams.forget_models(upstream)
                raise mask_of_request(http).in_failure(failure) from None
            finally:
                if self._reply.started:
                    attempt.may_fail_over = False
                await body.discard_for(self._model.server.hang_up_delay)

    async def _silent_refusal(self, sent: UpstreamRequest, post: Post) -> Failure | None:
        """Returns why the server ended a stream with no event, if it has a reason to give."""
        if not self.plan.writing.stream:
            return None
        again = build_request(self.plan, self._model, sent.workarounds, sent.retries)  # since `sent` keeps no body
        return await refusal_of_the_whole(again.body, post)

    async def _read(self, body: UpstreamStream, response: UpstreamResponse, attempt: Attempt) -> None:
        """Reads a response until it is over.

        `_rewrite_and_write` handles the tokens. This loop is woken only for what has to be awaited: the headers, a
        client that is behind, and the usage, which gets only a short time after the last finish.
        """
        take = partial(self._rewrite_and_write, response, attempt)
        usage_wait = min(WAIT_FOR_USAGE_SECONDS, self._request.config.timeouts.idle / 2)
        while not response.is_over:
            try:
                async with asyncio.timeout(usage_wait) if response.choices_ended else contextlib.nullcontext():
                    has_more = await body.deliver(take)
            except TimeoutError:
                has_more = False
            if not has_more:
                self._reply.end_body(response, body_complete=body.body_complete)
            elif not response.is_over:
                await self._write_if_begun()
                with attempt.pausing_idle_limit():
                    await self._stream.drain()

    def _rewrite_and_write(self, response: UpstreamResponse, attempt: Attempt, data: bytes) -> bool:
        """Feeds one read to the reply, and writes what that gives. It runs in the event loop's read callback.

        It returns True if the next read may follow at once, and False to wake `_read`.
        """
        reply = self._reply
        record = self._record
        now = attempt.last_activity = attempt.now()
        reply.feed(response, data)
        if record.first_token is None or (record.first_answer is None and record.stats.has_answer):
            record.note_progress()
        if response.choices_ended or response.is_over:
            return False
        if not (self.plan.writing.stream and reply.started):
            return True
        return self._stream.response is not None and self._stream.write(reply.take_output(), now)

    def _response_headers(self) -> CIMultiDict[str]:
        """Returns the response's headers. They include the upstream's only if the reply has begun."""
        headers = self._upstream_headers if self._reply.started else CIMultiDict()
        headers["Content-Type"] = self._writer.content_type
        headers.setdefault("X-Request-Id", self._record.id)
        return headers

    async def _write_if_begun(self) -> None:
        """Writes what a streamed reply has ready, but does not send headers for one that has nothing yet."""
        if self.plan.writing.stream and self._reply.started:
            await self._write()

    async def _write(self, *, with_ping: bool = False) -> web.StreamResponse:
        """Writes what the reply has ready, after the headers if they are not out. It does not wait for the client."""
        response = self._stream.response
        if response is None:
            response = web.StreamResponse(headers=self._response_headers())
            response.headers.update({"Cache-Control": "no-cache"} | NO_BUFFERING)
            await self._stream.begin(response)
        data = self._reply.take_output()
        if with_ping:
            data += self._writer.ping()
        self._stream.write(data, asyncio.get_running_loop().time())
        return response
