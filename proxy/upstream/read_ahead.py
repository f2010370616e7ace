"""Decides when an upstream reads ahead: only while it has nothing else to do.

Some chat templates, such as Qwen3.5's, drop a tool loop's thoughts at the user's next message, so the server must read
the whole loop again. Reading ahead sends that prompt early, so that it is in the cache when the user's comes.

An upstream has at most one *reading*, which waits or runs. It starts after a second with no request, and ends when the
prompt is read or on an error. Before that, these may come:

    Meanwhile                                   A reading that runs                    Once that request has ended
    ------------------------------------------  -------------------------------------  ---------------------------
    The turn that it has predicted              Goes on, and the request waits for it  It is gone
    A side request: no tools, no answer so far  Hangs up                               It starts again
    A request that is no chat, as to embed      Hangs up                               It starts again
    Any other chat                              Hangs up                               It is dropped
    A request that runs no model, as for lists  Goes on
    A reload, a shutdown, or an outage          Hangs up, and is dropped at once

A request waits because a busy slot would send it to another, which has none of the prompt. For the same reason, after a
hang-up it waits until the server has stopped.
"""

import asyncio
import time
from collections.abc import Callable
from typing import Protocol

from proxy.wire.outline import Outline

QUIET_SECONDS = 1.0
OutlineOfRequest = Callable[[], Outline | None]  # None for what is no chat. It is called only where it matters


class Reading(Protocol):
    """A prompt that an upstream may read ahead. `server/reading.py` has the one that sends it."""

    @property
    def outline(self) -> Outline:
        """Gives the hashes of what is certain to come again."""

    async def run(self) -> None:
        """Has the upstream read. It raises nothing, and hangs up if it is cancelled."""

    async def wait_until_stopped(self) -> None:
        """Returns once the server has noticed a hang-up."""


class ReadAhead:
    """Starts and stops one upstream's reading. Each `Attempt` that runs a model calls `arrive`, `make_way`, `leave`."""

    def __init__(self) -> None:
        self._reading: Reading | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._running: asyncio.Task[None] | None = None
        self._stopping: asyncio.Task[None] | None = None  # after a hang-up
        self._requests = 0  # that are queued or running
        self._quiet_since = float("-inf")

    @property
    def is_at_work(self) -> bool:
        """Whether a request that has arrived must call `make_way`."""
        return bool(self._running or self._stopping)

    def arrive(self, outline_of_request: OutlineOfRequest) -> None:
        """Counts a request in, and hangs up on a running reading unless the request continues it."""
        self._requests += 1
        self._cancel_timer()
        reading = self._reading
        if not (self._running and reading):
            return
        outline = outline_of_request()
        if not (outline and outline.begins_with(reading.outline)):
            self._running.cancel()
            self._stopping = asyncio.create_task(self._await_stop(self._running, reading))
            self._running = None

    async def make_way(self) -> None:
        """Waits for the reading that a request continues, or for the server to stop one that it does not."""
        while task := self._running or self._stopping:
            await asyncio.wait([task])

    def leave(self, outline_of_request: OutlineOfRequest, follow_up: Reading | None) -> None:
        """Counts a request out. Its `follow_up`, if it has one, takes the place of any reading that waits."""
        self._requests -= 1
        self._quiet_since = time.monotonic()
        if self._running:  # the request left while it waited
            return
        if follow_up:
            self._reading = follow_up
        elif self._reading and (outline := outline_of_request()) and not outline.is_side_request:
            self._reading = None
        self._start_when_quiet()

    def drop(self) -> None:
        """Ends and forgets all, at a reload, at shutdown, or when the upstream was seen down."""
        self._cancel_timer()
        for task in filter(None, [self._running, self._stopping]):
            task.cancel()
        self._reading = self._running = self._stopping = None

    def _cancel_timer(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None

    def _start_when_quiet(self) -> None:
        """Sets the timer for the reading that waits, if no request is queued or running."""
        self._cancel_timer()
        if self._reading and not self._requests:
            delay = max(0, self._quiet_since + QUIET_SECONDS - time.monotonic())
            self._timer = asyncio.get_running_loop().call_later(delay, self._start, self._reading)

    def _start(self, reading: Reading) -> None:
        self._timer = None
        self._running = asyncio.create_task(self._run(reading))

    async def _run(self, reading: Reading) -> None:
        try:
            await reading.run()
        finally:
            if self._running is asyncio.current_task():  # so it was neither hung up nor dropped
                self._running = self._reading = None

    async def _await_stop(self, running: asyncio.Task[None], reading: Reading) -> None:
        """Waits until a cancelled reading has hung up, and the server has noticed."""
        try:
            await asyncio.wait([running])
            await reading.wait_until_stopped()
        finally:
            if self._stopping is asyncio.current_task():
                self._stopping = None
