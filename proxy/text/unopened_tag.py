"""Finds a closing think tag that nothing opened, which shows that the chat template opened the block.

A tag in a code fence or in quotes is one that the model only talks about, and is passed over.
"""

from proxy.text.scanner import Scanner
from proxy.text.tags import FENCES, TagSet

_DEEPEST_INDENT = 32
_MOST_MARKERS = 10_000  # that are passed over, since each takes time
_QUOTING = frozenset(" `'\"\u2018\u2019\u201c\u201d\u00ab\u00bb")  # a tag right after one of these may be quoted


class UnopenedTagFinder:
    def __init__(self, tags: TagSet) -> None:
        self._closers = tags.closers.strings
        self._scanner = Scanner(tags.and_fences)
        self._open_fence: str | None = None
        self._latest_text = ""  # the last few characters
        self._maybe_quoted_tag: str | None = None  # the next character decides
        self._markers_seen = 0
        self.characters_read = 0  # up to the decision
        self.is_decided = False  # the first think tag that counts has been seen
        self.tag: str | None = None  # that tag, if it is a closing one

    def feed(self, text: str) -> None:
        while text and not self.is_decided:
            if tag := self._maybe_quoted_tag:
                self._maybe_quoted_tag = None
                if text[0].isalnum() or text[0] in "\r\n":
                    self.characters_read += 1
                    return self._decide(tag)
            self.characters_read += len(text)
            before, marker, text = self._scanner.feed(text)
            self._latest_text = (self._latest_text + before)[-_DEEPEST_INDENT:]
            if marker:
                self.characters_read -= len(text)
                self._see(marker)
                self._latest_text = marker
        return None

    def _see(self, marker: str) -> None:
        self._markers_seen += 1
        if self._markers_seen > _MOST_MARKERS:
            self.is_decided = True
        elif self._open_fence:
            self._open_fence = None if marker == self._open_fence else self._open_fence
        elif marker in FENCES:
            self._open_fence = None if self._latest_text.rpartition("\n")[2].strip() else marker
        elif self._latest_text[-1:] in _QUOTING:
            self._maybe_quoted_tag = marker
        else:
            self._decide(marker)

    def _decide(self, tag: str) -> None:
        self.is_decided, self.tag = True, tag if tag in self._closers else None
