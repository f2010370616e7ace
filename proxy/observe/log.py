"""The log, on standard error: readable on a terminal, JSON otherwise. It never gets prompts, replies or keys."""

import atexit
import json
import logging
import os
import queue
import sys
import threading
import time
import traceback
from collections.abc import Callable
from datetime import UTC, datetime
from pathlib import Path

from proxy.jsonio import Json, dumps

Entry = tuple[float, str, str, Json]  # the time, the level, the event and its fields
LEVELS = ("debug", "info", "warning", "error")
_DROPPED = "log lines were dropped, since nobody read them"
_MOST_WAITING_LINES = 2000
_PAUSE_SECONDS = 0.1  # after a write, so that a busy proxy seldom wakes the thread
_EXIT_SECONDS = 2
_STANDARD_ERROR = 2  # not sys.stderr, whose lock a blocked thread would still hold when Python exits


class LogQueue:
    """Renders and writes log lines from a thread, so that a reader who has stopped cannot stop the proxy.

    All code logs through the one instance, `log`. While too many lines wait, new ones are dropped and counted.
    """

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
        """Sends the log to a file, for a command that runs a proxy and needs the terminal for something else."""
        self._descriptor = os.open(file, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
        self._render = render

    def info(self, event: str, **fields: object) -> None:
        self.put("info", event, fields)

    def warning(self, event: str, **fields: object) -> None:
        self.put("warning", event, fields)

    def error(self, event: str, **fields: object) -> None:
        self.put("error", event, fields)

    def put(self, level: str, event: str, fields: Json) -> None:
        """Queues a line without ever blocking. The first one starts the thread."""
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
        """Runs in the thread: writes all lines that wait at once, pauses, and begins again."""
        noted = 0  # dropped lines that the log has told of
        is_closed = False
        encoding = getattr(sys.stderr, "encoding", "utf-8")
        while not is_closed:
            entries = [self._entries.get()] + [self._entries.get() for _ in range(self._entries.qsize())]
            is_closed = None in entries
            dropped = self.dropped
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
        """Gives the thread a moment to write the last lines when Python exits."""
        self._entries.put(None)
        thread.join(_EXIT_SECONDS)


def as_json(entry: Entry) -> str:
    """Renders an entry as one line of JSON, all in ASCII, which is valid in whatever encoding the reader expects."""
    seconds, level, event, fields = entry
    timestamp = datetime.fromtimestamp(seconds, UTC).isoformat(timespec="microseconds").replace("+00:00", "Z")
    line = fields | {"event": event, "level": level, "timestamp": timestamp}
    encoded = dumps(line)
    return encoded.decode() if encoded.isascii() else json.dumps(line, separators=(",", ":"))


def _for_a_terminal() -> Callable[[Entry], str]:
    """Makes the renderer for a person: local time, and no field whose value is None."""
    from structlog.dev import ConsoleRenderer  # imported here, since it takes megabytes

    # repr_native_str: a control character from a client must not reach the terminal.
    renderer = ConsoleRenderer(colors=sys.platform != "win32", repr_native_str=True, sort_keys=False)

    def render(entry: Entry) -> str:
        seconds, level, event, fields = entry
        line: Json = {key: value for key, value in fields.items() if value is not None}
        line |= {"event": event, "level": level, "timestamp": time.strftime("%H:%M:%S", time.localtime(seconds))}
        return renderer(None, level, line)

    return render


log = LogQueue(_for_a_terminal() if sys.stderr and sys.stderr.isatty() else as_json)


def type_and_place(error: BaseException) -> str:
    """Names an exception's type and its last three frames. Its text is left out, since it may quote a request."""
    frames = traceback.extract_tb(error.__traceback__)[-3:]
    return " < ".join([type(error).__name__, *(f"{frame.name}:{frame.lineno}" for frame in reversed(frames))])


class LibraryHandler(logging.Handler):
    """Takes aiohttp's and asyncio's own records into the log, less their details, which may quote a request."""

    def emit(self, record: logging.LogRecord) -> None:
        error = record.exc_info[1] if record.exc_info else None
        log.warning(str(record.msg).partition("\n")[0], logger=record.name, error=error and type_and_place(error))
