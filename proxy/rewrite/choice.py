"""One choice of a reply: the upstream's deltas go through the text filters, and come out as events."""

from msgspec.structs import replace

from proxy.rewrite.asking import Asking
from proxy.rewrite.beliefs import Lesson
from proxy.rewrite.blocks import Blocks
from proxy.rewrite.call_numbering import CallNumbering
from proxy.rewrite.plan import Plan
from proxy.rewrite.reasoning_copies import without_reasoning
from proxy.rewrite.tally import Tally
from proxy.text.chain import Chain
from proxy.text.endings import without_fence
from proxy.text.pieces import Call, Held, Kind, Piece
from proxy.text.runaway import ThoughtMeter
from proxy.wire.delta import NO_EXTRAS, NOTHING, Delta, Extras
from proxy.wire.dialects import CHAT
from proxy.wire.events import Aside, BlockKind, Event, Finish, Text
from proxy.wire.reader import FAILED_FINISHES

_KNOWN_FINISHES = ("stop", "length", "tool_calls", "content_filter")
_CUT_SHORT = (*FAILED_FINISHES, "length", "content_filter")

# For each reasoning format: the blocks that each kind of text goes into.
_Destinations = dict[Kind, tuple[BlockKind, ...]]
_SPLIT: _Destinations = {"reasoning": ("reasoning",), "answer": ("answer",)}
_RAW: _Destinations = {"reasoning": ("answer",), "markup": ("answer",), "close": ("answer",), "answer": ("answer",)}
_DESTINATIONS: dict[str, _Destinations] = {
    "auto": _SPLIT,
    "deepseek": _SPLIT,
    "drop": {"answer": ("answer",)},
    "none": _RAW,
    "deepseek-legacy": _RAW | {"reasoning": ("reasoning", "answer")},
}


class Choice:
    def __init__(self, plan: Plan, index: int, asking: Asking, tally: Tally, events: list[Event]) -> None:
        self._plan = plan
        self._index = index
        self._tally = tally
        self._events = events  # where they are put
        self._transcripts = tally.transcripts if index == 0 else None
        self._destinations = _DESTINATIONS[plan.reasoning_format]
        if not plan.rules.reasoning_fields:  # then reasoning has nowhere of its own to go
            self._destinations = _DESTINATIONS["none" if "markup" in self._destinations else "drop"]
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
        self._waiting_token_data, self._waiting_characters = NO_EXTRAS, 0  # of text that waits under rule O3
        is_wanted = plan.rules.promote_reasoning or (opening.belief == "opened" and expectation.may_promote)
        may_promote = is_wanted and "markup" not in self._destinations and not plan.text.stops
        self._promotable = Held() if may_promote else None  # the reasoning, until an answer begins

    def abandon_thought(self) -> None:
        """Gives up what the filters hold, as if the response had broken off."""
        self._put_in_blocks(self.chain.flush(complete=False), self._latest_extras)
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
        gate, extras = self.chain.gate, delta.extras
        if delta.reasoning_field:
            self._expectation.note_reasoning_field(delta.reasoning_field)
        if "reasoning" not in self._destinations or (gate and gate.matched is not False):
            extras = without_reasoning(extras)
        for_every_text, first_new_event = replace(extras, message=NOTHING), len(self._events)
        is_open = not self.stop_string
        if is_open and (delta.finish or not self.finish):
            self._latest_extras = for_every_text
        is_news = "prompt_progress" in extras.event or any(extras.message.values())
        goes_alone = self._needs_role or (is_open and is_news and not delta.pieces)
        if goes_alone:
            self._events.append(Aside(self._index, extras))
            self._needs_role = False
        for piece in delta.pieces:
            self.feed_piece(piece, for_every_text, bool(delta.token_data or extras.message))
        if delta.token_data and self.chain.labeller.is_waiting:
            self._waiting_token_data = self._waiting_token_data.followed_by(delta.token_data)
            self._waiting_characters += sum(len(piece.text) for piece in delta.pieces)
        if delta.finish:
            self._note_finish(delta.finish, delta.whole)
        if texts := [event for event in self._events[first_new_event:] if isinstance(event, Text)]:
            if not goes_alone:  # a message's unknown fields are sent once
                texts[0].extras = extras
            if delta.token_data and self._is_unchanged(texts, delta):
                texts[-1].token_data = delta.token_data

    def end(self, *, complete: bool) -> Finish:
        """Gives up what was still held. `complete` is false when the reply failed."""
        extras, tally = replace(self._latest_extras), self._tally  # a copy, so that this is a Text of its own
        self._put_in_blocks(self.chain.flush(complete, cut_short=self.finish in _CUT_SHORT), extras)
        last = self._events[-1] if self._events else None
        if isinstance(last, Text) and last.extras is extras and 0 < len(last.text) == self._waiting_characters:
            last.token_data = self._waiting_token_data  # all that waited went out unchanged
        reason = self.finish if self.finish in _KNOWN_FINISHES and not self.stop_string else "stop"
        if self._numbering.calls and (reason == "stop" or self._has_recovered_call):
            reason = "tool_calls"
        is_wanted = self._plan.rules.promote_reasoning or self.chain.labeller.is_reasoning_by_belief
        if complete and reason == "stop" and self._promotable and is_wanted:
            self._promote(self._promotable.take_text(), extras)
        self._blocks.end(extras, complete=complete, cut_short=self.finish in _CUT_SHORT)
        reason = tally.finish = reason if complete else "error"
        self._learn(ended_normally=reason == "stop")
        if self.chain.gate and tally.start_matched is not False:
            tally.start_matched = self.chain.gate.matched
        return Finish(self._index, reason, self.stop_string, extras)

    def _promote(self, thought: str, extras: Extras) -> None:
        if answer := without_fence(thought) if self._plan.text.json_answer else thought:
            self._blocks.add_text("answer", answer, extras)
            if self._transcripts:
                self._transcripts.note_sent(Piece("answer", answer))

    def _learn(self, *, ended_normally: bool) -> None:
        labeller, tally = self.chain.labeller, self._tally
        tally.unopened_tag = tally.unopened_tag or labeller.watch.evidence
        signs: list[tuple[object, Lesson]] = [
            (labeller.watch.evidence, "evidence"),
            (labeller.saw_split_reasoning, "split"),
            (ended_normally and not (labeller.watch.saw_tag or self._plan.text.json_answer), "no_thought"),
        ]
        lesson = next((lesson for sign, lesson in signs if sign), None)
        if lesson and (change := self._expectation.learn(lesson)):
            tally.belief_changes.append(change)

    def _note_finish(self, reason: str, is_whole_reply: bool) -> None:
        # A later `stop` must not overwrite `length` or an error.
        if reason in FAILED_FINISHES or self.finish not in _CUT_SHORT:
            self.finish = reason
        if is_whole_reply and reason not in FAILED_FINISHES:  # now, so that its logprobs stay with its text
            self._put_in_blocks(self.chain.flush(cut_short=reason in _CUT_SHORT), self._latest_extras)
            self._blocks.end(self._latest_extras, cut_short=reason in _CUT_SHORT)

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
                self._tally.has_answer, self._promotable = True, None
            if text:
                for block in self._destinations.get(kind, ()):
                    self._blocks.add_text(block, text, extras)
            if self._promotable and kind == "reasoning":
                self._promotable.add(kind, text)
                if self._promotable.size > self._plan.text.limit:
                    self._promotable = None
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

    def _is_unchanged(self, texts: list[Text], delta: Delta) -> bool:
        """Logprobs go out only with the very text that they came with (rule W6)."""
        sent = "".join([event.text for event in texts if event.kind != "call"])
        return sent == "".join([piece.text for piece in delta.pieces]) and not self.chain.holds_latest_text
