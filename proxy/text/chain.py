"""The filters of one choice, in their order: labels, start strings, tool calls, stop strings."""

from collections.abc import Callable

import msgspec

from proxy.text.call_forms import Schemas
from proxy.text.calls import CallRecovery
from proxy.text.pieces import Filter, Piece, piece_if_nonempty
from proxy.text.start import StartGate
from proxy.text.stop import StopCutter
from proxy.text.think import Labeller, Tags


class TextRules(msgspec.Struct, frozen=True):
    tags: Tags
    limit: int  # on the bytes that a filter may hold
    starts: tuple[str, ...] = ()
    stops: tuple[str, ...] = ()
    tools: Callable[[], Schemas] | None = None  # called only once something looks like a call
    json_answer: bool = False


class Chain:
    def __init__(self, rules: TextRules, *, opened: bool = False) -> None:
        self.labeller = Labeller(rules.tags, rules.limit, opened=opened, json_answer=rules.json_answer)
        self.gate = StartGate(self.labeller, rules.starts, rules.limit) if rules.starts else None
        self._recovery = CallRecovery(rules.tools, rules.limit) if rules.tools else None
        self.cutter = StopCutter(rules.stops) if rules.stops else None
        self._first: Filter = self.gate or self.labeller
        self._others: list[Filter] = [stage for stage in (self._recovery, self.cutter) if stage]
        self._half_character: Piece | None = (
            None  # the first of a surrogate pair, which the upstream split over two events
        )

    def feed(self, piece: Piece) -> list[Piece]:
        if self._half_character or "\ud800" <= piece.text[-1:] <= "\udbff":
            pieces = [out for whole in self._join_surrogates(piece) for out in self._first.feed(whole)]
        else:
            pieces = self._first.feed(piece)
        for stage in self._others:
            pieces = stage.feed(pieces[0]) if len(pieces) == 1 else _through(stage, pieces)
        return pieces

    def flush(self, complete: bool = True) -> list[Piece]:
        half, self._half_character = self._half_character, None
        pieces = (self._first.feed(half) if half else []) + self._first.flush(complete)
        for stage in self._others:
            pieces = _through(stage, pieces) + stage.flush(complete)
        return pieces

    @property
    def holds_latest_text(self) -> bool:
        """If so, what just came out is earlier text, even where it equals what just went in."""
        recovering = self._recovery and self._recovery.held.size
        return bool(self.labeller.holds or recovering or (self.cutter and self.cutter.holds))

    def waiting(self) -> list[Piece]:
        """What a start string or a possible tool call holds right now."""
        return [piece for stage in (self._recovery, self.gate) if stage for piece in stage.held.pieces()]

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
    return [out for piece in pieces for out in stage.feed(piece)]
