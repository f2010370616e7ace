"""What the model wrote in one response."""

from io import StringIO

from msgspec import Struct

from proxy.observe.stats import Ending
from proxy.reply.call_check import CheckedCall
from proxy.request.text_tools import call_as_text


class KeptText(Struct, gc=False):
    """For as long as a retry or `promote_reasoning` may need it. Past its limit, it is only counted."""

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
        self._limit, self._text = 0, None

    @property
    def text(self) -> str:
        return self._text.getvalue() if self._text else ""


class Completion(Struct, frozen=True):
    end: Ending
    has_answer: bool = False  # even one that a start or stop string has removed
    answer: str = ""  # only where calls may be asked for; it and the thought are empty past `limits.held_bytes`
    has_thought: bool = False
    thought: str = ""
    thought_was_split: bool = False  # by the server
    calls: list[CheckedCall] = []  # those that were held
    has_sent_calls: bool = False  # unchecked, as they came

    @property
    def is_empty(self) -> bool:
        return not (self.has_answer or self.calls or self.has_sent_calls)

    @property
    def is_cut(self) -> bool:
        return self.end not in ("stop", "unparsed")

    @property
    def is_runaway(self) -> bool:
        return self.end in ("budget", "loop")

    def as_text(self) -> str:
        """The answer and the calls. Servers refuse a history with broken arguments, or a call with no result."""
        calls = [one.written or call_as_text(one.call.name, one.call.arguments) for one in self.calls]
        return "\n".join(filter(None, map(str.strip, [self.answer, *calls])))
