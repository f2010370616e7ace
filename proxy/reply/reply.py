"""The one reply that a client gets.

The upstream's responses put their text into its blocks, and it gives the events that come of that to the client API's
Writer. Streamed or whole, on either side, a reply goes this one way. Finishes and usage wait for its end, so that they
come last even where the upstream sent text or an error after them.
"""

import time
from collections.abc import Iterator

from proxy.failure import Failure
from proxy.jsonio import new_id
from proxy.observe.stats import Ending, Stats, Try
from proxy.observe.transcripts import BothEnds
from proxy.reply.blocks import Blocks
from proxy.reply.choice_end import end_choice
from proxy.reply.reasons import about_the_reply
from proxy.reply.upstream_response import UpstreamResponse
from proxy.request.build import UpstreamRequest
from proxy.request.flow import flow
from proxy.request.plan import Plan
from proxy.text.pieces import Piece
from proxy.wire.delta import NO_EXTRAS
from proxy.wire.dialects import CHAT
from proxy.wire.events import NO_USAGE, Aside, Event, Finish, ReportedTokens, Start, Writer, reported_tokens
from proxy.wire.models import Capabilities

# Where a retry has no answer either, the finish says why.
_FINISHES: dict[Ending | None, str] = {"length": "length", "loop": "length", "filtered": "content_filter"}


class Reply:
    def __init__(self, plan: Plan, writer: Writer, stats: Stats) -> None:
        self._plan = plan
        self._writer = writer
        self._stats = stats
        self._responses: list[UpstreamResponse] = []  # the latest of each try
        self._blocks: dict[int, Blocks] = {}  # by choice
        self._events: list[Event] = []  # not yet written
        self._unsent_events: list[Event] = []  # those of a retry that is held
        self._output: list[bytes] = []
        self._has_last_event = self._writer_has_ended = False
        self.started = False
        self.tokens = ReportedTokens()  # once it is complete

    def responses(self, capabilities: Capabilities) -> Iterator[UpstreamResponse]:
        """One for each request that the flow makes. The caller carries it until it is over, and then takes the next.

        After the last, the reply is complete. If a Failure is raised, the caller may try another upstream, or `fail`.
        """
        requests = flow(self._plan, capabilities)
        request = next(requests)
        while True:
            yield (response := self._new_response(request))
            try:
                request = requests.send(response.outcome)
            except StopIteration:
                return self._complete()

    def _new_response(self, request: UpstreamRequest) -> UpstreamResponse:
        number, stats = len(request.retries), self._stats
        this_try = Try(mends=request.mends, tools_as_text=request.tools_are_text)
        if request.retries:
            this_try.reason = request.retries[-1].reason
            this_try.note = "" if request.continues_thought else request.retries[-1].note
        this_try.text = BothEnds() if stats.transcripts else None
        stats.tries[number:] = [this_try]
        blocks_of = self._blocks_of if request.streams else self._unsent
        self._responses[number:] = [response := UpstreamResponse(self._plan, request, stats, blocks_of)]
        return response

    def fall_back(self, failure: Failure) -> Failure | None:
        """Whatever goes wrong while asking again, the client gets what it would have got without.

        Returns the failure that the client must be told of, or None if the reply is now complete.
        """
        if not self._responses[1:] or self._has_last_event:
            return failure
        if not self._responses[-1].is_over:
            self._stats.latest.error = failure.cause
        try:
            self._complete()
        except Failure as first_failure:
            return first_failure
        return None

    def _complete(self) -> None:
        shown, correction = self._shown_and_correction()
        if shown.failure and not (correction or shown.request.retries):
            raise shown.failure
        self._close(None)

    def _shown_and_correction(self) -> tuple[UpstreamResponse, UpstreamResponse | None]:
        """The response whose answer the client has seen, or else the first; and a later one that mends its calls."""
        first, last = self._responses[0], self._responses[-1]
        streamed = [one for one in self._responses[1:] if one.request.streams and one.has_output]
        return streamed[-1] if streamed else first, last if last.is_usable_correction else None

    def feed(self, response: UpstreamResponse, data: bytes) -> None:
        try:
            response.feed(data)
        finally:  # what came before a failure is not lost
            self._write_events()

    def end(self, response: UpstreamResponse, *, body_complete: bool) -> None:
        try:
            response.end(body_complete=body_complete)
        finally:
            self._write_events()

    def fail_response(self, response: UpstreamResponse, failure: Failure) -> None:
        """Raises it again if it can only end the reply."""
        self._stats.note_upstream_error(failure.upstream_words)
        response.fail(failure)

    def fail(self, failure: Failure) -> None:
        if not self._has_last_event:
            self._close(failure)
        elif not self._writer_has_ended:  # it found at the very end that it cannot write this reply
            self._output.append(self._writer.end(failure))

    def take_output(self) -> bytes:
        output, self._output = self._output, []
        return b"".join(output)

    def held_text(self) -> list[Piece]:
        choice = self._responses[-1].choices.get(0) if self._responses else None
        return choice.chain.waiting() if choice else []

    def _unsent(self, choice: int) -> Blocks:
        return Blocks(choice, self._unsent_events, 0, self._plan.tools.declared)

    def _blocks_of(self, choice: int) -> Blocks:
        if choice not in self._blocks:
            self._start()
            limit = self._plan.limits.reply_bytes
            self._blocks[choice] = Blocks(choice, self._events, limit, self._plan.tools.declared)
        return self._blocks[choice]

    def _write_events(self) -> None:
        if not self.started and self._responses and self._responses[0].reader.head:  # its first event had no choices
            self._start()
        try:
            self._output += map(self._writer.write, self._events)
        finally:
            self._events.clear()
            self._unsent_events.clear()

    def _start(self) -> None:
        if not self.started:
            self.started, head = True, (self._responses and self._responses[0].reader.head) or {}
            name = self._plan.asked_model or head.get("model") or self._plan.model or "unknown"
            created = head.get("created") or int(time.time())
            self._events.append(Start(str(head.get("id") or new_id("chatcmpl-")), created, name))

    def _close(self, failure: Failure | None) -> None:
        self._start()
        if not self._blocks and self._plan.dialect is CHAT:
            self._events.append(Aside(0, NO_EXTRAS))  # for the role
        shown, correction = self._shown_and_correction() if self._responses else (None, None)
        if shown and (self._blocks or correction):
            self._end_choices(shown, correction, complete=not failure)
        else:
            self._stats.finish = "error" if failure else "stop"
            self._events.append(Finish(0, self._stats.finish, None, NO_EXTRAS))
        usage = used.usage() if (used := correction or shown) else NO_USAGE
        self._stats.tokens = self.tokens = reported_tokens(usage.tokens, usage.timings)
        self._events.append(usage)
        self._write_events()
        self._has_last_event, self._responses = True, []  # which frees them at once, as they refer to this reply
        self._output.append(self._writer.end(failure))
        self._writer_has_ended = True

    def _end_choices(self, shown: UpstreamResponse, correction: UpstreamResponse | None, *, complete: bool) -> None:
        stats, used = self._stats, correction or shown
        used.this_try.is_used = True
        broke_off = shown.failure or not shown.completion
        if shown.request.retries and broke_off:
            shown.choice(0).cut_short()
        elif stats.tries[1:] and not (shown.has_output or shown.choice(0).thought_as_answer()):
            shown.choice(0).finish = _FINISHES.get(stats.latest.end) or shown.choice(0).finish
        corrected = correction.choice(0) if correction else None
        for choice in map(shown.choice, sorted(self._blocks) or [0]):
            choice.end(complete=complete)
            self._events.append(end_choice(choice, corrected, stats, complete=complete))
        if transcripts := stats.transcripts:
            transcripts.reasons += about_the_reply(self._plan, used.choice(0), transcripts.sent, stats.finish)
