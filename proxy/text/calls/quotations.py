"""What shows that a model only quotes a call: where it stands in the Markdown, or that a tool's result holds it."""

import re
from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple

from proxy.jsonio import dumps
from proxy.text.calls.cursor import Steps

# A line such as "```", "```json" or "~~~~ c++". It captures the marks and the language.
_FENCE_LINE = re.compile(r"^[ \t]{0,32}(`{3,32}|~{3,32})[ \t]{0,4}([\w+#.-]{0,32})[ \t\r]{0,32}\n", re.MULTILINE)
# The start of a line such as "> quoted" or "    indented"
_BLOCK_QUOTE_OR_INDENT = re.compile(r" {0,3}[>\t]| {4}")
_LONGEST_FENCE_LINE = 132
_CHARACTERS_SEARCHED_IN_A_STEP = 2000
NO_FENCE_LINE = "x"  # stands for any line that can no longer become a fence's


class Markdown(NamedTuple):
    """The state of Markdown after some text. It is the same however that text was cut."""

    has_odd_backticks: bool = False  # so inline code may be open
    fence: str = ""  # the one that is open
    line: str = ""  # the current one, for as long as it may be a fence's
    is_set_off: bool = False  # the current line is a block quote, or indented code

    def after(self, text: str) -> "Markdown":
        """Returns the state after this further text."""
        has_odd_backticks = self.has_odd_backticks ^ (text.count("`") % 2 == 1)
        fence = self.fence
        text = self.line + text
        for marks, language in _FENCE_LINE.findall(text):
            if not fence:
                fence = marks
            elif marks.startswith(fence) and not language:
                fence = ""
        _, line_break, line = text.rpartition("\n")
        is_set_off = _BLOCK_QUOTE_OR_INDENT.match(line) is not None or (self.is_set_off and not line_break)
        may_be_fence = len(line) <= _LONGEST_FENCE_LINE and line.lstrip(" \t")[:1] in "`~"
        return Markdown(has_odd_backticks, fence, line if may_be_fence else NO_FENCE_LINE, is_set_off)

    @property
    def is_in_fence(self) -> bool:
        """Whether a code fence is open, if the current line ends here."""
        return bool(self.after("\n").fence)


class ToolResults:
    """The results in a request's conversation, in which a call is sought that the model may only be quoting.

    They are decoded only once something is sought, and then only once.
    """

    def __init__(self, decode: Callable[[], str]) -> None:
        self._decode = decode
        self._answers: dict[str, bool] = {}  # since the filter asks about held text again with each token

    @cached_property
    def _text(self) -> str:
        return self._decode()

    def hold(self, text: str, steps: Steps) -> bool:
        """Whether a result has this text word for word. A result may be JSON that has it as one of its strings."""
        if not self._text:
            return False
        if text not in self._answers:
            steps.spend(len(self._text) // _CHARACTERS_SEARCHED_IN_A_STEP)
            self._answers[text] = text in self._text or dumps(text)[1:-1].decode() in self._text
        return self._answers[text]


NO_RESULTS = ToolResults(str)
