"""The filter that holds text for as long as it may be tool calls.

A token with no character that can begin a call or a fence passes at once. Any other is held, and runs.py searches the
held text. What it shows to be prose goes out as it came, and calls that count go out as "call" pieces. The filter gives
up, and lets all pass, once the upstream sends a call that it parsed itself, or the text is too long or too hard.
"""

import re

from proxy.text.calls.cursor import OutOfSteps, Steps
from proxy.text.calls.quotations import NO_FENCE_LINE, Markdown
from proxy.text.calls.reading import WHOLE_ANSWER_INITIALS, Setting
from proxy.text.calls.runs import STARTS, Run, find_run
from proxy.text.pieces import Call, End, Held, Kind, Piece, piece_if_nonempty
from proxy.text.scanner import Markers, skip_space

_CHECK_ALWAYS_BELOW = 1024  # bytes; longer held text is checked only when it has grown by half
_is_ordinary = Markers((*STARTS.strings, "`", "~")).none_begins_in
MISTRAL_ID = re.compile(r"[A-Za-z0-9]{9}")  # as `abcDEF123`; Mistral's templates refuse a history with any other kind


class CallRecovery:
    """Holds the text of one choice that may yet be calls, and what is known of the text before it.

    `Chain` feeds it. `setting` is the one at the start of the answer, and `limit` is on the bytes that it holds.
    """

    def __init__(self, setting: Setting, enders: Markers, limit: int) -> None:
        self._first_setting = setting
        self._enders = enders
        self._limit = limit
        self._is_at_answer_start = True  # nothing of the answer has gone out
        self._latest_text = ""  # that went out
        self._kind: Kind = "answer"
        self.held = Held()
        self._markup = Held()  # what followed the held text: the end of its block
        self._markdown = Markdown()  # after the text of this kind that has gone out
        self._follows_calls = False
        self._steps = Steps()
        self.left_text_at_end = False  # that was held, since it might have become a call
        self._next_check_size = 0  # of the held text
        self._given_up = False  # no more calls are sought in this reply
        self.has_ended_reply = False  # all that follows its last call is discarded

    @property
    def holds(self) -> bool:
        return self.held.size > 0

    def feed(self, piece: Piece) -> list[Piece]:
        """Takes one piece, and returns all that is decided now."""
        if self._given_up:
            return piece_if_nonempty("discarded", piece.text) if self.has_ended_reply else [piece]
        if piece.kind == "call":
            return self._before_parsed_call(piece)
        if piece.kind != self._kind and piece.kind in ("reasoning", "answer"):  # no call reaches from one to the other
            if self.held.size:
                self._steps = Steps()
                return self._release_all() + self.feed(piece)
            self._kind = piece.kind
            self._markdown = Markdown()
        is_first_answer = self._is_at_answer_start and piece.kind == "answer"
        if is_first_answer and not self.held.size and not _may_begin_with_call(piece.text):
            is_first_answer = self._is_at_answer_start = False
        must_be_searched = self.held.size or is_first_answer
        if not must_be_searched and piece.kind == self._kind and _is_ordinary(piece.text):  # nearly every token
            if self._markdown.line is not NO_FENCE_LINE or "\n" in piece.text:
                self._markdown = self._markdown.after(piece.text)
            self._latest_text = piece.text
            return [piece]
        if piece.kind not in ("reasoning", "answer"):
            if not self.held.size:
                self._latest_text = piece.text
                return [piece]
            self._markup.add(piece.kind, piece.text)
            return self._release_all() if self._markup.size > self._limit else []
        self._steps = Steps()
        out = self._release_all() if self._markup.size else []
        at = 0
        while at < len(piece.text) and not self._given_up:
            # In steps that cannot jump the limit, so that it is passed at the same place in any cutting.
            step = max(1, (self._limit - self.held.size) // 4)
            self.held.add(piece.kind, piece.text[at : at + step])
            at += step
            if self.held.size >= self._next_check_size or self.held.size > self._limit:
                out += self._release_decided()
        return out + piece_if_nonempty("discarded" if self.has_ended_reply else piece.kind, piece.text[at:])

    def flush(self, end: End) -> list[Piece]:
        """Decides on what is still held. A reply that broke off is not taken to end in a call."""
        if not self.held.size:
            return []
        self._steps = Steps()
        out = self._release_decided(None if end == "broken_off" else end) + self._release_all(checked=True)
        self.left_text_at_end = any(piece.kind == "answer" and piece.text.strip() for piece in out[-1:])
        return out

    def _before_parsed_call(self, call: Piece) -> list[Piece]:
        """Returns what is held, and then a call that the upstream sent structured."""
        is_blank = self._is_at_answer_start and self._kind == "answer" and not self.held.text().strip()
        out = piece_if_nonempty("markup", self.held.take_text()) if is_blank else []
        out += self._release_all()
        self._given_up = True  # the upstream parses calls itself
        return out if self.has_ended_reply else [*out, call]

    def _setting(self, end: End | None) -> Setting:
        """Returns the setting at the start of the held text. `end` is None while more text may come."""
        first = self._first_setting
        is_answer = self._kind == "answer"
        is_at_start = is_answer and self._is_at_answer_start
        return first._replace(
            is_answer=is_answer,
            allows_doubtful=first.allows_doubtful and end != "cut_short",
            is_uncut=first.is_uncut and end in (None, "finished"),
            is_cut_short=end == "cut_short",
            is_at_answer_start=is_at_start,
            is_at_line_start=self._latest_text.endswith("\n"),
            markdown=self._markdown,
            follows_calls=self._follows_calls and is_answer,
            steps=self._steps,
            may_be_whole_answer=first.may_be_whole_answer and is_at_start,
        )

    def _release_all(self, *, checked: bool = False) -> list[Piece]:
        """Lets go of all that is held.

        Unless it has just been `checked`, it is searched once more, since long text is not checked after every token.
        """
        out = [] if checked or not self.held.size else self._release_decided()
        self._next_check_size = 0
        return out + self._released(self.held.take_text()) + self._markup.take()

    def _release_decided(self, end: End | None = None) -> list[Piece]:
        """Lets go of the text that can no longer be part of a call, and of the calls that are sure to count."""
        text = self.held.take_text()
        out: list[Piece] = []
        while text:
            try:
                run = find_run(text, self._setting(end), self._enders, is_final=end is not None)
            except OutOfSteps:
                run = Run(0, [])
                self._given_up = True
            out += self._released(text[: run.start])
            if not run.calls:
                self.held.add(self._kind, text[run.start :])
                break
            calls_end = skip_space(text, run.calls[-1].end)
            if calls_end == len(text):
                out += self._markup.take()
            out += _call_pieces(text[:calls_end], run)
            self._latest_text = text[calls_end - 1]
            text = text[calls_end:]
            self._is_at_answer_start = False
            self._follows_calls = True
            if run.followed_by == "excess":
                self._given_up = self.has_ended_reply = True
                return out + piece_if_nonempty("discarded", text + self._markup.take_text())
        self._next_check_size = 0 if self.held.size < _CHECK_ALWAYS_BELOW else self.held.size * 3 // 2
        if self.held.size > self._limit:
            self._given_up = True
        if self._given_up:
            out += self._release_all(checked=True)
        return out

    def _released(self, text: str) -> list[Piece]:
        """Notes that this text goes out as no call, and returns it as a piece."""
        self._latest_text = text or self._latest_text
        if text and self._kind == "answer":
            self._is_at_answer_start = False
        if not self._given_up:
            self._markdown = self._markdown.after(text)
        return piece_if_nonempty(self._kind, text)


def _may_begin_with_call(text: str) -> bool:
    """Whether an answer with this first token may begin with a call. It looks at one character only."""
    at = skip_space(text)
    first = text[at : at + 1]
    return not first or first in WHOLE_ANSWER_INITIALS or not _is_ordinary(first)


def _call_pieces(text: str, run: Run) -> list[Piece]:
    """Returns a piece for each call of the run. Together they have all the text from the run's start."""
    pieces = []
    start = run.start
    for call in run.calls:
        end = len(text) if call is run.calls[-1] else call.end
        call_id = call.id if isinstance(call.id, str) and MISTRAL_ID.fullmatch(call.id) else None
        written = Call(
            call.name, call.arguments, id=call_id, is_repaired=call.is_repaired, is_unreadable=call.is_unreadable
        )
        pieces.append(Piece("call", text[start:end], written))
        start = end
    return pieces
