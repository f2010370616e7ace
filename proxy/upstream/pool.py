"""Takes a request to the first upstream that can serve it: this is the only failover loop.

An attempt ends with                          Then
--------------------------------------------  ----------------------------------------------------
502, 503 or 504 after it has begun            The next is tried, and this one goes last for a while
A full queue                                  The next is tried
Another status, or a full context             The failure is raised
Any failure once `may_fail_over` is False     The failure is raised
"""

import time
from collections import defaultdict
from collections.abc import Awaitable, Callable
from typing import TypeVar

from proxy.config.schema import Config, Upstream
from proxy.failure import Failure
from proxy.observe.log import log
from proxy.observe.metrics import Metrics
from proxy.observe.record import Record, Wait
from proxy.upstream.attempt import Attempt
from proxy.upstream.read_ahead import ReadAhead
from proxy.upstream.slots import Slots

T = TypeVar("T")
FAILOVER_STATUSES = (502, 503, 504)
COOLDOWN_SECONDS = 5  # for which an upstream that failed is tried after the others


class Pool:
    """Each upstream's slots, reading ahead and cooldown, and the attempts that are running.

    Its state goes by URL, so that it outlives a reload.
    """

    def __init__(self, metrics: Metrics) -> None:
        self._metrics = metrics
        self._slots: defaultdict[str, Slots] = defaultdict(Slots)
        self._read_aheads: defaultdict[str, ReadAhead] = defaultdict(ReadAhead)
        self._cooldown_ends: defaultdict[str, float] = defaultdict(float)
        self._attempts: set[Attempt] = set()  # those that are running
        self._config_in_force: Config | None = None  # None at shutdown

    def configure(self, config: Config) -> None:
        """Takes on a config, at the start or at a reload. Upstreams that share a URL get the least of their limits."""
        self.stop_reading_ahead()  # those readings have the old config's rules and keys
        self._config_in_force = config
        sizes: dict[str, int | None] = {}
        for upstream in config.servers.values():
            sizes[upstream.url] = min(filter(None, [upstream.max_concurrent, sizes.get(upstream.url)]), default=None)
        for url, size in sizes.items():
            self._slots[url].resize(size)

    def read_ahead(self, upstream: Upstream) -> ReadAhead:
        return self._read_aheads[upstream.url]

    def stop_reading_ahead(self) -> None:
        """Drops all readings, and takes none from the requests that are running."""
        self._config_in_force = None
        for read_ahead in self._read_aheads.values():
            read_ahead.drop()

    def may_read_ahead(self, config: Config) -> bool:
        """Whether a request that began with this config may leave a reading behind."""
        return config is self._config_in_force

    def queued(self, upstream: Upstream) -> int:
        return self._slots[upstream.url].queued

    async def serve(
        self, config: Config, names: list[str], record: Record, work: Callable[[Attempt], Awaitable[T]]
    ) -> T:
        """Runs `work` at one named upstream after another, and gives the first result. Raises Failure if none comes."""
        if len(names) > 1:
            now = time.monotonic()
            names = sorted(names, key=lambda name: self._cooldown_ends[config.servers[name].url] > now)
        failures: list[Failure] = []
        for name in names:
            url = config.servers[name].url
            is_last = len(failures) == len(names) - 1
            attempt = Attempt(name, config, self._slots[url], self._read_aheads[url], record, is_last=is_last)
            self._attempts.add(attempt)
            began = time.monotonic()
            try:
                return await attempt.run(work)
            except Failure as failure:
                # A full context is the request's fault, whatever status it came with.
                is_upstreams_fault = failure.status in FAILOVER_STATUSES and not failure.is_full_context
                if not (attempt.may_fail_over and is_upstreams_fault):
                    raise
                failures.append(failure.with_traceback(None))
                if attempt.has_begun:
                    self._cooldown_ends[url] = time.monotonic() + COOLDOWN_SECONDS
                if not attempt.is_last:
                    record.waits.append(Wait("failover", name, began, time.monotonic(), failure.cause))
                    self._metrics.failovers.labels(name).inc()
                    log.warning("failover", id=record.id, upstream=name, error=failure.cause)
            finally:
                self._attempts.discard(attempt)
        raise combined(failures)

    def end_all(self, message: str) -> None:
        """Ends every running attempt with a 503 that has this message, and lets none fail over."""
        for attempt in self._attempts:
            attempt.may_fail_over = False
            attempt.interrupt(Failure(503, message))


def combined(failures: list[Failure]) -> Failure:
    """Joins the upstreams' failures into one, under the status of an upstream that did answer, if any did."""
    if len(failures) == 1:
        return failures[0]
    chief = next((failure for failure in reversed(failures) if failure.status != 502), failures[-1])
    message = " | ".join(failure.message for failure in failures)
    cause = " | ".join(failure.cause for failure in failures)
    return Failure(chief.status, message, cause=cause, fields=chief.fields, headers=chief.headers)
