"""Keeps what probes have found, and decides when one is made.

A *probe* is a request of the proxy's own that shows how a model's replies begin. Where the chat template opens the
block, as Qwen3.5's does, a reply reads `Let me see.</think>Paris`, and until the tag comes nothing in it tells a
thought from an answer.

    When                                         The probe
    -------------------------------------------  ------------------------------------------------
    Nothing is known, before a request           A short one
    A reply has contradicted what is known       A long one, before the next request
    A reply was cut, and there is only a guess   A long one, while that reply waits

A probe that reached its limit gives the finding `unclear`. That is only a guess, and never replaces a sure finding.
A client's reply can ask for a new probe, but cannot answer it, so no client can spoil another's replies.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable, Hashable
from dataclasses import dataclass
from typing import NamedTuple

from proxy.failure import Failure
from proxy.upstream.recent import Recent
from proxy.wire.models import NOT_KNOWN, UNTAGGED_IS_ANSWER, Finding

PAUSE_SECONDS = 60.0  # after a probe that has shown nothing new
_PAUSE_WHILE_BUSY_SECONDS = 5.0
_BUSY_OR_DOWN = (429, 502, 503)

Probe = Callable[[bool], Awaitable[Finding]]  # its argument: whether it is a long one. It raises Failure


class Subject(NamedTuple):
    """What a finding is about."""

    url: str
    model: str
    situation: Hashable


@dataclass
class _Entry:
    """A finding, and whether replies have cast doubt on it since."""

    finding: Finding
    is_contradicted: bool = False
    is_settled_until: float = 0  # a contradiction before then is ignored


class Findings:
    """The findings for all upstreams. `server/probing.py` asks for them, and brings the probe to run if need be.

    Those who ask at once share a probe, and if its client leaves, the next takes over.

    `asker` is the key and the Origin that a probe is sent with. A refusal may be due to them, so it pauses no other's.
    """

    def __init__(self) -> None:
        self._entries = Recent[_Entry]()
        self._paused_until = Recent[float]()
        self._running: dict[Subject, asyncio.Event] = {}

    def known(self, subject: Subject) -> Finding | None:
        """Gives the finding or guess about a subject. None if there is none, or if a reply has contradicted it."""
        entry = self._entries.get(subject)
        return entry.finding if entry and not entry.is_contradicted else None

    async def before_request(self, subject: Subject, asker: Hashable, probe: Probe) -> Finding:
        """Gives what is known, or else what a probe finds now. For a time after one has failed, gives `failed`."""
        await self._wait_for_running_probe(subject)
        if found := self.known(subject):
            return found
        pause = (subject, asker)
        if self._is_paused(pause):
            return "failed"
        try:
            return await self._run(subject, probe, is_long=self._entries.get(subject) is not None)
        except Failure as failure:
            self._pause(pause, _PAUSE_WHILE_BUSY_SECONDS if failure.status in _BUSY_OR_DOWN else PAUSE_SECONDS)
            return "failed"

    async def after_cut(self, subject: Subject, asker: Hashable, probe: Probe) -> Finding:
        """Like `before_request`, but a guess will not do. A long probe that shows nothing is not repeated soon."""
        await self._wait_for_running_probe(subject)
        if (found := self.known(subject)) and found not in NOT_KNOWN:
            return found
        pause = (subject.url, subject.model, asker)
        if self._is_paused(pause):
            return "failed"
        try:
            found = await self._run(subject, probe, is_long=True)
        except Failure:
            found = "failed"
        if found in NOT_KNOWN:
            self._pause(pause, PAUSE_SECONDS)
        return found

    def compare(self, subject: Subject, *, began_in_thought: bool) -> None:
        """Takes how a client's reply began. If that contradicts what is known, the next request brings a probe."""
        entry = self._entries.get(subject)
        if not entry:
            return
        expected_a_thought = entry.finding not in UNTAGGED_IS_ANSWER
        if began_in_thought != expected_a_thought and time.monotonic() >= entry.is_settled_until:
            entry.is_contradicted = True

    def forget(self, url: str) -> None:
        """Drops all findings about an upstream, which may come back with another model."""
        self._entries.forget_upstream(url)

    async def _wait_for_running_probe(self, subject: Subject) -> None:
        while running := self._running.get(subject):
            await running.wait()

    async def _run(self, subject: Subject, probe: Probe, *, is_long: bool) -> Finding:
        """Runs a probe and keeps its finding. If it shows nothing new, the earlier one is settled for a time."""
        self._running[subject] = asyncio.Event()
        try:
            found = await probe(is_long)
        finally:
            self._running.pop(subject).set()
        earlier = self._entries.get(subject)
        if earlier and found in ("unclear", earlier.finding):
            self._entries.put(subject, _Entry(earlier.finding, is_settled_until=time.monotonic() + PAUSE_SECONDS))
            return earlier.finding
        self._entries.put(subject, _Entry(found))
        return found

    def _is_paused(self, pause: Hashable) -> bool:
        return time.monotonic() < (self._paused_until.get(pause) or 0)

    def _pause(self, pause: Hashable, seconds: float) -> None:
        self._paused_until.put(pause, time.monotonic() + seconds)
