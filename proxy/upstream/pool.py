"""Takes a request to the first upstream that can serve it: slots, queues, failover and rests."""

import time
from collections import defaultdict
from collections.abc import Awaitable, Callable
from typing import TypeVar

from proxy.config.schema import Config, Upstream
from proxy.failure import Failure
from proxy.observe.log import log
from proxy.observe.metrics import Metrics
from proxy.observe.record import Record
from proxy.upstream.slots import Slots
from proxy.upstream.trip import Trip

T = TypeVar("T")
FAILOVER_STATUSES = (502, 503, 504)
REST_SECONDS = 5  # for which an upstream that failed is tried after the others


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
        self,
        trip: Trip,
        record: Record,
        config: Config,
        names: list[str],
        attempt: Callable[[Upstream, bool], Awaitable[T]],
        *,
        takes_slot: bool,
    ) -> T:
        """`attempt` is told whether its upstream is the last one left."""
        if len(names) > 1:
            names = self._resting_ones_last(config, names)
        failures: list[Failure] = []
        for name in names:
            upstream, is_last, was_asked = config.servers[name], len(failures) == len(names) - 1, False
            record.upstream, slots = name, self._slots[upstream.url]
            try:
                with trip:
                    if takes_slot and not (slots.take_if_free() or await _queue(slots, upstream, record)):
                        raise _queue_is_full(name, upstream)
                    was_asked = True
                    trip.limit_idle_time(config.timeouts.idle, upstream.url)
                    return await attempt(upstream, is_last)
            except Failure as failure:
                if not (trip.may_fail_over and calls_for_failover(failure)):
                    raise
                failures.append(failure.with_traceback(None))
                if was_asked:
                    self._rests_until[upstream.url] = time.monotonic() + REST_SECONDS
                if not is_last:
                    self.report_failover(record, failure)
            finally:
                if takes_slot and was_asked:
                    slots.give_back()
        raise combined(failures)

    def report_failover(self, record: Record, failure: Failure) -> None:
        self._metrics.failovers.labels(record.upstream).inc()
        log.warning("failover", id=record.id, upstream=record.upstream, error=failure.cause)

    def _resting_ones_last(self, config: Config, names: list[str]) -> list[str]:
        now = time.monotonic()
        return sorted(names, key=lambda name: self._rests_until[config.servers[name].url] > now)


def calls_for_failover(failure: Failure) -> bool:
    """A full context is the request's fault, whatever status it came with."""
    return failure.status in FAILOVER_STATUSES and not failure.is_full_context


async def _queue(slots: Slots, upstream: Upstream, record: Record) -> bool:
    record.queued_since = time.monotonic()
    try:
        return await slots.take(upstream.max_queue)
    finally:
        record.leave_queue()


def _queue_is_full(name: str, upstream: Upstream) -> Failure:
    message = f"The upstream `{name}` is busy, and its queue of {upstream.max_queue} is full. Try again shortly"
    return Failure(503, message, headers=[("Retry-After", "5")])


def combined(failures: list[Failure]) -> Failure:
    """Every upstream's message, under the status of one that did answer, if any did."""
    if len(failures) == 1:
        return failures[0]
    chief = next((failure for failure in reversed(failures) if failure.status != 502), failures[-1])
    message, cause = (" | ".join(texts) for texts in zip(*((f.message, f.cause) for f in failures), strict=True))
    return Failure(chief.status, message, cause=cause, fields=chief.fields, headers=chief.headers)
