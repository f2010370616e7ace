"""The one reply that a client gets (rules W1 to W4 and W6 in docs/behaviour.md).

Its turns put their text into its blocks, and it gives the events that come of that to the client API's Writer.
Streamed or whole, on either side, a reply goes this one way. Finishes and usage wait for its end, so that they come
last even where the upstream sent text or an error after them.
"""

import time
from collections.abc import Iterator
from functools import partial

from proxy.failure import Failure
from proxy.jsonio import new_id
from proxy.observe.tally import Tally
from proxy.observe.transcripts import Transcripts
from proxy.reply.blocks import Blocks
from proxy.reply.choice_end import end_choice
from proxy.reply.reasons import about_the_reply, why_asked_again
from proxy.reply.turn import Turn
from proxy.request.asker import Ask
from proxy.request.flow import Done, Unusable, flow
from proxy.request.plan import Plan
from proxy.text.pieces import Piece
from proxy.wire.delta import NO_EXTRAS
from proxy.wire.dialects import CHAT
from proxy.wire.events import NO_USAGE, Aside, Event, Finish, ReportedTokens, Start, Writer, reported_tokens
from proxy.wire.models import Traits


class Reply:
    def __init__(self, plan: Plan, writer: Writer, tally: Tally) -> None:
        self._plan = plan
        self._writer = writer
        self._tally = tally
        self._turn: Turn | None = None  # the latest that is no further try
        self._blocks: dict[int, Blocks] = {}  # by choice
        self._events: list[Event] = []  # not yet written
        self._unsent_events: list[Event] = []  # those of a further try
        self._output: list[bytes] = []
        self._has_last_event = self._writer_has_ended = False
        self.started = False
        self.tokens = ReportedTokens()  # once it is complete

    def turns(self, traits: Traits) -> Iterator[Turn]:
        """One for each request that the flow makes. The caller carries it to its outcome, and then takes the next.

        After the last, the reply is complete. If a Failure is raised, the caller may try another upstream, or `fail`.
        """
        asks = flow(self._plan, traits)
        ask = next(asks)
        while True:
            turn = self._new_turn(ask)
            yield turn
            assert turn.outcome
            try:
                ask = asks.send(turn.outcome)
            except StopIteration:
                return self._complete(turn if ask.faults and isinstance(turn.outcome, Done) else None)

    def _new_turn(self, ask: Ask) -> Turn:
        plan, tally = self._plan, self._tally
        tally.mends, tally.tools_as_text = ask.mends, ask.tools_are_text
        for fault in ask.faults[len(tally.asked_again) :]:
            tally.asked_again.append(fault.reason)
            if tally.transcripts:
                heading = f"Try {len(tally.asked_again) + 1}, after this note: {fault.note(tools_are_text=False)}"
                tally.transcripts.note_later_reply(heading)
                tally.transcripts.reasons.append(why_asked_again(fault))
        if ask.faults:  # its text goes into blocks that nobody gets
            unsent, unsent_events = Tally(transcripts=tally.transcripts), self._unsent_events
            return Turn(plan, ask, unsent, lambda choice: Blocks(choice, unsent_events, 0, plan.tools))
        if tally.transcripts and ask.follows_cut and not tally.transcripts.later_replies:
            tally.transcripts.note_later_reply("Here the thought was cut. The second reply, with thinking off:")
        self._turn = Turn(plan, ask, tally, self._blocks_of)
        return self._turn

    def fall_back(self, failure: Failure) -> Failure | None:
        """Whatever goes wrong while asking again, the client gets the first reply, or the failure that it ended in.

        Returns the failure that the client must be told of, or None if the reply is now complete.
        """
        if not (self._turn and isinstance(self._turn.outcome, Unusable)):
            return failure
        try:
            self._complete(None)
        except Failure as first_failure:
            return first_failure
        return None

    def _complete(self, further: Turn | None) -> None:
        """`further` is the try that succeeded. Without one, it raises the failure that the first turn ended in."""
        if not further and self._turn and self._turn.failure:
            raise self._turn.failure
        self._close(None, further)

    def feed(self, turn: Turn, data: bytes) -> None:
        try:
            turn.feed(data)
        finally:  # what came before a failure is not lost
            self._write_events()

    def end(self, turn: Turn, *, body_complete: bool) -> None:
        try:
            turn.end(body_complete=body_complete)
        finally:
            self._write_events()

    def fail_turn(self, turn: Turn, failure: Failure) -> None:
        """Raises it again if it can only end the reply."""
        if self._tally.transcripts:
            self._tally.transcripts.note_upstream_error(failure.upstream_words)
        turn.fail(failure)

    def fail(self, failure: Failure) -> None:
        if not self._has_last_event:
            self._close(failure)
        elif not self._writer_has_ended:  # it found at the very end that it cannot write this reply
            self._output.append(self._writer.end(failure))

    def take_output(self) -> bytes:
        output, self._output = self._output, []
        return b"".join(output)

    def held_text(self) -> list[Piece]:
        return self._turn.choices[0].chain.waiting() if self._turn and 0 in self._turn.choices else []

    def _blocks_of(self, choice: int) -> Blocks:
        if choice not in self._blocks:
            self._start()
            self._blocks[choice] = Blocks(choice, self._events, self._plan.limits.reply_bytes, self._plan.tools)
        return self._blocks[choice]

    def _write_events(self) -> None:
        if not self.started and self._turn and self._turn.reader.head:  # its first event had no choices
            self._start()
        try:
            self._output += map(self._writer.write, self._events)
        finally:
            self._events.clear()
            self._unsent_events.clear()

    def _start(self) -> None:
        if not self.started:
            self.started, head = True, (self._turn and self._turn.reader.head) or {}
            name = self._plan.asked_model or head.get("model") or self._plan.model or "unknown"
            created = head.get("created") or int(time.time())
            self._events.append(Start(str(head.get("id") or new_id("chatcmpl-")), created, name))

    def _close(self, failure: Failure | None, further: Turn | None = None) -> None:
        plan, turn = self._plan, self._turn
        self._start()
        if not self._blocks and plan.dialect is CHAT:
            self._events.append(Aside(0, NO_EXTRAS))  # for the role
        if turn and (self._blocks or further):
            rescue = further.choice(0) if further else None
            end = partial(end_choice, tally=self._tally, complete=not failure)
            self._events += [end(turn.choice(n), rescue) for n in sorted(self._blocks) or [0]]
            if self._tally.transcripts:
                self._explain(self._tally.transcripts, further or turn, was_rescued=further is not None)
        else:
            self._tally.finish = "error" if failure else "stop"
            self._events.append(Finish(0, self._tally.finish, None, NO_EXTRAS))
        usage = last.usage() if (last := further or turn) else NO_USAGE
        self._tally.tokens = self.tokens = reported_tokens(usage.tokens, usage.timings)
        self._events.append(usage)
        self._write_events()
        self._has_last_event, self._turn = True, None  # which frees the turn at once, as it refers to this reply
        self._output.append(self._writer.end(failure))
        self._writer_has_ended = True

    def _explain(self, transcripts: Transcripts, last: Turn, *, was_rescued: bool) -> None:
        if self._tally.asked_again and not was_rescued:
            transcripts.reasons.append("No further try did better, so the client got the first reply.")
        calls = last.choices[0].calls if 0 in last.choices else []
        transcripts.reasons += about_the_reply(self._plan, transcripts, calls, self._tally.finish)
