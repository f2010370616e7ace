"""One choice of a reply: the upstream's deltas go through the text filters, and come out as events."""

from msgspec.structs import replace

from proxy.rewrite.asking import Asking
from proxy.rewrite.blocks import Blocks
from proxy.rewrite.call_numbering import CallNumbering
from proxy.rewrite.destinations import destinations
from proxy.rewrite.plan import Plan
from proxy.rewrite.promotion import Promotion
from proxy.rewrite.reasoning_copies import without_reasoning
from proxy.rewrite.tally import Tally
from proxy.rewrite.token_data import TokenData
from proxy.text.chain import Chain
from proxy.text.pieces import Call, End, Piece
from proxy.text.runaway import ThoughtMeter
from proxy.wire.delta import NO_EXTRAS, NOTHING, Delta, Extras
from proxy.wire.dialects import CHAT
from proxy.wire.events import Aside, Event, Finish, Text
from proxy.wire.reader import FAILED_FINISHES

_KNOWN_FINISHES = ("stop", "length", "tool_calls", "content_filter")
_CUT_SHORT = (*FAILED_FINISHES, "length", "content_filter")


class Choice:
    def __init__(self, plan: Plan, index: int, asking: Asking, tally: Tally, events: list[Event]) -> None:
        self._plan = plan
        self._index = index
        self._tally = tally
        self._events = events  # where they are put
        self._transcripts = tally.transcripts if index == 0 else None
        self._destinations = destinations(plan.reasoning_format, plan.rules.reasoning_fields)
        self._numbering = CallNumbering()
        self._blocks = Blocks(index, events, plan.limits.reply_bytes, plan.declared_tools)
        self._needs_role = plan.dialect is CHAT
        self._has_recovered_call = False
        self._latest_extras = NO_EXTRAS
        self.finish: str | None = None  # the upstream's; it is passed on only when the reply ends
        self.stop_string: str | None = None  # the one that matched
        self.begin_response(asking)

    def begin_response(self, asking: Asking) -> None:
        """The filters start anew for each upstream response; the blocks go on."""
        plan, expectation = self._plan, asking.expectation
        opening, budget = expectation.opening(self._index), None if asking.after_cut else plan.budget
        may_be_cut = plan.switch is not False and (budget or plan.cuts_loops)
        self.meter = ThoughtMeter(budget, plan.cuts_loops) if may_be_cut else None
        self.chain = Chain(plan.text, opening, self.meter)
        self._expectation = expectation
        self._token_data: TokenData | None = None  # until some comes
        is_wanted = plan.rules.promote_reasoning or (opening.belief == "opened" and expectation.may_promote)
        may_promote = is_wanted and "markup" not in self._destinations and not plan.text.stops
        self._promotion = Promotion(plan) if may_promote else None

    def abandon_thought(self) -> None:
        """Gives up what the filters hold, as if the response had broken off."""
        self._put_in_blocks(self.chain.flush("broken_off"), self._latest_extras)
        self._learn(ended_normally=False)

    def feed_piece(self, piece: Piece, extras: Extras, has_other_fields: bool = False) -> None:
        if self.stop_string:
            return
        self._tally.has_token = True
        if not self.finish:
            self._latest_extras = extras
        if piece.call and not piece.call.name and self._numbering.calls:
            self._add_call(piece, piece.call, extras, has_other_fields)  # the filters have seen its start
        else:
            self._put_in_blocks(self.chain.feed(piece), extras, has_other_fields)

    def feed(self, delta: Delta) -> None:
        gate, extras, first_new_event = self.chain.gate, delta.extras, len(self._events)
        if delta.reasoning_field:
            self._expectation.note_reasoning_field(delta.reasoning_field)
        if "reasoning" not in self._destinations or (gate and gate.matched is not False):
            extras = without_reasoning(extras)
        for_every_text = replace(extras, message=NOTHING) if extras.message else extras
        if not self.stop_string and (delta.finish or not self.finish):
            self._latest_extras = for_every_text
        if self._needs_role or (not (delta.pieces or self.stop_string) and _is_news(extras)):
            self._events.append(Aside(self._index, extras))
            self._needs_role = False
        has_other_fields = bool(delta.token_data or extras.message)
        for piece in delta.pieces:
            self.feed_piece(piece, for_every_text, has_other_fields)
        if delta.finish:
            self._note_finish(delta.finish, delta.whole)
        if has_other_fields:
            self._attach_other_fields(delta, extras, self._events[first_new_event:])

    def end(self, *, complete: bool) -> Finish:
        """Gives up what was still held. `complete` is false when the reply failed."""
        tally = self._tally
        ending = self._way_of_ending() if complete else "broken_off"
        extras = replace(self._latest_extras)  # a copy, so that what is given up is a Text of its own
        self._put_in_blocks(self.chain.flush(ending), extras)
        if self._token_data and self._events and isinstance(last := self._events[-1], Text) and last.extras is extras:
            self._token_data.attach_waiting(last)
        reason = tally.finish = self._finish_reason() if complete else "error"
        if self._promotion and reason == "stop":
            self._promote(self._promotion, extras)
        self._blocks.end(extras, ending)
        self._learn(ended_normally=reason == "stop")
        if self.chain.gate and tally.start_matched is not False:
            tally.start_matched = self.chain.gate.matched
        return Finish(self._index, reason, self.stop_string, extras)

    def _note_finish(self, reason: str, is_whole_reply: bool) -> None:
        # A later `stop` must not overwrite `length` or an error.
        if reason in FAILED_FINISHES or self.finish not in _CUT_SHORT:
            self.finish = reason
        if is_whole_reply and reason not in FAILED_FINISHES:  # now, so that its logprobs stay with its text
            ending = self._way_of_ending()
            self._put_in_blocks(self.chain.flush(ending), self._latest_extras)
            self._blocks.end(self._latest_extras, ending)

    def _way_of_ending(self) -> End:
        return "cut_short" if self.finish in _CUT_SHORT else "finished"

    def _finish_reason(self) -> str:
        reason = self.finish if self.finish in _KNOWN_FINISHES and not self.stop_string else "stop"
        return "tool_calls" if self._numbering.calls and (reason == "stop" or self._has_recovered_call) else reason

    def _put_in_blocks(self, pieces: list[Piece], extras: Extras, has_other_fields: bool = False) -> None:
        """It also takes account of all that came out of the filters."""
        for piece in pieces:
            kind, text = piece.kind, piece.text
            if piece.call:
                self._tally.has_answer = True
                if text:
                    self._tally.recovered_calls += 1
                    self._has_recovered_call = True
                self._add_call(piece, piece.call, extras, has_other_fields)
                continue
            self._tally.characters[kind] += len(text)
            if kind == "answer":
                self._tally.has_answer, self._promotion = True, None
            elif self._promotion and kind == "reasoning":
                self._promotion.add(text)
            if text:
                for block in self._destinations.get(kind, ()):
                    self._blocks.add_text(block, text, extras)
            if self._transcripts:
                self._transcripts.note_received(piece)
                if kind in self._destinations:
                    self._transcripts.note_sent(piece)
        if self.chain.cutter:
            self.stop_string = self.chain.cutter.match

    def _add_call(self, piece: Piece, fragment: Call, extras: Extras, has_other_fields: bool) -> None:
        if call := self._numbering.assign(fragment, piece.text != "", has_other_fields):
            self._blocks.add_fragment(call, fragment, extras)
        if self._transcripts:
            self._transcripts.note_received(piece)
            self._transcripts.note_sent(piece)

    def _attach_other_fields(self, delta: Delta, extras: Extras, new_events: list[Event]) -> None:
        texts = [event for event in new_events if isinstance(event, Text)]
        if texts and not isinstance(new_events[0], Aside):  # a message's unknown fields are sent once
            texts[0].extras = extras
        if delta.token_data:
            self._token_data = self._token_data or TokenData(self.chain)
            self._token_data.attach(delta.token_data, delta, texts)

    def _learn(self, *, ended_normally: bool) -> None:
        labeller, tally = self.chain.labeller, self._tally
        tally.unopened_tag = tally.unopened_tag or labeller.watch.evidence
        if change := self._expectation.learn_from(labeller, ended_normally):
            tally.belief_changes.append(change)

    def _promote(self, promotion: Promotion, extras: Extras) -> None:
        if answer := promotion.answer(was_reasoning_by_belief=self.chain.labeller.is_reasoning_by_belief):
            self._blocks.add_text("answer", answer, extras)
            if self._transcripts:
                self._transcripts.note_sent(Piece("answer", answer))


def _is_news(extras: Extras) -> bool:
    """Whether an event without text is worth passing on."""
    return "prompt_progress" in extras.event or any(extras.message.values())
