"""The client's side of a reply: deltas in, bytes out, as a stream or as one document."""

from typing import Any, Protocol

from proxy.failure import Failure
from proxy.jsonio import Json, dumps
from proxy.plan import Plan
from proxy.text.pieces import Held
from proxy.wire.apis import CHAT
from proxy.wire.delta import Delta


class Writer(Protocol):
    """`head` is the reply's id, creation time and model."""

    content_type: str
    ping: bytes  # what keeps a quiet stream alive

    def write(self, head: Json, delta: Delta) -> bytes: ...

    def end(self, head: Json, failure: Failure | None) -> bytes: ...


def writer_for(plan: Plan) -> Writer:
    return EventWriter(plan) if plan.stream else WholeWriter(plan)


class EventWriter:
    content_type = "text/event-stream"
    ping = b": ping\n\n"

    def __init__(self, plan: Plan) -> None:
        self._api = plan.api
        self._fields = plan.rules.reasoning_fields

    def write(self, head: Json, delta: Delta) -> bytes:
        if delta.finish == "error" and self._api is not CHAT:
            return b""  # on the text routes, the error event says it alone
        return b"data: %b\n\n" % dumps(self._api.chunk(head, delta, self._fields))

    def end(self, head: Json, failure: Failure | None) -> bytes:
        return (b"data: %b\n\n" % dumps(failure.body()) if failure else b"") + self._api.done


class Joined:
    """The deltas of one choice as a single one."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._size = 0
        self._sum = Delta(role=True)
        self._reasoning, self._content = Held(), Held()
        self._calls: list[tuple[Json, Held]] = []
        self._all_aligned = True

    def add(self, delta: Delta) -> None:
        total = self._sum
        total.index, total.finish, total.stop_string = delta.index, delta.finish, delta.stop_string
        total.top |= delta.top
        total.choice |= delta.choice
        total.message |= delta.message
        self._reasoning.add("reasoning", delta.reasoning)
        self._content.add("answer", delta.content)
        for fragment in delta.calls:
            if fragment["index"] == len(self._calls):
                self._calls.append((fragment | {"function": fragment["function"] | {"name": ""}}, Held()))
            call, arguments = self._calls[fragment["index"]]
            call["function"]["name"] += fragment["function"].get("name", "")
            arguments.add("call", fragment["function"]["arguments"])
        if delta.aligned:
            total.aligned = _appended(total.aligned, delta.aligned)
        elif delta.content:
            self._all_aligned = False
        if delta.calls or delta.aligned:
            self._size += len(dumps([delta.calls, delta.aligned]))
        if self._size + self._reasoning.size + self._content.size > self._limit:
            raise Failure(502, f"The reply is larger than {self._limit} bytes (limits.reply_bytes)")

    def result(self) -> Delta:
        total = self._sum
        total.reasoning, total.content = self._reasoning.take_text(), self._content.take_text()
        for call, arguments in self._calls:
            call["function"]["arguments"] = arguments.take_text()
            del call["index"]
            total.calls.append(call)
        if not self._all_aligned:
            total.aligned = {}
        total.top.pop("prompt_progress", None)
        return total


def _appended(total: Any, more: Any) -> Any:
    """Logprobs, token after token."""
    if isinstance(total, dict) and isinstance(more, dict):
        return total | {key: _appended(total.get(key), value) for key, value in more.items()}
    if isinstance(total, list) and isinstance(more, list):
        total.extend(more)
        return total
    return more


class WholeWriter:
    content_type = "application/json; charset=utf-8"
    ping = b""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._choices: dict[int, Joined] = {}
        self._top: Json = {}

    def write(self, head: Json, delta: Delta) -> bytes:
        self._top |= delta.top
        if delta.index is not None:
            if delta.index not in self._choices:
                self._choices[delta.index] = Joined(self._plan.limits.reply_bytes)
            self._choices[delta.index].add(delta)
        return b""

    def end(self, head: Json, failure: Failure | None) -> bytes:
        self._top.pop("prompt_progress", None)
        deltas = [joined.result() for _, joined in sorted(self._choices.items())]
        return dumps(self._plan.api.whole(head, deltas, self._top, self._plan.rules.reasoning_fields))
