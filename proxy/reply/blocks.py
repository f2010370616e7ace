"""Puts one choice's text and tool calls into blocks that never overlap. They last as long as the client's reply.

Text is sent at once, and ends a block of another kind. A call's block starts once its name is whole. If something
else arrives before the call's arguments are whole JSON, the upstream is interleaving: the call keeps streaming, and
all else waits, in order, for the reply's end. Arguments that may need repair wait for their block's end.

    What comes, in this order      The blocks
    -----------------------------  ------------------------------------------------------------
    f {"a":1}, "Hi", g {}          f, "Hi", g, each as it comes
    f {"a", g {}, "Hi", f's :1}    f as it comes; g and "Hi" at the reply's end
    f with blank arguments         f at once, and `{}` when its block ends, unless it was cut off
"""

from io import StringIO

import msgspec
from msgspec.structs import replace

from proxy.config.schema import ReasoningFormat
from proxy.failure import Failure
from proxy.jsonio import exact_object, is_strict_object
from proxy.reply.call_assembly import CallNumbering
from proxy.reply.call_check import whole_arguments, without_marker
from proxy.reply.growing_call import GrowingCall
from proxy.text.calls.tools import DeclaredTools
from proxy.text.pieces import Call, End, Kind
from proxy.wire.delta import Extras
from proxy.wire.events import BlockEnd, BlockKind, BlockStart, Event, Text

_WaitingBlock = GrowingCall | tuple[BlockKind, StringIO]
Destinations = dict[Kind, tuple[BlockKind, ...]]

_SPLIT: Destinations = {"reasoning": ("reasoning",), "answer": ("answer",)}
_RAW: Destinations = {"reasoning": ("answer",), "markup": ("answer",), "close": ("answer",), "answer": ("answer",)}
_BY_FORMAT: dict[ReasoningFormat, Destinations] = {
    "auto": _SPLIT,
    "deepseek": _SPLIT,
    "drop": {"answer": ("answer",)},
    "none": _RAW,
    "deepseek-legacy": _RAW | {"reasoning": ("reasoning", "answer")},
}


def destinations(reasoning_format: ReasoningFormat, reasoning_fields: list[str]) -> Destinations:
    """Returns the blocks that each kind of text goes into. docs/thinking.md has the table."""
    wanted = _BY_FORMAT[reasoning_format]
    if reasoning_fields:
        return wanted
    return _BY_FORMAT["none" if "markup" in wanted else "drop"]  # reasoning has nowhere of its own to go


class Blocks(msgspec.Struct):
    """One choice's open block, and what waits behind it. `ChoiceStream` and `Reply` add to it, and events result."""

    choice: int
    events: list[Event]  # where they are put
    _limit: int  # on the characters that wait
    _tools: DeclaredTools
    numbering: CallNumbering = msgspec.field(default_factory=CallNumbering)
    has_begun: bool = False  # something of this choice has been read
    _held_characters: int = 0
    _open_kind: BlockKind | None = None
    _open_call: GrowingCall | None = None
    _started_calls: int = 0
    _queued_calls: int = 0
    _waiting: list[_WaitingBlock] = []
    _is_interleaved: bool = False
    _ended_in_half_a_call: bool = False
    _text_end: End = "finished"  # of the choice, once it has ended

    def add_text(self, kind: BlockKind, text: str, extras: Extras) -> None:
        """Sends text in a block of that kind, or keeps it waiting behind a call that is not whole yet."""
        if self._open_call and not self._open_block_may_end():
            last = self._waiting[-1] if self._waiting else None
            if not (isinstance(last, tuple) and last[0] == kind):
                last = (kind, StringIO())
                self._waiting.append(last)
            self._hold(last[1], text)
            return
        if self._open_kind != kind:
            self._start_block(kind, extras)
        elif self.events:
            last_event = self.events[-1]
            if type(last_event) is Text and last_event.extras is extras:
                _extend(last_event, text)  # one upstream event gives one Text
                return
        self.events.append(Text(self.choice, kind, text, extras))

    def add_call(
        self, fragment: Call, extras: Extras, *, is_whole: bool = False, has_other_fields: bool = False
    ) -> None:
        """Takes a fragment of a call. One that `is_whole` is a call of its own, whatever its index."""
        if call := self.numbering.assign(fragment, is_whole, has_other_fields):
            self._add_fragment(call, fragment, extras)

    def _add_fragment(self, call: GrowingCall, fragment: Call, extras: Extras) -> None:
        """Sends or holds a fragment, by whether its call is the open one, has yet to start, or has ended."""
        if call is self._open_call and call.needs_repair:
            self._hold(call.arguments, fragment.arguments)
        elif call is self._open_call:
            if call.arguments.tell() < self._limit:  # past that, the call is never found to be whole
                call.arguments.write(fragment.arguments)
            if fragment.arguments:
                self.events.append(Text(self.choice, "call", fragment.arguments, extras, None, fragment.extras))
        elif call.index >= self._started_calls:
            self._hold(call.arguments, fragment.arguments)
            if call.index == self._queued_calls:
                self._queued_calls += 1
                self._waiting.append(call)
            while self._waiting and _can_start(self._waiting[0]) and self._open_block_may_end():
                self._start_waiting(self._waiting.pop(0), extras)
        elif fragment.arguments.strip():
            raise Failure.unreadable("a tool call goes on after its arguments were complete")

    def end(self, extras: Extras, text_end: End) -> None:
        """Sends all that waits, and ends the last block."""
        self._text_end = text_end
        waiting = self._waiting
        self._waiting = []
        for block in waiting:
            self._start_waiting(block, extras)
        self._ended_in_half_a_call = text_end == "cut_short" and self.has_half_a_call
        self._end_block(extras)
        self._text_end = "finished"  # for what a retry may add

    @property
    def has_half_a_call(self) -> bool:
        """Whether the last of the calls that were sent as they came has arguments that are no whole JSON object."""
        last = self._waiting[-1] if self._waiting else None
        if isinstance(last, GrowingCall):
            return not is_strict_object(last.arguments.getvalue())
        if self._open_call:
            return not is_strict_object(self._open_call.arguments.getvalue())
        return self._ended_in_half_a_call

    def _open_block_may_end(self) -> bool:
        """Whether another block may start, which it may not while the open call's arguments are incomplete.

        After one "no" it does not parse again, which keeps the work linear.
        """
        if self._open_call and not self._is_interleaved:
            self._is_interleaved = exact_object(self._open_call.arguments.getvalue()) is None
        return not self._is_interleaved

    def _start_waiting(self, block: _WaitingBlock, extras: Extras) -> None:
        """Starts a block that has waited, with what it has so far. Arguments that may need repair stay held."""
        kind: BlockKind
        if isinstance(block, tuple):
            kind, held = block
            self._start_block(kind, extras)
        else:
            kind = "call"
            held = StringIO() if block.needs_repair else block.arguments
            self._start_block(kind, extras, block)
        text = held.getvalue()
        self._held_characters -= len(text)
        self.events.append(Text(self.choice, kind, text, extras))

    def _start_block(self, kind: BlockKind, extras: Extras, call: GrowingCall | None = None) -> None:
        self._end_block(extras)
        self._open_kind = kind
        self._open_call = call
        header = None
        if call:
            self._started_calls += 1
            name = without_marker(call.name, self._tools)
            header = replace(call.first_fragment, name=name, arguments="", index=call.index, id=call.id)
        self.events.append(BlockStart(self.choice, kind, header))

    def _end_block(self, extras: Extras) -> None:
        """Ends the open block, if there is one. Arguments that were held for repair go out first."""
        if self._open_call and self._open_call.needs_repair:
            held = self._open_call.arguments.getvalue()
            self._held_characters -= len(held)
            if arguments := whole_arguments(held, self._text_end):
                self.events.append(Text(self.choice, "call", arguments, extras))
        if self._open_kind:
            complete = self._text_end != "broken_off"
            is_cut = self._text_end == "cut_short"
            self.events.append(BlockEnd(self.choice, self._open_kind, complete, is_cut))
        if self._open_call:
            self._open_call.arguments = StringIO()
        self._open_kind = self._open_call = None

    def _hold(self, held: StringIO, text: str) -> None:
        """Keeps text that cannot be sent yet. Raises Failure if too much is kept."""
        self._held_characters += len(text)
        if self._held_characters > self._limit:
            raise Failure.reply_too_large(self._limit)
        held.write(text)


def _extend(event: Text, more: str) -> None:
    """Adds to the event's text without copying it all each time.

    Python can do that only while a local variable is the one reference to the string.
    """
    text = event.text
    event.text = ""
    text += more
    event.text = text


def _can_start(block: _WaitingBlock) -> bool:
    return isinstance(block, tuple) or block.name_is_whole
