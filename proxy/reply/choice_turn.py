"""One choice of one upstream response. Its deltas go through the text filters, and into the reply's blocks."""

from msgspec.structs import replace

from proxy.observe.tally import Tally
from proxy.reply.beliefs import Expectation
from proxy.reply.blocks import Blocks, destinations
from proxy.reply.extras import TokenData, without_reasoning
from proxy.request.flow import Ask
from proxy.request.plan import Plan
from proxy.text.chain import Chain
from proxy.text.endings import without_fence
from proxy.text.pieces import Call, End, Held, Piece
from proxy.text.runaway import ThoughtMeter
from proxy.wire.delta import NO_EXTRAS, NOTHING, Delta, Extras
from proxy.wire.dialects import CHAT
from proxy.wire.events import Aside, Event, Finish, Text
from proxy.wire.reader import FAILED_FINISHES

_KNOWN_FINISHES = ("stop", "length", "tool_calls", "content_filter")
_CUT_SHORT = (*FAILED_FINISHES, "length", "content_filter")


class ChoiceTurn:
    def __init__(self, plan: Plan, ask: Ask, expectation: Expectation, tally: Tally, blocks: Blocks) -> None:
        self._plan = plan
        self._expectation = expectation
        self._tally = tally
        self._blocks = blocks
        self._transcripts = tally.transcripts if blocks.choice == 0 else None
        self._destinations = destinations(plan.reasoning_format, plan.rules.reasoning_fields)
        opening, budget = expectation.opening(blocks.choice), None if ask.follows_cut else plan.budget
        may_be_cut = plan.switch is not False and (budget or plan.cuts_loops)
        self.meter = ThoughtMeter(budget, plan.cuts_loops) if may_be_cut else None
        self.chain = Chain(plan.text, opening, self.meter)
        is_wanted = plan.rules.promote_reasoning or (opening.belief == "opened" and expectation.may_promote)
        may_promote = is_wanted and "markup" not in self._destinations and not plan.text.stops
        self._thought = Held() if may_promote else None  # kept for as long as it may have to serve as the answer
        self._token_data: TokenData | None = None  # until some comes
        self._latest_extras = NO_EXTRAS
        self._has_recovered_call = self._has_ended = False
        self.finish: str | None = None  # the upstream's; it is passed on only when the reply ends
        self.stop_string: str | None = None  # the one that matched

    def feed_piece(self, piece: Piece, extras: Extras, has_other_fields: bool = False) -> None:
        if self.stop_string:
            return
        self._tally.has_token = True
        if not self.finish:
            self._latest_extras = extras
        if piece.call and not piece.call.name and self._blocks.numbering.calls:
            self._add_call(piece, piece.call, extras, has_other_fields)  # the filters have seen its start
        else:
            self._put_in_blocks(self.chain.feed(piece), extras, has_other_fields)

    def feed(self, delta: Delta) -> None:
        gate, extras, blocks = self.chain.gate, delta.extras, self._blocks
        first_new_event = len(blocks.events)
        if delta.reasoning_field:
            self._expectation.note_reasoning_field(delta.reasoning_field)
        if "reasoning" not in self._destinations or (gate and gate.matched is not False):
            extras = without_reasoning(extras)
        for_every_text = replace(extras, message=NOTHING) if extras.message else extras
        if not self.stop_string and (delta.finish or not self.finish):
            self._latest_extras = for_every_text
        needs_role, blocks.has_begun = self._plan.dialect is CHAT and not blocks.has_begun, True
        if needs_role or (not (delta.pieces or self.stop_string) and _is_news(extras)):
            blocks.events.append(Aside(blocks.choice, extras))
        has_other_fields = bool(delta.token_data or extras.message)
        for piece in delta.pieces:
            self.feed_piece(piece, for_every_text, has_other_fields)
        if delta.finish:
            self._note_finish(delta.finish, delta.whole)
        if has_other_fields:
            self._attach_other_fields(delta, extras, blocks.events[first_new_event:])

    def end(self, *, complete: bool) -> None:
        """Gives up what was still held. `complete` is false if the response failed, or its thought was cut."""
        if self._has_ended:
            return
        self._has_ended, events, tally, labeller = True, self._blocks.events, self._tally, self.chain.labeller
        extras = self._latest_extras = replace(self._latest_extras)  # a copy: what is given up is a Text of its own
        self._put_in_blocks(self.chain.flush(self._way_of_ending() if complete else "broken_off"), extras)
        if self._token_data and events and isinstance(last := events[-1], Text) and last.extras is extras:
            self._token_data.attach_waiting(last)
        tally.unopened_tag = tally.unopened_tag or labeller.watch.evidence
        if change := self._expectation.learn_from(labeller, complete and self._finish_reason() == "stop"):
            tally.belief_changes.append(change)

    def end_reply(self, *, complete: bool) -> Finish:
        """For the turn that is the reply's last. `complete` is false if the reply failed."""
        self.end(complete=complete)
        reason = self._tally.finish = self._finish_reason() if complete else "error"
        if self._thought and reason == "stop":
            self._promote(self._thought.take_text())
        self._blocks.end(self._latest_extras, self._way_of_ending() if complete else "broken_off")
        if self.chain.gate and self._tally.start_matched is not False:
            self._tally.start_matched = self.chain.gate.matched
        return Finish(self._blocks.choice, reason, self.stop_string, self._latest_extras)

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
        ends_in_calls = self._blocks.numbering.calls and (reason == "stop" or self._has_recovered_call)
        return "tool_calls" if ends_in_calls else reason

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
                self._tally.has_answer, self._thought = True, None
            elif self._thought and kind == "reasoning":
                self._thought.add(kind, text)
                self._thought = self._thought if self._thought.size <= self._plan.text.limit else None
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
        if call := self._blocks.numbering.assign(fragment, piece.text != "", has_other_fields):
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

    def _promote(self, thought: str) -> None:
        """Lets the thought serve as the answer, in a reply that has none (`promote_reasoning`, and rule O6)."""
        answer = without_fence(thought) if self._plan.text.json_answer else thought
        if answer and (self._plan.rules.promote_reasoning or self.chain.labeller.is_reasoning_by_belief):
            self._blocks.add_text("answer", answer, self._latest_extras)
            if self._transcripts:
                self._transcripts.note_sent(Piece("answer", answer))


def _is_news(extras: Extras) -> bool:
    """Whether an event without text is worth passing on."""
    return "prompt_progress" in extras.event or any(extras.message.values())
