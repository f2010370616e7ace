"""What the log, the metrics and the inspector are told about one request."""

import random
import time
from collections.abc import Callable

from msgspec import Struct, field

from proxy.failure import Failure
from proxy.reply.stats import Stats
from proxy.text.pieces import Piece

CLIENT_LEFT = 499  # as a status; nginx's number for it


class Record(Struct, eq=False):
    """It holds no prompt."""

    method: str
    path: str
    session: str | None = None  # the client's id for its conversation
    id: str = field(default_factory=lambda: random.randbytes(6).hex())
    began: float = field(default_factory=time.monotonic)
    api: str = "refused"  # until it is admitted
    client_api: str = ""  # the name of its folder in apis/
    model: str = ""
    profile: str | None = None
    route: int | None = None
    upstream: str | None = None
    status: int | None = None
    error: str | None = None
    is_queued: bool = False  # it waits for a slot
    queued: float | None = None  # the seconds that it has waited for one
    first_token: float | None = None  # seconds after `began`, like the next two
    first_answer: float | None = None
    duration: float | None = None
    stats: Stats = field(default_factory=Stats)
    held_text: Callable[[], list[Piece]] = list  # what a filter holds right now

    def elapsed(self) -> float:
        return time.monotonic() - self.began

    def note_failure(self, failure: Failure) -> None:
        """The one that the client gets."""
        self.error = failure.cause
        self.stats.note_client_error(failure.message)

    def note_progress(self) -> None:
        if self.first_token is None and self.stats.has_token:
            self.first_token = self.elapsed()
        if self.first_answer is None and self.stats.has_answer:
            self.first_answer = self.elapsed()

    def summary(self) -> dict[str, object]:
        return {
            "id": self.id,
            "method": self.method,
            "path": self.path[:200],
            "api": self.api,
            "model": self.model[:200] or None,
            "session": self.session,
            "profile": self.profile,
            "route": self.route,
            "upstream": self.upstream,
            "status": self.status,
            "queued_ms": _milliseconds(self.queued),
            "ttft_ms": _milliseconds(self.first_token),
            "first_answer_ms": _milliseconds(self.first_answer),
            "duration_ms": _milliseconds(self.duration),
            "prompt_tokens": self.stats.tokens.prompt,
            "cached_tokens": self.stats.tokens.cached,
            "output_tokens": self.stats.tokens.output,
            "start_matched": self.stats.start_matched,
            "belief": self.stats.reply_start,
            "mends": self.stats.latest.mends or None,
            "tools_as_text": self.stats.latest.tools_as_text or None,
            "repairs": self.stats.repairs or None,
            "asked_again": self.stats.asked_again or None,
            "thought_cut": next(iter(self.stats.thought_cuts), None),
            "fault": self.stats.fault,
            "finish": self.stats.finish,
            "error": self.error,
        }


def _milliseconds(seconds: float | None) -> float | None:
    return None if seconds is None else int(seconds * 10_000) / 10
