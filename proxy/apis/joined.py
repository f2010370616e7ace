"""Adds a reply's events up, for a writer that sends the reply, or part of it, in one piece."""

from collections import defaultdict
from functools import partial
from typing import Any

from msgspec import Struct, field
from msgspec.structs import replace

from proxy.failure import Failure
from proxy.jsonio import Json, appended, dumps, keep_latest_keys
from proxy.text.pieces import Call, Held
from proxy.wire.delta import NO_EXTRAS, Extras
from proxy.wire.events import NO_USAGE, Aside, BlockStart, Event, Finish, Start, Text, Usage

JSON_TYPE = "application/json; charset=utf-8"


class JoinedChoice(Struct):
    """All that one choice has said so far: its texts, its calls, the upstream's other fields, and how it ended."""

    reasoning: Held = field(default_factory=Held)
    answer: Held = field(default_factory=Held)
    calls_so_far: list[tuple[Call, Held]] = []
    extras: Extras = NO_EXTRAS  # the latest value of each field
    token_data: Extras | None = NO_EXTRAS  # None once some of the answer came without any
    finish: Finish = Finish(0, "stop", None, NO_EXTRAS)

    @property
    def calls(self) -> list[Call]:
        return [replace(call, arguments=arguments.text()) for call, arguments in self.calls_so_far]


class JoinedReply(Struct):
    """A reply so far. A writer gives it events through `add`, which fails once it holds more than the limit."""

    _limit: int
    _size: int = 0
    start: Start = Start("", 0, "")
    choices: defaultdict[int, JoinedChoice] = field(default_factory=partial(defaultdict, JoinedChoice))
    usage: Usage = NO_USAGE

    def add(self, event: Event) -> None:
        if type(event) is Text:
            self._add_text(self._choice_with_extras(event), event)
        elif type(event) is Aside:
            self._choice_with_extras(event)
        elif type(event) is Finish:
            self._choice_with_extras(event).finish = event
        elif type(event) is BlockStart and event.call:
            self.choices[event.choice].calls_so_far.append((event.call, Held()))
            self._count(len(dumps(event.call)))
        elif type(event) is Start:
            self.start = event
        elif type(event) is Usage:
            self.usage = event

    def _choice_with_extras(self, event: Text | Aside | Finish) -> JoinedChoice:
        """Returns the event's choice, after adding the event's extras to it."""
        choice = self.choices[event.choice]
        if event.extras.message:
            self._count(len(dumps(event.extras.message)))
        if event.extras.message or event.extras != choice.extras:
            choice.extras = _updated(choice.extras, event.extras)
        return choice

    def _add_text(self, choice: JoinedChoice, event: Text) -> None:
        if event.kind == "call":
            held = choice.calls_so_far[-1][1]
        else:
            held = choice.reasoning if event.kind == "reasoning" else choice.answer
        size_before = held.size
        held.add(event.kind, event.text)
        self._count(held.size - size_before)
        if (so_far := choice.token_data) and (more := event.token_data):
            choice.token_data = so_far.followed_by(more)
            self._count(len(dumps(more)))
        elif event.kind == "answer":
            choice.token_data = None

    def _count(self, size: int) -> None:
        self._size += size
        if self._size > self._limit:
            raise Failure.reply_too_large(self._limit)


def _updated(old: Extras, new: Extras) -> Extras:
    """Lays an event's extras over the earlier ones.

    A report of progress is dropped, since it is out of date by the end.
    """
    event: Json = old.event | new.event
    event.pop("prompt_progress", None)
    message = old.message | {key: _continued(key, old.message.get(key), value) for key, value in new.message.items()}
    return Extras(*map(keep_latest_keys, (event, old.choice | new.choice, message)))


def _continued(key: str, old: Any, new: Any) -> Any:
    """Returns a message's field with the new part added if it streams in parts, and else its latest value."""
    if key == "refusal" and isinstance(old, str):
        return old + new if isinstance(new, str) else old
    return appended(old, new) if isinstance(new, list) else new
