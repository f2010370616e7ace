r"""Finds a closing think tag that nothing opened, which shows that the chat template opened the block.

A tag in a code fence or in quotes is one that the model only talks about, and is passed over. In a reply that is known
to begin with its answer, so is one between spaces.

    The content                        The tag counts
    ---------------------------------  --------------------------------
    Hm.</think>Hi                      Yes
    Write `</think>` there             No
    ```\n</think>\n```                 No
    <think>Hm.</think>Hi               No, since a tag opened the block
    It ends with </think> and no more  Only if the reply is held
"""

from proxy.text.quote_marks import LOOKBEHIND, mark_that_would_close
from proxy.text.scanner import Scanner
from proxy.text.tags import FENCES, TagSet

_DEEPEST_INDENT = 32
_MOST_MARKERS = 10_000  # that are passed over, since each takes time
_SETS_A_WORD_OFF = frozenset(" `'\"\u2018\u2019\u201c\u201d\u00ab\u00bb")


class UnopenedTagFinder:
    """Holds what a reply has shown so far of fences, quotes and think tags, and in the end the `tag` that counts.

    `ReasoningParser` feeds it the reply's content, until it `is_decided`.
    """

    def __init__(self, tags: TagSet, *, is_held: bool) -> None:
        self._closers = tags.closers.strings
        self._is_held = is_held  # the reply waits for such a tag, and would otherwise be sent as the answer
        self._scanner = Scanner(tags.and_fences)
        self._open_fence: str | None = None
        self._tag_in_open_fence: str | None = None
        self._tag_before_fence: str | None = None  # the same, right after what seems to close that fence
        self._has_words = False
        self._latest_text = ""  # the last few characters
        self._maybe_quoted_tag: str | None = None  # the next character decides
        self._closing_mark: str | None = None  # the one character that shows it to be quoted; None if many do
        self._markers_seen = 0
        self.characters_read = 0  # up to the decision
        self.is_decided = False  # the first think tag that counts has been seen
        self.tag: str | None = None  # that tag, if it is a closing one

    def feed(self, text: str) -> None:
        """Reads more content, up to the first think tag that counts."""
        while text and not self.is_decided:
            if tag := self._tag_before_fence:
                self._tag_before_fence = None
                if text[0].isalnum():  # with a language, that fence opens the answer's code, and closes nothing
                    self.characters_read += 1
                    return self._decide(tag)
            if tag := self._maybe_quoted_tag:
                self._maybe_quoted_tag = None
                if not self._shows_a_quotation(text[0]):
                    self.characters_read += 1
                    return self._decide(tag)
            self.characters_read += len(text)
            before, marker, text = self._scanner.feed(text)
            self._latest_text = (self._latest_text + before)[-LOOKBEHIND:]
            self._has_words = self._has_words or bool(before.strip())
            if marker:
                self.characters_read -= len(text)
                self._see(marker)
                self._latest_text += marker
        return None

    def end(self) -> None:
        """Decides at the end of a held reply: a tag counts after all if its quotation or its fence was never closed."""
        tag = self._maybe_quoted_tag or self._tag_in_open_fence
        if self._is_held and not self.is_decided and tag in self._closers:
            self._decide(tag)

    def _shows_a_quotation(self, next_character: str) -> bool:
        """Whether this character, right after a tag that may be quoted, shows that it is."""
        if self._closing_mark:
            return next_character == self._closing_mark
        return not (next_character.isalnum() or next_character in "\r\n")

    def _see(self, marker: str) -> None:
        """Takes note of one fence or think tag, and decides if it is a tag that counts."""
        self._markers_seen += 1
        if self._markers_seen > _MOST_MARKERS:
            self.is_decided = True
        elif marker == self._open_fence:
            self._tag_before_fence = self._tag_in_open_fence if self._is_held else None
            self._open_fence = self._tag_in_open_fence = None
        elif self._open_fence:
            if marker in self._closers:
                self._tag_in_open_fence = marker
        elif marker in FENCES:
            starts_line = not self._latest_text[-_DEEPEST_INDENT:].rpartition("\n")[2].strip()
            self._open_fence = marker if starts_line else None
        elif self._may_be_quoted(marker):
            self._maybe_quoted_tag = marker
        elif marker in self._closers or not (self._is_held and self._has_words):  # a thought may write an opening tag
            self._decide(marker)

    def _may_be_quoted(self, tag: str) -> bool:
        """Whether the text before a tag may open a quotation. It notes the mark that would close that."""
        if self._is_held:
            self._closing_mark = mark_that_would_close(self._latest_text)
            return self._closing_mark is not None
        self._closing_mark = None
        return self._latest_text[-1:] in _SETS_A_WORD_OFF

    def _decide(self, tag: str) -> None:
        self.is_decided = True
        self.tag = tag if tag in self._closers else None
