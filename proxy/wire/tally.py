"""What happened to one reply's text, for the log, the metrics and the inspector."""

from collections import defaultdict
from dataclasses import dataclass, field

from proxy.jsonio import dig
from proxy.text.pieces import Held, Kind, Piece

TRANSCRIPT_BYTES = 64 * 1024  # for each side


class Transcripts:
    """For the inspector: how the first choice began, as the upstream sent it and as the client got it."""

    def __init__(self) -> None:
        self.received, self.sent = Held(), Held()

    def note_received(self, pieces: list[Piece]) -> None:
        for piece in pieces:
            _add(self.received, piece.kind, piece.text or _call_text(piece))

    def note_sent(self, pieces: list[Piece], kinds: tuple[Kind, ...]) -> None:
        for piece in pieces:
            _add(self.sent, piece.kind, piece.text if piece.kind in kinds else _call_text(piece))


def _add(side: Held, kind: Kind, text: str) -> None:
    side.add(kind, text[: max(0, TRANSCRIPT_BYTES - side.size)])


def _call_text(piece: Piece) -> str:
    return "".join(str(dig(piece.call, "function", key) or "") for key in ("name", "arguments"))


@dataclass(slots=True)
class Tally:
    received: bool = False  # a token came from the upstream
    characters: defaultdict[Kind, int] = field(default_factory=lambda: defaultdict(int))
    calls: int = 0
    recovered_calls: int = 0
    start_matched: bool | None = None  # None without start strings, or if the reply broke off first
    unopened_tag: str | None = None
    finish: str | None = None
    transcripts: Transcripts | None = None
