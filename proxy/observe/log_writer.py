"""Writes log lines from a thread, so that a reader who has stopped cannot stop the proxy."""

import atexit
import os
import queue
import threading
import time
from collections.abc import Callable

_MOST_WAITING_LINES = 2000
_PAUSE_SECONDS_PER_LINE, _LONGEST_PAUSE = 0.004, 0.05  # after a write, so that a busy proxy seldom wakes the thread
_EXIT_SECONDS = 2
_STANDARD_ERROR = 2  # not sys.stderr, whose lock a blocked thread would still hold when Python exits


class LogWriter:
    """`dropped_note` gives the line that says how many were lost."""

    def __init__(self, encoding: str, dropped_note: Callable[[int], str]) -> None:
        self._encoding = encoding
        self._dropped_note = dropped_note
        self._lines: queue.SimpleQueue[str | None] = queue.SimpleQueue()  # None ends the thread
        self._thread = threading.Thread(target=self._write_lines, daemon=True)
        self.dropped = 0

    def msg(self, line: str) -> None:
        if self._thread.ident is None:
            self._thread.start()
            atexit.register(self._close)
        if self._lines.qsize() < _MOST_WAITING_LINES:
            self._lines.put(line)
        else:
            self.dropped += 1

    info = warning = error = msg  # structlog calls the level's method

    def _write_lines(self) -> None:
        noted, is_closed = 0, False
        while not is_closed:
            lines = [self._lines.get()] + [self._lines.get() for _ in range(self._lines.qsize())]
            is_closed, dropped = None in lines, self.dropped
            if dropped > noted:
                lines.append(self._dropped_note(dropped - noted))
                noted = dropped
            self._write("".join([f"{line}\n" for line in lines if line]).encode(self._encoding, "backslashreplace"))
            time.sleep(min(len(lines) * _PAUSE_SECONDS_PER_LINE, _LONGEST_PAUSE))

    def _write(self, data: bytes) -> None:
        while data:
            try:
                data = data[os.write(_STANDARD_ERROR, data) :]
            except BlockingIOError:
                time.sleep(0.1)
            except OSError:
                return  # a closed log must not fail requests

    def _close(self) -> None:
        self._lines.put(None)
        self._thread.join(_EXIT_SECONDS)
