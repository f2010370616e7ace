"""Reads gpt-oss's channel markup.

    <|channel|>analysis<|message|>THOUGHT<|end|><|start|>assistant<|channel|>final<|message|>ANSWER

Only a reply that starts with a header is read so. For the parser, a header of the analysis channel becomes an "open"
piece, and any other header or `<|end|>` a "close" piece. A header with `to=` begins a tool call, and stays content.
"""

import re

from proxy.text.pieces import Piece, piece_if_nonempty
from proxy.text.scanner import markers, skip_space

ANALYSIS_HEADER = "<|channel|>analysis<|message|>"
_END = "<|end|>"
_HEADER_END = "<|message|>"
_HEADER_STARTS = ("<|start|>assistant", "<|channel|>")
# All before `<|message|>`. It captures the channel:
#   <|channel|>final
#   <|start|>assistant<|channel|>commentary to=functions.get <|constrain|>json
_HEADER = re.compile(
    r"(?:<\|start\|>assistant[^<]*)?<\|channel\|>(analysis|commentary|final)\b[^<]*(?:<\|constrain\|>[^<]*)?"
)
_MARKERS = markers((_END, *_HEADER_STARTS))
_LONGEST_HEADER = 256


class ChannelReader:
    """Turns gpt-oss's headers into pieces, and holds one that is unfinished. `Chain` runs it before the parser."""

    def __init__(self) -> None:
        self._unread = ""  # the start of the reply, or of a header
        self.has_channels: bool | None = None  # None until the reply's first word

    def feed(self, piece: Piece) -> list[Piece]:
        if piece.kind != "answer":
            return [*self.flush(), piece]
        text, self._unread = self._unread + piece.text, ""
        out: list[Piece] = []
        at = 0
        if self.has_channels is None:
            at = skip_space(text)
            out = piece_if_nonempty("answer", text[:at])
            if not text.startswith(_HEADER_STARTS, at):
                if markers(_HEADER_STARTS).begin_with(text[at:]):
                    self._unread = text[at:]
                    return out
                self.has_channels = False
                return [Piece("answer", text)]
        return out + self._read(text, at)

    def flush(self) -> list[Piece]:
        unread, self._unread = self._unread, ""
        is_header = self.has_channels and unread.startswith(_HEADER_STARTS)  # the reply ended inside it
        return piece_if_nonempty("close" if is_header else "answer", unread)

    def _read(self, text: str, at: int) -> list[Piece]:
        """Returns the pieces of the text from `at`, and keeps an end that may still become a header or `<|end|>`."""
        out: list[Piece] = []
        while found := _MARKERS.pattern.search(text, at):
            out += piece_if_nonempty("answer", text[at : found.start()])
            at = found.start()
            if found[0] == _END:
                out.append(Piece("close", _END))
                at = found.end()
                continue
            end = text.find(_HEADER_END, at, at + _LONGEST_HEADER)
            if end < 0 and len(text) < at + _LONGEST_HEADER:
                self._unread = text[at:]
                return out
            header = _HEADER.fullmatch(text, at, end) if end >= 0 else None
            if header:
                self.has_channels = True
                at = end + len(_HEADER_END)
                out += _header_pieces(header[0] + _HEADER_END, header[1])
            elif self.has_channels:
                out.append(Piece("answer", found[0]))
                at = found.end()
            else:
                self.has_channels = False
                return [*out, Piece("answer", text[at:])]
        tail = at + _MARKERS.tail(text[at:])
        self._unread = text[tail:]
        return out + piece_if_nonempty("answer", text[at:tail])


def _header_pieces(header: str, channel: str) -> list[Piece]:
    """Returns the pieces for one whole header. That of a call stays in the content, for calls/ to read."""
    if "to=" in header:
        return [Piece("open" if channel == "analysis" else "close", ""), Piece("answer", header)]
    return [Piece("open" if channel == "analysis" else "close", header)]
