"""The filter that holds text for as long as it may be tool calls with nothing after them."""

import re
from collections.abc import Callable

from proxy.text.calls.cursor import Schemas
from proxy.text.calls.reading import BEGINNINGS, Setting, final_run, may_begin_whole_answer, undecided_from
from proxy.text.pieces import Call, End, Held, Kind, Piece, piece_if_nonempty
from proxy.text.scanner import Markers

_CHECK_ALWAYS_BELOW = 1024  # bytes; longer held text is checked only when it has grown by half
_is_ordinary = Markers((*BEGINNINGS.strings, "`")).none_begins_in
_MISTRAL_ID = re.compile(r"[A-Za-z0-9]{9}")  # its templates refuse a history with any other kind


class CallRecovery:
    """`has_stops`: a stop string may have cut a call. `json_answer`: the client asked for JSON, so JSON is no call."""

    def __init__(self, tools: Callable[[], Schemas], limit: int, *, has_stops: bool, json_answer: bool) -> None:
        self._tools = tools
        self._limit = limit
        self._has_stops = has_stops
        self._may_be_whole_answer = not (has_stops or json_answer)  # until some of the answer has gone out
        self._kind: Kind = "answer"
        self.held = Held()
        self._markup = Held()  # what followed the held text: the end of its block
        self._backticks = 0  # in the answer that has gone out; after an odd number, code follows
        self._next_check_size = 0
        self._given_up = False

    @property
    def holds(self) -> bool:
        return self.held.size > 0

    def feed(self, piece: Piece) -> list[Piece]:
        if self._given_up:
            return [piece]
        if piece.kind == "call":
            self._given_up = True  # the upstream parses calls itself
            return [*self._release_all(), piece]
        is_first_answer = self._may_be_whole_answer and piece.kind == "answer"
        if is_first_answer and not (self.held.size or may_begin_whole_answer(piece.text)):
            is_first_answer = self._may_be_whole_answer = False
        if not (self.held.size or is_first_answer) and _is_ordinary(piece.text):
            return [piece]
        if piece.kind not in ("reasoning", "answer"):
            if not self.held.size:
                return [piece]
            self._markup.add(piece.kind, piece.text)
            return self._release_all() if self._markup.size > self._limit else []
        out = self._release_all() if piece.kind != self._kind or self._markup.size else []
        self._kind = piece.kind
        at = 0
        while at < len(piece.text) and not self._given_up:
            # In steps that cannot jump the limit, so that it is passed at the same place in any cutting.
            step = max(1, (self._limit - self.held.size) // 4)
            self.held.add(piece.kind, piece.text[at : at + step])
            at += step
            if self.held.size >= self._next_check_size or self.held.size > self._limit:
                out += self._release_decided()
        return out + piece_if_nonempty(piece.kind, piece.text[at:])

    def flush(self, end: End) -> list[Piece]:
        if not self.held.size:
            return []
        if end == "broken_off":
            return self._release_all()
        out = self._release_decided()
        setting, text = self._setting(), self.held.take_text()
        if end == "cut_short":
            setting = setting._replace(allows_doubtful=False)
        start, calls = final_run(text, setting, starts_in_code=self._backticks % 2 == 1 and setting.is_answer)
        out += piece_if_nonempty(self._kind, text[:start]) + self._markup.take()
        for call in calls:
            call_end = len(text) if call is calls[-1] else call.end
            call_id = call.id if isinstance(call.id, str) and _MISTRAL_ID.fullmatch(call.id) else None
            out.append(Piece("call", text[start:call_end], Call(call.name, call.arguments, id=call_id)))
            start = call_end
        return out

    def _setting(self) -> Setting:
        is_answer = self._kind == "answer"
        return Setting(self._tools, not self._has_stops, is_answer, is_answer and self._may_be_whole_answer)

    def _release_all(self) -> list[Piece]:
        self._next_check_size = 0
        return self._released(self.held.take_text()) + self._markup.take()

    def _release_decided(self) -> list[Piece]:
        """Lets go of the text that can no longer be part of a call."""
        text = self.held.take_text()
        start = undecided_from(text, self._setting())
        self.held.add(self._kind, text[start:])
        self._next_check_size = 0 if self.held.size < _CHECK_ALWAYS_BELOW else self.held.size * 3 // 2
        self._given_up = self.held.size > self._limit
        return self._released(text[:start]) + (self._release_all() if self._given_up else [])

    def _released(self, text: str) -> list[Piece]:
        if text and self._kind == "answer":
            self._may_be_whole_answer = False
            self._backticks += text.count("`")
        return piece_if_nonempty(self._kind, text)
