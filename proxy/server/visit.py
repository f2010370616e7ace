"""One client request: where it is going, and what became of it."""

import random
import re
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import lru_cache
from urllib.parse import unquote

from aiohttp import web

from proxy.config.schema import Config
from proxy.plan import Planner
from proxy.server.watchdog import Watchdog
from proxy.text.pieces import Piece
from proxy.wire.tally import Tally

_PROFILE_PREFIX = re.compile(r"/+p/+([^/?]+)")


@lru_cache(maxsize=64)
def split_target(target: str) -> tuple[str | None, str, str]:
    """The profile that the URL names; the path and query to relay, as spelled; the path in its one plain spelling."""
    profile = None
    if prefix := _PROFILE_PREFIX.match(target):
        profile, target = unquote(prefix[1]), target[prefix.end() :]
    parts: list[str] = []
    for part in unquote(target.partition("?")[0]).split("/"):
        if part == "..":
            del parts[-1:]
        elif part not in ("", "."):
            parts.append(part)
    return profile, "/" + target.lstrip("/"), "/" + "/".join(parts)


@dataclass(eq=False, slots=True)
class Record:
    """What the log, the metrics and the inspector are told. It holds no prompt."""

    method: str
    path: str
    id: str = field(default_factory=lambda: random.randbytes(6).hex())
    began: float = field(default_factory=time.monotonic)
    api: str = "refused"  # until it is admitted
    model: str = ""
    profile: str | None = None
    route: int | None = None
    upstream: str | None = None
    status: int | None = None
    error: str | None = None
    first_token: float | None = None  # seconds after `began`, like the next two
    first_answer: float | None = None
    duration: float | None = None
    tally: Tally = field(default_factory=Tally)
    waiting: Callable[[], list[Piece]] = list  # the text that a filter holds right now

    def elapsed(self) -> float:
        return time.monotonic() - self.began

    def note_progress(self) -> None:
        if self.first_token is None and self.tally.received:
            self.first_token = self.elapsed()
        if self.tally.characters["answer"] or self.tally.calls:
            self.first_answer = self.elapsed()

    def summary(self) -> dict[str, object]:
        def milliseconds(seconds: float | None) -> float | None:
            return None if seconds is None else round(seconds * 1000, 1)

        return {
            "id": self.id,
            "method": self.method,
            "path": self.path[:200],
            "model": self.model[:200] or None,
            "profile": self.profile,
            "route": self.route,
            "upstream": self.upstream,
            "status": self.status,
            "ttft_ms": milliseconds(self.first_token),
            "first_answer_ms": milliseconds(self.first_answer),
            "duration_ms": milliseconds(self.duration),
            "start_matched": self.tally.start_matched,
            "finish": self.tally.finish,
            "error": self.error,
        }


class Visit:
    """It keeps the config that it began with, whatever is loaded meanwhile."""

    def __init__(self, request: web.Request, planner: Planner) -> None:
        self.request = request
        self.planner = planner
        self.config: Config = planner.config
        target = request.raw_path if request.raw_path.startswith("/") else request.rel_url.raw_path_qs
        self.named_profile, self.target, self.path = split_target(target)
        self.record = Record(request.method, self.path)
        self.watchdog = Watchdog()
        self.committed = False  # the reply has started, so no other upstream may be tried
        self.own_key_headers: list[str] = []  # those that hold one of the proxy's keys
        self.trusted = True  # it is not some other site's page, acting without a key

    def hang_up(self) -> None:
        """Drop the connection, so that the client cannot take what it got for all of it."""
        transport = self.request.transport
        if transport and transport.get_write_buffer_size():
            transport.abort()  # closing would wait for a client that does not read
        elif transport:
            transport.close()
