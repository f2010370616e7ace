"""Reads the response to one upstream request: bytes in, deltas out, and a Failure for an error in any shape."""

from collections.abc import Iterable, Iterator
from typing import Any

import msgspec

from proxy.failure import Failure
from proxy.jsonio import Json, keep_latest_keys
from proxy.wire.delta import NOTHING, Delta, Extras, Token
from proxy.wire.dialects import CHAT, HEAD_FIELDS, NATIVE, Dialect
from proxy.wire.sse import Frame, Framer
from proxy.wire.tokens import read_token

FAILED_FINISHES = ("abort", "cancel", "error")


class Reader(msgspec.Struct, gc=False):
    """What concerns the whole reply, such as its usage, is kept in attributes."""

    dialect: Dialect
    framer: Framer
    choices: int = 1  # how many were asked for
    hide_timings: bool = False  # on each token, where only the proxy asked for them
    may_lack_text: bool = False  # the request selected the fields of its result
    _choices_with_text: set[int] = set()  # a choice's first text is read as a Delta, which says more
    has_whole_choices: bool = False  # as in a reply that is not streamed
    head: Json | None = None  # the id, creation time and model in the first good event
    done: bool = False  # [DONE] has come
    failed_finish: str | None = None  # not raised at once, since an error with a message may follow
    usage: Json | None = None
    usage_came_alone: bool = False
    timings: Any = None  # the latest, perhaps undecoded
    closing_extras: Json = {}  # the fields of events without choices

    def feed(self, data: bytes) -> Iterator[Token | Delta]:
        """One by one, so that those before an unreadable event are not lost."""
        framer, is_chat = self.framer, self.dialect is CHAT
        for line in framer.lines(data):
            if not framer.in_event:
                if not line:
                    continue
                token = line[:5] == b"data:" and len(line) <= framer.limit and read_token(line[5:], is_chat)
                if token and token.choice in self._choices_with_text:
                    if "timings" in token.extras.event:
                        self._note_timings(token.extras.event, self.hide_timings)
                    yield token
                    continue
            yield from self._deltas(framer.read_line(line))
            if self.done:
                return

    def end(self, *, body_complete: bool) -> Iterator[Delta]:
        """`body_complete`: HTTP itself marked the end, so the connection did not just break."""
        return self._deltas(self.framer.end(body_complete=body_complete))

    def _deltas(self, frames: Iterable[Frame]) -> Iterator[Delta]:
        for kind, value in frames:
            if kind == "done":
                self.done = True
                return
            if kind == "error":
                raise Failure.reported(value)
            if kind == "bare" and self.dialect is NATIVE and isinstance(value, list):  # one result for each choice
                for position, result in enumerate(value):
                    numbered = {"index": position} | result if isinstance(result, dict) else result
                    yield from self._read_event(numbered, whole=True)
            else:
                yield from self._read_event(value, whole=kind == "bare")

    def _read_event(self, event: Any, whole: bool) -> list[Delta]:
        if not isinstance(event, dict):
            raise Failure.unreadable("an event is not a JSON object")
        if self._is_error(event, whole):
            raise Failure.reported(event)
        event.pop("error", None)  # an empty one; some clients only look for the key
        head = self.head or {key: event.get(key) for key in HEAD_FIELDS}
        deltas = self.dialect.read(event, whole)
        if isinstance(usage := event.pop("usage", None), dict) and usage:
            self.usage = usage
            self.usage_came_alone |= not deltas
        if "timings" in event:
            self._note_timings(event, self.hide_timings and bool(deltas) and not deltas[0].finish)
        if not deltas and "prompt_progress" in event:
            deltas = [Delta(0, [], Extras(event, NOTHING, NOTHING))]
        elif not deltas:
            self.closing_extras = keep_latest_keys(self.closing_extras | event)
        for delta in deltas:
            if delta.finish in FAILED_FINISHES:
                self.failed_finish = delta.finish
                if not (self.head or delta.pieces):
                    return []  # so that the error that follows keeps its status
            delta.choice = self._checked_choice(delta.choice)
            self.has_whole_choices |= whole
            if delta.pieces:
                self._choices_with_text.add(delta.choice)
        self.head = head
        return deltas

    def _is_error(self, event: Json, whole: bool) -> bool:
        if event.get("error") or event.get("object") == "error":
            return True
        is_no_reply = self.dialect.own_keys.isdisjoint(event)  # an error that does not call itself one
        return is_no_reply and bool((whole and not self.may_lack_text) or event.get("detail") or event.get("message"))

    def _note_timings(self, event: Json, hide: bool) -> None:
        self.timings = event.pop("timings") if hide else event["timings"]

    def _checked_choice(self, index: Any) -> int:
        if self.choices == 1:
            return 0  # some servers count their tokens in the index
        if not (isinstance(index, int) and 0 <= index < self.choices):
            raise Failure.unreadable("it has a choice that was not asked for")
        return index
