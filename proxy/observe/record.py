"""What the log, the metrics and the inspector are told about one request."""

import contextlib
import random
import time
from collections.abc import Callable, Iterator
from typing import Literal

from msgspec import Struct, field

from proxy.config.routing import NO_PROFILES, Profiles
from proxy.failure import Failure
from proxy.jsonio import Json
from proxy.reply.stats import Stats
from proxy.reply.tries import Try
from proxy.text.pieces import Piece

CLIENT_LEFT = 499  # as a status; nginx's number for it


WaitKind = Literal["queue", "loading", "probe", "failover", "read_ahead"]


class Wait(Struct, gc=False):
    """Time that a request spent on something other than a try. A failover's is all that went to that upstream."""

    kind: WaitKind
    upstream: str | None
    began: float = field(default_factory=time.monotonic)
    ended: float | None = None
    result: str = ""  # a probe's finding, or why the upstream failed


class Record(Struct, eq=False):
    """What is known of one request so far. Whoever learns something writes it here. It holds no prompt."""

    method: str
    path: str
    session: str | None = None  # the client's id for its conversation
    id: str = field(default_factory=lambda: random.randbytes(6).hex())
    began: float = field(default_factory=time.monotonic)
    api: str = "refused"  # until it is admitted
    client_api: str = ""  # the name of its folder in apis/
    model: str = ""  # as the client names it
    served_model: str | None = None  # the one that runs, as its upstream lists it. None if that is not known
    profiles: Profiles = NO_PROFILES
    route: int | None = None
    upstream: str | None = None
    status: int | None = None
    error: str | None = None
    waits: list[Wait] = []
    first_token: float | None = None  # seconds after `began`, like the next two
    first_answer: float | None = None
    duration: float | None = None
    stats: Stats = field(default_factory=Stats)
    held_text: Callable[[], list[Piece]] = list  # what a filter holds right now

    def elapsed(self) -> float:
        return time.monotonic() - self.began

    @contextlib.contextmanager
    def waiting(self, kind: WaitKind, upstream: str | None) -> Iterator[Wait]:
        """Notes the time inside the `with` block as a wait of this kind."""
        wait = Wait(kind, upstream)
        self.waits.append(wait)
        try:
            yield wait
        finally:
            wait.ended = time.monotonic()

    @property
    def waits_for(self) -> WaitKind | None:
        """What the request is waiting for right now, if anything."""
        return self.waits[-1].kind if self.waits and self.waits[-1].ended is None else None

    def note_failure(self, failure: Failure) -> None:
        """Notes the failure that the client gets, as opposed to one that a later try made good."""
        self.error = failure.cause
        self.stats.note_client_error(failure.message)

    def note_progress(self) -> None:
        """Notes the times of the first token and of the first answer, once the stats show them."""
        if self.first_token is None and self.stats.has_token:
            self.first_token = self.elapsed()
        if self.first_answer is None and self.stats.has_answer:
            self.first_answer = self.elapsed()

    def summary(self) -> dict[str, object]:
        """Gives the fields of the request's line in the log."""
        tokens = self.stats.tokens
        tries = self.stats.tries
        miss = self.stats.cache_miss
        return {
            "id": self.id,
            "method": self.method,
            "path": self.path[:200],
            "api": self.api,
            "model": self.model[:200] or None,
            "served_model": self.served_model,
            "session": self.session,
            "profile": self.profiles.top,
            "client_profile": self.profiles.of_client,
            "route": self.route,
            "upstream": self.upstream,
            "status": self.status,
            "queued_ms": self._waited("queue"),
            "probe_ms": self._waited("probe"),
            "failover_ms": self._waited("failover"),
            "read_ahead_ms": self._waited("read_ahead"),
            "ttft_ms": milliseconds(self.first_token),
            "first_answer_ms": milliseconds(self.first_answer),
            "duration_ms": milliseconds(self.duration),
            "prompt_tokens": tokens.prompt,
            "cached_tokens": tokens.cached,
            "output_tokens": tokens.output,
            "cache_miss": miss and miss.cause,
            "cache_miss_detail": miss and miss.detail,
            "start_matched": self.stats.start_matched,
            "belief": self.stats.reply_start,
            "mends": self.stats.latest.mends or None,
            "tools_as_text": self.stats.latest.tools_as_text or None,
            "repairs": self.stats.repairs or None,
            "asked_again": self.stats.asked_again or None,
            "thought_cut": next(iter(self.stats.thought_cuts), None),
            "fault": self.stats.fault,
            "tries": list(map(self.about_try, tries)) if len(tries) > 1 else None,
            "finish": self.stats.finish,
            "error": self.error,
        }

    def about_try(self, this_try: Try) -> Json:
        """Gives one try's own times and tokens. One that has not ended counts until the request's end, or now."""
        return {
            "reason": this_try.reason,
            "ttft_ms": milliseconds(this_try.first_token and this_try.first_token - this_try.began),
            "duration_ms": milliseconds((this_try.ended or self.end_or_now()) - this_try.began),
            "prompt_tokens": this_try.tokens.prompt,
            "cached_tokens": this_try.tokens.cached,
            "output_tokens": this_try.tokens.output,
            "fault": this_try.fault,
        }

    def end_or_now(self) -> float:
        return time.monotonic() if self.duration is None else self.began + self.duration

    def _waited(self, kind: WaitKind) -> float | None:
        """Sums the waits of one kind, in milliseconds. None if there was none."""
        if not self.waits:
            return None
        seconds = [(wait.ended or self.end_or_now()) - wait.began for wait in self.waits if wait.kind == kind]
        return milliseconds(sum(seconds)) if seconds else None


def milliseconds(seconds: float | None) -> float | None:
    """Converts seconds to milliseconds, cut to one decimal."""
    return None if seconds is None else int(seconds * 10_000) / 10
