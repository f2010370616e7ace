"""Whether a place in Markdown lies in code, where a call is only quoted."""

import re
from typing import NamedTuple

_FENCE_LINE = re.compile(r"^[ \t]{0,32}(`{3,32}|~{3,32})[ \t]{0,4}([\w+#.-]{0,32})[ \t\r]{0,32}\n", re.MULTILINE)
_LONGEST_FENCE_LINE = 132
NO_FENCE_LINE = "x"


class Code(NamedTuple):
    """The state after some text. It is the same however that text was cut."""

    has_odd_backticks: bool = False
    fence: str = ""  # the one that is open
    line: str = ""  # the current one, for as long as it may be a fence's

    def after(self, text: str) -> "Code":
        is_odd, fence = self.has_odd_backticks ^ (text.count("`") % 2 == 1), self.fence
        text = self.line + text
        for marks, language in _FENCE_LINE.findall(text):
            if not fence:
                fence = marks
            elif marks.startswith(fence) and not language:
                fence = ""
        line = text.rpartition("\n")[2]
        may_be_fence = len(line) <= _LONGEST_FENCE_LINE and line.lstrip(" \t")[:1] in "`~"
        return Code(is_odd, fence, line if may_be_fence else NO_FENCE_LINE)

    @property
    def is_in_fence(self) -> bool:
        return bool(self.after("\n").fence)
