"""Cuts an upstream's body into frames, each with one JSON value.

It reads server-sent events as their standard defines them, and also what servers send in their place:
bare JSON (a whole reply, or an error), an `error:` field, and events with no blank line after them.
So an event is given as soon as its first line is whole JSON, and otherwise when it ends.
"""

import re
from collections.abc import Iterator
from typing import Any, Literal

import msgspec

from proxy.failure import Failure
from proxy.jsonio import loads, loads_exactly

FrameKind = Literal["data", "bare", "error", "done"]
Frame = tuple[FrameKind, Any]

_FIELD = re.compile(rb"([\w-]*)(?:: ?|\Z)")
_LINE_FEED = ord("\n")
_BYTE_ORDER_MARK = b"\xef\xbb\xbf"
_ARGUMENTS_AS_AN_OBJECT = re.compile(rb'"arguments"\s*:\s*\{')


def _loads(data: bytes) -> Any:
    """Some servers send a call's arguments as an object, whose numbers must not be rounded."""
    event = loads(data)
    has_such_arguments = isinstance(event, dict) and "choices" in event and _ARGUMENTS_AS_AN_OBJECT.search(data)
    return event | {"choices": loads_exactly(data)["choices"]} if has_such_arguments else event


class Framer(msgspec.Struct, gc=False):
    """The caller passes each of `lines` to `read_line`. While `in_event` is false, it may take a line for itself."""

    limit: int  # on the bytes of one event
    _partial_line: bytearray = bytearray()
    _after_carriage_return: bool = False
    in_event: bool = False
    _event_name: bytes = b""
    _kind: FrameKind = "data"
    _data: bytearray = bytearray()

    def lines(self, data: bytes) -> list[bytes]:
        """The lines that `data` completes."""
        if self._after_carriage_return:
            data, self._after_carriage_return = data.removeprefix(b"\n"), False
        lines, unfinished = data.splitlines(), b""
        if lines and data[-1] != _LINE_FEED:
            self._after_carriage_return = data.endswith(b"\r")
            unfinished = b"" if self._after_carriage_return else lines.pop()
        if self._partial_line and lines:
            lines[0], self._partial_line = bytes(self._partial_line) + lines[0], bytearray()
        if unfinished:
            self._partial_line += unfinished
            self._check_size(len(self._partial_line))
        return lines

    def end(self, *, body_complete: bool) -> Iterator[Frame]:
        """In a body that broke off, half an event is not reported as unreadable."""
        if self._partial_line or self.in_event:
            yield from self.read_line(bytes(self._partial_line))
        try:
            last = self._end_event() if self.in_event else []
        except Failure:
            if body_complete:
                raise
        else:
            yield from last

    def read_line(self, line: bytes) -> list[Frame]:
        line = line.removeprefix(_BYTE_ORDER_MARK)
        field = _FIELD.match(line)
        name, value = (field[1], line[field.end() :]) if field else (None, line)
        if self._kind == "bare":
            return self._end_event() + self.read_line(line) if name in (b"data", b"error") else self._add_data(line)
        if not line.strip():
            return self._end_event()
        if name == b"event":
            self._event_name, self.in_event = value.strip(), True
        elif name == b"data":
            return self._add_data(value)
        elif name == b"error":
            earlier = self._end_event()
            self._kind, self.in_event = "error", True
            return earlier + self._add_data(value)
        elif name is None:
            if not self._data and line.lstrip().startswith((b"{", b"[")):
                self._kind = "bare"
            elif not self._data:
                raise Failure.unreadable("a line is neither a server-sent event nor JSON", line)
            return self._add_data(line)
        return []  # a comment, or a field of no use here

    def _add_data(self, value: bytes) -> list[Frame]:
        self._check_size(len(self._data) + len(value))
        if not self._data:
            if value.strip() == b"[DONE]":
                return [*self._frames(), ("done", None)]
            try:
                return self._frames(_loads(value))
            except ValueError:
                if not value.strip():
                    return []
        self._data += value + b"\n"
        self.in_event = True
        return []

    def _end_event(self) -> list[Frame]:
        data = bytes(self._data).strip()
        try:
            return self._frames(_loads(data)) if data else self._frames()
        except ValueError as error:
            if data.startswith(b'{"error"'):
                self._kind = "error"
            if self._kind == "error" or self._event_name in (b"error", b"ping"):
                return self._frames(data.decode(errors="replace"))
            raise Failure.unreadable(f"an event is not valid JSON: {error}", data) from None

    def _frames(self, *values: Any) -> list[Frame]:
        """The current event's frames. The next line begins a new event."""
        kind = "error" if self._event_name == b"error" else self._kind
        frames = [] if self._event_name == b"ping" else [(kind, value) for value in values]
        self._event_name, self._kind, self._data, self.in_event = b"", "data", bytearray(), False
        return frames

    def _check_size(self, size: int) -> None:
        if size > self.limit:
            message = f"The upstream sent an event or reply of more than {self.limit} bytes (limits.reply_bytes)"
            raise Failure(502, message)
