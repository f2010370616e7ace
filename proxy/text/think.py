"""Labels a reply as reasoning, markup and answer (rules T1 to T6 in docs/behaviour.md).

Content comes in as "answer" pieces, reasoning that the upstream already split out as "reasoning".
The pieces that go out join to the input, except that split reasoning gets <think> tags.
"""

from typing import Literal

from proxy.text.pieces import Held, Piece, some
from proxy.text.scanner import Scanner, markers, skip_space

Tags = tuple[tuple[str, str], ...]

State = Literal[
    "lead",  # nothing but whitespace, and perhaps part of an opening tag, has come
    "opening",  # in a block, before its first word
    "inside",  # in a block, looking for its closing tag
    "split",  # in a block that the upstream split out
    "after",  # past a block, before the answer's first word
    "answer",
]


class Labeller:
    """`opened`: the reply starts inside a block, unless `json_answer` is set and it starts with `{`."""

    def __init__(self, tags: Tags, limit: int, *, opened: bool = False, json_answer: bool = False) -> None:
        self._tags = tags
        self._limit = limit
        self._opened = opened and bool(tags)
        self._json_answer = json_answer
        self.openers, self.closers = tuple([tag for tag, _ in tags]), tuple([tag for _, tag in tags])
        self._state: State = "lead"
        self._space = Held()
        self._partial = ""  # of an opening tag
        self._repeats = self.openers
        self._closing = Scanner(self.closers)
        self._keep_indent = False
        self._answered = False
        self._watch: Scanner | None = None
        self.unopened_tag: str | None = None  # a closing tag that nothing opened

    @property
    def holds(self) -> bool:
        return self._closing.holds

    @property
    def watches_tail(self) -> bool:
        return self._watch is not None and self._watch.holds

    def feed(self, piece: Piece) -> list[Piece]:
        if piece.kind == "reasoning":
            return self._split(piece)
        if piece.kind == "call":
            return [*self._close(), piece]
        match self._state:
            case "inside":
                return self._inside(piece.text)
            case "answer":
                if self._watch:
                    self._look_for_tag(self._watch, piece.text)
                return [piece]
            case "lead":
                return self._lead(piece.text)
            case "opening":
                return self._opening(piece.text)
            case "after":
                return self._after(piece.text)
            case "split":
                return self._close() + self.feed(piece)

    def flush(self, complete: bool = True) -> list[Piece]:
        space, rest = self._space.take_text(), self._partial + self._closing.flush()
        self._partial = ""
        if self._state == "lead" and not self._opened:
            return self._answer(space + rest)
        return some("markup", space) + some("reasoning", rest)

    def restart(self, *, after_block: bool) -> None:
        """Go on as at the start of a reply, or as after a closing tag."""
        self._state = "after" if after_block else "lead"
        self._opened = self._answered = False
        self._watch = self.unopened_tag = None

    def _lead(self, text: str) -> list[Piece]:
        text, self._partial = self._partial + text, ""
        at = skip_space(text)
        self._space.add("markup", text[:at])
        text = text[at:]
        if self._space.size <= self._limit:
            openers = markers(self.openers)
            if tag := openers.at(text, 0):
                if not self._opened:
                    self._closing = Scanner(tuple(close for start, close in self._tags if start == tag))
                    self._repeats = () if tag in self.closers else (tag,)
                self._state = "opening"
                return [Piece("markup", self._space.take_text() + tag), *self._opening(text[len(tag) :])]
            if openers.begin_with(text):
                self._partial = text
                return []
        if self._opened and not (self._json_answer and text.startswith("{")):
            self._state = "opening"
            return self._space.take() + self._opening(text)
        self._watch = Scanner(self.openers + self.closers)
        self._look_for_tag(self._watch, text)
        return self._answer(self._space.take_text() + text)

    def _opening(self, text: str) -> list[Piece]:
        text, self._partial = self._partial + text, ""
        repeats = markers(self._repeats)
        at = skip_space(text)
        while tag := repeats.at(text, at):
            at = skip_space(text, at + len(tag))
        markup, text = some("markup", text[:at]), text[at:]
        if not text or repeats.begin_with(text):
            self._partial = text
            return markup
        self._state = "inside"
        return markup + self._inside(text)

    def _inside(self, text: str) -> list[Piece]:
        reasoning, tag, rest = self._closing.feed(text)
        if tag is None:
            return some("reasoning", reasoning)
        self._state = "after"
        return [*some("reasoning", reasoning), Piece("close", tag), *self._after(rest)]

    def _after(self, text: str) -> list[Piece]:
        word = skip_space(text)
        indent = max(text.rfind("\n", 0, word), text.rfind("\r", 0, word)) + 1
        if indent:
            self._keep_indent = True
        elif not self._keep_indent:
            indent = word
        markup = some("markup", self._space.take_text() + text[:indent]) if indent else []
        self._space.add("markup", text[indent:word])
        if word == len(text) and self._space.size <= self._limit:
            return markup
        return markup + self._answer(self._space.take_text() + text[word:])

    def _answer(self, text: str) -> list[Piece]:
        if text:
            self._state, self._answered = "answer", True
        return some("answer", text)

    def _split(self, piece: Piece) -> list[Piece]:
        if self._state in ("split", "opening", "inside"):
            return [piece]
        before = self.flush() if self._partial else self._space.take()
        self._state, self._watch = "split", None
        return [*before, Piece("markup", "<think>"), piece]

    def _close(self) -> list[Piece]:
        """End what is open, without a closing tag in the text."""
        pieces = self.flush()
        if self._state == "split":
            self._state, self._keep_indent = "answer" if self._answered else "after", True
            return [Piece("close", "</think>")]
        if self._state in ("opening", "inside") or (self._state == "lead" and self._opened):
            self._state = "after"
            return [*pieces, Piece("close", "")]
        if self._state == "lead":
            self._state = "answer"
        return pieces

    def _look_for_tag(self, watch: Scanner, text: str) -> None:
        if tag := watch.feed(text)[1]:
            self._watch = None
            self.unopened_tag = tag if tag in self.closers else None
