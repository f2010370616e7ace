"""Prometheus metrics. A label's values come from the config, an upstream or a fixed list, never from a request."""

from collections.abc import Callable
from functools import cache

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector, generate_latest

from proxy.observe.log import log
from proxy.observe.record import Record

_BUCKETS = (0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300, 600)  # seconds


class Metrics:
    """All counters, gauges and histograms. The server calls `count` after each request, and `as_text` for a scrape.

    The public counters are for what a request's record does not tell, and are increased where that happens.
    """

    def __init__(self) -> None:
        self._registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)

        def counter(name: str, text: str, *labels: str) -> Counter:
            return Counter(f"think_proxy_{name}", text, labels, registry=registry)

        def gauge(name: str, text: str, *labels: str) -> Gauge:
            return Gauge(f"think_proxy_{name}", text, labels, registry=registry)

        def histogram(name: str, text: str) -> Callable[[str], Histogram]:
            return cache(
                Histogram(f"think_proxy_{name}", text, ["upstream"], buckets=_BUCKETS, registry=registry).labels
            )

        # `labels` checks its arguments and takes a lock, so its result is kept where every request needs it.
        self._requests = cache(counter("requests", "Finished requests", "api", "profile", "upstream", "status").labels)
        self._broken = counter("broken_streams", "Replies that failed after their headers went out", "upstream")
        characters = counter("characters", "Characters of reasoning, answer and discarded text", "kind")
        self._characters = {kind: characters.labels(kind) for kind in ("reasoning", "answer", "discarded")}
        self._misses = counter("start_string_misses", "Replies in which no start string matched")
        self._recovered = counter("recovered_calls", "Tool calls recovered from text")
        self._cut = counter("cut_thoughts", "Thoughts that the proxy cut short", "reason")
        self._mends = counter("mends", "Requests that were asked again with this mend", "mend")
        self._repairs = counter("repairs", "Replies in which a tool call got this repair", "repair")
        self._asked_again = counter("asked_again", "Retries after a reply that the client could not use", "reason")
        tokens = counter("tokens", "Tokens, as the upstream reported them", "upstream", "kind", "profile", "model")
        self._tokens = cache(tokens.labels)
        self._first_token = histogram("time_to_first_token_seconds", "From the request to the upstream's first token")
        self._first_answer = histogram("time_to_first_answer_seconds", "From the request to its answer or tool call")
        self.probes = counter("probes", "Requests that asked how a model's replies begin", "upstream", "finding")
        self.read_ahead_tokens = counter("read_ahead_tokens", "Prompt tokens that were read ahead", "upstream")
        self.failovers = counter("failovers", "Requests that went on from this upstream to the next", "upstream")
        self._dropped_lines = counter("dropped_log_lines", "Log lines that were dropped, since nobody read them")
        self._dropped_lines_counted = 0
        self._open_streams = gauge("open_streams", "Requests that are being served or are queued")
        self._queue_depth = gauge("queue_depth", "Requests that wait in the queue", "upstream")

    def as_text(self, open_requests: int, queued: dict[str, int]) -> bytes:
        """Sets the gauges, and gives all metrics in Prometheus's text format. `queued` is by upstream."""
        dropped = log.dropped
        self._dropped_lines.inc(dropped - self._dropped_lines_counted)
        self._dropped_lines_counted = dropped
        self._open_streams.set(open_requests)
        self._queue_depth.clear()
        for upstream, count in queued.items():
            self._queue_depth.labels(upstream).set(count)
        return generate_latest(self._registry)

    def count(self, record: Record) -> None:
        """Adds a finished request to the metrics."""
        upstream = record.upstream or ""
        profile = record.profiles.top or ""
        stats = record.stats
        self._requests(record.api, profile, upstream, record.status).inc()
        if record.error and record.status == 200:
            self._broken.labels(upstream).inc()
        for by_name, names in (
            (self._mends, stats.latest.mends),
            (self._cut, stats.thought_cuts),
            (self._repairs, stats.repairs),
            (self._asked_again, stats.asked_again),
        ):
            for name in names:
                by_name.labels(name).inc()
        for token_kind, count in stats.tokens._asdict().items():
            if count:
                self._tokens(upstream, token_kind, profile, record.served_model or "").inc(count)
        if not stats.has_token:
            return
        for kind, characters in stats.characters.items():
            if characters and kind in self._characters:
                self._characters[kind].inc(characters)
        if stats.start_matched is False:
            self._misses.inc()
        if stats.recovered_calls:
            self._recovered.inc(stats.recovered_calls)
        for histogram, seconds in ((self._first_token, record.first_token), (self._first_answer, record.first_answer)):
            if seconds is not None:
                histogram(upstream).observe(seconds)
