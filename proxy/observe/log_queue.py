"""Renders and writes log lines from a thread, so that a reader who has stopped cannot stop the proxy."""

import atexit
import os
import queue
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path

from proxy.jsonio import Json

Entry = tuple[float, str, str, Json]  # the time, the level, the event and its fields
LEVELS = ("debug", "info", "warning", "error")
_DROPPED = "log lines were dropped, since nobody read them"
_MOST_WAITING_LINES = 2000
_PAUSE_SECONDS = 0.1  # after a write, so that a busy proxy seldom wakes the thread
_EXIT_SECONDS = 2
_STANDARD_ERROR = 2  # not sys.stderr, whose lock a blocked thread would still hold when Python exits


class LogQueue:
    def __init__(self, render: Callable[[Entry], str]) -> None:
        self._render = render
        self._entries: queue.SimpleQueue[Entry | None] = queue.SimpleQueue()  # None ends the thread
        self._thread: threading.Thread | None = None
        self._descriptor = _STANDARD_ERROR
        self._levels: tuple[str, ...] = LEVELS
        self.dropped = 0

    def set_level(self, least: str) -> None:
        self._levels = LEVELS[LEVELS.index(least) :]

    def redirect(self, file: Path, render: Callable[[Entry], str]) -> None:
        """For a command that runs a proxy, and needs the terminal for something else."""
        self._descriptor, self._render = os.open(file, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600), render

    def info(self, event: str, **fields: object) -> None:
        self.put("info", event, fields)

    def warning(self, event: str, **fields: object) -> None:
        self.put("warning", event, fields)

    def error(self, event: str, **fields: object) -> None:
        self.put("error", event, fields)

    def put(self, level: str, event: str, fields: Json) -> None:
        if level not in self._levels:
            return
        if self._thread is None:
            self._thread = threading.Thread(target=self._write_entries, daemon=True)
            self._thread.start()
            atexit.register(self._close, self._thread)
        if self._entries.qsize() < _MOST_WAITING_LINES:
            self._entries.put((time.time(), level, event, fields))
        else:
            self.dropped += 1

    def _write_entries(self) -> None:
        noted, is_closed, encoding = 0, False, getattr(sys.stderr, "encoding", "utf-8")
        while not is_closed:
            entries = [self._entries.get()] + [self._entries.get() for _ in range(self._entries.qsize())]
            is_closed, dropped = None in entries, self.dropped
            if dropped > noted:
                entries.append((time.time(), "warning", _DROPPED, {"count": dropped - noted}))
                noted = dropped
            text = "".join([f"{self._render(entry)}\n" for entry in entries if entry])
            self._write(text.encode(encoding, "backslashreplace"))
            time.sleep(_PAUSE_SECONDS)

    def _write(self, data: bytes) -> None:
        while data:
            try:
                data = data[os.write(self._descriptor, data) :]
            except BlockingIOError:
                time.sleep(0.1)
            except OSError:
                return  # a closed log must not fail requests

    def _close(self, thread: threading.Thread) -> None:
        self._entries.put(None)
        thread.join(_EXIT_SECONDS)
