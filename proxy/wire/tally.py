"""What happened to one reply's text, for the log, the metrics and the inspector."""

from collections import defaultdict
from dataclasses import dataclass, field

from proxy.text.pieces import Held, Kind

TRANSCRIPT_BYTES = 64 * 1024  # for each side


class Transcript(Held):
    """The beginning of a text."""

    def add(self, kind: Kind, text: str) -> None:
        if self.size < TRANSCRIPT_BYTES:
            super().add(kind, text[: TRANSCRIPT_BYTES - self.size])


@dataclass(slots=True)
class Tally:
    received: bool = False  # a token came from the upstream
    characters: defaultdict[Kind, int] = field(default_factory=lambda: defaultdict(int))
    calls: int = 0
    recovered_calls: int = 0
    start_matched: bool | None = None  # None without start strings, or if the reply broke off first
    unopened_tag: str | None = None
    finish: str | None = None
    # The first choice's text, kept only for the inspector.
    from_upstream: Transcript | None = None
    to_client: Transcript | None = None
