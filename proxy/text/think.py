"""Labels a reply as reasoning, markup and answer (docs/thinking.md).

Content comes in as "answer" pieces, and reasoning that the upstream already split out as "reasoning" pieces.
The pieces that go out join to the input, except that split reasoning gets <think> tags.

A cell gives the input's label, and the next state if it changes:

state       | whitespace | opening tag | closing tag  | other text   | split reasoning | structured call
------------+------------+-------------+--------------+--------------+-----------------+----------------
reply_start | is held    | markup,     | see 3        | see 1        | reasoning,      | see 1
            |            | block_start |              |              | split_block     |
waiting     | is held    | is held     | see 2        | is held      | all is answer,  | all is answer,
            |            |             |              |              | split_block     | in_answer
block_start | markup     | markup      | close,       | reasoning,   | reasoning       | after_block
            |            |             | after_block  | in_block     |                 |
in_block    | reasoning  | reasoning   | close,       | reasoning    | reasoning       | after_block
            |            |             | after_block  |              |                 |
split_block | any content closes the block, and is read in after_block | reasoning     | after_block
after_block | markup, or | markup,     | markup       | answer,      | reasoning,      |
            | an indent  | block_start |              | in_answer    | split_block     |
in_answer   | answer     | answer      | answer       | answer       | reasoning,      |
            |            |             |              |              | split_block     |

1. Read as in block_start if the reply's start is `opened`, as in waiting if `unsure`, and as in in_answer if `plain`.
2. If the tag counts (unopened_tag.py), all that waited is read again in block_start. Otherwise it is held too.
   If the reply ends with no such tag, what waited is the answer, unless the caller has set `waiting_is_thought`.
3. Under `plain`, a tag that counts ends an empty block if the Opening allows it. Otherwise it is other text.
"""

from collections.abc import Callable
from itertools import groupby
from typing import Literal

import msgspec

from proxy.text.pieces import End, Held, Piece, piece_if_nonempty, text_of
from proxy.text.quote_marks import LOOKBEHIND, mark_that_would_close
from proxy.text.runaway import ThoughtMeter
from proxy.text.scanner import Scanner, skip_space
from proxy.text.tags import NO_BLOCK_TAGS, BlockTags, Tags, tag_set
from proxy.text.unopened_tag import UnopenedTagFinder

# Inside a thought that the chat template has opened; not known, so that the text waits until it shows; as the answer.
ReplyStart = Literal["opened", "unsure", "plain"]
State = Literal["reply_start", "waiting", "block_start", "in_block", "split_block", "after_block", "in_answer"]
_STEP_CHARACTERS = 4096  # a longer text is read in steps of this size


class Opening(msgspec.Struct, frozen=True):
    """What is known of a reply before its first token."""

    start: ReplyStart = "plain"
    waiting_is_likely_thought: bool = False  # so it counts against the budget, and may be cut as a loop
    thinking_is_off: Callable[[], bool] = lambda: False  # finding out may mean reading the messages
    hides_leading_tag: Callable[[str], bool] = lambda tag: False  # a closing one, at the very start of a `plain` reply


class ReasoningParser:
    """Holds the state of the table above for one reply, and the text whose label is not yet known.

    `Chain` feeds it a model's reply, and request/history.py an earlier one. With `json_answer`, a reply that starts
    with `{` or `[` is an answer, even where a block was opened.
    """

    def __init__(
        self,
        tags: Tags,
        limit: int,
        opening: Opening = Opening(),  # noqa: B008  # it is frozen
        *,
        json_answer: bool = False,
        meter: ThoughtMeter | None = None,
        ends_in_call: Callable[[str], bool] = lambda text: False,
    ) -> None:
        self.tags = tag_set(tags)
        self._limit = limit
        self._start = opening.start if tags else "plain"
        self._hides_leading_tag = opening.hides_leading_tag
        self._waiting_is_likely_thought = opening.waiting_is_likely_thought
        self._json_answer = json_answer
        self._meter = meter
        self._ends_in_call = ends_in_call  # whether a closing tag after this text only ends a call
        self._state: State = "reply_start"
        self._held = Held()  # whitespace; while waiting, all text
        self._partial_tag = ""
        self._repeatable_openers = self.tags.openers
        self._closer_scanner = Scanner(self.tags.closers)
        self._keep_indent = False  # after a block, spaces before the first word belong to the answer
        self._answered = False  # some of the answer has gone out
        self._latest_reasoning = ""  # its last few characters
        self._maybe_quoted_tag = ""  # a closing one after an opening mark; the next character decides
        self._closing_mark = ""  # the character that would show it to be quoted
        self.unopened = UnopenedTagFinder(self.tags, is_held=self._start == "unsure")
        self.waiting_is_thought = False  # what `flush` makes of text that still waits
        self.is_untagged_thought = False  # no tag has opened or closed the current block

    @property
    def holds(self) -> bool:
        return self._closer_scanner.holds or self.is_waiting or bool(self._maybe_quoted_tag)

    @property
    def is_waiting(self) -> bool:
        return self._state == "waiting"

    @property
    def is_thinking(self) -> bool:
        """Whether the model is in a thought, or likely to be, with none of the answer before it."""
        if self._state == "waiting":
            return self._waiting_is_likely_thought
        return self._state in ("block_start", "in_block", "split_block") and not self._answered

    def waiting_text(self) -> list[Piece]:
        return self._held.pieces() if self._state == "waiting" else []

    def feed(self, piece: Piece) -> list[Piece]:
        """Takes one piece, and returns the labelled pieces that are decided now."""
        if piece.kind == "answer":
            if len(piece.text) > _STEP_CHARACTERS:
                return _in_steps(lambda step: self.feed(Piece("answer", step)), piece.text)
            if not self.unopened.is_decided:
                self.unopened.feed(piece.text)
            return [piece] if self._state == "in_answer" else self._content(piece.text)
        if piece.kind == "reasoning":
            return self._split_reasoning(piece.text)
        if piece.kind == "call":
            return [*self._close_block(), piece]
        return self._channel_markup(piece)

    def flush(self, end: End = "finished") -> list[Piece]:
        """Returns what is held, labelled as it must be if no more content comes."""
        if self._state == "in_answer":  # where nothing is held
            return []
        if self._state == "waiting" and self.has_tag_at_the_end():
            return _in_steps(self._content, self._stop_waiting()) + self.flush(end)
        if self._maybe_quoted_tag:
            return [self._closing(self._maybe_quoted_tag)]
        held = self._held.take_text()
        rest = self._partial_tag + self._closer_scanner.flush()
        self._partial_tag = ""
        if self._state == "waiting" and self.waiting_is_thought:
            self._state = "in_block"
            start = skip_space(held)
            return piece_if_nonempty("markup", held[:start]) + piece_if_nonempty("reasoning", held[start:])
        if self._state == "waiting" or (self._state == "reply_start" and self._start != "opened"):
            return self._begin_answer(held + rest)
        if self._state == "after_block" and rest:
            is_tag = rest in self.tags.openers.strings
            return [Piece("markup", held + rest)] if is_tag else self._begin_answer(held + rest)
        if self._state == "reply_start":
            self.is_untagged_thought = True
        return piece_if_nonempty("markup", held) + piece_if_nonempty("reasoning", rest)

    def has_tag_at_the_end(self) -> bool:
        """Whether, in a reply that has ended while it waited, a tag counts that seemed to be quoted."""
        self.unopened.end()
        return self.unopened.tag is not None

    def relabel(self, text: str, *, after_block: bool) -> list[Piece]:
        """Reads text that was labelled answer again, as at the start of a reply or as after a closing tag."""
        self._state = "after_block" if after_block else "reply_start"
        self._start = "plain"
        self._answered = False
        self._hides_leading_tag = lambda tag: False  # the finder has read past this text
        return _in_steps(self._content, text)

    def _content(self, text: str) -> list[Piece]:
        """Labels content, by the method of each state that it passes through.

        Such a method adds its pieces to `out`. When the state changes, it returns the rest of the text.
        """
        out: list[Piece] = []
        while text:
            match self._state:
                case "in_block":
                    text = self._in_block(text, out)
                case "in_answer":
                    return out + self._begin_answer(text)
                case "reply_start":
                    text = self._at_reply_start(text, out)
                case "waiting":
                    text = self._while_waiting(text, out)
                case "block_start":
                    text = self._at_block_start(text, out)
                case "after_block":
                    text = self._after_block(text, out)
                case "split_block":
                    out += self._close_block()
        return out

    def _at_reply_start(self, text: str, out: list[Piece]) -> str:
        """Holds whitespace and the beginning of a tag, until the first word shows how the reply starts."""
        text, self._partial_tag = self._partial_tag + text, ""
        at = skip_space(text)
        self._held.add("markup", text[:at])
        text = text[at:]
        if self._held.size <= self._limit:
            openers = self.tags.openers
            closers = self.tags.closers
            if tag := openers.at(text, 0):
                out.append(Piece("markup", self._held.take_text() + tag))
                is_opened = self._start == "opened"
                self._open_block(self.tags.in_any_block if is_opened else self.tags.in_block_opened_by[tag])
                return text[len(tag) :]
            if openers.begin_with(text) or (not self.unopened.is_decided and closers.begin_with(text)):
                self._partial_tag = text
                return ""
            tag = closers.at(text, 0)
            ends_empty_block = tag and (
                self._start == "opened" or (tag == self.unopened.tag and self._hides_leading_tag(tag))
            )
            if ends_empty_block:
                self._open_block(self.tags.in_any_block)
                return self._held.take_text() + text
        if self._start == "plain" or (self._json_answer and text.startswith(("{", "["))):
            self._state = "in_answer"
        elif self._start == "unsure":
            self._state = "waiting"
        else:
            self._open_block(self.tags.in_any_block)
            self.is_untagged_thought = True
        return self._held.take_text() + text

    def _while_waiting(self, text: str, out: list[Piece]) -> str:
        """Holds all text, until a closing tag counts or the limit is passed."""
        self._held.add("answer", text)
        if self._meter and self._waiting_is_likely_thought:
            self._meter.add(text)
        return self._stop_waiting() if self.unopened.tag or self._held.size > self._limit else ""

    def _stop_waiting(self) -> str:
        """Returns all that waited, to be read again: as a thought if a closing tag has come, else as the answer."""
        text = self._held.take_text()
        up_to_the_tag = text[: self.unopened.characters_read]
        is_within_limit = len(up_to_the_tag.encode("utf-8", "surrogatepass")) <= self._limit
        if self.unopened.tag and is_within_limit and not self._ends_in_call(up_to_the_tag):
            self._open_block(self.tags.in_any_block)
            self._meter = None  # the thought is over, and would be counted a second time
        else:
            self._state = "in_answer"
        return text

    def _open_block(self, tags: BlockTags) -> None:
        self._state = "block_start"
        self._keep_indent = False
        self._latest_reasoning = ""
        self._closer_scanner = Scanner(tags.closers)
        self._repeatable_openers = tags.repeatable_openers

    def _at_block_start(self, text: str, out: list[Piece]) -> str:
        r"""Labels whitespace and repeated opening tags as markup, as in `<think>\n<think>\nHm`."""
        text, self._partial_tag = self._partial_tag + text, ""
        repeats = self._repeatable_openers
        at = skip_space(text)
        while tag := repeats.at(text, at):
            at = skip_space(text, at + len(tag))
        out += piece_if_nonempty("markup", text[:at])
        text = text[at:]
        if not text or repeats.begin_with(text):
            self._partial_tag = text
            return ""
        self._state = "in_block"
        return text

    def _in_block(self, text: str, out: list[Piece]) -> str:
        """Labels text as reasoning, up to the closing tag.

        One in quotes, as in `It looks for "</think>" and`, is one that the thought talks about.
        """
        if held_tag := self._maybe_quoted_tag:
            self._maybe_quoted_tag = ""
            self._latest_reasoning += held_tag
            out.append(Piece("reasoning", held_tag) if text[0] == self._closing_mark else self._closing(held_tag))
            return text
        reasoning, tag, rest = self._closer_scanner.feed(text)
        if reasoning:
            out.append(Piece("reasoning", reasoning))
            self._latest_reasoning = (self._latest_reasoning + reasoning)[-LOOKBEHIND:]
            if self._meter:
                self._meter.add(reasoning)
        if tag and (closing_mark := mark_that_would_close(self._latest_reasoning)):
            self._maybe_quoted_tag = tag
            self._closing_mark = closing_mark
        elif tag:
            out.append(self._closing(tag))
        return rest

    def _closing(self, tag: str) -> Piece:
        """Ends the block, and returns the piece for its closing tag."""
        self._state = "after_block"
        self._maybe_quoted_tag = ""
        self.is_untagged_thought = False
        return Piece("close", tag)

    def _after_block(self, text: str, out: list[Piece]) -> str:
        r"""Labels blank lines and further tags as markup, up to the answer's first word.

        The indent of that word's line is kept: `</think>\n\n  b` gives "  b", but `</think>  b` gives "b".
        """
        text, self._partial_tag = self._partial_tag + text, ""
        word = skip_space(text)
        indent = max(text.rfind("\n", 0, word), text.rfind("\r", 0, word)) + 1
        if indent:
            self._keep_indent = True
        elif not self._keep_indent:
            indent = word
        if indent:
            out += piece_if_nonempty("markup", self._held.take_text() + text[:indent])
        self._held.add("markup", text[indent:word])
        text = text[word:]
        tags = self.tags.all
        openers = self.tags.openers.strings
        if self._held.size <= self._limit:
            tag = tags.at(text, 0)
            is_undecided = text in openers if tag else tags.begin_with(text)
            if not text or is_undecided:
                self._partial_tag = text  # after an opening tag, the next character decides
                return ""
            is_mentioned = tag and tag in openers and text.startswith(" ", len(tag))  # "<think> is a tag"
            if tag and not is_mentioned:
                out.append(Piece("markup", self._held.take_text() + tag))
                self._keep_indent = False
                if tag in openers:
                    self._open_block(self.tags.in_block_opened_by[tag])
                return text[len(tag) :]
        self._state = "in_answer"
        return self._held.take_text() + text

    def _begin_answer(self, text: str) -> list[Piece]:
        if text:
            self._state = "in_answer"
            self._answered = True
        return piece_if_nonempty("answer", text)

    def _split_reasoning(self, text: str) -> list[Piece]:
        """Takes reasoning that the upstream split out, and opens a block for it if none is open."""
        if self._meter:
            self._meter.add(text)
        if self._state in ("split_block", "block_start", "in_block"):
            return [Piece("reasoning", text)]
        before = self.flush() if self._partial_tag or self._state == "waiting" else self._held.take()
        self._state = "split_block"
        self.is_untagged_thought = False
        return [*before, Piece("markup", "<think>"), Piece("reasoning", text)]

    def _channel_markup(self, piece: Piece) -> list[Piece]:
        """Takes an "open" or "close" piece from channels.py, which has found the tags itself."""
        if piece.kind == "open":
            self.unopened.is_decided = True
        if self._state == "reply_start":
            self._state = "after_block"
        out = self._close_block(piece.text if piece.kind == "close" else "")
        is_spent = piece.kind == "close" and bool(out) and out[-1] == piece
        out += piece_if_nonempty("markup", "" if is_spent else piece.text)
        if piece.kind == "open":
            self._open_block(NO_BLOCK_TAGS)
        self._keep_indent = False
        return out

    def _close_block(self, markup: str = "") -> list[Piece]:
        """Ends what is open, without a closing tag in the content."""
        pieces = self.flush()
        if self._state == "split_block":
            self._state = "in_answer" if self._answered else "after_block"
            self._keep_indent = True
            return [Piece("close", "</think>")]
        is_opened_by_template = self._state == "reply_start" and self._start == "opened"
        if self._state in ("block_start", "in_block") or is_opened_by_template:
            self._state = "after_block"
            return [*pieces, Piece("close", markup)]
        if self._state == "reply_start":
            self._state = "in_answer"
        return pieces


def _in_steps(read: Callable[[str], list[Piece]], text: str) -> list[Piece]:
    """Reads a long text a few thousand characters at a time, and joins the pieces again.

    What follows each tag or fence is copied and searched anew, which would be quadratic over the whole text.
    """
    steps = (text[at : at + _STEP_CHARACTERS] for at in range(0, len(text), _STEP_CHARACTERS))
    runs = groupby((piece for step in steps for piece in read(step)), lambda piece: piece.kind)
    return [Piece(kind, text_of(run)) for kind, run in runs]
