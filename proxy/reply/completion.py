"""What the model wrote in one choice of one response, and how that ended."""

from io import StringIO
from typing import Literal

from msgspec import Struct

from proxy.reply.call_check import CheckedCall
from proxy.text.pieces import End
from proxy.wire.delta import NO_EXTRAS, Extras

# Why a try stopped, as the proxy judges it.
Ending = Literal[
    "stop",  # by the model
    "length",  # by the output limit or a full context
    "stop_string",  # one that the proxy matched
    "filtered",  # by the server's content filter
    "budget",  # the proxy cut the thought at its budget
    "loop",  # the proxy cut a thought that repeated itself
    "unparsed",  # the server could not parse what the model wrote
    "failed",  # the upstream broke off, or sent an error
]


class KeptText(Struct, gc=False):
    """Text that a retry or `promote_reasoning` may need. Past its limit, it is only counted."""

    _limit: int
    characters: int = 0
    _text: StringIO | None = None

    def add(self, text: str) -> None:
        self.characters += len(text)
        if self.characters > self._limit:
            self._text = None
        else:
            self._text = self._text or StringIO()
            self._text.write(text)

    def forget(self) -> None:
        """Drops the text, and only counts from now on."""
        self._limit = 0
        self._text = None

    @property
    def text(self) -> str:
        return self._text.getvalue() if self._text else ""


class Completion(Struct, frozen=True):
    """One choice, summed up by `ChoiceState` at its end. It is all that the retry rules and `outcome.py` know of it."""

    ending: Ending
    has_answer: bool = False  # even one that a start or stop string has removed
    answer: str = ""  # only where calls may be asked for; it and the thought are empty past `limits.held_bytes`
    has_sent_answer: bool = False  # the client has had some of it
    has_thought: bool = False
    thought: str = ""
    thought_was_split: bool = False  # by the server
    thought_as_answer: str = ""  # what may stand in for the answer, if no try brings one
    calls: list[CheckedCall] = []  # those that were held, and those in the answer that may have been meant
    has_sent_calls: bool = False  # unchecked, as they came
    has_forbidden_call: bool = False  # which was withheld
    has_cut_call: bool = False
    finish: str = "stop"  # for the client, unless calls or a later try change it
    text_end: End = "unexplained"  # as the text filters were told
    stop_string: str | None = None  # the one that matched
    start_string: str | None = None  # the one that removed the answer
    start_matched: bool | None = None  # None without start strings, or if the reply broke off first
    extras: Extras = NO_EXTRAS  # of its latest event

    @property
    def is_empty(self) -> bool:
        """Whether it has neither an answer nor a call. A thought does not count."""
        return not (self.has_answer or self.calls or self.has_sent_calls)

    @property
    def is_prose(self) -> bool:
        """Whether it has words, and tries no call. A call as text is a try only if no words come before it."""
        tries_a_call = any(not (checked.is_in_the_answer and checked.answer_before) for checked in self.calls)
        return self.has_answer and not tries_a_call and self.ending != "unparsed"

    @property
    def is_cut(self) -> bool:
        """Whether something stopped the model before it was done."""
        return self.ending not in ("stop", "unparsed")

    @property
    def is_runaway(self) -> bool:
        """Whether the proxy cut its thought."""
        return self.ending in ("budget", "loop")

    def as_text(self) -> str:
        """Returns the answer and the calls as text, for a retry: servers refuse a call that is broken or unanswered."""
        calls = [checked.as_text() for checked in self.calls if not checked.is_in_the_answer]
        return "\n".join(filter(None, map(str.strip, [self.answer, *calls])))


NOTHING_WRITTEN = Completion("stop")
