"""Whether a place in Markdown lies in code, where a call is only quoted."""

import re
from typing import NamedTuple

_FENCE = re.compile(r"(`{3,}|~{3,})([A-Za-z]?)")


class Code(NamedTuple):
    """The state after some text. It is the same however that text was cut."""

    has_odd_backticks: bool = False
    fence: str = ""  # the one that is open
    tail: str = ""  # backticks or tildes at the end, which may go on

    def after(self, text: str) -> "Code":
        is_odd, fence = self.has_odd_backticks ^ (text.count("`") % 2 == 1), self.fence
        text = self.tail + text
        settled = text.rstrip("`~")
        for marks, language in _FENCE.findall(settled):
            if not fence:
                fence = marks
            elif marks.startswith(fence) and not language:
                fence = ""
        return Code(is_odd, fence, text[len(settled) :][:64])

    @property
    def is_in_fence(self) -> bool:
        return bool(self.after(" ").fence)
