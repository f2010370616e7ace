"""The fast path: in a stream, one event differs from the last only in its text.

A Pattern is the bytes of an event around that text. A run of events that fit it needs only its strings
decoded, all in one call, and text that the filters pass unchanged goes into a ready-made output event.
A Lane does the same for the commonest read of all, one plain token, without asking the filters.
A property test holds that a client reads the same with and without them.
"""

import re
import secrets
from collections.abc import Callable

import msgspec

from proxy.failure import Failure
from proxy.text.pieces import Kind, Piece
from proxy.text.scanner import markers
from proxy.wire.apis import Api
from proxy.wire.delta import Delta
from proxy.wire.sse import EventReader

PROBE = secrets.token_hex(8)  # stands in for the text
_LONGEST_EVENT = 4096
_TEXT = re.compile(rb'"(?:content|reasoning_content|reasoning|text)": ?"((?:[^"\\]++|\\.)++)"')
_CREATED = re.compile(rb'(?<!\\)"created": ?[1-9][0-9]{9}\b')
_NOT_PLAIN = frozenset({"error", "usage", "timings", "prompt_progress"})
_NOT_LITERAL = (*map(chr, range(32)), '"', "\\", "\ufffd")  # JSON escapes these; the last stands for bad UTF-8
_strings = msgspec.json.Decoder(list[str]).decode


class Lane:
    """While the filters hold nothing, text in which no marker begins passes them unchanged, as the last did."""

    __slots__ = ("_head", "_inner", "_kind", "_note", "_special", "_stamp", "_tail")

    def __init__(
        self, pattern: "Pattern", kind: Kind, watched: tuple[str, ...], note: Callable[[list[Piece]], object]
    ) -> None:
        self._head, self._inner, self._tail = pattern.head, pattern.inner, pattern.tail
        self._kind, self._stamp = kind, pattern.stamps[kind]
        self._special = markers(_NOT_LITERAL + watched).next_initial
        self._note = note

    def carry(self, data: bytes) -> bytes | None:
        """The output for a read that is one such token."""
        if data.startswith(self._head) and data.endswith(self._tail):
            spelled = data[self._inner]
            text = spelled.decode("utf-8", "replace")
            if text and not self._special(text):
                self._note([Piece(self._kind, text)])
                return spelled.join(self._stamp)
        return None


class Pattern:
    """A guess from one event. It is checked against the plain way when a second one fits."""

    __slots__ = ("_api", "_checked", "_joint", "head", "inner", "source", "stamps", "tail")

    def __init__(self, api: Api, head: bytes, tail: bytes) -> None:
        self._api = api
        self._set_frame(head, tail)
        self._checked = False
        self.source: Delta | None = None  # what the plain way reads from an event that fits
        self.stamps: dict[Kind, list[bytes]] = {}  # for each label: the output event, split where the text goes

    def read(self, data: bytes) -> tuple[list[bytes], str] | None:
        """Each event's text as it was spelled, and all of it decoded. None unless `data` is just events that fit."""
        if not (data.startswith(self.head) and data.endswith(self.tail)):
            return self.read(data) if self._follow_clock(data) else None
        spelled = data[self.inner].split(self._joint)
        try:
            # No string may hold the line break, so a stray quote or backslash cannot join two of them.
            texts = _strings(b'["%b"]' % b'",\n"'.join(spelled))
        except (msgspec.DecodeError, UnicodeError):
            return None
        if not self._checked:
            self._checked, self.source = True, self._plain_reading()
        return (spelled, "".join(texts)) if self.source and len(texts) == len(spelled) and all(texts) else None

    def _set_frame(self, head: bytes, tail: bytes) -> None:
        self.head, self.tail, self._joint = head, tail, tail + head
        self.inner = slice(len(head), -len(tail))

    def _follow_clock(self, data: bytes) -> bool:
        """llama-server's `created` moves on every second. The client is given the first one throughout."""
        old, new = _CREATED.findall(self._joint), _CREATED.search(data)
        if not (self.source and "created" in self.source.top and len(old) == 1 and new and new[0] != old[0]):
            return False
        self._set_frame(self.head.replace(old[0], new[0]), self.tail.replace(old[0], new[0]))
        return True

    def _plain_reading(self) -> Delta | None:
        """None if the event holds anything to act on besides the text."""
        try:
            (event,) = EventReader(2 * _LONGEST_EVENT).feed(self.head + PROBE.encode() + self.tail)
            if event.kind != "data" or not isinstance(event.value, dict) or _NOT_PLAIN & event.value.keys():
                return None
            (delta,) = self._api.read(event.value, False)
        except (ValueError, Failure):
            return None
        more = delta.calls or delta.finish or delta.aligned or delta.message
        return delta if delta.reasoning + delta.content == PROBE and not more else None


def pattern_of(api: Api, event: bytes) -> Pattern | None:
    text = _TEXT.search(event) if len(event) < _LONGEST_EVENT else None
    return text and Pattern(api, event[: text.start(1)], event[text.end(1) :])
