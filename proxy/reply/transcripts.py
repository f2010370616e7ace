"""A reply's first choice, as the upstream sent it and as the client got it. For the inspector and recordings."""

from collections.abc import Iterable
from itertools import groupby

from proxy.text.pieces import Held, Kind, Piece

END_CHARACTERS = 32 * 1024  # that are kept at each end of a text
ERROR_CHARACTERS = 4096
Labelled = list[tuple[str, str]]


class BothEnds:
    """Keeps the two ends of a labelled text. A long one loses its middle, since calls come at its end."""

    def __init__(self, pieces: Iterable[Piece] = ()) -> None:
        self._head = Held()
        self._tail = Held()
        self._characters = 0
        self._latest_call: tuple[object, ...] | None = None
        for piece in pieces:
            self.add(piece.kind, piece.text)

    def add(self, kind: Kind, text: str) -> None:
        room = max(0, END_CHARACTERS - self._characters)
        self._characters += len(text)
        self._head.add(kind, text[:room])
        self._tail.add(kind, text[max(room, len(text) - END_CHARACTERS) :])
        if self._tail.size > 5 * END_CHARACTERS:  # a character takes up to four bytes
            for piece in _last_characters(self._tail.take()):
                self._tail.add(piece.kind, piece.text)

    def add_piece(self, piece: Piece, *, as_written: bool) -> None:
        """Adds text or a call, with a line break between two calls. `as_written` keeps a recovered call's own text."""
        call = piece.call
        if not call:
            return self.add(piece.kind, piece.text)
        identity = (call.index, call.id) if call.name else self._latest_call
        if self._latest_call and (identity != self._latest_call or call.index is None):
            self.add("markup", "\n")
        self._latest_call = identity
        return self.add("call", (as_written and piece.text) or call.name + call.arguments)

    @property
    def characters_left_out(self) -> int:
        return max(0, self._characters - 2 * END_CHARACTERS)

    def labelled(self) -> Labelled:
        """Returns each stretch of one kind as (kind, text), with a `gap` where the middle was left out."""
        head = [(piece.kind, piece.text) for piece in self._head.pieces()]
        tail = [(piece.kind, piece.text) for piece in _last_characters(self._tail.pieces())]
        gap = [("gap", f"{self.characters_left_out:,} characters left out")] if self.characters_left_out else []
        pieces = [*head, *gap, *tail]
        return [(kind, "".join(text for _, text in run)) for kind, run in groupby(pieces, lambda pair: pair[0])]


def _last_characters(pieces: list[Piece]) -> list[Piece]:
    """Returns the pieces, cut down to their last `END_CHARACTERS`."""
    kept = []
    room = END_CHARACTERS
    for piece in reversed(pieces):
        if room > 0:
            kept.append(Piece(piece.kind, piece.text[-room:]))
        room -= len(piece.text)
    return kept[::-1]


class Transcripts:
    """What the client got, and what went wrong on the way. Each try's own text is in `Try.text`."""

    def __init__(self) -> None:
        self.sent = BothEnds()
        self.upstream_errors: list[str] = []  # also those that a mend or a failover got past
        self.client_error: str | None = None
        self.explanations: list[str] = []  # in words, for what became of its calls
