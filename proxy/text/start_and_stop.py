"""The filters for start strings and stop strings. The first discards all up to a string, the second all from one.

The rule          The model writes               The answer
----------------  -----------------------------  ----------
start `A:`        Hm. A:yes                      yes
start `A:`        <think>A: no</think>A:yes      yes
start `A:`        Hm.                            Hm.
start `</think>`  [THINK]a[/THINK]b              b
stop `END`        <think>END</think>yesEND no    yes
"""

from proxy.text.pieces import End, Held, Piece, piece_if_nonempty, text_of
from proxy.text.scanner import Scanner, markers
from proxy.text.think import ReasoningParser


class StartGate:
    """Holds a reply until a start string has ended, and discards what came before.

    It wraps the parser, since a match can relabel what follows. A start string that is a closing think tag matches
    the end of any block. If a call, the limit or the reply's end comes first, all that was held goes out as it was.
    """

    def __init__(self, parser: ReasoningParser, strings: tuple[str, ...], limit: int) -> None:
        self._parser = parser
        self._scanner = Scanner(markers(strings))
        self._closers = parser.tags.closers.strings
        self._matches_any_block_end = any(string in self._closers for string in strings)
        self._limit = limit
        self.held = Held()
        self.matched: bool | None = None  # None while it waits
        self.answer_removed_by: str | None = None  # the start string, if any of the answer came before its end

    @property
    def holds(self) -> bool:
        return self.matched is None

    def feed(self, piece: Piece) -> list[Piece]:
        pieces = self._parser.feed(piece)
        return self._hold_until_match(pieces) if self.matched is None else pieces

    def flush(self, end: End) -> list[Piece]:
        """Returns what is held. If the reply broke off before a match, that is discarded, since it may be a draft."""
        pieces = self._hold_until_match(self._parser.flush(end)) if self.matched is None else []
        if self.matched is None:
            if end == "broken_off":
                return piece_if_nonempty("discarded", self.held.take_text())
            pieces = self._give_up()
        return pieces + self._parser.flush(end)

    def _hold_until_match(self, pieces: list[Piece]) -> list[Piece]:
        """Holds these pieces, and returns nothing until the gate opens or gives up."""
        for position, piece in enumerate(pieces):
            if piece.kind == "call":
                return self._give_up() + pieces[position:]
            match = None
            rest = ""
            if piece.kind == "reasoning" and self._closers:
                self._scanner.flush()  # no start string counts inside a thought, or across one
            else:
                _, match, rest = self._scanner.feed(piece.text)
            self.held.add(piece.kind, piece.text[: len(piece.text) - len(rest)])
            if self.held.size > self._limit:
                return self._give_up() + piece_if_nonempty(piece.kind, rest) + pieces[position + 1 :]
            if match or (self._matches_any_block_end and piece.kind == "close"):
                return self._open_gate(match, Piece(piece.kind, rest), pieces[position + 1 :])
        return []

    def _give_up(self) -> list[Piece]:
        self.matched = False
        return self.held.take()

    def _open_gate(self, match: str | None, rest: Piece, later: list[Piece]) -> list[Piece]:
        """Discards what is held, and returns it with the `rest` of the matching piece and the `later` pieces.

        If the parser took all so far for the answer, it reads the rest anew:
        in `x go <think>a</think>b`, a block follows `go`.
        """
        self.matched = True
        before = self.held.take()
        text = text_of(before)
        if match not in self._closers and any(piece.kind == "answer" and piece.text.strip() for piece in before):
            self.answer_removed_by = match
        if rest.kind == "answer" and not later and all(piece.kind == "answer" for piece in before):
            after_block = match in self._closers
            if after_block or not any(tag in text for tag in self._closers):
                return [Piece("discarded", text), *self._parser.relabel(rest.text, after_block=after_block)]
        return piece_if_nonempty("discarded", text) + piece_if_nonempty(rest.kind, rest.text) + later


class StopCutter:
    """Ends the answer at the first stop string, and discards all from there. A thought is not searched."""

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
