"""Watches what goes to a client API's writer, so that two replies can be compared whatever their ids and chunks."""

import sys

from proxy.apis.joined import JoinedReply
from proxy.failure import Failure
from proxy.recording.format import Choice, ClientOutput
from proxy.wire.events import Event, Finish, Writer


class WatchedWriter:
    def __init__(self, writer: Writer) -> None:
        self._writer = writer
        self.content_type = writer.content_type
        self._finishes: dict[int, str] = {}  # by choice
        self._joined: JoinedReply | None = JoinedReply(sys.maxsize)

    def write(self, event: Event) -> bytes:
        if isinstance(event, Finish):
            self._finishes[event.choice] = event.reason
        if self._joined:
            self._joined.add(event)
        return self._writer.write(event)

    def end(self, failure: Failure | None) -> bytes:
        return self._writer.end(failure)

    def ping(self) -> bytes:
        return self._writer.ping()

    def forget(self) -> None:
        self._joined = None

    def got(self, error: str | None) -> ClientOutput:
        joined = sorted(self._joined.choices.items()) if self._joined else []
        choices = []
        for number, one in joined:
            calls = [(call.name, call.arguments) for call in one.calls]
            choices.append(Choice(one.reasoning.text(), one.answer.text(), calls, self._finishes.get(number)))
        return ClientOutput(choices, error)
