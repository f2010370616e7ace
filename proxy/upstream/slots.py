"""A limit on the requests that an upstream works on at once, with a queue before it."""

import asyncio
from collections import deque


class Slots:
    """First come, first served. Unlike a semaphore's, its size can change at a reload."""

    def __init__(self) -> None:
        self._size: int | None = None
        self._taken = 0
        self.queue: deque[asyncio.Future[None]] = deque()

    def resize(self, size: int | None) -> None:
        self._size = size
        while self.queue and self._has_room():
            turn = self.queue.popleft()
            if not turn.cancelled():
                self._taken += 1
                turn.set_result(None)

    def take_if_free(self) -> bool:
        is_free = self._has_room()
        self._taken += is_free
        return is_free

    async def wait_for_one(self) -> None:
        turn = asyncio.get_running_loop().create_future()
        self.queue.append(turn)
        try:
            await turn
        except asyncio.CancelledError:
            if not turn.cancelled():
                self.give_back()  # the client left just as its turn came
            elif turn in self.queue:
                self.queue.remove(turn)
            raise

    def give_back(self) -> None:
        self._taken -= 1
        self.resize(self._size)

    def _has_room(self) -> bool:
        return self._size is None or self._taken < self._size
