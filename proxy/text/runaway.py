"""Notices a thought that has run past its budget, or that goes round in a loop."""

from typing import Literal

Runaway = Literal["budget", "loop"]

BYTES_PER_TOKEN = 6  # generous, so that a server that counts real tokens ends the thought first
_LONGEST_STRETCH = 2048
_LEAST_COPIES = 4
_SHORTEST_LOOP = 4096
_CHECK_EVERY = 1024


class ThoughtMeter:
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
    """Shown its own loop, a model would go on with it."""
    return thought[: max(_CHECK_EVERY // 4, len(thought) - _SHORTEST_LOOP)]


def _ends_in_a_loop(text: bytearray) -> bool:
    """If it does, the nearest earlier copy of its last 2 KiB lies exactly one stretch back."""
    if len(text) < _SHORTEST_LOOP:
        return False
    earlier = text.rfind(text[-_LONGEST_STRETCH:], len(text) - 2 * _LONGEST_STRETCH, len(text) - 1)
    stretch = len(text) - _LONGEST_STRETCH - earlier
    loop = max(_LEAST_COPIES * stretch, _SHORTEST_LOOP)
    return earlier >= 0 and loop <= len(text) and text[-loop:-stretch] == text[stretch - loop :]
