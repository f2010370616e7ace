"""What one generation has to do with the server's prompt cache: why it missed, and what is read ahead after it.

A server reuses its cache only up to the first token that differs. Many templates drop a tool loop's thoughts once the
user writes again, so the whole loop would be read anew while the user waits. To *read ahead* is to send that next turn
early, with a placeholder for the user's words, while the user is still reading the answer.

A reply leaves such a *reading* behind if all of these hold:

- The request may end a tool loop (`may_end_a_tool_loop` in `request/read_ahead.py`): `read_ahead` is on, tools are in
  use, one choice is asked for, the assistant's latest message made calls, and `cache_prompt` is not false.
- The reply does end it: it has an answer and no call, and was short enough to be kept.
- The server keeps a prompt cache and costs no money, as llama-server and Ollama do.
- The config has not been reloaded since the request began, and the proxy is not shutting down.

For example, in a chat with tools:

    The request ends with   The reply is   Read ahead
    ----------------------  -------------  -----------------------------------------
    The user's first words  An answer      Nothing, since there was no loop
    A tool's result         Another call   Nothing, since the loop goes on
    A tool's result         An answer      The chat, that answer and the placeholder

Nothing is sent from here. The reading becomes the attempt's `follow_up`, and `reading.py` tells the rest of its life.
"""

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
from proxy.wire.outline import Outline, conversation_of, outline_of


class PromptCache:
    """Holds what one generation knows of its prompt: the outline, and the answer that the client was sent.

    A `Generation` has one. It writes its reply through `writer`, which keeps a copy if a reading may follow, and calls
    `after_reply` once the reply is complete.
    """

    def __init__(self, request: ClientRequest, job: GenerationJob, plan: Plan, writer: Writer) -> None:
        self._request = request
        self._job = job
        self._plan = plan
        self._outline: Outline | None = None
        self._sent = SentAnswer(writer, plan.limits.held_bytes) if may_end_a_tool_loop(plan) else None
        self.writer: Writer = self._sent or writer

    def outline(self) -> Outline | None:
        """Returns the hashes by which this chat is compared with others, or None if it is no readable chat."""
        if self._outline is None and self._plan.dialect is CHAT:
            with contextlib.suppress(Failure, ValueError, RecursionError):
                self._outline = outline_of(self._plan.body)
        return self._outline

    def after_reply(self, attempt: Attempt, capabilities: Capabilities, workarounds: Workarounds) -> None:
        """Explains a cache miss, and leaves a reading if the reply has ended a tool loop.

        `workarounds` are those with which the server has taken the request. A request that cannot be read or predicted
        is passed over in silence, since nothing here may cost the client its reply.
        """
        if not capabilities.server.keeps_prompt_cache:
            return
        with contextlib.suppress(Failure, ValueError, RecursionError):
            self._explain_a_miss(attempt, capabilities)
            if not (self._sent and self._sent.ends_the_turn):
                return
            if self.outline() and self._request.upstreams.pool.may_read_ahead(self._request.config):
                attempt.follow_up = self._reading_of_next_turn(self._sent, attempt, capabilities, workarounds)

    def _explain_a_miss(self, attempt: Attempt, capabilities: Capabilities) -> None:
        """Compares a long prompt with those that the server has read, and notes for the log why it missed."""
        stats = self._request.record.stats
        prompt, cached, _ = stats.tries[0].tokens
        if not prompt or prompt < NOTABLE_TOKENS or cached is None:
            return
        if outline := self.outline():
            conversation = conversation_of(self._job.body)
            stats.cache_miss = self._request.upstreams.read_prompts.note(
                attempt.upstream.url, capabilities.server, conversation, self._plan.body, outline, prompt, cached
            )

    def _reading_of_next_turn(
        self, sent: SentAnswer, attempt: Attempt, capabilities: Capabilities, workarounds: Workarounds
    ) -> PromptReading:
        """Makes the reading: the client's next request as it is predicted, under the same rules and headers."""
        request = self._request
        job = self._job
        needs = self._plan.client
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
            conversation=conversation_of(job.body),
        )
