"""The fast path: in a stream, one event differs from the last only in its text.

A Pattern is the bytes around that text. Lines that fit it need only their strings decoded, all in one
call, and text that the filters pass unchanged goes into a ready-made output event. A property test
holds that a client reads the same with and without it.
"""

import re
import secrets

import msgspec

from proxy.failure import Failure
from proxy.jsonio import loads
from proxy.text.pieces import Kind
from proxy.wire.apis import Api
from proxy.wire.delta import Delta

PROBE = secrets.token_hex(8)  # stands in for the text
_LONGEST_LINE = 4096
_TEXT = re.compile(rb'"(?:content|reasoning_content|reasoning|text)": ?"((?:[^"\\]++|\\.)++)"')
_NOT_PLAIN = frozenset({"error", "usage", "timings", "prompt_progress"})
_strings = msgspec.json.Decoder(list[str]).decode


class Pattern:
    __slots__ = ("_api", "_checked", "_source", "head", "stamps", "tail")

    def __init__(self, api: Api, head: bytes, tail: bytes) -> None:
        self._api = api
        self.head, self.tail = head, tail
        self._checked = False
        self._source: Delta | None = None
        self.stamps: dict[Kind, list[bytes]] = {}  # for each label: the output event, split where the text goes

    def source(self) -> Delta | None:
        """What the plain way reads from a fitting line, if that is the text and nothing else to act on."""
        if not self._checked:
            self._checked = True
            try:
                event = loads(self.head.removeprefix(b"data:") + PROBE.encode() + self.tail)
                if isinstance(event, dict) and _NOT_PLAIN.isdisjoint(event):
                    delta, *others = self._api.read(event, False)
                    more = others or delta.calls or delta.finish or delta.aligned or delta.message
                    self._source = delta if delta.reasoning + delta.content == PROBE and not more else None
            except (ValueError, Failure):
                pass
        return self._source

    def read(self, lines: list[bytes]) -> tuple[list[bytes], str] | None:
        """Each line's text as it was spelled, and all of it decoded. None if a line only seemed to fit."""
        start, end = len(self.head), -len(self.tail)
        spelled = [line[start:end] for line in lines]
        try:
            # No string may hold the line break, so a stray quote or backslash cannot join two of them.
            texts = _strings(b'["%b"]' % b'",\n"'.join(spelled))
        except (msgspec.DecodeError, UnicodeError):
            return None
        return (spelled, "".join(texts)) if len(texts) == len(lines) and all(texts) else None


def pattern_of(api: Api, line: bytes) -> Pattern | None:
    """A guess, which `Pattern.source` checks once a second line fits."""
    text = _TEXT.search(line) if line.startswith(b"data:") and len(line) < _LONGEST_LINE else None
    return text and Pattern(api, line[: text.start(1)], line[text.end(1) :])
