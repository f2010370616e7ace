"""What happened to one reply, for the log, the metrics, the inspector and `replay`."""

from collections import defaultdict
from functools import partial

from msgspec import Struct, field

from proxy.reply.transcripts import ERROR_CHARACTERS, Transcripts
from proxy.reply.tries import Try
from proxy.text.pieces import Kind
from proxy.text.think import ReplyStart
from proxy.wire.cache_miss import CacheMiss
from proxy.wire.events import ReportedTokens


class Stats(Struct, gc=False):
    """The list of tries, and what the client got of them. No decision reads anything else that is here."""

    tries: list[Try] = []
    used_try: Try | None = None  # the one whose answer or calls the client got
    fault: str | None = None  # the one that is left in what the client got
    has_token: bool = False
    has_answer: bool = False  # or a call
    characters: defaultdict[Kind, int] = field(default_factory=partial(defaultdict, int))
    recovered_calls: int = 0
    start_matched: bool | None = None  # None without start strings, or if the reply broke off first
    unopened_tag: str | None = None
    repairs: list[str] = []  # of the calls that were sent
    finish: str | None = None
    cache_miss: CacheMiss | None = None
    transcripts: Transcripts | None = None

    def note_upstream_error(self, words: str | None) -> None:
        """Keeps the upstream's own words for an error, if there are transcripts."""
        if self.transcripts and words is not None:
            self.transcripts.upstream_errors.append(words[:ERROR_CHARACTERS])

    def note_client_error(self, message: str) -> None:
        """Keeps the error that the client was told, if there are transcripts."""
        if self.transcripts:
            self.transcripts.client_error = message[:ERROR_CHARACTERS]

    @property
    def latest(self) -> Try:
        """The latest try, or a blank one before the first."""
        return self.tries[-1] if self.tries else Try()

    @property
    def tokens(self) -> ReportedTokens:
        """The tokens of all tries together, as far as the upstream has reported them."""
        if len(self.tries) == 1:
            return self.tries[0].tokens
        by_kind = zip(*(this_try.tokens for this_try in self.tries), strict=True)
        return ReportedTokens(*map(_sum_of_reported, by_kind))

    @property
    def reply_start(self) -> ReplyStart | None:
        """The first try's start, which the log calls `belief`."""
        return self.tries[0].reply_start if self.tries else None

    @property
    def asked_again(self) -> list[str]:
        """The reason for each retry."""
        return [this_try.reason for this_try in self.tries if this_try.reason]

    @property
    def thought_cuts(self) -> list[str]:
        """The ending of each try whose thought the proxy cut."""
        return [this_try.ending for this_try in self.tries if this_try.ending in ("budget", "loop")]

    def forget_texts(self) -> None:
        """Drops all that the tries hold of the reply's and the prompt's text, but for the transcripts."""
        for this_try in self.tries:
            this_try.forget_texts()


def _sum_of_reported(counts: tuple[int | None, ...]) -> int | None:
    """Adds up the counts that are known. None if none is."""
    return None if set(counts) == {None} else sum(filter(None, counts))
