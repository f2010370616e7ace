"""What happened to one reply's text, for the log, the metrics and the inspector."""

from collections import defaultdict
from functools import partial
from typing import Literal, NamedTuple

from msgspec import Struct, field

from proxy.text.pieces import Held, Kind, Piece
from proxy.text.runaway import Runaway
from proxy.text.think import Belief
from proxy.wire.events import ReportedTokens

TRANSCRIPT_BYTES = 64 * 1024  # for each side
ERROR_CHARACTERS = 4096


class Transcripts:
    """For the inspector: how the first choice began, as the upstream sent it and as the client got it."""

    def __init__(self) -> None:
        self.received, self.sent = Held(), Held()
        self.upstream_errors: list[str] = []  # also those that a mend or a failover got past
        self.client_error: str | None = None
        self.tries: list[tuple[str, Held]] = []  # why each further try was asked for, and what it brought

    def note_upstream_error(self, words: str | None) -> None:
        if words is not None:
            self.upstream_errors.append(words[:ERROR_CHARACTERS])

    def note_client_error(self, message: str) -> None:
        self.client_error = message[:ERROR_CHARACTERS]

    def note_try(self, why: str) -> None:
        self.tries.append((why[:ERROR_CHARACTERS], Held()))

    def note_received(self, piece: Piece) -> None:
        _add(self.tries[-1][1] if self.tries else self.received, piece.kind, piece.text or _call_text(piece))

    def note_sent(self, piece: Piece) -> None:
        _add(self.sent, piece.kind, _call_text(piece) or piece.text)


def shortened(pieces: list[Piece]) -> list[Piece]:
    kept = Held()
    for piece in pieces:
        _add(kept, piece.kind, piece.text)
    return kept.pieces()


def _add(side: Held, kind: Kind, text: str) -> None:
    side.add(kind, text[: max(0, TRANSCRIPT_BYTES - side.size)])


def _call_text(piece: Piece) -> str:
    return piece.call.name + piece.call.arguments if piece.call else ""


class Situation(NamedTuple):
    switch: Literal["on", "off", "unsaid"]
    last_role: str


class Change(NamedTuple):
    """Of a belief."""

    situation: Situation | None  # None for all of them
    was: Belief
    now: Belief


class Tally(Struct, gc=False):
    has_token: bool = False
    has_answer: bool = False  # or a call
    characters: defaultdict[Kind, int] = field(default_factory=partial(defaultdict, int))
    recovered_calls: int = 0
    start_matched: bool | None = None  # None without start strings, or if the reply broke off first
    unopened_tag: str | None = None
    belief: Belief | None = None  # under which the reply was read
    belief_is_fixed: bool = False  # by the config
    belief_changes: list[Change] = []
    mends: list[str] = []  # in the latest request to an upstream
    tools_as_text: bool = False
    repairs: list[str] = []  # of the calls that were sent
    asked_again: list[str] = []  # the reason for each further try
    thought_cut: Runaway | None = None
    finish: str | None = None
    tokens: ReportedTokens = field(default_factory=ReportedTokens)
    transcripts: Transcripts | None = None
