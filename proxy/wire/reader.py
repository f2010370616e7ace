"""Reads the response to one upstream request: bytes in, deltas out, and a Failure for an error in any shape.

A line takes one of two ways. A plain token of a choice that already has text is decoded by `tokens.py`, and becomes a
`Token`. Any other line goes through `sse.py` and `dialects.py`, and becomes `Delta`s.

Servers report errors under status 200 too, and each of these is raised as one:

    {"error": {"message": "no room"}}
    {"object": "error", "message": "no room"}
    {"detail": "no room"}
    {"choices": [{"error": {"message": "no room"}}]}
"""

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
    """Reads one response, and keeps in its attributes what concerns the whole reply, such as its usage.

    `UpstreamRequest.new_reader` makes it. The caller gives it each read with `feed`, and then calls `end`.
    """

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
    usage_came_alone: bool = False  # in an event with no choices
    timings: Any = None  # the latest, perhaps undecoded
    closing_extras: Json = {}  # the fields of events without choices

    def feed(self, data: bytes) -> Iterator[Token | Delta]:
        """Yields what these bytes complete, one by one, so that what precedes an unreadable event is not lost."""
        framer = self.framer
        is_chat = self.dialect is CHAT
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
        """Yields what is still held when the body ends.

        `body_complete` says that HTTP itself marked the end, so the connection did not just break.
        """
        return self._deltas(self.framer.end(body_complete=body_complete))

    def _deltas(self, frames: Iterable[Frame]) -> Iterator[Delta]:
        """Yields the deltas of these frames, up to [DONE]. Raises Failure for an error's frame."""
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
        """Returns one event's deltas, and notes what it says about the whole reply."""
        if not isinstance(event, dict):
            raise Failure.unreadable("an event is not a JSON object")
        if self._is_error(event, whole):
            raise Failure.reported(event)
        event.pop("error", None)  # an empty one; some clients only look for the key
        head = self.head or {key: event.get(key) for key in HEAD_FIELDS}
        deltas = self.dialect.read(event, whole)
        usage = event.pop("usage", None)
        if isinstance(usage, dict) and usage:
            self.usage = usage
            if not deltas:
                self.usage_came_alone = True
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
            if whole:
                self.has_whole_choices = True
            if delta.pieces:
                self._choices_with_text.add(delta.choice)
        self.head = head
        return deltas

    def _is_error(self, event: Json, whole: bool) -> bool:
        """Whether the event is an error, by its own word or because it has nothing that a reply has."""
        if event.get("error") or event.get("object") == "error":
            return True
        is_no_reply = self.dialect.own_keys.isdisjoint(event)  # an error that does not call itself one
        should_be_a_reply = whole and not self.may_lack_text
        return is_no_reply and bool(should_be_a_reply or event.get("detail") or event.get("message"))

    def _note_timings(self, event: Json, hide: bool) -> None:
        """Keeps llama-server's latest timings. With `hide`, they are taken out of what the client gets."""
        self.timings = event.pop("timings") if hide else event["timings"]

    def _checked_choice(self, index: Any) -> int:
        """Returns the number of the choice that an index means. Raises Failure if no such choice was asked for."""
        if self.choices == 1:
            return 0  # some versions of Foundry Local count their tokens in the index
        if not (isinstance(index, int) and 0 <= index < self.choices):
            raise Failure.unreadable("it has a choice that was not asked for")
        return index
