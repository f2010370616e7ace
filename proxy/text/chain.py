"""Puts the filters of one choice in their order, and passes each piece through them. The order is:

gpt-oss's channels, think blocks, start strings, a prefill, end tokens, echoed notes, a JSON fence, calls, stop strings.
"""

from functools import partial

import msgspec

from proxy.text.calls.cursor import Steps
from proxy.text.calls.quotations import NO_RESULTS, ToolResults
from proxy.text.calls.reading import Setting
from proxy.text.calls.recovery import CallRecovery
from proxy.text.calls.runs import RESULT_TAG
from proxy.text.calls.tools import DeclaredTools
from proxy.text.channels import ANALYSIS_HEADER, ChannelReader
from proxy.text.echo import EchoFilter, PrefillFilter
from proxy.text.endings import EndTokenFilter, JsonFence
from proxy.text.pieces import End, Filter, Piece, piece_if_nonempty
from proxy.text.runaway import ThoughtMeter
from proxy.text.scanner import markers
from proxy.text.start_and_stop import StartGate, StopCutter
from proxy.text.tags import Tags
from proxy.text.think import Opening, ReasoningParser


class TextRules(msgspec.Struct, frozen=True):
    """All that the filters need to know of a request. A filter whose rule is empty is left out of the chain."""

    tags: Tags
    limit: int  # on the bytes that a filter may hold
    starts: tuple[str, ...] = ()
    stops: tuple[str, ...] = ()
    tools: DeclaredTools | None = None  # those whose calls are recovered
    json_answer: bool = False  # the client asked for JSON
    end_tokens: tuple[str, ...] = ()
    results: ToolResults = NO_RESULTS  # from which the model may quote a call
    own_words: tuple[str, ...] = ()  # of the proxy, which the model may repeat
    prefill: str = ""  # which some servers repeat at the start of the answer
    is_constrained: bool = False  # the model can write nothing but one call, as JSON


class Chain:
    """Holds the filters of one choice. Its owner feeds it each piece from the upstream, and then flushes it."""

    def __init__(self, rules: TextRules, opening: Opening, meter: ThoughtMeter | None = None) -> None:
        is_json = rules.json_answer or rules.is_constrained
        ends_in_call = partial(_ends_in_call, rules, opening)
        self.parser = ReasoningParser(
            rules.tags, rules.limit, opening, json_answer=is_json, meter=meter, ends_in_call=ends_in_call
        )
        self._channels = ChannelReader() if ANALYSIS_HEADER in self.parser.tags.in_block_opened_by else None
        self.gate = StartGate(self.parser, rules.starts, rules.limit) if rules.starts else None
        ending = EndTokenFilter(rules.end_tokens, rules.limit) if rules.end_tokens else None
        echo = EchoFilter(rules.own_words) if rules.own_words else None
        prefill = PrefillFilter(rules.prefill) if rules.prefill else None
        fence = JsonFence(rules.limit) if rules.json_answer else None
        self.recovery = _recovery(rules)
        self.cutter = StopCutter(rules.stops) if rules.stops else None
        self._first: Filter = self.gate or self.parser
        self._others: list[Filter] = list(filter(None, (prefill, ending, echo, fence, self.recovery, self.cutter)))
        self._half_character: Piece | None = None  # the first of a surrogate pair that came in two events

    def feed(self, piece: Piece) -> list[Piece]:
        """Takes one piece from the upstream, and returns the labelled pieces that are decided now."""
        if self._half_character or "\ud800" <= piece.text[-1:] <= "\udbff":
            pieces = _through(self._first, self._read_channels(self._join_surrogates(piece)))
        elif self._channels:
            pieces = _through(self._first, self._read_channels([piece]))
        else:
            pieces = self._first.feed(piece)
        for stage in self._others:
            pieces = stage.feed(pieces[0]) if len(pieces) == 1 else _through(stage, pieces)
        return pieces

    def flush(self, end: End = "finished") -> list[Piece]:
        """Returns all that the filters still hold. What each gives up passes through those after it."""
        pieces = []
        if self._half_character or self._channels:
            pieces = _through(self._first, self._flush_channels())
        pieces += self._first.flush(end)
        for stage in self._others:
            if pieces or stage.holds:
                pieces = _through(stage, pieces) + stage.flush(end)
        return pieces

    @property
    def has_ended_reply(self) -> bool:
        """Whether a filter has ended the reply, at a stop string or after a call. Nothing more need be fed then."""
        return bool((self.cutter and self.cutter.match) or (self.recovery and self.recovery.has_ended_reply))

    @property
    def holds_latest_text(self) -> bool:
        """Whether a filter holds the text's end. Then what came out is earlier text, even if equal to the input."""
        return any(stage.holds for stage in (self.parser, *self._others))

    def waiting(self) -> list[Piece]:
        """Returns what a possible tool call, a start string or a possible thought holds right now."""
        held = [piece for stage in (self.recovery, self.gate) if stage for piece in stage.held.pieces()]
        return held + self.parser.waiting_text()

    def _read_channels(self, pieces: list[Piece]) -> list[Piece]:
        """Passes pieces through the channel reader, and drops that reader once the reply proves to have no channels."""
        out = []
        for piece in pieces:
            out += self._channels.feed(piece) if self._channels else [piece]
            if self._channels and self._channels.has_channels is False:
                self._channels = None
        return out

    def _flush_channels(self) -> list[Piece]:
        """Returns what is held before the parser: half a character, and an unfinished header."""
        half, self._half_character = self._half_character, None
        pieces = self._read_channels([half]) if half else []
        if self._channels:
            pieces += self._channels.flush()
        return pieces

    def _join_surrogates(self, piece: Piece) -> list[Piece]:
        r"""Joins a character that came in two events, as "\ud83d" and "\ude00", and holds back a last first half."""
        half, self._half_character = self._half_character, None
        if half and half.kind != piece.kind:
            return [half, *self._join_surrogates(piece)]
        text = (half.text if half else "") + piece.text
        text = text.encode("utf-16-le", "surrogatepass").decode("utf-16-le", "surrogatepass")
        if "\ud800" <= text[-1:] <= "\udbff":
            self._half_character = Piece(piece.kind, text[-1])
            text = text[:-1]
        return [piece] if piece.kind == "call" else piece_if_nonempty(piece.kind, text)


def _recovery(rules: TextRules) -> CallRecovery | None:
    """Returns the filter for calls that are written as text, or None if there are no tools to call.

    With stop strings no doubtful call counts, since one may have cut it.
    Where the client asked for JSON, JSON is no call.
    """
    if not rules.tools:
        return None
    is_uncut = not rules.stops
    setting = Setting(
        rules.tools,
        Steps(),
        allows_doubtful=is_uncut,
        is_uncut=is_uncut,
        is_constrained=rules.is_constrained,
        stops=rules.stops,
        results=rules.results,
        may_be_whole_answer=is_uncut and not rules.json_answer,
    )
    return CallRecovery(setting, markers((RESULT_TAG, *(closer for _, closer in rules.tags))), rules.limit)


def _ends_in_call(rules: TextRules, opening: Opening, text: str) -> bool:
    """Whether the closing think tag that ends this text only ends a call, and so closes no thought.

    That is `<tool_call>…</tool_call></think>` from a model whose thinking is off.
    """
    if not ((recovery := _recovery(rules)) and opening.thinking_is_off()):
        return False
    recovery.feed(Piece("answer", text))
    recovery.flush("finished")
    return recovery.has_ended_reply


def _through(stage: Filter, pieces: list[Piece]) -> list[Piece]:
    out: list[Piece] = []
    for piece in pieces:
        out += stage.feed(piece)
    return out
