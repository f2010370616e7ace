"""Asks an upstream about a chat before it is sent: what its prompt will be, and how its reply will begin."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Hashable
from functools import partial
from typing import Any, TypeVar

from aiohttp import ClientResponse
from msgspec.structs import replace

from proxy.failure import Failure
from proxy.jsonio import dig
from proxy.observe.log import log
from proxy.reply.opening import may_forbid_a_thought, stated_finding
from proxy.reply.probe_reader import ProbeReader
from proxy.reply.upstream_response import UpstreamResponse
from proxy.request.build import UpstreamRequest
from proxy.request.plan import Plan, ends_in_opening_tag
from proxy.request.probe import PROBE_HEADER, PROBE_TOKENS, SECOND_PROBE_TOKENS, Situation, probe_plan, situation_of
from proxy.request.refusals import Mender
from proxy.server.client_request import ClientRequest
from proxy.upstream.attempt import Attempt
from proxy.upstream.masking import mask_of_request
from proxy.upstream.transport import refusal
from proxy.upstream.upstream_stream import UpstreamStream
from proxy.wire.body import Body
from proxy.wire.models import Capabilities, Finding

T = TypeVar("T")
_PATIENCE_SECONDS = 30  # for each token


async def _send_with_mends(plan: Plan, capabilities: Capabilities, send: Callable[[bytes], Awaitable[T]]) -> T:
    mender = Mender(plan, capabilities)
    request = mender.build()
    while True:
        try:
            return await send(request.take_body())
        except Failure as failure:
            request = mender.mend(request, failure)


async def rendered_prompt(plan: Plan, capabilities: Capabilities, post: Callable[[str, Body], Awaitable[Any]]) -> str:
    """llama-server shows the prompt that a request becomes. Raises Failure."""
    answer = await _send_with_mends(plan, capabilities, lambda data: post("/apply-template", Body(data)))
    if not isinstance(prompt := dig(answer, "prompt"), str):
        raise Failure.unreadable("it has no prompt")
    return prompt


async def run_probe(
    plan: Plan, capabilities: Capabilities, post: Callable[[bytes], Awaitable[ClientResponse]], patience: float
) -> Finding:
    """It hangs up as soon as it knows. Raises Failure."""

    async def send(data: bytes) -> Finding:
        async with asyncio.timeout(patience) as limit, await post(data) as response:
            if response.status != 200:
                raise await refusal(response)
            try:
                return await _read(UpstreamStream(response), ProbeReader(plan), limit, patience)
            except Failure as failure:
                raise mask_of_request(response).in_failure(failure) from None

    try:
        return await _send_with_mends(plan, capabilities, send)
    except TimeoutError:
        raise Failure(504, f"The probe got no token for {patience:g} s") from None


async def _read(body: UpstreamStream, reader: ProbeReader, limit: asyncio.Timeout, patience: float) -> Finding:
    def take(data: bytes) -> bool:
        tokens = reader.tokens
        reader.feed(data)
        if reader.tokens > tokens and not limit.expired():  # a keep-alive does not count
            limit.reschedule(asyncio.get_running_loop().time() + patience)
        return not reader.finding

    await body.deliver(take)
    if body.broke_off and not reader.finding:
        raise Failure.broken_off()
    return reader.finding or reader.end()


class Prober:
    """For one request at one upstream. A probe takes that request's slot and headers."""

    def __init__(
        self, request: ClientRequest, plan: Plan, target: str, attempt: Attempt, capabilities: Capabilities
    ) -> None:
        self._request = request
        self._plan = plan
        self._target = target
        self._attempt = attempt
        self._capabilities = capabilities
        self._findings = request.upstreams.findings
        self._is_asked_to_split = capabilities.is_llama_server and plan.lets_server_split
        self._key_in_use: Hashable = None

    async def finding_for(self, request: UpstreamRequest) -> Finding:
        plan, self._key_in_use = self._plan, None
        if stated := stated_finding(plan, request, self._attempt.upstream):
            server_splits = self._capabilities.splits_reasoning and not plan.wants_raw_reasoning
            return "split" if stated == "opened" and server_splits else stated
        situation = situation_of(plan, request)
        self._key_in_use = key = self._key(situation)
        found = self._findings.known(key) or await self._find(situation)
        # An agent will need both. In mid-conversation, a probe would evict a small server's prompt cache.
        if plan.tools.shown and not request.retries and found not in ("failed", "likely"):
            await self._find(situation._replace(after_tool=not situation.after_tool))
        return found

    def compare_with(self, response: UpstreamResponse) -> None:
        """A reply that contradicts the finding brings a new probe."""
        plan, cache = self._plan, self._request.upstreams.capabilities
        began_in_thought = response.began_in_thought()
        was_told_how = self._is_asked_to_split or plan.wants_raw_reasoning or "reasoning_format" in plan.body
        if (response.reasoning_field or began_in_thought) and not was_told_how:
            cache.observe(self._attempt.upstream, self._capabilities.name, splits_reasoning=not began_in_thought)
        if self._key_in_use and began_in_thought is not None:
            is_conclusive = began_in_thought or not may_forbid_a_thought(plan, response.request)
            self._findings.compare(self._key_in_use, began_in_thought=began_in_thought, is_conclusive=is_conclusive)

    def _key(self, situation: Situation) -> Hashable:
        return self._attempt.upstream.url, self._capabilities.name, self._is_asked_to_split, situation

    async def _find(self, situation: Situation) -> Finding:
        """A refusal may be due to the client's key or Origin, or to a name that the upstream does not list."""
        if found := self._findings.known(self._key(situation)):
            return found
        request, upstream = self._request, self._attempt.upstream
        listed = request.upstreams.catalog.known(upstream).by_any_name
        subject = upstream.url if listed and self._capabilities.name not in listed else self._key(situation)
        pause_key = subject, request.http.headers.get("Origin"), *request.credentials.headers_for(upstream).values()
        with self._attempt.pausing_idle_limit():
            return await self._findings.find(self._key(situation), pause_key, partial(self._probe, situation))

    async def _probe(self, situation: Situation, is_second: bool) -> Finding:
        request, plan, upstream = self._request, self._plan, self._attempt.upstream
        capabilities = await request.upstreams.capabilities.for_request(upstream, plan.model, request.credentials)
        # The probe takes the server for what the waiting request does.
        capabilities = replace(capabilities, is_llama_server=self._capabilities.is_llama_server)
        probe = probe_plan(plan, situation, SECOND_PROBE_TOKENS if is_second else PROBE_TOKENS)
        patience = min(_PATIENCE_SECONDS, request.config.timeouts.idle)
        may_split = self._is_asked_to_split and not is_second
        if capabilities.splits_reasoning or (may_split and await self._opens_no_block(probe, capabilities, patience)):
            return "split"
        is_translated = plan.client.is_translated
        post = partial(request.post_json, upstream, self._target, is_translated=is_translated, mark=PROBE_HEADER)
        try:
            found = await run_probe(probe, capabilities, post, patience)
        except Failure as failure:
            self._report(situation, "failed", failure.cause)
            raise
        self._report(situation, found, None)
        return found

    async def _opens_no_block(self, probe: Plan, capabilities: Capabilities, patience: float) -> bool:
        """False unless that is certain. llama-server splits nothing under some templates that do open one."""
        request, upstream = self._request, self._attempt.upstream
        if not capabilities.template_mentions_thinking:
            return request.upstreams.capabilities.is_complete(upstream, self._plan.model)
        with contextlib.suppress(Failure, TimeoutError):
            async with asyncio.timeout(patience):
                prompt = await rendered_prompt(probe, capabilities, partial(request.json_answer, upstream))
                return not ends_in_opening_tag(prompt, probe.text.tags)
        return False

    def _report(self, situation: Situation, found: Finding, error: str | None) -> None:
        self._request.upstreams.metrics.probes.labels(self._attempt.name, found).inc()
        fields = {"id": self._request.record.id, "upstream": self._attempt.name, "model": self._plan.model[:200]}
        about = {"thinking": situation.thinking_enabled, "after_tool": situation.after_tool}
        log.put("warning" if error else "info", "probe", fields | about | {"finding": found, "error": error})
