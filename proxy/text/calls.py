"""Recovers the tool calls that end a reply as text (rule C2 in docs/behaviour.md)."""

from collections.abc import Callable
from functools import cached_property

from proxy.text.call_forms import Schemas, read_call
from proxy.text.call_spans import OPEN, closed_at, spans, unfinished_at
from proxy.text.pieces import Held, Kind, Piece, piece_if_nonempty
from proxy.text.scanner import WHITESPACE, markers, skip_space

_CHECK_ALWAYS_BELOW = 1024  # bytes; longer held text is checked only when it has grown by a quarter


class CallRecovery:
    """Holds text from an opening tag on, for as long as it may be calls with nothing after them."""

    def __init__(self, tools: Callable[[], Schemas], limit: int) -> None:
        self._tools = tools
        self._limit = limit
        self._kind: Kind = "answer"
        self.held = Held()
        self._markup = Held()  # what followed the held text: the end of its block
        self._next_check_size = 0
        self._given_up = False

    @cached_property
    def _schemas(self) -> Schemas:
        return self._tools()

    @property
    def holds(self) -> bool:
        return self.held.size > 0

    def feed(self, piece: Piece) -> list[Piece]:
        if self._given_up:
            return [piece]
        if piece.kind == "call":
            self._given_up = True  # the upstream parses calls itself
            return [*self._release_all(), piece]
        is_text = piece.kind in ("reasoning", "answer")
        if not (self.held.size or (is_text and "<" in piece.text)):
            return [piece]
        if not is_text:
            self._markup.add(piece.kind, piece.text)
            return self._release_all() if self._markup.size > self._limit else []
        out = self._release_all() if piece.kind != self._kind or self._markup.size else []
        self._kind = piece.kind
        at = 0
        while at < len(piece.text) and not self._given_up:
            # In steps that cannot jump the limit, so that it is passed at the same place in any cutting.
            step = max(1, (self._limit - self.held.size) // 4)
            self.held.add(piece.kind, piece.text[at : at + step])
            at += step
            if self.held.size >= self._next_check_size or self.held.size > self._limit:
                out += self._release_decided()
        return out + piece_if_nonempty(piece.kind, piece.text[at:])

    def flush(self, complete: bool) -> list[Piece]:
        if not (complete and self.held.size):
            return self._release_all()
        out = self._release_decided()
        text = self.held.take_text()
        starts, calls, start = spans(text), [], len(text)
        while call := self._call_before(text, start, starts):
            calls.append(call)
            start -= len(call.text)
        return out + piece_if_nonempty(self._kind, text[:start]) + self._markup.take() + calls[::-1]

    def _release_all(self) -> list[Piece]:
        self._next_check_size = 0
        return self.held.take() + self._markup.take()

    def _release_decided(self) -> list[Piece]:
        """Let go of the text that can no longer be part of a call."""
        text = self.held.take_text()
        start = self._undecided_from(text)
        self.held.add(self._kind, text[start:])
        self._next_check_size = 0 if self.held.size < _CHECK_ALWAYS_BELOW else self.held.size * 5 // 4
        self._given_up = self.held.size > self._limit
        return piece_if_nonempty(self._kind, text[:start]) + (self._release_all() if self._given_up else [])

    def _undecided_from(self, text: str) -> int:
        at = 0
        while (start := text.find(OPEN, at)) >= 0:
            at = start
            while (end := closed_at(text, at)) and read_call(text[at:end], self._schemas):
                at = skip_space(text, end)
            if not end and unfinished_at(text, at, self._schemas):
                return start
            at = end or max(at, start + 1)
        return markers((OPEN,)).tail(text)

    def _call_before(self, text: str, position: int, starts: dict[int, list[int]]) -> Piece | None:
        end = position
        while end and text[end - 1] in WHITESPACE:
            end -= 1
        for start in starts.get(end, ()):
            if call := read_call(text[start:end], self._schemas):
                return Piece("call", text[start:position], call)
        return None
