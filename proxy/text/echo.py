"""Keeps a model's echo of the proxy's own words, such as a retry's note, from passing for its answer."""

from proxy.text.pieces import End, Piece, piece_if_nonempty

_MOST_SPACES = 8  # after an echo


class EchoFilter:
    """It holds the answer while that may become one of the texts. Blank lines before it are markup."""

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
        if any(
            one.startswith(self._held.rstrip()) and len(self._held) < len(one) + _MOST_SPACES for one in self._texts
        ):
            return blank_lines
        return blank_lines + self.flush()

    def flush(self, end: End = "finished") -> list[Piece]:
        text, self._held, self._is_decided = self._held, "", True
        return piece_if_nonempty("discarded" if text.strip() in self._texts else "answer", text)
