"""The conversations that were too long for a model's context, for the status page."""

import time
from typing import NamedTuple

from proxy.config.schema import Upstream
from proxy.upstream.recent import Recent
from proxy.wire.models import Capabilities

_SHOWN_SECONDS = 24 * 3600


class Overflow(NamedTuple):
    """How often one model's context was full at its present size, and what the user can do about it."""

    times: int
    context: int | None
    advice: str
    latest: float  # when, by time.monotonic


class Overflows:
    """The latest `Overflow` of each model. The server notes them, and `health.py` makes warnings of them."""

    def __init__(self) -> None:
        self._by_model = Recent[Overflow]()

    def note(self, upstream: Upstream, name: str, context: int | None, advice: str) -> None:
        """Counts one full context, from 1 again if its size has changed. `name` is the upstream's for the model."""
        key = _key(upstream, name)
        earlier = self._by_model.get(key)
        times = earlier.times + 1 if earlier and earlier.context == context else 1
        self._by_model.put(key, Overflow(times, context, advice, time.monotonic()))

    def of(self, upstream: Upstream, name: str, now: Capabilities) -> Overflow | None:
        """Gives a model's overflow, until it has a larger context or a day has passed. Unloading changes nothing."""
        overflow = self._by_model.get(_key(upstream, name))
        if overflow is None or time.monotonic() > overflow.latest + _SHOWN_SECONDS:
            return None
        return None if (now.context or 0) > (overflow.context or 0) else overflow

    def forget(self, url: str) -> None:
        self._by_model.forget_upstream(url)


def _key(upstream: Upstream, name: str) -> tuple[str, str]:
    return upstream.url, name.lower().removesuffix(":latest")
