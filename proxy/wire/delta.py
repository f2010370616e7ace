"""Holds what one event of an upstream says about one choice, in whichever dialect it came.

A reader gives `reply/` a `Token` for the common event that only has more text, and a `Delta` for any other.
"""

import msgspec

from proxy.jsonio import Json, appended
from proxy.text.pieces import Piece


class Extras(msgspec.Struct, frozen=True, gc=False):
    """Fields that the proxy passes on unread, by where they stood. Their values may be undecoded JSON."""

    event: Json
    choice: Json
    message: Json

    def followed_by(self, more: "Extras") -> "Extras":
        """Joins the data of this token, such as its logprobs, with that of the next."""
        return Extras(appended(self.event, more.event), appended(self.choice, more.choice), NOTHING)


NOTHING: Json = {}  # shared, and never written to
NO_EXTRAS = Extras(NOTHING, NOTHING, NOTHING)


class Token(msgspec.Struct, gc=False):
    """More text for a choice that has begun, and nothing else to act on."""

    choice: int
    piece: Piece
    extras: Extras


class Delta(msgspec.Struct, gc=False):
    """Anything that an event may say about a choice."""

    choice: int
    pieces: list[Piece]  # split reasoning, content (labelled "answer" until the filters know better), and calls
    extras: Extras
    finish: str | None = None
    token_data: Extras | None = None  # logprobs and the like, which are true only of the text as it came
    whole: bool = False  # it is all of the choice, from a reply that was not streamed
    reasoning_field: str | None = None  # in which split reasoning came
