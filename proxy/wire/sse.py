"""Bytes to events.

It reads server-sent events as their standard defines them, and also what servers send in their place:
bare JSON (a whole reply, or an error), an `error:` field, and events with no blank line after them.
"""

import re
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

from proxy.failure import Failure
from proxy.jsonio import loads

_FIELD = re.compile(rb"([\w-]*)(?:: ?|\Z)")
_BETWEEN_EVENTS = re.compile(rb"\n\r?\n(?=[^\r\n])")


class Event(NamedTuple):
    kind: Literal["data", "bare", "error", "done"]
    value: Any = None


def event_boundary(data: bytes) -> int | None:
    """A place between two events, near the middle if there is one."""
    if not _BETWEEN_EVENTS.search(data):
        return None
    start = len(data) // 2
    while not (found := _BETWEEN_EVENTS.search(data, start)):
        start //= 2
    return found.end()


def _too_large(limit: int) -> Failure:
    return Failure(502, f"The upstream sent an event or reply of more than {limit} bytes (limits.reply_bytes)")


class EventReader:
    """Its methods give events one by one, so that those before an unreadable one are not lost."""

    def __init__(self, limit: int) -> None:
        self._lines = _Lines(limit)
        self._events = _Events(limit)

    @property
    def between_events(self) -> bool:
        return self._events.idle and self._lines.idle

    def feed(self, data: bytes) -> Iterator[Event]:
        for line in self._lines.feed(data):
            if line or not self._events.idle:
                yield from self._events.feed(line)

    def end(self, *, proper: bool) -> Iterator[Event]:
        """Unless the body ended properly, half an event is no more than a sign that it broke off."""
        yield from self._events.feed(self._lines.flush())
        try:
            last = [] if self._events.idle else self._events.flush()
        except Failure:
            if proper:
                raise
        else:
            yield from last


class _Lines:
    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._partial = bytearray()
        self._after_cr = False

    @property
    def idle(self) -> bool:
        return not (self._partial or self._after_cr)

    def feed(self, data: bytes) -> list[bytes]:
        if self._after_cr:
            data, self._after_cr = data.removeprefix(b"\n"), False
        if b"\r" in data:
            self._after_cr = data.endswith(b"\r")
            data = data.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
        lines = data.split(b"\n")
        last = lines.pop()
        if self._partial and lines:
            lines[0] = self.flush() + lines[0]
        if last:
            self._partial += last
            if len(self._partial) > self._limit:
                raise _too_large(self._limit)
        return lines

    def flush(self) -> bytes:
        line, self._partial = bytes(self._partial), bytearray()
        return line


class _Events:
    """An event is given as soon as its first line is whole JSON, and otherwise when it ends."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._name = b""
        self._kind: Literal["data", "bare", "error"] = "data"
        self._data = bytearray()
        self.idle = True  # no event has begun

    def feed(self, line: bytes) -> list[Event]:
        line = line.removeprefix(b"\xef\xbb\xbf")
        field = _FIELD.match(line)
        name, value = (field[1], line[field.end() :]) if field else (None, line)
        if self._kind == "bare":
            return self.flush() + self.feed(line) if name in (b"data", b"error") else self._add(line)
        if not line.strip():
            return self.flush()
        if name == b"event":
            self._name, self.idle = value.strip(), False
        elif name == b"data":
            return self._add(value)
        elif name == b"error":
            earlier = self.flush()
            self._kind = "error"
            return earlier + self._add(value)
        elif name is None:
            if not self._data and line.lstrip().startswith((b"{", b"[")):
                self._kind = "bare"
            elif not self._data:
                raise Failure.unreadable("a line is neither a server-sent event nor JSON")
            return self._add(line)
        return []  # a comment, or a field of no use here

    def flush(self) -> list[Event]:
        data = bytes(self._data).strip()
        try:
            return self._give(loads(data)) if data else self._give()
        except ValueError as error:
            if data.startswith(b'{"error"'):
                self._kind = "error"
            if self._is_error():
                return self._give(data.decode(errors="replace"))
            if self._name == b"ping":
                return self._give()
            raise Failure.unreadable(f"an event is not valid JSON: {error}") from None

    def _add(self, value: bytes) -> list[Event]:
        if len(self._data) + len(value) > self._limit:
            raise _too_large(self._limit)
        if not self._data:
            if value.strip() == b"[DONE]":
                return [*self._give(), Event("done")]
            try:
                return self._give(loads(value))
            except ValueError:
                if not value.strip():
                    return []
        self._data += value + b"\n"
        self.idle = False
        return []

    def _is_error(self) -> bool:
        return self._kind == "error" or self._name == b"error"

    def _give(self, *values: Any) -> list[Event]:
        events = [Event("error" if self._is_error() else self._kind, v) for v in values if self._name != b"ping"]
        self._name, self._kind, self._data, self.idle = b"", "data", bytearray(), True
        return events
