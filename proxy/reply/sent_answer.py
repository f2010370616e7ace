"""Keeps the thought and the answer that a client was sent, since it will send them back with its next turn."""

from proxy.failure import Failure
from proxy.reply.completion import KeptText
from proxy.wire.events import BlockStart, Event, Text, Writer


class SentAnswer:
    """Passes each event on to the client API's writer, and keeps the text for `server/prompt_cache.py`."""

    def __init__(self, writer: Writer, limit: int) -> None:
        self._writer = writer
        self._limit = limit
        self.content_type = writer.content_type
        self.thought = KeptText(limit)
        self.answer = KeptText(limit)
        self._has_calls = False

    @property
    def ends_the_turn(self) -> bool:
        """Whether the reply has an answer and no call, and all of it was kept."""
        return bool(self.answer.text) and not self._has_calls and self.thought.characters <= self._limit

    def write(self, event: Event) -> bytes:
        if type(event) is Text and event.kind != "call":
            (self.answer if event.kind == "answer" else self.thought).add(event.text)
        elif type(event) is BlockStart and event.call:
            self._has_calls = True
        return self._writer.write(event)

    def ping(self) -> bytes:
        return self._writer.ping()

    def end(self, failure: Failure | None) -> bytes:
        return self._writer.end(failure)
