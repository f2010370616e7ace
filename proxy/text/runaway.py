"""Notices a thought that has run past its budget, or that goes round in a loop.

A loop is one stretch of at most 2 KiB, repeated to the letter at least 4 times and over at least 4 KiB.

    The thought ends in       It is
    ------------------------  -------------------------------
    8 bytes, 700 times        A loop
    8 bytes, 500 times        Too short to be one
    2048 bytes, 5 times       A loop
    2048 bytes, 3 times       Not repeated often enough
    2049 bytes, 9 times       A stretch too long to be noticed
"""

from typing import Literal

Runaway = Literal["budget", "loop"]

BYTES_PER_TOKEN = 6  # generous, so that a server that counts real tokens ends the thought first
_LONGEST_STRETCH = 2048  # bytes that a loop repeats
_LEAST_COPIES = 4
_SHORTEST_LOOP = 4096  # bytes, in all its copies
_CHECK_EVERY = 1024  # bytes


class ThoughtMeter:
    """Holds the size and the last 8 KiB of a thought. The parser adds to it, and its owner looks at `runaway`."""

    def __init__(self, budget_tokens: int | None, find_loops: bool) -> None:
        self._budget_bytes = budget_tokens * BYTES_PER_TOKEN if budget_tokens else float("inf")
        self._find_loops = find_loops
        self._recent = bytearray()
        self._forgotten_bytes = 0
        self._check_at = min(_CHECK_EVERY, self._budget_bytes + 1)  # a length of `_recent`
        self.runaway: Runaway | None = None

    def add(self, text: str) -> None:
        self._recent += text.encode("utf-8", "surrogatepass")
        if len(self._recent) >= self._check_at:
            self._check()

    def _check(self) -> None:
        """Looks for a runaway, and sets the size for the next look: the next KiB, or the first byte past the budget."""
        size = self._forgotten_bytes + len(self._recent)
        if size > self._budget_bytes:
            self.runaway = self.runaway or "budget"
        elif self._find_loops and _ends_in_a_loop(self._recent):
            self.runaway = self.runaway or "loop"
        del self._recent[: -_LEAST_COPIES * _LONGEST_STRETCH]
        self._forgotten_bytes = size - len(self._recent)
        next_size = min((size // _CHECK_EVERY + 1) * _CHECK_EVERY, self._budget_bytes + 1)
        self._check_at = next_size - self._forgotten_bytes


def without_loop(thought: str) -> str:
    """Returns a thought without its last 4096 characters, but keeps its beginning.

    Shown its own loop, a model would go on with it.
    """
    return thought[: max(_CHECK_EVERY // 4, len(thought) - _SHORTEST_LOOP)]


def _ends_in_a_loop(text: bytearray) -> bool:
    """Whether the text ends in a loop. If so, the nearest earlier copy of its last 2 KiB is one stretch back."""
    if len(text) < _SHORTEST_LOOP:
        return False
    earlier = text.rfind(text[-_LONGEST_STRETCH:], len(text) - 2 * _LONGEST_STRETCH, len(text) - 1)
    stretch = len(text) - _LONGEST_STRETCH - earlier
    loop = max(_LEAST_COPIES * stretch, _SHORTEST_LOOP)
    return earlier >= 0 and loop <= len(text) and text[-loop:-stretch] == text[stretch - loop :]
