"""Watches a reply's content for evidence that the chat template opened a think block (rule O4 in docs/thinking.md).

Evidence is a closing tag that is the reply's first think tag, and that the model is not just talking about.
"""

from collections.abc import Callable
from functools import lru_cache

from proxy.text.scanner import Markers, Scanner
from proxy.text.tags import TagSet

_FENCES = ("```", "~~~")
_DEEPEST_INDENT = 32
_QUOTING = frozenset(" `'\"\u2018\u2019\u201c\u201d\u00ab\u00bb")  # a tag right after one of these may be quoted


@lru_cache(maxsize=64)
def _tags_and_fences(tags: TagSet) -> Markers:
    return Markers((*tags.all.strings, *_FENCES))


class EvidenceWatch:
    def __init__(self, tags: TagSet, may_be_echo: Callable[[str], bool]) -> None:
        self._closers = tags.closers.strings
        self._may_be_echo = may_be_echo
        self._scanner = Scanner(_tags_and_fences(tags))
        self._open_fence: str | None = None
        self._latest_text = ""  # the last few characters
        self._undecided_tag: str | None = None  # it is quoted unless the next character says otherwise
        self.characters_read = 0  # up to the decision
        self.is_decided = False  # the first think tag has been seen
        self.evidence: str | None = None  # the tag

    @property
    def saw_tag(self) -> bool:
        return self.is_decided or self._undecided_tag is not None

    def feed(self, text: str) -> None:
        while text and not self.is_decided:
            if self._undecided_tag:
                self.characters_read += 1
                self._decide(self._undecided_tag if text[0].isalnum() or text[0] in "\r\n" else None)
                return
            self.characters_read += len(text)
            before, marker, text = self._scanner.feed(text)
            self._latest_text = (self._latest_text + before)[-_DEEPEST_INDENT:]
            if marker:
                self.characters_read -= len(text)
                self._see(marker)
                self._latest_text = marker

    def _see(self, marker: str) -> None:
        if marker in _FENCES:
            if self._open_fence == marker:
                self._open_fence = None
            elif not (self._open_fence or self._latest_text.rpartition("\n")[2].strip()):
                self._open_fence = marker
        elif self._open_fence or marker not in self._closers:
            self._decide(None)
        elif self._latest_text[-1:] in _QUOTING:
            self._undecided_tag = marker
        else:
            self._decide(marker)

    def _decide(self, unquoted_closer: str | None) -> None:
        self.is_decided = True
        if unquoted_closer and not self._may_be_echo(unquoted_closer):
            self.evidence = unquoted_closer
