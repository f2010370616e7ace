"""Labels a reply as reasoning, markup and answer (rules T1 to T6 in docs/behaviour.md).

Content comes in as "answer" pieces, and reasoning that the upstream already split out as "reasoning" pieces.
The pieces that go out join to the input, except that split reasoning gets <think> tags.

A cell gives the input's label, and the next state if it changes:

state        | whitespace | opening tag  | closing tag | other text   | split reasoning | structured call
-------------+------------+--------------+-------------+--------------+-----------------+----------------
reply_start  | waits      | markup,      | as text     | answer,      | reasoning,      | in_answer
             |            | block_start  |             | in_answer *  | split_block     | *
block_start  | markup     | markup       | close,      | reasoning,   | reasoning       | after_block
             |            |              | after_block | in_block     |                 |
in_block     | reasoning  | reasoning    | close,      | reasoning    | reasoning       | after_block
             |            |              | after_block |              |                 |
split_block  | any content closes the block, and is read in after_block | reasoning       | after_block
after_block  | markup, or | as text      | as text     | answer,      | reasoning,      |
             | an indent  |              |             | in_answer    | split_block     |
in_answer    | answer     | answer       | answer      | answer       | reasoning,      |
             |            |              |             |              | split_block     |

* If the chat template opened the block, as in block_start.
"""

from typing import Literal

from proxy.text.pieces import Held, Piece, piece_if_nonempty
from proxy.text.scanner import Scanner, markers, skip_space

Tags = tuple[tuple[str, str], ...]  # pairs of an opening and a closing tag
State = Literal["reply_start", "block_start", "in_block", "split_block", "after_block", "in_answer"]


class Labeller:
    """`opened`: the reply starts inside a block, unless `json_answer` is set and it starts with `{`."""

    def __init__(self, tags: Tags, limit: int, *, opened: bool = False, json_answer: bool = False) -> None:
        self._tags = tags
        self._limit = limit
        self._opened = opened and bool(tags)
        self._json_answer = json_answer
        self.openers, self.closers = tuple([tag for tag, _ in tags]), tuple([tag for _, tag in tags])
        self._state: State = "reply_start"
        self._space = Held()
        self._partial_opener = ""
        self._repeatable_openers = self.openers
        self._closer_scanner = Scanner(self.closers)
        self._keep_indent = False
        self._answered = False
        self._first_tag_scanner: Scanner | None = None
        self.unopened_tag: str | None = None  # a closing tag that nothing opened

    @property
    def holds(self) -> bool:
        return self._closer_scanner.holds

    def feed(self, piece: Piece) -> list[Piece]:
        if piece.kind == "reasoning":
            return self._split_reasoning(piece)
        if piece.kind == "call":
            is_closed = self._state in ("after_block", "in_answer") and not self._space.size
            return [piece] if is_closed else [*self._close_block(), piece]
        match self._state:
            case "in_block":
                return self._in_block(piece.text)
            case "in_answer":
                if self._first_tag_scanner:
                    self._look_for_tag(self._first_tag_scanner, piece.text)
                return [piece]
            case "reply_start":
                return self._at_reply_start(piece.text)
            case "block_start":
                return self._at_block_start(piece.text)
            case "after_block":
                return self._after_block(piece.text)
            case "split_block":
                return self._close_block() + self.feed(piece)

    def flush(self, complete: bool = True) -> list[Piece]:
        space, rest = self._space.take_text(), self._partial_opener + self._closer_scanner.flush()
        self._partial_opener = ""
        if self._state == "reply_start" and not self._opened:
            return self._begin_answer(space + rest)
        return piece_if_nonempty("markup", space) + piece_if_nonempty("reasoning", rest)

    def restart(self, *, after_block: bool) -> None:
        """Go on as at the start of a reply, or as after a closing tag."""
        self._state = "after_block" if after_block else "reply_start"
        self._opened = self._answered = False
        self._first_tag_scanner = self.unopened_tag = None

    def _at_reply_start(self, text: str) -> list[Piece]:
        text, self._partial_opener = self._partial_opener + text, ""
        at = skip_space(text)
        self._space.add("markup", text[:at])
        text = text[at:]
        if self._space.size <= self._limit:
            openers = markers(self.openers)
            if tag := openers.at(text, 0):
                if not self._opened:
                    self._closer_scanner = Scanner(tuple(close for start, close in self._tags if start == tag))
                    self._repeatable_openers = () if tag in self.closers else (tag,)
                self._state = "block_start"
                return [Piece("markup", self._space.take_text() + tag), *self._at_block_start(text[len(tag) :])]
            if openers.begin_with(text):
                self._partial_opener = text
                return []
        if self._opened and not (self._json_answer and text.startswith("{")):
            self._state = "block_start"
            return self._space.take() + self._at_block_start(text)
        self._first_tag_scanner = Scanner(self.openers + self.closers)
        self._look_for_tag(self._first_tag_scanner, text)
        return self._begin_answer(self._space.take_text() + text)

    def _at_block_start(self, text: str) -> list[Piece]:
        text, self._partial_opener = self._partial_opener + text, ""
        repeats = markers(self._repeatable_openers)
        at = skip_space(text)
        while tag := repeats.at(text, at):
            at = skip_space(text, at + len(tag))
        markup, text = piece_if_nonempty("markup", text[:at]), text[at:]
        if not text or repeats.begin_with(text):
            self._partial_opener = text
            return markup
        self._state = "in_block"
        return markup + self._in_block(text)

    def _in_block(self, text: str) -> list[Piece]:
        reasoning, tag, rest = self._closer_scanner.feed(text)
        if tag is None:
            return piece_if_nonempty("reasoning", reasoning)
        self._state = "after_block"
        return [*piece_if_nonempty("reasoning", reasoning), Piece("close", tag), *self._after_block(rest)]

    def _after_block(self, text: str) -> list[Piece]:
        word = skip_space(text)
        indent = max(text.rfind("\n", 0, word), text.rfind("\r", 0, word)) + 1
        if indent:
            self._keep_indent = True
        elif not self._keep_indent:
            indent = word
        markup = piece_if_nonempty("markup", self._space.take_text() + text[:indent]) if indent else []
        self._space.add("markup", text[indent:word])
        if word == len(text) and self._space.size <= self._limit:
            return markup
        return markup + self._begin_answer(self._space.take_text() + text[word:])

    def _begin_answer(self, text: str) -> list[Piece]:
        if text:
            self._state, self._answered = "in_answer", True
        return piece_if_nonempty("answer", text)

    def _split_reasoning(self, piece: Piece) -> list[Piece]:
        if self._state in ("split_block", "block_start", "in_block"):
            return [piece]
        before = self.flush() if self._partial_opener else self._space.take()
        self._state, self._first_tag_scanner = "split_block", None
        return [*before, Piece("markup", "<think>"), piece]

    def _close_block(self) -> list[Piece]:
        """End what is open, without a closing tag in the text."""
        pieces = self.flush()
        if self._state == "split_block":
            self._state, self._keep_indent = "in_answer" if self._answered else "after_block", True
            return [Piece("close", "</think>")]
        if self._state in ("block_start", "in_block") or (self._state == "reply_start" and self._opened):
            self._state = "after_block"
            return [*pieces, Piece("close", "")]
        if self._state == "reply_start":
            self._state = "in_answer"
        return pieces

    def _look_for_tag(self, watch: Scanner, text: str) -> None:
        if tag := watch.feed(text)[1]:
            self._first_tag_scanner = None
            self.unopened_tag = tag if tag in self.closers else None
