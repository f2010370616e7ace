r"""Labels the markup around an answer: an end-of-turn token, and a code fence around JSON.

The model writes             The answer
---------------------------  --------------------------
Hi<|im_end|>\n               Hi
Hi<|im_end|> there           All of it
```json\n{}\n```             {}, if JSON was asked for
{}\n```                      All of it
"""

import re

from proxy.text.pieces import End, Held, Kind, Piece, piece_if_nonempty, text_of
from proxy.text.scanner import WHITESPACE, markers, skip_space

END_TOKENS = ("<|im_end|>", "<|eot_id|>", "<|endoftext|>", "<|end|>", "<|return|>", "<|call|>", "<end_of_turn>")
_FENCE = "```"
# "```" or "```json", and its line break if that has come
_FENCE_LINE = re.compile(r"``` ?[\w+-]{0,32}[ \t]{0,32}\r?(\n)?")


class EndTokenFilter:
    """Holds text for as long as it may be nothing but closing markers and whitespace, which at the end are markup.

    `Chain` uses it for end-of-turn tokens, and `JsonFence` for the closing fence.
    """

    def __init__(self, closing: tuple[str, ...], limit: int, *, line_breaks_before: bool = False) -> None:
        self._markers = markers(closing)
        self._before = "\r\n" if line_breaks_before else ""  # characters that are markup before a last marker too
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
        self._kind = piece.kind
        text, self._partial_marker = self._partial_marker + piece.text, ""
        at = 0
        while found := self._markers.pattern.search(text, at):
            out += self._take_plain(text[at : found.start()])
            self._held.add(piece.kind, found[0])
            self._has_marker = True
            at = found.end()
        tail = at + self._markers.tail(text[at:])
        out += self._take_plain(text[at:tail])
        self._partial_marker = text[tail:]
        self.holds = bool(self._held.size or self._partial_marker)
        return out + self._release() if self._held.size > self._limit else out

    def flush(self, end: End = "finished") -> list[Piece]:
        """Returns what is held: as markup if it has a marker and no unfinished one, else as ordinary text."""
        if not self.holds:
            return []
        is_ending = self._has_marker and not self._partial_marker
        pieces = self._release()
        return [Piece("markup", piece.text) for piece in pieces] if is_ending else pieces

    def _take_plain(self, text: str) -> list[Piece]:
        """Takes text that has no marker. Unless it is blank, it shows that what is held was not the end."""
        if not text.strip(WHITESPACE if self._has_marker else self._before):
            self._held.add(self._kind, text)
            return []
        text = self._held.take_text() + text
        clear = text.rstrip(self._before)
        self._has_marker = False
        self._held.add(self._kind, text[len(clear) :])
        return piece_if_nonempty(self._kind, clear)

    def _release(self) -> list[Piece]:
        """Returns all that is held as ordinary text."""
        text = self._held.take_text() + self._partial_marker
        self._partial_marker = ""
        self._has_marker = self.holds = False
        return piece_if_nonempty(self._kind, text)


def without_fence(text: str) -> str:
    """Returns a whole answer without the code fence around it, if it has one."""
    fence = JsonFence(limit=4 * len(text))
    return text_of(fence.feed(Piece("answer", text)) + fence.flush(), "answer")


class JsonFence:
    """The filter that takes the code fence off an answer that the client asked to be JSON.

    A fence line that starts the answer is markup, and then so is a fence that ends it.
    """

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._space = Held()  # before the first line
        self._line = ""  # the first, while it may be a fence's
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
            if line and line[1]:  # the fence line is complete
                self._is_decided = True
                self._ending = EndTokenFilter((_FENCE,), self._limit, line_breaks_before=True)
                markup = self._space.take_text() + line[0]
                rest = self._line[line.end() :]
                self._line = ""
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
