"""Keeps an echo of the request, such as a retry's note or the client's prefill, from passing for the answer."""

from proxy.text.pieces import End, Piece, piece_if_nonempty

_MOST_SPACES = 8  # after an echo


class EchoFilter:
    """Discards an answer that only repeats one of the proxy's own texts, such as the note of a retry.

    It holds the answer while that may become one of the texts. Blank lines before it are markup.
    """

    def __init__(self, texts: tuple[str, ...]) -> None:
        self._texts = texts
        self._held = ""
        self._is_decided = False

    @property
    def holds(self) -> bool:
        return bool(self._held)

    def feed(self, piece: Piece) -> list[Piece]:
        if piece.kind == "call":
            return [*self.flush(), piece]
        if self._is_decided or piece.kind != "answer":
            return [piece]
        text = self._held + piece.text
        self._held = text.lstrip("\r\n")
        blank_lines = piece_if_nonempty("markup", text[: len(text) - len(self._held)])
        words = self._held.rstrip()
        size = len(self._held)
        may_be_echo = any(echo.startswith(words) and size < len(echo) + _MOST_SPACES for echo in self._texts)
        return blank_lines if may_be_echo else blank_lines + self.flush()

    def flush(self, end: End = "finished") -> list[Piece]:
        text, self._held = self._held, ""
        self._is_decided = True
        return piece_if_nonempty("discarded" if text.strip() in self._texts else "answer", text)


class PrefillFilter:
    """Discards the client's prefill where the server repeats it: after "It is", "It is cold" gives " cold".

    It holds the answer's beginning for as long as that is the prefill's.
    """

    def __init__(self, prefill: str) -> None:
        self._prefill = prefill
        self._matched = 0  # characters

    @property
    def holds(self) -> bool:
        return bool(self._prefill and self._matched)

    def feed(self, piece: Piece) -> list[Piece]:
        if not self._prefill or piece.kind not in ("answer", "call"):
            return [piece]
        expected = self._prefill[self._matched : self._matched + len(piece.text)]
        if piece.call or not piece.text.startswith(expected):
            return [*self.flush(), piece]
        self._matched += len(expected)
        if self._matched < len(self._prefill):
            return []
        echo, self._prefill = self._prefill, ""
        return [Piece("discarded", echo), *piece_if_nonempty("answer", piece.text[len(expected) :])]

    def flush(self, end: End = "finished") -> list[Piece]:
        held, self._prefill = self._prefill[: self._matched], ""
        return piece_if_nonempty("answer", held)
