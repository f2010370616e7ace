"""One choice of a reply: the upstream's deltas go through the text filters, and come out as events."""

from msgspec.structs import replace

from proxy.rewrite.blocks import Blocks
from proxy.rewrite.call_numbering import CallNumbering
from proxy.rewrite.plan import Plan
from proxy.rewrite.tally import Tally
from proxy.text.chain import Chain
from proxy.text.pieces import Held, Kind, Piece, piece_if_nonempty
from proxy.wire.delta import NO_EXTRAS, Delta, Extras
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
    def __init__(self, plan: Plan, index: int, opened: bool, tally: Tally) -> None:
        self._plan = plan
        self._index = index
        self._tally = tally
        self._transcripts = tally.transcripts if index == 0 else None
        self._destinations = _DESTINATIONS[plan.reasoning_format]
        if not plan.rules.reasoning_fields:  # then reasoning has nowhere of its own to go
            self._destinations = _DESTINATIONS["none" if "markup" in self._destinations else "drop"]
        self.chain = Chain(plan.text, opened=opened)
        self._numbering = CallNumbering()
        self._blocks = Blocks(index, plan.limits.reply_bytes)
        self._is_announced = plan.dialect is not CHAT  # only a chat choice opens with its role
        may_promote = plan.rules.promote_reasoning and "markup" not in self._destinations and not plan.text.stops
        self._promotable = Held() if may_promote else None  # the reasoning, until an answer begins
        self._has_recovered_call = False
        self._latest_extras = NO_EXTRAS
        self.finish: str | None = None  # the upstream's; it is passed on only when the reply ends
        self.stop_string: str | None = None  # the one that matched

    def feed(self, delta: Delta) -> list[Event]:
        # A later `stop` must not overwrite `length` or an error.
        if delta.finish and (delta.finish in FAILED_FINISHES or self.finish not in _CUT_SHORT):
            self.finish = delta.finish
        if self.stop_string:
            return []
        extras = replace(delta.extras, message={}) if delta.extras.message else delta.extras
        if delta.finish or not self.finish:
            self._latest_extras = extras
        for piece in delta.pieces:
            self._tally.has_token = True
            self._send(self.chain.feed(piece), extras)
        if delta.whole and delta.finish and delta.finish not in FAILED_FINISHES:
            self._send(self.chain.flush(), extras)
            self._blocks.end(extras)
        events, self._blocks.events = self._blocks.events, []
        if delta.token_data:
            self._attach_token_data(events, delta)
        if not (self._is_announced and delta.pieces) or delta.extras.message:
            self._pass_on_other_fields(events, delta)
        return events

    def end(self, *, complete: bool) -> tuple[list[Event], Finish]:
        """What was still held, and the finish. `complete` is false when the reply failed."""
        extras, tally = self._latest_extras, self._tally
        self._send(self.chain.flush(complete), extras)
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
        announcement: list[Event] = [] if self._is_announced else [Aside(self._index, extras)]
        return announcement + self._blocks.events, Finish(self._index, tally.finish, self.stop_string, extras)

    def _send(self, pieces: list[Piece], extras: Extras) -> None:
        """Puts what came out of the filters into blocks, and takes account of it."""
        for piece in pieces:
            kind, text = piece.kind, piece.text
            self._tally.characters[kind] += len(text)
            if piece.call:
                self._tally.has_call = True
                if text:
                    self._tally.recovered_calls += 1
                    self._has_recovered_call = True
                if call := self._numbering.assign(piece.call, recovered=bool(text)):
                    self._blocks.add_arguments(call, piece.call.arguments, extras)
            elif text:
                for block in self._destinations.get(kind, ()):
                    self._blocks.add_text(block, text, extras)
            if self._promotable:
                if kind == "reasoning":
                    self._promotable.add(kind, text)
                if kind == "answer" or self._promotable.size > self._plan.text.limit:
                    self._promotable = None
            if self._transcripts:
                self._transcripts.note_received(piece)
                if piece.call or kind in self._destinations:
                    self._transcripts.note_sent(piece)
        if self.chain.cutter:
            self.stop_string = self.chain.cutter.match

    def _attach_token_data(self, events: list[Event], delta: Delta) -> None:
        """Logprobs go out only with the very text that they came with (rule W6)."""
        texts = [event for event in events if isinstance(event, Text)]
        sent = "".join([event.text for event in texts if event.kind != "call"])
        if texts and sent == "".join([piece.text for piece in delta.pieces]) and not self.chain.holds_latest_text:
            texts[-1].token_data = delta.token_data

    def _pass_on_other_fields(self, events: list[Event], delta: Delta) -> None:
        """A message's unknown fields are sent once: with the first event that the delta gave, or else alone."""
        has_news = "prompt_progress" in delta.extras.event or any(delta.extras.message.values())
        if not self._is_announced or (has_news and not delta.pieces):
            events.insert(0, Aside(self._index, delta.extras))
            self._is_announced = True
        elif first_text := next((event for event in events if isinstance(event, Text)), None):
            first_text.extras = delta.extras
