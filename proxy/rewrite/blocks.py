"""Puts one choice's text and tool calls into blocks that never overlap.

Text is sent at once, and ends a block of another kind. A call's block starts once its name is whole. If something
else arrives before the call's arguments are whole JSON, the upstream is interleaving: the call keeps streaming, and
all else waits, in order, for the reply's end.
"""

from collections import deque
from io import StringIO

from msgspec.structs import replace

from proxy.failure import Failure
from proxy.jsonio import json_object
from proxy.rewrite.call_numbering import GrowingCall
from proxy.text.pieces import Call
from proxy.wire.delta import Extras
from proxy.wire.events import BlockEnd, BlockKind, BlockStart, Event, Text


class Blocks:
    def __init__(self, choice: int, events: list[Event], limit: int) -> None:
        self._events = events  # where they are put
        self._choice = choice
        self._limit = limit
        self._held_characters = 0
        self._open_kind: BlockKind | None = None
        self._open_call: GrowingCall | None = None
        self._started_calls = 0
        self._queued_calls = 0
        self._waiting: deque[GrowingCall | tuple[BlockKind, StringIO]] = deque()
        self._is_interleaved = False
        self._is_complete = True

    def add_text(self, kind: BlockKind, text: str, extras: Extras) -> None:
        if self._open_call and not self._open_block_may_end():
            last = self._waiting[-1] if self._waiting else None
            if not (isinstance(last, tuple) and last[0] == kind):
                self._waiting.append(last := (kind, StringIO()))
            self._hold(last[1], text)
            return
        if self._open_kind != kind:
            self._start_block(kind)
        elif self._events and type(last_event := self._events[-1]) is Text and last_event.extras is extras:
            last_event.text += text  # one upstream event gives one Text
            return
        self._events.append(Text(self._choice, kind, text, extras))

    def add_fragment(self, call: GrowingCall, fragment: Call, extras: Extras) -> None:
        if call is self._open_call:
            if call.arguments.tell() < self._limit:  # past that, the call is never found to be whole
                call.arguments.write(fragment.arguments)
            if fragment.arguments:
                self._events.append(Text(self._choice, "call", fragment.arguments, extras, None, fragment.extras))
        elif call.index >= self._started_calls:
            self._hold(call.arguments, fragment.arguments)
            if call.index == self._queued_calls:
                self._queued_calls += 1
                self._waiting.append(call)
            while self._waiting and _can_start(self._waiting[0]) and self._open_block_may_end():
                self._start_next_waiting(extras)
        elif fragment.arguments.strip():
            raise Failure.unreadable("a tool call goes on after its arguments were complete")

    def end(self, extras: Extras, *, complete: bool = True) -> None:
        self._is_complete = complete
        while self._waiting:
            self._start_next_waiting(extras)
        self._end_block()

    def _open_block_may_end(self) -> bool:
        """After one "no" it does not parse again, which keeps the work linear."""
        if self._open_call and not self._is_interleaved:
            self._is_interleaved = json_object(self._open_call.arguments.getvalue()) is None
        return not self._is_interleaved

    def _start_next_waiting(self, extras: Extras) -> None:
        block = self._waiting.popleft()
        kind: BlockKind
        if isinstance(block, tuple):
            kind, held = block
            self._start_block(kind)
        else:
            kind, held = "call", block.arguments
            self._start_block(kind, block)
        text = held.getvalue()
        self._held_characters -= len(text)
        self._events.append(Text(self._choice, kind, text, extras))

    def _start_block(self, kind: BlockKind, call: GrowingCall | None = None) -> None:
        self._end_block()
        self._open_kind, self._open_call = kind, call
        header = None
        if call:
            self._started_calls += 1
            header = replace(call.first_fragment, name=call.name, arguments="", index=call.index, id=call.id)
        self._events.append(BlockStart(self._choice, kind, header))

    def _end_block(self) -> None:
        if self._open_kind:
            self._events.append(BlockEnd(self._choice, self._open_kind, self._is_complete))
        if self._open_call:
            self._open_call.arguments = StringIO()
        self._open_kind = self._open_call = None

    def _hold(self, held: StringIO, text: str) -> None:
        self._held_characters += len(text)
        if self._held_characters > self._limit:
            raise Failure.reply_too_large(self._limit)
        held.write(text)


def _can_start(block: GrowingCall | tuple[BlockKind, StringIO]) -> bool:
    return isinstance(block, tuple) or block.name_is_whole
