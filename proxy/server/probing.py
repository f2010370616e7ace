"""Finds out whether a reply begins inside a thought: from the config, from what the server says, or with a probe.

Some chat templates end the prompt with `<think>`. The model then writes `Hm.</think>2`, and until the closing tag
nothing tells its thought from an answer. To stream such text under the right label, the proxy must know beforehand. A
*probe* is a tiny chat of the proxy's own (`request/probe.py`), and what it shows is a *finding*:

    The probe's reply                       Finding
    --------------------------------------  -------
    Has reasoning in a field of its own     split
    <think>Hm.</think>2                     inline
    Hm.</think>2                            opened
    2                                       none
    Reaches its token limit with no tag     unclear
    Is an error, or does not come in time   failed

A probe costs the user time, so it is the last resort. Before each try, the first of these that holds decides. Steps 1
and 2 are in `Prober.finding_for`, step 3 in `Findings`, and steps 4 to 6 in `Prober._probe`, which `Findings` calls.

1. The config or the request settles it, as `think.opened: true` does (`stated_finding` in `reply/start.py`).
2. A finding is kept for this upstream, model and `Situation`, and no reply has contradicted it.
3. A probe with the same key and Origin has just failed. The finding is `failed` until a pause is over.
4. The server is known to split the reasoning out, as Ollama does for a model with the capability `thinking`, and
   thinking is not switched off. The finding is `split`.
5. The server is llama-server, it is asked to split, and its template opens no block. The finding is `split`. This does
   not spare a long probe.
6. Otherwise a probe is sent, and the request waits for it. It is a short one, or a long one if a reply has contradicted
   the earlier finding (`compare_with`).

There are two more occasions:

- A first try that shows the model tools, and gets past step 1 without the finding `failed`, also settles the situation
  that an agent will be in next: after a tool's result if it is now after the user's words, and the other way round.
- A reply was cut before any tag, and its finding was `unclear` or `failed`, or its prompt has `/no_think`, which may
  have closed the block. A long probe then decides whether the text was a thought or the answer (`late_finding_for`).

`upstream/findings.py` keeps the findings and the pauses, and lets requests share a probe. `probe_exchange.py` sends it.
"""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Hashable
from functools import partial

from aiohttp import ClientResponse
from msgspec.structs import replace

from proxy.failure import Failure
from proxy.observe.log import log
from proxy.reply.start import is_switched_off, stated_finding
from proxy.reply.upstream_response import UpstreamResponse
from proxy.request.build import UpstreamRequest
from proxy.request.instructions import no_think_role
from proxy.request.plan import Plan, ends_in_opening_tag
from proxy.request.probe import LONG_PROBE_TOKENS, PROBE_HEADER, PROBE_TOKENS, Situation, probe_plan, situation_of
from proxy.request.refusals import Mender
from proxy.server.caller import Caller
from proxy.server.probe_exchange import rendered_prompt, run_probe
from proxy.upstream.attempt import Attempt
from proxy.upstream.findings import Probe, Subject
from proxy.wire.models import Capabilities, Finding

_TEMPLATE_SECONDS = 30  # for which llama-server may take to show a prompt


class Prober:
    """Finds out how the replies to one request begin, at one upstream.

    A `Generation` makes one for each attempt, and `launch` makes one before it reads ahead. A probe runs in that
    attempt's slot, and is sent with the caller's headers.
    """

    def __init__(self, request: Caller, plan: Plan, target: str, attempt: Attempt, capabilities: Capabilities) -> None:
        self._request = request
        self._plan = plan
        self._target = target
        self._attempt = attempt
        self._capabilities = capabilities
        self._findings = request.upstreams.findings
        self._is_asked_to_split = capabilities.server.splits_on_request and plan.lets_server_split
        self._subject_in_use: Subject | None = None  # None if the config has spared the probe

    async def finding_for(self, request: UpstreamRequest) -> Finding:
        """Returns how the reply to a request will begin, and probes if it must. It is called before each try."""
        plan = self._plan
        self._subject_in_use = None
        if stated := stated_finding(plan, request, self._attempt.upstream):
            # The config may rightly say that the template opens the block, and the server still split the thought out.
            server_splits = self._capabilities.splits_reasoning and not plan.wants_raw_reasoning
            if stated == "opened" and server_splits and not is_switched_off(plan, request):
                return "split"
            return stated
        situation = situation_of(plan, request)
        self._subject_in_use = self._subject(situation)
        found = self._findings.known(self._subject_in_use) or await self._find(self._findings.before_request, situation)
        if plan.tools.shown and not request.retries and found != "failed":
            await self._find_for_other_turn(situation)
        return found

    async def _find_for_other_turn(self, situation: Situation) -> None:
        """Settles the situation after a tool's result along with that after the user's words, or the other way round.

        An agent will need both, and in mid-conversation a probe would evict a small server's prompt cache.
        """
        other = situation._replace(after_tool=not situation.after_tool)
        if not self._findings.known(self._subject(other)):
            await self._find(self._findings.before_request, other)

    async def model_thinks(self) -> bool:
        """Returns whether the model will think before it answers this request. That may take a probe."""
        capabilities = self._capabilities
        request = Mender(self._plan, capabilities).build()
        if is_switched_off(self._plan, request):
            return False
        finding = await self.finding_for(request)
        if finding == "split":  # llama-server is taken to split without a probe, whether or not there is a thought
            return not self._is_asked_to_split or capabilities.template_mentions_thinking
        shows_otherwise = capabilities.reasoning_field or self._attempt.upstream.splits_reasoning
        return finding in ("inline", "opened", "unclear") or bool(shows_otherwise)

    async def late_finding_for(self, request: UpstreamRequest) -> Finding:
        """Returns how the reply to a request began, now that it has been cut before any tag.

        A guess will not do here, so it sends a long probe unless a sure finding is kept or probes are paused.
        """
        situation = situation_of(self._plan, request)._replace(no_think_role=no_think_role(self._plan.body))
        return await self._find(self._findings.after_cut, situation)

    def compare_with(self, response: UpstreamResponse) -> None:
        """Learns from how a client's reply has begun.

        It notes whether the server splits reasoning out unasked. And if the reply contradicts the finding that it was
        read with, the next request brings a new probe.
        """
        plan = self._plan
        cache = self._request.upstreams.capabilities
        began_in_thought = response.began_in_thought()
        if response.reasoning_field or began_in_thought:
            was_told_how = self._is_asked_to_split or plan.wants_raw_reasoning or "reasoning_format" in plan.body
            if not (was_told_how or is_switched_off(plan, response.request)):
                cache.observe(self._attempt.upstream, self._capabilities.name, splits_reasoning=not began_in_thought)
        if self._subject_in_use and began_in_thought is not None and not response.late_finding:
            self._findings.compare(self._subject_in_use, began_in_thought=began_in_thought)

    def _subject(self, situation: Situation) -> Subject:
        """Returns the key under which the finding for a situation is kept."""
        return Subject(self._attempt.upstream.url, self._capabilities.name, (self._is_asked_to_split, situation))

    async def _find(
        self, find: Callable[[Subject, Hashable, Probe], Awaitable[Finding]], situation: Situation
    ) -> Finding:
        """Asks `Findings`, which calls `_probe` if it needs to. The wait is recorded, and does not count as idle."""
        request = self._request
        attempt = self._attempt
        # A refusal may be due to the key or the Origin, so it pauses only the probes that are sent with the same.
        asker = request.origin, *request.credentials.headers_for(attempt.upstream).values()
        with attempt.pausing_idle_limit(), request.record.waiting("probe", attempt.name) as wait:
            found = await find(self._subject(situation), asker, partial(self._probe, situation))
            wait.result = found
        return found

    async def _probe(self, situation: Situation, is_long: bool) -> Finding:
        """Returns a new finding: from what the server says of itself if that is enough, or else from a probe.

        `Findings` calls it. It raises Failure if the probe fails.
        """
        request = self._request
        plan = self._plan
        upstream = self._attempt.upstream
        capabilities = await request.upstreams.capabilities.for_request(upstream, plan.model, request.credentials)
        # The probe is built for the same kind of server as the request that waits for it.
        capabilities = replace(capabilities, server_name=self._capabilities.server_name)
        probe = probe_plan(plan, situation, LONG_PROBE_TOKENS if is_long else PROBE_TOKENS)
        # With thinking off, Ollama splits nothing, though a model that cannot stop thinking still thinks.
        if capabilities.splits_reasoning and situation.thinking_enabled is not False:
            return "split"
        if self._is_asked_to_split and not is_long and await self._opens_no_block(probe, capabilities):
            return "split"

        def post(sent: UpstreamRequest) -> Awaitable[ClientResponse]:
            target = sent.own_path or self._target
            is_translated = plan.client.is_translated
            return request.post_json(upstream, target, sent.body, is_translated=is_translated, mark=PROBE_HEADER)

        try:
            found = await run_probe(probe, capabilities, post, request.config.timeouts.idle)
        except Failure as failure:
            self._report(situation, "failed", failure.cause)
            raise
        self._report(situation, found, None)
        return found

    async def _opens_no_block(self, probe: Plan, capabilities: Capabilities) -> bool:
        """Returns True only if it is certain that llama-server's prompt does not end in an opening tag.

        Under some templates that do end in one, such as `<think>`, it splits nothing though it is asked to.
        """
        request = self._request
        upstream = self._attempt.upstream
        if not capabilities.template_mentions_thinking:
            return request.upstreams.capabilities.is_complete(upstream, self._plan.model)
        with contextlib.suppress(Failure, TimeoutError):
            async with asyncio.timeout(min(_TEMPLATE_SECONDS, request.config.timeouts.idle)):
                prompt = await rendered_prompt(probe, capabilities, partial(request.json_answer, upstream))
                return not ends_in_opening_tag(prompt, probe.text.tags)
        return False

    def _report(self, situation: Situation, found: Finding, error: str | None) -> None:
        """Counts a probe that was sent, and writes its line in the log."""
        self._request.upstreams.metrics.probes.labels(self._attempt.name, found).inc()
        fields = {"id": self._request.record.id, "upstream": self._attempt.name, "model": self._plan.model[:200]}
        about = {"thinking": situation.thinking_enabled, "after_tool": situation.after_tool}
        log.put("warning" if error else "info", "probe", fields | about | {"finding": found, "error": error})
