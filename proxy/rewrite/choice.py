"""One choice of a reply: the upstream's deltas go through the text filters, and come out as events."""

from msgspec.structs import replace

from proxy.rewrite.blocks import Blocks
from proxy.rewrite.call_numbering import CallNumbering
from proxy.rewrite.plan import Plan
from proxy.rewrite.tally import Tally
from proxy.text.chain import Chain
from proxy.text.pieces import Call, Held, Kind, Piece, piece_if_nonempty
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
    def __init__(self, plan: Plan, index: int, opened: bool, tally: Tally, events: list[Event]) -> None:
        self._events = events  # where they are put
        self._plan = plan
        self._index = index
        self._tally = tally
        self._transcripts = tally.transcripts if index == 0 else None
        self._destinations = _DESTINATIONS[plan.reasoning_format]
        if not plan.rules.reasoning_fields:  # then reasoning has nowhere of its own to go
            self._destinations = _DESTINATIONS["none" if "markup" in self._destinations else "drop"]
        self.chain = Chain(plan.text, opened=opened)
        self._numbering = CallNumbering()
        self._blocks = Blocks(index, events, plan.limits.reply_bytes)
        self._needs_role = plan.dialect is CHAT
        may_promote = plan.rules.promote_reasoning and "markup" not in self._destinations and not plan.text.stops
        self._promotable = Held() if may_promote else None  # the reasoning, until an answer begins
        self._has_recovered_call = False
        self._latest_extras = NO_EXTRAS
        self.finish: str | None = None  # the upstream's; it is passed on only when the reply ends
        self.stop_string: str | None = None  # the one that matched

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
        extras, first_new_event = replace(delta.extras, message=NOTHING), len(self._events)
        is_open = not self.stop_string
        if is_open and (delta.finish or not self.finish):
            self._latest_extras = extras
        is_news = "prompt_progress" in extras.event or any(delta.extras.message.values())
        goes_alone = self._needs_role or (is_open and is_news and not delta.pieces)
        if goes_alone:
            self._events.append(Aside(self._index, delta.extras))
            self._needs_role = False
        for piece in delta.pieces:
            self.feed_piece(piece, extras, bool(delta.token_data or delta.extras.message))
        if delta.finish:
            self._note_finish(delta.finish, delta.whole)
        if texts := [event for event in self._events[first_new_event:] if isinstance(event, Text)]:
            if not goes_alone:  # a message's unknown fields are sent once
                texts[0].extras = delta.extras
            if delta.token_data and self._is_unchanged(texts, delta):
                texts[-1].token_data = delta.token_data

    def end(self, *, complete: bool) -> Finish:
        """Gives up what was still held. `complete` is false when the reply failed."""
        extras, tally = replace(self._latest_extras), self._tally  # a copy, so that this is a Text of its own
        if self._needs_role:
            self._events.append(Aside(self._index, extras))
        self._put_in_blocks(self.chain.flush(complete), extras)
        reason = self.finish if self.finish in _KNOWN_FINISHES and not self.stop_string else "stop"
        if self._numbering.calls and (reason == "stop" or self._has_recovered_call):
            reason = "tool_calls"
        if complete and reason == "stop" and self._promotable:
            for piece in piece_if_nonempty("answer", self._promotable.take_text()):
                self._blocks.add_text("answer", piece.text, extras)
                if self._transcripts:
                    self._transcripts.note_sent(piece)
        self._blocks.end(extras)
        tally.finish = reason if complete else "error"
        tally.unopened_tag = tally.unopened_tag or self.chain.labeller.unopened_tag
        if self.chain.gate and tally.start_matched is not False:
            tally.start_matched = self.chain.gate.matched
        return Finish(self._index, tally.finish, self.stop_string, extras)

    def _note_finish(self, reason: str, is_whole_reply: bool) -> None:
        # A later `stop` must not overwrite `length` or an error.
        if reason in FAILED_FINISHES or self.finish not in _CUT_SHORT:
            self.finish = reason
        if is_whole_reply and reason not in FAILED_FINISHES:  # now, so that its logprobs stay with its text
            self._put_in_blocks(self.chain.flush(), self._latest_extras)
            self._blocks.end(self._latest_extras)

    def _put_in_blocks(self, pieces: list[Piece], extras: Extras, has_other_fields: bool = False) -> None:
        """It also takes account of all that came out of the filters."""
        for piece in pieces:
            kind, text = piece.kind, piece.text
            if piece.call:
                self._tally.has_call = True
                if text:
                    self._tally.recovered_calls += 1
                    self._has_recovered_call = True
                self._add_call(piece, piece.call, extras, has_other_fields)
                continue
            self._tally.characters[kind] += len(text)
            if text:
                for block in self._destinations.get(kind, ()):
                    self._blocks.add_text(block, text, extras)
            if self._promotable:
                if kind == "reasoning":
                    self._promotable.add(kind, text)
                if kind == "answer" or self._promotable.size > self._plan.text.limit:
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
