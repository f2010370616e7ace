"""What probes have found, and when one is made again. A client's reply can ask for a new probe, but not answer it."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Hashable
from dataclasses import dataclass

from proxy.failure import Failure
from proxy.upstream.recent import Recent
from proxy.wire.models import Finding

PAUSE_SECONDS = 60.0  # after a probe that failed, or that only found the same again
_PAUSE_WHILE_DOWN_SECONDS = 5.0

Probe = Callable[[bool], Awaitable[Finding]]  # its argument: whether an earlier one has been contradicted


@dataclass
class _Entry:
    finding: Finding
    is_contradicted: bool = False
    if_still_unclear: Finding = "unclear"  # what the contradicting reply has shown
    is_settled_until: float = 0  # a contradiction before then is ignored


class Findings:
    def __init__(self) -> None:
        self._entries = Recent[_Entry]()
        self._paused_until = Recent[float]()
        self._running: dict[Hashable, asyncio.Event] = {}

    def known(self, key: Hashable) -> Finding | None:
        entry = self._entries.get(key)
        return entry.finding if entry and not entry.is_contradicted else None

    async def find(self, key: Hashable, pause_key: Hashable, probe: Probe) -> Finding:
        """Those who ask at once share a probe; if its client leaves, the next takes over.

        After a failure there is no probe for a while, for anyone with the same `pause_key`.
        """
        while running := self._running.get(key):
            await running.wait()
        if found := self.known(key):
            return found
        earlier = self._entries.get(key)
        if_it_fails: Finding = "likely" if earlier and earlier.finding in ("opened", "unclear") else "failed"
        if time.monotonic() < (self._paused_until.get(pause_key) or 0):
            return if_it_fails
        self._running[key] = asyncio.Event()
        try:
            found = await probe(earlier is not None)
        except Failure as failure:
            pause = _PAUSE_WHILE_DOWN_SECONDS if failure.status in (502, 503) else PAUSE_SECONDS
            self._paused_until.put(pause_key, time.monotonic() + pause)
            return if_it_fails
        finally:
            self._running.pop(key).set()
        found = earlier.if_still_unclear if earlier and found == "unclear" else found
        is_same_again = earlier and earlier.finding == found
        self._entries.put(key, _Entry(found, is_settled_until=time.monotonic() + PAUSE_SECONDS if is_same_again else 0))
        return found

    def compare(self, key: Hashable, *, began_in_thought: bool, is_conclusive: bool) -> None:
        """With how a client's reply began."""
        entry = self._entries.get(key)
        is_contradiction = entry and began_in_thought != (entry.finding in ("opened", "unclear"))
        if entry and is_contradiction and time.monotonic() >= entry.is_settled_until:
            entry.is_contradicted = True
            entry.if_still_unclear = "none" if is_conclusive and not began_in_thought else "unclear"
