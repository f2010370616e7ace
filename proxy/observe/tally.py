"""What happened to one reply's text, for the log, the metrics and the inspector."""

from collections import defaultdict
from functools import partial

from msgspec import Struct, field

from proxy.observe.transcripts import Transcripts
from proxy.text.pieces import Kind
from proxy.text.runaway import Runaway
from proxy.text.think import ReplyStart
from proxy.wire.events import ReportedTokens


class Tally(Struct, gc=False):
    has_token: bool = False
    has_answer: bool = False  # or a call
    characters: defaultdict[Kind, int] = field(default_factory=partial(defaultdict, int))
    recovered_calls: int = 0
    start_matched: bool | None = None  # None without start strings, or if the reply broke off first
    unopened_tag: str | None = None
    reply_start: ReplyStart | None = None  # how the reply was read
    mends: list[str] = []  # in the latest request to an upstream
    tools_as_text: bool = False
    repairs: list[str] = []  # of the calls that were sent
    asked_again: list[str] = []  # the reason for each further try
    thought_cut: Runaway | None = None
    finish: str | None = None
    tokens: ReportedTokens = field(default_factory=ReportedTokens)
    transcripts: Transcripts | None = None
