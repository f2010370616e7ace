"""A limit on the requests that an upstream works on at once, with a queue before it."""

import asyncio

from proxy.upstream.turns import Ticket, Turns


class QueueFull(Exception):
    """The request found no place in the queue, or lost its place to another profile's."""


class Slots:
    """One upstream's slots, which each `Attempt` takes and gives back. `turns.py` decides the order.

    Unlike a semaphore's, its size can change at a reload.
    """

    def __init__(self) -> None:
        self._size: int | None = None  # None for no limit
        self._turns = Turns()
        self._outcomes: dict[Ticket, asyncio.Future[bool]] = {}  # of those that wait: whether they have got a slot

    @property
    def queued(self) -> int:
        return len(self._outcomes)

    def resize(self, size: int | None) -> None:
        """Sets the number of slots. Requests that already run go on, even if they are now too many."""
        self._size = size
        self._fill_free_slots()

    def take_if_free(self, ticket: Ticket) -> bool:
        """Takes a slot if one is free now, and tells whether it did."""
        is_free = self._has_room()
        if is_free:
            self._turns.start(ticket)
        return is_free

    async def wait_for_one(self, ticket: Ticket, max_queue: int) -> None:
        """Queues, and returns with a slot taken, or raises QueueFull. In a full queue it may push another out."""
        if self.queued >= max_queue:
            refused = self._turns.choose_to_refuse(ticket)
            if refused is ticket:
                raise QueueFull
            self._end_wait(refused, gets_slot=False)
        outcome = self._outcomes[ticket] = asyncio.get_running_loop().create_future()
        self._turns.add(ticket)
        try:
            has_slot = await asyncio.shield(outcome)
        except asyncio.CancelledError:
            if not outcome.done():
                self._end_wait(ticket, gets_slot=False)
            elif outcome.result():  # the client left just as its turn came
                self.give_back(ticket)
            raise
        if not has_slot:
            raise QueueFull

    def give_back(self, ticket: Ticket) -> None:
        """Frees a slot, and passes it to the request whose turn it is."""
        self._turns.end(ticket)
        self._fill_free_slots()

    def _fill_free_slots(self) -> None:
        while self._outcomes and self._has_room():
            ticket = self._turns.choose_next()
            self._turns.start(ticket)
            self._end_wait(ticket, gets_slot=True)

    def _end_wait(self, ticket: Ticket, *, gets_slot: bool) -> None:
        self._turns.remove(ticket)
        self._outcomes.pop(ticket).set_result(gets_slot)

    def _has_room(self) -> bool:
        return self._size is None or self._turns.running < self._size
