"""Cuts an upstream's body into frames, each with one JSON value.

It reads server-sent events as their standard defines them, and also what servers send in their place. Some put no blank
line after an event. So an event is given as soon as its first line is whole JSON, and otherwise when it ends.

lines                          | frame | sent by
-------------------------------+-------+------------------------------------------------------------
data: {...}                    | data  | most servers; GenieX leaves out the space
data: [DONE]                   | done  |
{...}, on one line or several  | bare  | any, as a whole reply; Ollama; OpenVINO, as a stream's error
error: no room                 | error | GenieAPIService
event: error, then data: {...} | error |
: ping, or event: ping         | none  | Lemonade sends the first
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
    """Decodes an event. Some servers send a call's arguments as an object, whose numbers must not be rounded."""
    event = loads(data)
    has_such_arguments = isinstance(event, dict) and "choices" in event and _ARGUMENTS_AS_AN_OBJECT.search(data)
    return event | {"choices": loads_exactly(data)["choices"]} if has_such_arguments else event


class Framer(msgspec.Struct, gc=False):
    """Keeps the unfinished line and the unfinished event of one response, and makes frames of what is finished.

    A `Reader` gives each read to `lines`, and each of those to `read_line`. While `in_event` is false, it may take a
    line for itself, which is how a plain token goes past.
    """

    limit: int  # on the bytes of one event
    _partial_line: bytearray = bytearray()
    _after_carriage_return: bool = False  # the last read ended in one, so a line feed may still belong to it
    in_event: bool = False  # an event has begun, and has not been given yet
    _event_name: bytes = b""
    _kind: FrameKind = "data"
    _data: bytearray = bytearray()

    def lines(self, data: bytes) -> list[bytes]:
        """Returns the lines that `data` completes, and keeps the rest for the next read."""
        if self._after_carriage_return:
            data = data.removeprefix(b"\n")
            self._after_carriage_return = False
        lines = data.splitlines()
        unfinished = b""
        if lines and data[-1] != _LINE_FEED:
            self._after_carriage_return = data.endswith(b"\r")
            unfinished = b"" if self._after_carriage_return else lines.pop()
        if self._partial_line and lines:
            lines[0] = bytes(self._partial_line) + lines[0]
            self._partial_line = bytearray()
        if unfinished:
            self._partial_line += unfinished
            self._check_size(len(self._partial_line))
        return lines

    def end(self, *, body_complete: bool) -> Iterator[Frame]:
        """Yields the frames still held when the body ends. If it broke off, half an event is not called unreadable."""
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
        """Takes one line, and returns the frames that it completes. Raises Failure if it cannot be read."""
        line = line.removeprefix(_BYTE_ORDER_MARK)
        field = _FIELD.match(line)
        name, value = (field[1], line[field.end() :]) if field else (None, line)
        if self._kind == "bare":  # JSON over several lines, which may be blank. Only an event's field ends it
            if name in (b"data", b"error"):
                return self._end_event() + self.read_line(line)
            return self._add_data(line)
        if not line.strip():
            return self._end_event()
        if name == b"event":
            self._event_name = value.strip()
            self.in_event = True
        elif name == b"data":
            return self._add_data(value)
        elif name == b"error":
            earlier = self._end_event()
            self._kind = "error"
            self.in_event = True
            return earlier + self._add_data(value)
        elif name is None:
            if not self._data and line.lstrip().startswith((b"{", b"[")):
                self._kind = "bare"
            elif not self._data:
                raise Failure.unreadable("a line is neither a server-sent event nor JSON", line)
            return self._add_data(line)
        return []  # a comment, or a field of no use here

    def _add_data(self, value: bytes) -> list[Frame]:
        """Adds a line to the event's data. A first line that is whole JSON, or [DONE], ends the event at once."""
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
        """Ends the event, and returns its frame, if any. Only an error or a ping may be other than JSON."""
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
        """Returns the current event's frames, with these values. The next line begins a new event."""
        kind = "error" if self._event_name == b"error" else self._kind
        frames = [] if self._event_name == b"ping" else [(kind, value) for value in values]
        self._event_name = b""
        self._kind = "data"
        self._data = bytearray()
        self.in_event = False
        return frames

    def _check_size(self, size: int) -> None:
        if size > self.limit:
            message = f"The upstream sent an event or reply of more than {self.limit} bytes (limits.reply_bytes)"
            raise Failure(502, message)
