"""What the filters pass to each other."""

from collections.abc import Iterable
from typing import Any, Literal, Protocol

import msgspec

from proxy.jsonio import Json

# "close" is the markup that ends a block. Its text is empty where a tool call ended the block.
# "open" is the markup that starts one, and only passes from channels.py to the parser.
Kind = Literal["reasoning", "markup", "open", "close", "answer", "call", "discarded"]
# How the text ended: by the model's choice, with no finish to say why, at a limit like `max_tokens`, or in a failure.
End = Literal["finished", "unexplained", "cut_short", "broken_off"]
UNFINISHED: tuple[End, ...] = ("cut_short", "broken_off")


class Call(msgspec.Struct, frozen=True, gc=False):
    """A tool call, or the fragment of one that an event held."""

    name: str = ""
    arguments: str = ""  # JSON text
    index: Any = None  # this and the id are the upstream's, and may be missing or wrong
    id: Any = None
    extras: Json = {}  # the call's other fields
    function_extras: Json = {}
    is_repaired: bool = False  # this and the next are for a call that was written as text
    is_unreadable: bool = False


class Piece(msgspec.Struct, frozen=True, gc=False):
    """A stretch of the reply. No filter loses text: what must not be sent is labelled "discarded"."""

    kind: Kind
    text: str  # for a call: what the model wrote, or nothing if the upstream sent it structured
    call: Call | None = None


class Filter(Protocol):
    """One stage of a `Chain`. It relabels pieces, and holds back text whose label depends on what follows."""

    @property
    def holds(self) -> bool:
        """Whether it holds the end of the text so far."""

    def feed(self, piece: Piece) -> list[Piece]:
        """Takes one piece, and returns those that are decided now, which may be none."""

    def flush(self, end: End) -> list[Piece]:
        """Returns all that is held. A second call returns nothing."""


def piece_if_nonempty(kind: Kind, text: str) -> list[Piece]:
    return [Piece(kind, text)] if text else []


def text_of(pieces: Iterable[Piece], *kinds: Kind) -> str:
    """Returns the joined text of the pieces of those kinds, or of all if no kind is given."""
    return "".join([piece.text for piece in pieces if not kinds or piece.kind in kinds])


class Held(msgspec.Struct, gc=False):
    """Text that waits. It takes the room of its UTF-8 bytes, however many tokens it came in."""

    _runs: list[tuple[Kind, bytearray]] = []
    _last_kind: Kind | None = None
    size: int = 0

    def add(self, kind: Kind, text: str) -> None:
        data = text.encode("utf-8", "surrogatepass")
        self.size += len(data)
        if kind == self._last_kind:
            self._runs[-1][1].extend(data)
        elif data:
            self._runs.append((kind, bytearray(data)))
            self._last_kind = kind

    def pieces(self) -> list[Piece]:
        """Returns what is held, with one piece for each stretch of one kind, and keeps it."""
        return [Piece(kind, data.decode("utf-8", "surrogatepass")) for kind, data in self._runs]

    def take(self) -> list[Piece]:
        """Returns the same as `pieces`, and holds it no longer."""
        pieces = self.pieces()
        self._runs = []
        self._last_kind = None
        self.size = 0
        return pieces

    def text(self) -> str:
        return b"".join([data for _, data in self._runs]).decode("utf-8", "surrogatepass")

    def take_text(self) -> str:
        return text_of(self.take()) if self.size else ""
