"""Ends the answer at the first stop string."""

from proxy.text.pieces import End, Piece, piece_if_nonempty
from proxy.text.scanner import Scanner, markers


class StopCutter:
    def __init__(self, strings: tuple[str, ...]) -> None:
        self._scanner = Scanner(markers(strings))
        self.match: str | None = None

    @property
    def holds(self) -> bool:
        return self._scanner.holds

    def feed(self, piece: Piece) -> list[Piece]:
        if self.match:
            return piece_if_nonempty("discarded", piece.text)
        if piece.kind == "call":
            return [*self.flush(), piece]
        if piece.kind != "answer":
            return [piece]
        answer, self.match, rest = self._scanner.feed(piece.text)
        return piece_if_nonempty("answer", answer) + piece_if_nonempty("discarded", (self.match or "") + rest)

    def flush(self, end: End = "finished") -> list[Piece]:
        return piece_if_nonempty("answer", self._scanner.flush())
