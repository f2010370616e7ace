"""One request's way through its upstreams: whether it may still fail over, and when it has waited too long."""

import asyncio
import contextlib
from collections.abc import Iterator

from proxy.failure import Failure
from proxy.upstream.alarms import Alarms


class Trip:
    """As a context manager it encloses one attempt, which `abort` or the idle limit ends with a Failure.

    One alarm serves the whole attempt, where a read timeout would set one for every token.
    """

    def __init__(self, alarms: Alarms) -> None:
        self._alarms = alarms
        self._task: asyncio.Task[object] | None = None  # during an attempt
        self._idle_seconds, self._upstream_url = 0.0, ""
        self._failure: Failure | None = None
        self._may_fail_over = True
        self._waits_for_client = False
        self.last_activity = 0.0  # the loop's time; whoever moves data sets it

    @property
    def may_fail_over(self) -> bool:
        return self._may_fail_over

    def commit(self) -> None:
        """Something has happened that cannot be repeated, so no other upstream may be tried."""
        self._may_fail_over = False

    def abort(self, failure: Failure) -> None:
        self.commit()
        self._interrupt(failure)

    def limit_idle_time(self, seconds: float, upstream_url: str) -> None:
        self._idle_seconds, self._upstream_url, self.last_activity = seconds, upstream_url, self._alarms.now()
        self._alarms.set(self._check_idle, seconds)

    def lift_idle_limit(self) -> None:
        self._alarms.clear(self._check_idle)

    @contextlib.contextmanager
    def waiting_for_client(self) -> Iterator[None]:
        """Such time does not count as the upstream's silence. Whoever waits sets a limit that names the client."""
        self._waits_for_client = True
        try:
            yield
        finally:
            self._waits_for_client, self.last_activity = False, self._alarms.now()

    def __enter__(self) -> None:
        self._task = asyncio.current_task()

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        task, failure, self._task, self._failure = self._task, self._failure, None, None
        self.lift_idle_limit()
        # If a cancellation is left over, the client has left too, and that one stands.
        if task and failure and not task.uncancel() and kind is asyncio.CancelledError:
            raise failure from None

    def _interrupt(self, failure: Failure) -> None:
        if self._task and not self._failure:
            self._failure = failure
            self._task.cancel()

    def _check_idle(self) -> None:
        seconds = self._idle_seconds
        left = seconds if self._waits_for_client else self.last_activity + seconds - self._alarms.now()
        if left > 0:
            self._alarms.set(self._check_idle, left)
        else:
            message = f"The upstream at {self._upstream_url} was silent for {seconds:g} s (timeouts.idle)"
            self._interrupt(Failure(504, message))
