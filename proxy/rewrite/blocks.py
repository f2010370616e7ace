"""Puts one choice's text and tool calls into blocks that never overlap.

Text is sent at once, and ends a block of another kind. A call's block starts with its first arguments, by when its
name is whole. If something else arrives before those arguments are whole JSON, the upstream is interleaving:
the call keeps streaming, and all else waits, in order, for the reply's end.
"""

from collections import deque

from msgspec.structs import replace

from proxy.failure import Failure
from proxy.jsonio import is_json_object
from proxy.rewrite.call_numbering import GrowingCall
from proxy.text.pieces import Held
from proxy.wire.delta import Extras
from proxy.wire.events import BlockEnd, BlockKind, BlockStart, Event, Text


class Blocks:
    def __init__(self, choice: int, limit: int) -> None:
        self.events: list[Event] = []  # for the caller to take
        self._choice = choice
        self._limit = limit
        self._kept_bytes = 0
        self._open_kind: BlockKind | None = None
        self._open_call: GrowingCall | None = None
        self._started_calls = 0
        self._announced_calls = 0
        self._waiting: deque[GrowingCall | tuple[BlockKind, Held]] = deque()
        self._is_interleaved = False

    def add_text(self, kind: BlockKind, text: str, extras: Extras) -> None:
        if self._waiting or (self._open_call and not self._open_block_may_end()):
            last = self._waiting[-1] if self._waiting else None
            if not (isinstance(last, tuple) and last[0] == kind):
                self._waiting.append(last := (kind, Held()))
            self._keep(last[1], text)
        elif self.events and type(last_event := self.events[-1]) is Text and last_event.kind == kind:
            last_event.text += text
        else:
            if self._open_kind != kind:
                self._start_block(kind)
            self.events.append(Text(self._choice, kind, text, extras))

    def add_arguments(self, call: GrowingCall, text: str, extras: Extras) -> None:
        if call is self._open_call:
            self._keep(call.arguments, text)
            if text:
                self.events.append(Text(self._choice, "call", text, extras))
        elif call.index >= self._started_calls:
            self._keep(call.arguments, text)
            if call.index == self._announced_calls:
                self._announced_calls += 1
                self._waiting.append(call)
            while self._waiting and _can_start(self._waiting[0]) and self._open_block_may_end():
                self._start_next_waiting(extras)
        elif text.strip():
            raise Failure.unreadable("a tool call goes on after its arguments were complete")

    def end(self, extras: Extras) -> None:
        while self._waiting:
            self._start_next_waiting(extras)
        self._end_block()

    def _open_block_may_end(self) -> bool:
        """After one "no" it does not parse again, which keeps the work linear."""
        if self._open_call and not self._is_interleaved:
            self._is_interleaved = not is_json_object(self._open_call.arguments.text())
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
        if held.size:
            self.events.append(Text(self._choice, kind, held.text(), extras))

    def _start_block(self, kind: BlockKind, call: GrowingCall | None = None) -> None:
        self._end_block()
        self._open_kind, self._open_call = kind, call
        header = None
        if call:
            self._started_calls += 1
            header = replace(call.first_fragment, name=call.name, arguments="", index=call.index, id=call.id)
        self.events.append(BlockStart(self._choice, kind, header))

    def _end_block(self) -> None:
        if self._open_kind:
            self.events.append(BlockEnd(self._choice, self._open_kind))
        if self._open_call:
            self._open_call.arguments = Held()
        self._open_kind = self._open_call = None

    def _keep(self, held: Held, text: str) -> None:
        self._kept_bytes += len(text)
        if self._kept_bytes > self._limit:
            raise Failure.reply_too_large(self._limit)
        held.add("call", text)


def _can_start(block: GrowingCall | tuple[BlockKind, Held]) -> bool:
    return isinstance(block, tuple) or bool(block.name and block.argument_fragments)
