"""Takes a request to the first upstream that can serve it: slots, queues, failover and rests."""

import asyncio
import time
from collections import defaultdict, deque
from collections.abc import Awaitable, Callable
from typing import TypeVar

from proxy.config.schema import Config, Upstream
from proxy.failure import Failure
from proxy.server.log import log
from proxy.server.metrics import Metrics
from proxy.server.visit import Visit

T = TypeVar("T")
FAILOVER_STATUSES = (502, 503, 504)
REST_SECONDS = 5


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

    async def take(self, max_queue: int) -> bool:
        """False if the queue is full."""
        if self._has_room():
            self._taken += 1
            return True
        if len(self.queue) >= max_queue:
            return False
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
        return True

    def give_back(self) -> None:
        self._taken -= 1
        self.resize(self._size)

    def _has_room(self) -> bool:
        return self._size is None or self._taken < self._size


class Pool:
    """Its state goes by URL, so that it outlives a reload."""

    def __init__(self, metrics: Metrics) -> None:
        self._metrics = metrics
        self._slots: defaultdict[str, Slots] = defaultdict(Slots)
        self._rests_until: defaultdict[str, float] = defaultdict(float)

    def configure(self, config: Config) -> None:
        sizes: dict[str, int | None] = {}
        for upstream in config.servers.values():
            sizes[upstream.url] = min(filter(None, [upstream.max_concurrent, sizes.get(upstream.url)]), default=None)
        for url, size in sizes.items():
            self._slots[url].resize(size)

    def queued(self, upstream: Upstream) -> int:
        return len(self._slots[upstream.url].queue)

    async def serve(
        self, visit: Visit, names: list[str], attempt: Callable[[Upstream, bool], Awaitable[T]], *, slot: bool
    ) -> T:
        """`attempt` is told whether its upstream is the last. One that is resting is tried after the others."""
        servers, now = visit.config.servers, time.monotonic()
        names = sorted(names, key=lambda name: self._rests_until[servers[name].url] > now)
        failures = []
        for position, name in enumerate(names, 1):
            visit.record.upstream = name
            last = position == len(names)
            try:
                async with visit.watchdog:
                    return await self._attempt(visit, name, attempt, last, slot)
            except Failure as failure:
                if visit.committed or failure.status not in FAILOVER_STATUSES:
                    raise
                failures.append(failure.with_traceback(None))
                if not last:
                    self._metrics.failovers.labels(name).inc()
                    log.warning("failover", id=visit.record.id, upstream=name, error=failure.cause)
        raise combined(failures)

    async def _attempt(
        self, visit: Visit, name: str, attempt: Callable[[Upstream, bool], Awaitable[T]], last: bool, slot: bool
    ) -> T:
        upstream, idle = visit.config.servers[name], visit.config.timeouts.idle
        slots = self._slots[upstream.url]
        if slot and not await slots.take(upstream.max_queue):
            message = f"The upstream `{name}` is busy, and its queue of {upstream.max_queue} is full. Try again shortly"
            raise Failure(503, message, headers=[("Retry-After", "5")])
        visit.watchdog.arm(idle, f"The upstream at {upstream.url} was silent for {idle:g} s (timeouts.idle)")
        try:
            return await attempt(upstream, last)
        except (Failure, asyncio.CancelledError) as error:
            failure = error if isinstance(error, Failure) else visit.watchdog.failure
            if failure and failure.status in FAILOVER_STATUSES and not visit.committed:
                self._rests_until[upstream.url] = time.monotonic() + REST_SECONDS
            raise
        finally:
            if slot:
                slots.give_back()


def combined(failures: list[Failure]) -> Failure:
    """Every upstream's message, under the status of one that did answer, if any did."""
    if len(failures) == 1:
        return failures[0]
    chief = next((failure for failure in reversed(failures) if failure.status != 502), failures[-1])
    message, cause = (" | ".join(texts) for texts in zip(*((f.message, f.cause) for f in failures), strict=True))
    return Failure(chief.status, message, cause=cause, fields=chief.fields, headers=chief.headers)
