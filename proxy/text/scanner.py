"""Finds markers in text that arrives in parts.

Of several markers, the one that ends first wins, and the longest on a tie. That is the only order
that can be decided without waiting for more text. So of `abcd` and `bc`, the text `abcde` has `bc`.
"""

import re
from bisect import bisect_left
from functools import cached_property, lru_cache

WHITESPACE = " \t\r\n\f\v"
_SPACES = re.compile(f"[{WHITESPACE}]*")


def skip_space(text: str, at: int = 0) -> int:
    """Returns the first place from `at` that is not whitespace."""
    return _SPACES.match(text, at).end()  # type: ignore[union-attr]  # it matches the empty string


class Markers:
    """A set of non-empty strings to look for."""

    def __init__(self, strings: tuple[str, ...]) -> None:
        self.strings = sorted(strings)
        self._by_length = tuple(sorted(strings, key=len))
        self._longest = max(map(len, strings), default=0)
        initials = re.escape("".join({string[0] for string in strings}))
        # The quick test for a token. A regular expression would take longer to set up than to run.
        self.none_begins_in = frozenset(string[0] for string in strings).isdisjoint
        self._next_initial = re.compile(f"[{initials}]" if initials else "(?!)").search

    @cached_property
    def pattern(self) -> re.Pattern[str]:
        """A pattern for any of the markers. Unlike `find`, it gives the one that starts first."""
        return re.compile("|".join(map(re.escape, self.strings)))

    def find(self, text: str) -> tuple[str | None, int]:
        """Returns the winning marker and where it ends, or None and the text's length."""
        best = None
        end = len(text)
        for marker in self._by_length:
            if len(marker) > end:
                break
            start = text.find(marker, 0, end)
            if start >= 0:
                best = marker
                end = start + len(marker)
        return best, end

    def at(self, text: str, position: int) -> str | None:
        """Returns the shortest marker that starts at this place, if any does."""
        if text.startswith(self._by_length, position):
            for marker in self._by_length:
                if text.startswith(marker, position):
                    return marker
        return None

    def begin_with(self, text: str) -> bool:
        """Whether some marker begins with this text, as `</think>` does with `</thi`."""
        position = bisect_left(self.strings, text)
        return position < len(self.strings) and self.strings[position].startswith(text)

    def tail(self, text: str) -> int:
        """Returns where the longest ending of `text` starts that may still grow into a marker, or else its length."""
        position = max(0, len(text) - self._longest + 1)
        while initial := self._next_initial(text, position):
            if self.begin_with(text[initial.start() :]):
                return initial.start()
            position = initial.end()
        return len(text)


markers = lru_cache(maxsize=64)(Markers)


class Scanner:
    """Looks for markers in one stream of text. It holds back only a tail that could still become one."""

    __slots__ = ("_markers", "_tail")

    def __init__(self, wanted: Markers) -> None:
        self._markers = wanted
        self._tail = ""

    @property
    def holds(self) -> bool:
        return bool(self._tail)

    def feed(self, text: str) -> tuple[str, str | None, str]:
        """Returns the text known to precede any marker; the marker, if one ended; and the unscanned text after it."""
        if not self._tail and self._markers.none_begins_in(text):
            return text, None, ""
        text, self._tail = self._tail + text, ""
        marker, end = self._markers.find(text)
        if marker:
            return text[: end - len(marker)], marker, text[end:]
        end = self._markers.tail(text)
        self._tail = text[end:]
        return text[:end], None, ""

    def flush(self) -> str:
        """Returns the tail that is held, and holds it no longer."""
        tail, self._tail = self._tail, ""
        return tail
