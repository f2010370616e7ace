"""The one reply that a client gets (rules W1 to W4 and W6 in docs/behaviour.md).

It takes deltas from a Reader, has each Choice rewrite its own, and gives the events to the client API's Writer.
Streamed or whole, on either side, a reply goes this one way. Finishes and usage wait for its end, so that they come
last even where the upstream sent text or an error after them.
"""

import time
from collections.abc import Iterable

from proxy.failure import Failure
from proxy.jsonio import Json, decoded, new_id
from proxy.rewrite.asking import Asking
from proxy.rewrite.choice import Choice
from proxy.rewrite.plan import Plan
from proxy.rewrite.tally import Tally
from proxy.text.pieces import Piece
from proxy.text.runaway import Runaway
from proxy.wire.delta import NO_EXTRAS, Delta, Token
from proxy.wire.dialects import CHAT, NATIVE
from proxy.wire.events import Aside, Event, Finish, Start, Usage, Writer, usage_from_timings
from proxy.wire.reader import Reader
from proxy.wire.sse import Framer

_NOTHING_READ = Reader(CHAT, Framer(0))  # stands in until an upstream is asked, and is never fed


class Reply:
    """`feed` and `end` raise Failure; `fail` then ends the client's stream. `take_output` gives the bytes so far."""

    def __init__(self, plan: Plan, writer: Writer, tally: Tally) -> None:
        self._plan = plan
        self._writer = writer
        self._tally = tally
        self._reader = _NOTHING_READ
        self._asking: Asking
        self._choices: dict[int, Choice] = {}
        self._ended_choices: set[int] = set()
        self._events: list[Event] = []  # not yet written
        self._output: list[bytes] = []
        self._writer_has_ended = False
        self.started = False
        self.choices_ended = False  # usage or an error may still come
        self.thought_was_cut = False  # the caller must hang up, and ask again
        self.over = False

    @property
    def has_read_an_event(self) -> bool:
        """Of the latest response."""
        return self._reader.head is not None

    def read_from(self, asking: Asking) -> None:
        """What is fed from now on is the response to a new request."""
        self._asking, self._reader, self.thought_was_cut = asking, self._plan.new_reader(), False
        if self._plan.dialect is CHAT and not asking.after_cut:
            self._tally.belief, self._tally.belief_is_fixed = asking.expectation.belief, asking.expectation.is_fixed
        for choice in self._choices.values():
            choice.begin_response(asking)

    def feed(self, data: bytes) -> None:
        self._rewrite(self._reader.feed(data))

    def end(self, *, body_complete: bool) -> None:
        """The upstream has no more to send."""
        self._rewrite(self._reader.end(body_complete=body_complete))
        if self.over or self.thought_was_cut:
            return
        if not (self.choices_ended or self._reader.failed_finish or (body_complete and self._reader.has_choices)):
            raise Failure(502, "The upstream sent no reply") if body_complete else Failure.broken_off()
        self._finish()

    def fail(self, failure: Failure) -> None:
        if not self.over:
            self._close(failure)
        elif not self._writer_has_ended:  # it found at the very end that it cannot write this reply
            self._output.append(self._writer.end(failure))

    def take_output(self) -> bytes:
        output, self._output = self._output, []
        return b"".join(output)

    def held_text(self) -> list[Piece]:
        return self._choices[0].chain.waiting() if 0 in self._choices else []

    def _rewrite(self, deltas: Iterable[Token | Delta]) -> None:
        try:
            for delta in deltas:
                if isinstance(delta, Token):
                    choice = self._choices[delta.choice]
                    choice.feed_piece(delta.piece, delta.extras)
                else:
                    choice = self._choices.get(delta.choice) or self._new_choice(delta.choice)
                    choice.feed(delta)
                if choice.finish or choice.stop_string:
                    self._ended_choices.add(delta.choice)
                    self.choices_ended = len(self._ended_choices) == self._plan.choices
                    if self.choices_ended and not all(one.finish for one in self._choices.values()):
                        self._finish_early()
                        return
                elif choice.meter and choice.meter.runaway and choice.chain.labeller.is_thinking:
                    self._cut_thought(choice, choice.meter.runaway)
                    return
            if self._reader.done:
                self._finish()
        finally:
            if not self.started and self._reader.head:  # its first event had no choices
                self._start()
            self._write_events()

    def _start(self) -> None:
        self.started = True
        head = self._reader.head or {}
        name = self._plan.asked_model or head.get("model") or self._plan.model or "unknown"
        self._events.append(
            Start(str(head.get("id") or new_id("chatcmpl-")), head.get("created") or int(time.time()), name)
        )

    def _new_choice(self, index: int) -> Choice:
        if not self.started:
            self._start()
        self._choices[index] = Choice(self._plan, index, self._asking, self._tally, self._events)
        return self._choices[index]

    def _cut_thought(self, choice: Choice, cause: Runaway) -> None:
        self._tally.thought_cut = self._tally.thought_cut or cause
        if self._asking.after_cut:
            choice.finish = "length"
            self._finish_early()
        else:
            choice.abandon_thought()
            self.thought_was_cut = True

    def _finish_early(self) -> None:
        """The upstream is still generating, so its usage will not be waited for."""
        if self._plan.dialect is not NATIVE:
            self._reader.usage = self._reader.usage or usage_from_timings(decoded(self._reader.timings))
        self._finish()

    def _finish(self) -> None:
        if reason := self._reader.failed_finish:
            raise Failure(502, f"The upstream ended the reply with finish_reason `{reason}`")
        self._close(None)

    def _close(self, failure: Failure | None) -> None:
        reader = self._reader
        if not self.started:
            self._start()
        self._events += [choice.end(complete=not failure) for _, choice in sorted(self._choices.items())]
        if not self._choices:
            reason = self._tally.finish = "error" if failure else "stop"
            role = [Aside(0, NO_EXTRAS)] if self._plan.dialect is CHAT else []
            self._events += [*role, Finish(0, reason, None, NO_EXTRAS)]
        tokens = reader.usage and _with_total(reader.usage)
        self._events.append(Usage(tokens, decoded(reader.timings), reader.closing_extras, reader.usage_came_alone))
        self._write_events()
        self.over = True
        self._output.append(self._writer.end(failure))
        self._writer_has_ended = True

    def _write_events(self) -> None:
        try:
            self._output += map(self._writer.write, self._events)
        finally:
            self._events.clear()


def _with_total(usage: Json) -> Json:
    if usage.get("total_tokens"):
        return usage
    counts = [usage.get("prompt_tokens"), usage.get("completion_tokens")]
    return usage | {"total_tokens": sum(n for n in counts if isinstance(n, int))}
