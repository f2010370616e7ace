"""Reads the response to one upstream request: bytes in, deltas out, and a Failure for an error in any shape."""

from collections.abc import Iterator
from typing import Any

from proxy.failure import Failure
from proxy.jsonio import Json, decoded, keep_latest_keys
from proxy.wire.delta import Delta, Extras
from proxy.wire.dialects import NATIVE, Dialect
from proxy.wire.sse import Frame, Framer

FAILED_FINISHES = ("cancel", "error")
_ABOUT_THE_WHOLE_REPLY = frozenset({"error", "usage", "timings"})


class Reader:
    """What concerns the whole reply, such as its usage, is kept in attributes."""

    def __init__(self, dialect: Dialect, limit: int, *, choices: int = 1, hide_timings: bool = False) -> None:
        self._dialect = dialect
        self._framer = Framer(limit)
        self._choices = choices
        self._hide_timings = hide_timings  # on each token, where only the proxy asked for them
        self.started = False  # a good event has come
        self.done = False  # [DONE] has come
        self.failed_finish: str | None = None  # not raised at once, since an error with a message may follow
        self.usage: Json | None = None
        self.usage_came_alone = False
        self.timings: Any = None  # the latest, perhaps undecoded
        self.closing_extras: Json = {}  # the fields of events without choices

    def feed(self, data: bytes) -> Iterator[Delta]:
        return self._deltas(self._framer.feed(data))

    def end(self, *, body_complete: bool) -> Iterator[Delta]:
        """`body_complete`: HTTP itself marked the end, so the connection did not just break."""
        return self._deltas(self._framer.end(body_complete=body_complete))

    def _deltas(self, frames: Iterator[Frame]) -> Iterator[Delta]:
        for kind, value in frames:
            if kind == "done":
                self.done = True
                return
            if kind == "error":
                raise Failure.reported(value)
            whole = kind == "bare"
            is_batch = whole and self._dialect is NATIVE and isinstance(value, list)
            try:
                for event in value if is_batch else (value,):
                    yield from self._read_event(event, whole)
            except ValueError as error:
                raise Failure.unreadable(f"an event is not valid JSON: {error}") from None

    def _read_event(self, event: Any, whole: bool) -> list[Delta]:
        if not isinstance(event, dict):
            raise Failure.unreadable("an event is not a JSON object")
        if "error" in event or self._dialect.own_keys[0] not in event:
            self._raise_if_error(event, whole)
        deltas = self._dialect.read(event, whole)
        if not _ABOUT_THE_WHOLE_REPLY.isdisjoint(event):
            self._note_totals(event, deltas)
        if not deltas:
            self.started = True
            if "prompt_progress" in event:
                return [Delta(0, [], Extras(event, {}, {}))]
            self.closing_extras = keep_latest_keys(self.closing_extras | event)
        for delta in deltas:
            if delta.choice != 0 or type(delta.choice) is not int:
                delta.choice = self._checked_choice(delta.choice)
            if delta.finish in FAILED_FINISHES:
                self.failed_finish = delta.finish
                if not (self.started or delta.pieces):
                    return []  # so that the error that follows keeps its status
            self.started = True
        return deltas

    def _raise_if_error(self, event: Json, whole: bool) -> None:
        fields = {key: decoded(event.get(key)) for key in ("error", "object", "detail", "message")}
        says_so = fields["error"] or fields["object"] == "error"
        is_no_reply = not any(key in event for key in self._dialect.own_keys)
        if says_so or (is_no_reply and (whole or fields["detail"] or fields["message"])):
            raise Failure.reported({key: decoded(value) for key, value in event.items()})

    def _note_totals(self, event: Json, deltas: list[Delta]) -> None:
        event.pop("error", None)  # an empty one; some clients only look for the key
        if "usage" in event and isinstance(usage := decoded(event.pop("usage")), dict) and usage:
            self.usage = usage
            self.usage_came_alone |= not deltas
        if "timings" in event:
            self.timings = event["timings"]
            if self._hide_timings and deltas and not deltas[0].finish:
                del event["timings"]

    def _checked_choice(self, index: Any) -> int:
        if self._choices == 1 or index is None:
            return 0  # some servers count their tokens in the index
        if not (isinstance(index, int) and 0 <= index < self._choices):
            raise Failure.unreadable("it has a choice that was not asked for")
        return index
