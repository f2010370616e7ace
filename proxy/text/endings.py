"""Markup around an answer: an end-of-turn token, and a code fence around JSON."""

import re

from proxy.text.pieces import End, Held, Kind, Piece, piece_if_nonempty, text_of
from proxy.text.scanner import WHITESPACE, markers, skip_space

END_TOKENS = ("<|im_end|>", "<|eot_id|>", "<|endoftext|>", "<|end|>", "<|return|>", "<|call|>", "<end_of_turn>")
_FENCE = "```"
_FENCE_LINE = re.compile(r"``` ?[\w+-]{0,32}[ \t]{0,32}\r?(\n)?")


class EndTokenFilter:
    """Holds text for as long as it may be nothing but closing markers and whitespace, which at the end are markup."""

    def __init__(self, closing: tuple[str, ...], limit: int, *, line_breaks_before: bool = False) -> None:
        self._markers = markers(closing)
        self._before = "\r\n" if line_breaks_before else ""
        self._is_ordinary = (markers((*closing, *self._before)) if line_breaks_before else self._markers).none_begins_in
        self._limit = limit
        self._has_marker = False
        self._kind: Kind = "answer"
        self._partial_marker = ""
        self._held = Held()
        self.holds = False

    def feed(self, piece: Piece) -> list[Piece]:
        if not self.holds and self._is_ordinary(piece.text):
            return [piece]
        if piece.kind == "markup":  # such as an end-of-turn token after the fence
            return [*self.flush(), piece]
        if piece.kind not in ("reasoning", "answer"):
            return [*self._release(), piece]
        out = self._release() if piece.kind != self._kind else []
        self._kind, text, self._partial_marker = piece.kind, self._partial_marker + piece.text, ""
        at = 0
        while found := self._markers.pattern.search(text, at):
            out += self._take_plain(text[at : found.start()])
            self._held.add(piece.kind, found[0])
            self._has_marker, at = True, found.end()
        tail = at + self._markers.tail(text[at:])
        out += self._take_plain(text[at:tail])
        self._partial_marker = text[tail:]
        self.holds = bool(self._held.size or self._partial_marker)
        return out + self._release() if self._held.size > self._limit else out

    def flush(self, end: End = "finished") -> list[Piece]:
        if not self.holds:
            return []
        is_ending = self._has_marker and not self._partial_marker
        pieces = self._release()
        return [Piece("markup", piece.text) for piece in pieces] if is_ending else pieces

    def _take_plain(self, text: str) -> list[Piece]:
        """For text without a marker."""
        if not text.strip(WHITESPACE if self._has_marker else self._before):
            self._held.add(self._kind, text)
            return []
        text = self._held.take_text() + text
        clear, self._has_marker = text.rstrip(self._before), False
        self._held.add(self._kind, text[len(clear) :])
        return piece_if_nonempty(self._kind, clear)

    def _release(self) -> list[Piece]:
        text = self._held.take_text() + self._partial_marker
        self._partial_marker, self._has_marker, self.holds = "", False, False
        return piece_if_nonempty(self._kind, text)


def without_fence(text: str) -> str:
    fence = JsonFence(limit=4 * len(text))
    return text_of(fence.feed(Piece("answer", text)) + fence.flush(), "answer")


class JsonFence:
    """A fence line that starts the answer is markup, and then so is a fence that ends it."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._space = Held()
        self._line = ""
        self._is_decided = False
        self._ending: EndTokenFilter | None = None

    @property
    def holds(self) -> bool:
        return bool(self._space.size or self._line or (self._ending and self._ending.holds))

    def feed(self, piece: Piece) -> list[Piece]:
        if self._is_decided:
            return self._ending.feed(piece) if self._ending else [piece]
        if piece.kind != "answer":
            return [*self.flush(), piece]
        at = 0 if self._line else skip_space(piece.text)
        self._space.add("answer", piece.text[:at])
        self._line += piece.text[at:]
        line = _FENCE_LINE.match(self._line)
        if self._space.size <= self._limit:
            if line and line[1]:
                self._is_decided, self._ending = True, EndTokenFilter((_FENCE,), self._limit, line_breaks_before=True)
                markup, rest, self._line = self._space.take_text() + line[0], self._line[line.end() :], ""
                return [Piece("markup", markup), *(self._ending.feed(Piece("answer", rest)) if rest else [])]
            if _FENCE.startswith(self._line) or (line and line.end() == len(self._line)):
                return []
        self._is_decided = True
        return self.flush()

    def flush(self, end: End = "finished") -> list[Piece]:
        if self._ending:
            return self._ending.flush()
        text, self._line = self._space.take_text() + self._line, ""
        return piece_if_nonempty("answer", text)
