"""Ends a block of code with a Failure: when told to, or when nothing has moved for too long."""

import asyncio
from types import TracebackType

from proxy.failure import Failure


class Watchdog:
    """It keeps one timer for the whole block, where a read timeout would set one for every token."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._deadline: asyncio.Timeout | None = None
        self._timer: asyncio.TimerHandle | None = None
        self.failure: Failure | None = None
        self.moved = 0.0  # the loop's time when something last did

    async def __aenter__(self) -> None:
        self._deadline = asyncio.timeout(None)
        await self._deadline.__aenter__()

    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        deadline, failure, self._deadline, self.failure = self._deadline, self.failure, None, None
        self.disarm()
        try:
            if deadline:
                await deadline.__aexit__(kind, error, trace)
        except TimeoutError as expired:
            raise failure or expired from None

    def arm(self, seconds: float, message: str) -> None:
        self.moved = self._loop.time()
        self._look(seconds, message)

    def disarm(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None

    def interrupt(self, failure: Failure) -> None:
        if self._deadline and not self.failure:
            self.failure = failure
            self._deadline.reschedule(0)

    def _look(self, seconds: float, message: str) -> None:
        left = self.moved + seconds - self._loop.time()
        if left > 0.002:
            self._timer = self._loop.call_later(left, self._look, seconds, message)
        else:
            self.interrupt(Failure(504, message))
