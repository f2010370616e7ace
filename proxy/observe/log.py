"""The log, on standard error: readable on a terminal, JSON otherwise. It never gets prompts, replies or keys."""

import json
import logging
import sys
import time
import traceback
from collections.abc import Callable
from datetime import UTC, datetime

from proxy.jsonio import Json, dumps
from proxy.observe.log_queue import Entry, LogQueue


def as_json(entry: Entry) -> str:
    """Only ASCII, which is valid in whatever encoding the reader expects."""
    seconds, level, event, fields = entry
    line = fields | {"event": event, "level": level, "timestamp": _iso_time(seconds)}
    encoded = dumps(line)
    return encoded.decode() if encoded.isascii() else json.dumps(line, separators=(",", ":"))


def _iso_time(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).isoformat(timespec="microseconds").replace("+00:00", "Z")


def _for_a_terminal() -> Callable[[Entry], str]:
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
    """An exception's text is left out, since it may quote a request."""
    frames = traceback.extract_tb(error.__traceback__)[-3:]
    return " < ".join([type(error).__name__, *(f"{frame.name}:{frame.lineno}" for frame in reversed(frames))])


class LibraryHandler(logging.Handler):
    """For aiohttp's and asyncio's own records, whose details may quote a request."""

    def emit(self, record: logging.LogRecord) -> None:
        error = record.exc_info[1] if record.exc_info else None
        log.warning(str(record.msg).partition("\n")[0], logger=record.name, error=error and type_and_place(error))
