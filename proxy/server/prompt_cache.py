"""What one generation has to do with the server's prompt cache: why it missed, and what is read ahead after it."""

import contextlib

from proxy.apis.base import GenerationJob
from proxy.failure import Failure
from proxy.reply.sent_answer import SentAnswer
from proxy.request.build import Workarounds
from proxy.request.plan import Plan, make_plan
from proxy.request.read_ahead import READ_AHEAD_HEADER, may_end_a_tool_loop, next_turn
from proxy.server.client_request import ClientRequest
from proxy.server.reading import Destination, PromptReading
from proxy.upstream.attempt import Attempt
from proxy.wire.cache_miss import NOTABLE_TOKENS
from proxy.wire.dialects import CHAT
from proxy.wire.events import Writer
from proxy.wire.models import Capabilities
from proxy.wire.outline import Outline, outline_of


class PromptCache:
    """A `Generation` has one, and writes its reply through `writer`."""

    def __init__(self, request: ClientRequest, job: GenerationJob, plan: Plan, writer: Writer) -> None:
        self._request = request
        self._job = job
        self._plan = plan
        self._outline: Outline | None = None
        self._sent = SentAnswer(writer, plan.limits.held_bytes) if may_end_a_tool_loop(plan) else None
        self.writer: Writer = self._sent or writer

    def outline(self) -> Outline | None:
        """None unless the request is a chat that can be read."""
        if self._outline is None and self._plan.dialect is CHAT:
            with contextlib.suppress(Failure, ValueError, RecursionError):
                self._outline = outline_of(self._plan.body)
        return self._outline

    def after_reply(self, attempt: Attempt, capabilities: Capabilities, workarounds: Workarounds) -> None:
        """`workarounds` are those with which the server has taken the request. Nothing here may cost the reply."""
        if capabilities.server.keeps_prompt_cache:
            with contextlib.suppress(Failure, ValueError, RecursionError):
                self._explain_a_miss(attempt, capabilities)
                may_read_ahead = self._request.upstreams.pool.may_read_ahead(self._request.config)
                if self._sent and self._sent.ends_the_turn and may_read_ahead:
                    attempt.follow_up = self._reading_of_next_turn(self._sent, attempt, capabilities, workarounds)

    def _explain_a_miss(self, attempt: Attempt, capabilities: Capabilities) -> None:
        stats, read_prompts = self._request.record.stats, self._request.upstreams.read_prompts
        prompt, cached, _ = stats.tries[0].tokens
        if prompt and prompt >= NOTABLE_TOKENS and cached is not None and (outline := self.outline()):
            url, server = attempt.upstream.url, capabilities.server
            stats.cache_miss = read_prompts.note(url, server, self._plan.body, outline, prompt, cached)

    def _reading_of_next_turn(
        self, sent: SentAnswer, attempt: Attempt, capabilities: Capabilities, workarounds: Workarounds
    ) -> PromptReading:
        request, job, needs = self._request, self._job, self._plan.client
        body = next_turn(job.body, sent.thought.text, sent.answer.text, client_drops_thoughts=needs.drops_thoughts)
        headers = request.json_headers(attempt.upstream, is_translated=needs.is_translated, mark=READ_AHEAD_HEADER)
        return PromptReading(
            request.upstreams,
            Destination(request.config, attempt.name, job.target, headers, request.credentials),
            make_plan(CHAT, body, needs, self._plan.rules, self._plan.limits),
            capabilities,
            workarounds,
            guessed_messages=2,  # the answer, and the user's words
            after_request=request.record.id,
        )
