"""One attempt at one upstream: its slot, its time limit, and whether another upstream may be tried after it."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Iterator
from typing import TypeVar

from proxy.config.schema import Config
from proxy.failure import Failure
from proxy.observe.record import Record
from proxy.upstream.read_ahead import OutlineOfRequest, ReadAhead, Reading
from proxy.upstream.slots import QueueFull, Slots
from proxy.upstream.turns import Ticket

T = TypeVar("T")


class Attempt:
    """One request's stay at one upstream. `Pool.serve` makes it, and runs the server's work inside it.

    The work calls `begin` before it asks the upstream, and sets `last_activity` whenever data moves. A single timer
    looks at that, and interrupts the work after `timeouts.idle` of silence. However the work ends, `run` gives the slot
    back.
    """

    def __init__(
        self, name: str, config: Config, slots: Slots, read_ahead: ReadAhead, record: Record, *, is_last: bool
    ) -> None:
        self.name = name
        self.upstream = config.servers[name]
        self.is_last = is_last  # no other upstream is left
        self.may_fail_over = True  # whoever does what cannot be repeated sets it to False
        self.has_begun = False
        self.now = asyncio.get_running_loop().time
        self.last_activity = 0.0  # by `now`; whoever moves data sets it
        self.follow_up: Reading | None = None  # what the upstream may read ahead after this attempt
        self.after_queue: Callable[[], Awaitable[None]] | None = None  # a check that is due again after a wait
        self._read_ahead = read_ahead
        self._outline: OutlineOfRequest | None = None  # None unless it has come to run a model
        self._idle_seconds = config.timeouts.idle
        self._slots = slots
        self._record = record
        self._ticket: Ticket | None = None  # set while it has a slot
        self._is_paused = False
        self._idle_timer: asyncio.TimerHandle | None = None  # one for the attempt, not one for each token
        self._scope = asyncio.timeout(None)
        self._failure: Failure | None = None

    @property
    def has_slot(self) -> bool:
        """Whether it has come as far as running a model."""
        return self._ticket is not None

    async def run(self, work: Callable[["Attempt"], Awaitable[T]]) -> T:
        """Runs the work, and then frees all that the attempt holds. Raises the failure of an `interrupt`."""
        try:
            async with self._scope:
                return await work(self)
        except TimeoutError:
            if self._failure:
                raise self._failure from None
            raise
        finally:
            self.lift_idle_limit()
            if self._ticket:
                self._slots.give_back(self._ticket)
            if self._outline:
                self._read_ahead.leave(self._outline, self.follow_up)
                self._outline = self.follow_up = None

    async def begin(self, *, takes_slot: bool, outline: OutlineOfRequest = lambda: None) -> None:
        """Waits for a slot if `takes_slot`, and then starts the limit on silence.

        Call it before asking the upstream. A later call takes no second slot. It raises Failure if the queue is full.
        """
        self._record.upstream = self.name
        if takes_slot and not self._ticket:
            self._outline = outline
            self._read_ahead.arrive(outline)
            if self._read_ahead.is_at_work:
                with self._record.waiting("read_ahead", self.name):
                    await self._read_ahead.make_way()
            ticket = Ticket(self._record.profiles.top, self._record.served_model or self._record.model)
            if self._slots.take_if_free(ticket):
                self._ticket = ticket
            else:
                await self._queue(ticket)
        self.last_activity = self.now()
        if not self.has_begun:
            self.has_begun = True
            self._check_idle()

    def interrupt(self, failure: Failure) -> None:
        """Cancels the work, so that `run` raises this failure. Only the first call counts."""
        if not self._failure:
            self._failure = failure
            self._scope.reschedule(self.now())

    def lift_idle_limit(self) -> None:
        """Ends the limit on silence for the rest of this attempt."""
        if self._idle_timer:
            self._idle_timer.cancel()

    @contextlib.contextmanager
    def pausing_idle_limit(self) -> Iterator[None]:
        """Stops counting silence during a wait that is not the upstream's, such as one for the client.

        Such a wait needs a limit of its own.
        """
        self._is_paused = True
        try:
            yield
        finally:
            self._is_paused = False
            self.last_activity = self.now()

    async def _queue(self, ticket: Ticket) -> None:
        """Waits in the queue until it has a slot. Raises a 503 if there is no place for it."""
        try:
            with self._record.waiting("queue", self.name):
                await self._slots.wait_for_one(ticket, self.upstream.max_queue)
        except QueueFull:
            message = f"The upstream `{self.name}` is busy, and its queue of {self.upstream.max_queue} is full"
            raise Failure(503, f"{message}. Try again shortly", headers=[("Retry-After", "5")]) from None
        self._ticket = ticket
        if self.after_queue:
            await self.after_queue()

    def _check_idle(self) -> None:
        """Interrupts the attempt if the upstream was silent for too long, or else sets the timer for when it may be."""
        seconds = self._idle_seconds
        left = seconds if self._is_paused else self.last_activity + seconds - self.now()
        if left > 0:
            self._idle_timer = asyncio.get_running_loop().call_later(left, self._check_idle)
        else:
            message = f"The upstream at {self.upstream.url} was silent for {seconds:g} s (timeouts.idle)"
            self.interrupt(Failure(504, message))
