"""The filters of one choice, in their order: labels, start strings, endings, tool calls, stop strings."""

from collections.abc import Callable

import msgspec

from proxy.text.calls.cursor import Schemas
from proxy.text.calls.recovery import CallRecovery
from proxy.text.channels import ANALYSIS_HEADER, ChannelReader
from proxy.text.endings import Ending, JsonFence
from proxy.text.pieces import End, Filter, Piece, piece_if_nonempty
from proxy.text.runaway import ThoughtMeter
from proxy.text.start import StartGate
from proxy.text.stop import StopCutter
from proxy.text.tags import Tags
from proxy.text.think import Labeller, Opening


class TextRules(msgspec.Struct, frozen=True):
    tags: Tags
    limit: int  # on the bytes that a filter may hold
    starts: tuple[str, ...] = ()
    stops: tuple[str, ...] = ()
    tools: Callable[[], Schemas] | None = None  # called only once something looks like a call
    json_answer: bool = False
    end_tokens: tuple[str, ...] = ()


class Chain:
    def __init__(self, rules: TextRules, opening: Opening, meter: ThoughtMeter | None = None) -> None:
        self.labeller = Labeller(rules.tags, rules.limit, opening, json_answer=rules.json_answer, meter=meter)
        self._channels = ChannelReader() if ANALYSIS_HEADER in self.labeller.tags.in_block_opened_by else None
        self.gate = StartGate(self.labeller, rules.starts, rules.limit) if rules.starts else None
        ending = Ending(rules.end_tokens, rules.limit) if rules.end_tokens else None
        fence = JsonFence(rules.limit) if rules.json_answer else None
        self._recovery = (
            CallRecovery(rules.tools, rules.limit, has_stops=bool(rules.stops), json_answer=rules.json_answer)
            if rules.tools
            else None
        )
        self.cutter = StopCutter(rules.stops) if rules.stops else None
        self._first: Filter = self.gate or self.labeller
        self._others: list[Filter] = list(filter(None, (ending, fence, self._recovery, self.cutter)))
        self._half_character: Piece | None = None  # the first of a surrogate pair that came in two events

    def feed(self, piece: Piece) -> list[Piece]:
        if self._half_character or "\ud800" <= piece.text[-1:] <= "\udbff":
            pieces = _through(self._first, self._read_channels(self._join_surrogates(piece)))
        elif self._channels:
            pieces = _through(self._first, self._read_channels([piece]))
        else:
            pieces = self._first.feed(piece)
        for stage in self._others:
            pieces = stage.feed(pieces[0]) if len(pieces) == 1 else _through(stage, pieces)
        return pieces

    def flush(self, end: End = "finished") -> list[Piece]:
        pieces = []
        if self._half_character or self._channels:
            pieces = _through(self._first, self._flush_channels())
        pieces += self._first.flush(end)
        for stage in self._others:
            if pieces or stage.holds:
                pieces = _through(stage, pieces) + stage.flush(end)
        return pieces

    @property
    def holds_latest_text(self) -> bool:
        """If so, what just came out is earlier text, even where it equals what just went in."""
        return any(stage.holds for stage in (self.labeller, *self._others))

    def waiting(self) -> list[Piece]:
        """What a possible tool call, a start string or a possible thought holds right now."""
        held = [piece for stage in (self._recovery, self.gate) if stage for piece in stage.held.pieces()]
        return held + self.labeller.waiting_text()

    def _read_channels(self, pieces: list[Piece]) -> list[Piece]:
        out = []
        for piece in pieces:
            out += self._channels.feed(piece) if self._channels else [piece]
            if self._channels and self._channels.has_channels is False:
                self._channels = None
        return out

    def _flush_channels(self) -> list[Piece]:
        half, self._half_character = self._half_character, None
        return (self._read_channels([half]) if half else []) + (self._channels.flush() if self._channels else [])

    def _join_surrogates(self, piece: Piece) -> list[Piece]:
        half, self._half_character = self._half_character, None
        if half and half.kind != piece.kind:
            return [half, *self._join_surrogates(piece)]
        text = (half.text if half else "") + piece.text
        text = text.encode("utf-16-le", "surrogatepass").decode("utf-16-le", "surrogatepass")
        if "\ud800" <= text[-1:] <= "\udbff":
            self._half_character, text = Piece(piece.kind, text[-1]), text[:-1]
        return [piece] if piece.kind == "call" else piece_if_nonempty(piece.kind, text)


def _through(stage: Filter, pieces: list[Piece]) -> list[Piece]:
    out: list[Piece] = []
    for piece in pieces:
        out += stage.feed(piece)
    return out
