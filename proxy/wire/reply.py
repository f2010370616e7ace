"""One reply, from the upstream's bytes to the client's (rules W1 to W4 and W6 in docs/behaviour.md).

Streamed or whole, on either side, a reply takes this one way. Finishes and usage wait for its end,
so that they come last even where the upstream sent text or an error after them.
"""

import time
from collections.abc import Iterator
from typing import Any

from proxy.config.schema import Upstream
from proxy.failure import Failure
from proxy.jsonio import Json, dig
from proxy.plan import Plan
from proxy.text.pieces import Kind, Piece
from proxy.wire.apis import CHAT, NATIVE
from proxy.wire.choice import FAILED, Choice
from proxy.wire.delta import Delta
from proxy.wire.pattern import PROBE, Lane, Pattern, pattern_of
from proxy.wire.sse import Event, EventReader, event_boundary
from proxy.wire.tally import Tally
from proxy.wire.tool_calls import new_id
from proxy.wire.writers import Writer


class Reply:
    """`feed` and `end` raise Failure; `fail` then gives the rest of the client's stream."""

    def __init__(self, plan: Plan, upstream: Upstream, writer: Writer, tally: Tally) -> None:
        self._plan = plan
        self._upstream = upstream
        self._writer = writer
        self._tally = tally
        self._reader = EventReader(plan.limits.reply_bytes)
        self._expected = len(plan.opened) * plan.choices_per_prompt
        self._choices: dict[int, Choice] = {}
        self._pattern: Pattern | None = None
        self._lane: Lane | None = None
        self._head: Json = {}
        self._closing: Json = {}  # the fields of events without choices
        self._usage: Json | None = None
        self._usage_apart = plan.include_usage and plan.api is CHAT
        self._timings: Any = None
        self._failed: str | None = None  # a finish reason that is a failure
        self._out: list[bytes] = []
        self.started = False
        self.finished = False  # every choice has ended; usage or an error may still come
        self.over = False

    def feed(self, data: bytes) -> bytes:
        if self._lane and (out := self._lane.carry(data)) is not None:
            return out
        self._read(data)
        return self._take()

    def end(self, *, proper: bool) -> bytes:
        """The upstream has no more. `proper`: HTTP itself said that the body was complete."""
        self._events(self._reader.end(proper=proper))
        if not self.over:
            if not (self.finished or self._failed or (proper and self._choices)):
                raise Failure(502, "The upstream sent no reply") if proper else Failure.broken_off()
            self._finish()
        return self._take()

    def fail(self, failure: Failure) -> bytes:
        self._close(failure)
        return self._take()

    def waiting(self) -> list[Piece]:
        return self._choices[0].chain.waiting() if 0 in self._choices else []

    def _take(self) -> bytes:
        data = b"".join(self._out)
        self._out.clear()
        return data

    def _read(self, data: bytes) -> None:
        """What does not fit the pattern is halved until it does, or is one event, which is read the plain way."""
        pattern, self._lane = self._pattern, None
        if self.over:
            return
        if pattern and (run := pattern.read(data)):
            self._run(pattern, *run)
        elif middle := event_boundary(data):
            self._read(data[:middle])
            self._read(data[middle:])
        else:
            from_its_start = self._reader.between_events
            self._events(self._reader.feed(data))
            whole_event = from_its_start and self._reader.between_events
            self._pattern = pattern_of(self._plan.api, data) if whole_event else None

    def _run(self, pattern: Pattern, spelled: list[bytes], text: str) -> None:
        source = pattern.source
        assert source
        choice = self._choice(source.index)
        pieces = choice.filter(Piece("answer" if source.content else "reasoning", text))
        unchanged = pieces[0].kind if len(pieces) == 1 and pieces[0].text == text else None
        if unchanged and (stamp := pattern.stamps.get(unchanged) or self._stamp(pattern, source, unchanged)):
            for one in spelled:
                self._out.append(one.join(stamp))
            if len(spelled) == 1 and unchanged in ("reasoning", "answer") and choice.chain.at_rest:
                self._lane = Lane(pattern, unchanged, choice.chain.markers, choice.note)
        elif pieces:
            self._write(choice.render(pieces, source))
        if choice.stop_string:
            self._note_finishes()

    def _stamp(self, pattern: Pattern, source: Delta, kind: Kind) -> list[bytes] | None:
        choice = self._choice(source.index)
        if self._plan.stream and choice.is_steady(kind):
            events = [self._writer.write(self._head, delta) for delta in choice.render([Piece(kind, PROBE)], source)]
            pattern.stamps[kind] = b"".join(events).split(PROBE.encode())
        return pattern.stamps.get(kind)

    def _events(self, events: Iterator[Event]) -> None:
        for event in events:
            self._event(event)
            if self.over:
                return

    def _event(self, event: Event) -> None:
        if event.kind == "done":
            self._finish()
            return
        if event.kind == "error" or dig(event.value, "error") or dig(event.value, "object") == "error":
            raise Failure.reported(event.value)
        whole = event.kind == "bare"
        several = whole and self._plan.api is NATIVE and isinstance(event.value, list)
        for value in event.value if several else [event.value]:
            if not isinstance(value, dict):
                raise Failure.unreadable("an event is not a JSON object")
            if self._plan.api.own_keys.isdisjoint(value) and (whole or value.get("detail") or value.get("message")):
                raise Failure.reported(value)  # an error that does not call itself one
            deltas = self._plan.api.read(value, whole)
            self._note_totals(value, deltas[0])
            for delta in deltas:
                self._delta(delta, whole)
        self._note_finishes()

    def _note_totals(self, top: Json, first: Delta) -> None:
        top.pop("error", None)  # an empty one; some clients only look for the key
        if isinstance(usage := top.pop("usage", None), dict) and usage:
            self._usage = usage
            self._usage_apart |= first.index is None
        if "timings" in top:
            self._timings = top["timings"]
            if self._plan.own_timings and first.index is not None and not first.finish:
                del top["timings"]

    def _delta(self, delta: Delta, whole: bool) -> None:
        if delta.finish in FAILED:
            self._failed = delta.finish  # its message may follow
            if not (self.started or delta.reasoning or delta.content or delta.calls):
                return
        self._start(delta.top)
        if delta.index is None and "prompt_progress" not in delta.top:
            self._closing = _bounded(self._closing | delta.top)
        else:
            self._write(self._choice(delta.index).feed(delta, whole=whole))

    def _start(self, top: Json) -> None:
        if not self.started:
            self.started = True
            self._head = {
                "id": str(top.get("id") or new_id("chatcmpl-")),
                "created": top.get("created") or int(time.time()),
                "model": self._plan.asked_model or top.get("model") or self._plan.model or "unknown",
            }

    def _choice(self, index: Any) -> Choice:
        if self._expected == 1 or index is None:
            index = 0
        elif not (isinstance(index, int) and 0 <= index < self._expected):
            raise Failure.unreadable("it has a choice that was not asked for")
        if index not in self._choices:
            opened = self._plan.starts_opened(self._upstream, index)
            self._choices[index] = Choice(self._plan, index, opened, self._tally)
        return self._choices[index]

    def _write(self, deltas: list[Delta]) -> None:
        for delta in deltas:
            self._out.append(self._writer.write(self._head, delta))

    def _note_finishes(self) -> None:
        """Once every choice has ended, do not wait for an upstream that is generating past a stop string."""
        ended = [one for one in self._choices.values() if one.finish or one.stop_string]
        self.finished = len(ended) == self._expected
        if self.finished and not all(one.finish for one in ended):
            self._usage = self._usage or _usage_from(self._timings, self._plan)
            self._finish()

    def _finish(self) -> None:
        if self._failed:
            raise Failure(502, f"The upstream ended the reply with finish_reason `{self._failed}`")
        self._close(None)

    def _close(self, failure: Failure | None) -> None:
        self.over = True
        self._start({})
        if not self._choices:
            self._choice(0)
        deltas = [delta for _, one in sorted(self._choices.items()) for delta in one.end(complete=not failure)]
        closing = self._closing | ({"usage": _with_total(self._usage)} if self._usage else {})
        if self._usage and self._usage_apart and not failure:
            deltas.append(Delta(None, top=deltas[-1].top | closing))
        else:
            deltas[-1].top = deltas[-1].top | closing
        self._write(deltas)
        self._out.append(self._writer.end(self._head, failure))


def _bounded(fields: Json) -> Json:
    """An endless stream of new keys must not grow memory."""
    return fields if len(fields) <= 100 else dict(list(fields.items())[-100:])


def _with_total(usage: Json) -> Json:
    counts = [usage.get("prompt_tokens"), usage.get("completion_tokens")]
    return usage | {"total_tokens": usage.get("total_tokens") or sum(n for n in counts if isinstance(n, int))}


def _usage_from(timings: Any, plan: Plan) -> Json | None:
    """llama-server's own counts, as of its latest token."""
    prompt, cached, predicted = (dig(timings, key) for key in ("prompt_n", "cache_n", "predicted_n"))
    if plan.api is NATIVE or not (isinstance(prompt, int) and isinstance(predicted, int)):
        return None
    return {"prompt_tokens": prompt + (cached if isinstance(cached, int) else 0), "completion_tokens": predicted}
