"""What happened to one reply, for the log, the metrics, the inspector and `replay`."""

from collections import defaultdict
from functools import partial
from typing import Literal

from msgspec import Struct, field

from proxy.observe.transcripts import ERROR_CHARACTERS, BothEnds, Transcripts
from proxy.text.pieces import Kind
from proxy.text.think import ReplyStart
from proxy.wire.events import ReportedTokens

Ending = Literal[
    "stop",  # by the model
    "length",
    "stop_string",
    "filtered",  # by the server's content filter
    "budget",  # the proxy cut the thought at its budget
    "loop",  # the proxy cut a thought that repeated itself
    "unparsed",  # the server could not parse what the model wrote
]


class Try(Struct, gc=False):
    """One time that the model was asked. A request that was refused and mended is still the same try."""

    reason: str | None = None  # for asking again
    note: str = ""  # that the model was given
    mends: list[str] = []
    tools_as_text: bool = False
    reply_start: ReplyStart | None = None  # how it was read
    end: Ending | None = None  # None while it runs, and if it failed
    error: str | None = None  # why it failed
    fault: str | None = None  # in what the model wrote, named as a reason for asking again
    problem: str = ""  # what was wrong with a call
    is_used: bool = False  # the client got its answer or its calls
    text: BothEnds | None = None  # only with transcripts


class Stats(Struct, gc=False):
    tries: list[Try] = []
    has_token: bool = False
    has_answer: bool = False  # or a call
    characters: defaultdict[Kind, int] = field(default_factory=partial(defaultdict, int))
    recovered_calls: int = 0
    start_matched: bool | None = None  # None without start strings, or if the reply broke off first
    unopened_tag: str | None = None
    repairs: list[str] = []  # of the calls that were sent
    finish: str | None = None
    tokens: ReportedTokens = field(default_factory=ReportedTokens)
    transcripts: Transcripts | None = None

    def note_upstream_error(self, words: str | None) -> None:
        if self.transcripts and words is not None:
            self.transcripts.upstream_errors.append(words[:ERROR_CHARACTERS])

    def note_client_error(self, message: str) -> None:
        if self.transcripts:
            self.transcripts.client_error = message[:ERROR_CHARACTERS]

    @property
    def latest(self) -> Try:
        return self.tries[-1] if self.tries else Try()

    @property
    def reply_start(self) -> ReplyStart | None:
        return self.tries[0].reply_start if self.tries else None

    @property
    def asked_again(self) -> list[str]:
        return [one.reason for one in self.tries if one.reason]

    @property
    def thought_cuts(self) -> list[str]:
        return [one.end for one in self.tries if one.end in ("budget", "loop")]

    @property
    def fault(self) -> str | None:
        """The one that is left in what the client got."""
        return next((one.fault for one in self.tries if one.is_used), None)
