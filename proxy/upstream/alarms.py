"""Time limits that nearly every request sets, and nearly none reaches.

They share one of the event loop's timers, since making and cancelling one is slow.
"""

import asyncio
import math
from collections.abc import Callable

Alarm = Callable[[], object]
_LEAST_PAUSE_SECONDS = 0.02  # between two looks through all alarms, and so the most by which one is late


class Alarms:
    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self.now = self._loop.time
        self._due: dict[Alarm, float] = {}
        self._timer: asyncio.TimerHandle | None = None
        self._timer_due = math.inf

    def set(self, alarm: Alarm, seconds: float) -> None:
        """`alarm` is called once after that time, unless it is cleared or set again before then."""
        due = self._due[alarm] = self.now() + seconds
        if due < self._timer_due:
            self._set_timer(due)

    def clear(self, alarm: Alarm) -> None:
        self._due.pop(alarm, None)

    def _set_timer(self, due: float) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer, self._timer_due = self._loop.call_at(due, self._ring_those_due), due

    def _ring_those_due(self) -> None:
        now, self._timer_due = self.now(), math.inf
        if self._due:  # first, so that an alarm that raises does not silence the others
            self._set_timer(max(min(self._due.values()), now + _LEAST_PAUSE_SECONDS))
        for alarm in list(self._due):
            if self._due.get(alarm, math.inf) <= now:  # one that rang before it may have cleared it
                del self._due[alarm]
                alarm()
