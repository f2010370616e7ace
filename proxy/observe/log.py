"""The log, on standard error: readable on a terminal, JSON otherwise. It never gets prompts, replies or keys."""

import json
import logging
import sys
import time
import traceback
from functools import lru_cache
from typing import Any

import structlog

from proxy.jsonio import dumps
from proxy.observe.log_writer import LogWriter


def _json(logger: object, level: str, event: Any) -> str:
    """Only ASCII, which is valid in whatever encoding the reader expects."""
    line = dumps(event)
    return line.decode() if line.isascii() else json.dumps(event, separators=(",", ":"))


def _add_timestamp(logger: object, level: str, event: dict[str, object]) -> dict[str, object]:
    """structlog's ISO format, without making a datetime for each line."""
    second, nanoseconds = divmod(time.time_ns(), 10**9)
    event["timestamp"] = f"{_spelled_second(second)}.{nanoseconds // 1000:06}Z"
    return event


@lru_cache(maxsize=1)
def _spelled_second(second: int) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(second))


def _without_blanks(logger: object, level: str, event: dict[str, object]) -> dict[str, object]:
    return {key: value for key, value in event.items() if value is not None}


def _processors() -> list[Any]:
    terminal = bool(sys.stderr and sys.stderr.isatty())
    # repr_native_str: a control character from a client must not reach the terminal.
    readable = structlog.dev.ConsoleRenderer(colors=sys.platform != "win32", repr_native_str=True, sort_keys=False)
    return [
        structlog.processors.add_log_level,
        structlog.processors.TimeStamper("%H:%M:%S", utc=False) if terminal else _add_timestamp,
        *([_without_blanks, readable] if terminal else [_json]),
    ]


def _logger(destination: object) -> Any:
    return structlog.wrap_logger(destination, _processors(), structlog.make_filtering_bound_logger(logging.INFO)).bind()


def _dropped_note(count: int) -> str:
    return str(_logger(structlog.ReturnLogger()).warning("log lines were dropped, since nobody read them", count=count))


writer = LogWriter(getattr(sys.stderr, "encoding", "utf-8"), _dropped_note)
log = _logger(writer)


def type_and_place(error: BaseException) -> str:
    """An exception's text is left out, since it may quote a request."""
    frames = traceback.extract_tb(error.__traceback__)[-3:]
    return " < ".join([type(error).__name__, *(f"{frame.name}:{frame.lineno}" for frame in reversed(frames))])


class LibraryHandler(logging.Handler):
    """For aiohttp's and asyncio's own records, whose details may quote a request."""

    def emit(self, record: logging.LogRecord) -> None:
        error = record.exc_info[1] if record.exc_info else None
        log.warning(str(record.msg).partition("\n")[0], logger=record.name, error=error and type_and_place(error))
