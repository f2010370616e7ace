"""The latest requests, in memory only, and the page that shows them."""

import time
from dataclasses import dataclass

from aiohttp import web

from proxy.config.schema import Config
from proxy.failure import Failure
from proxy.jsonio import Json, dumps
from proxy.observe.explain import explain, remaining_fault
from proxy.observe.record import Record, milliseconds
from proxy.observe.timeline import timeline
from proxy.reply.transcripts import BothEnds, Labelled, Transcripts
from proxy.server.access import admit
from proxy.server.origins import is_same_origin, require_known_host
from proxy.server.pages.html import PRIVATE, asset, page
from proxy.server.pages.session import begin_session, has_session
from proxy.text.pieces import Piece
from proxy.upstream.recent import Recent

PAGE, DATA = "/_proxy/inspect", "/_proxy/inspect/requests"
_KEPT = 50
_KEPT_LOOKUPS = 10
_KEPT_PINNED = 8  # for several pages at once
_MOST_WORDS = 20  # of a filter
_SWITCHED_OFF = """<h1><a href="/_proxy/">think-proxy</a> inspector</h1>
<p>The inspector is off. To switch it on, start the proxy with <code>--inspector</code>, or put
<code>inspector: true</code> in its config file, which takes no restart.</p>"""


@dataclass
class _Entry:
    record: Record
    transcripts: Transcripts
    time: float
    other_ids: list[str]  # the client's X-Request-Id, and the upstream's

    @property
    def is_lookup(self) -> bool:
        return self.record.method in ("GET", "HEAD", "OPTIONS")

    def row(self, sought: list[str]) -> Json:
        """`sought` are the words of the page's filter. The page itself looks for them in the row."""
        record, texts = self.record, self._searchable_text() if sought else ""
        return record.summary() | {
            "time": self.time,
            "other_ids": self.other_ids,
            "client_api": record.client_api,
            "waits_for": record.waits_for,
            "elapsed_ms": milliseconds(record.end_or_now() - record.began),
            "recovered_calls": record.stats.recovered_calls,
            "reason": (self.transcripts.client_error or record.error or remaining_fault(record.stats))[:200],
            "found": [word for word in sought if word.lower() in texts],
        }

    def texts(self) -> Json:
        both = self.transcripts
        return {
            "id": self.record.id,
            "upstream": self._received(),
            "upstream_errors": both.upstream_errors,
            "client": both.sent.labelled() + ([] if both.client_error is None else [("error", both.client_error)]),
            "shortened": any(one.text and one.text.characters_left_out for one in self.record.stats.tries),
            "steps": timeline(self.record),
            "why": explain(self.record.stats),
        }

    def _received(self) -> Labelled:
        pieces: Labelled = []
        for number, one in enumerate(self.record.stats.tries, 1):
            if one.reason:
                after = f"after this note: {one.note}" if one.note else "which goes on from the thought"
                pieces.append(("retry", f"\nTry {number}, {after}\n"))
            pieces += one.text.labelled() if one.text else []
        return pieces + ([("held", held)] if (held := _held_text(self.record)) else [])

    def _searchable_text(self) -> str:
        texts = self.texts()
        words = [f"{kind} {text}" for kind, text in texts["upstream"] + texts["client"]]
        return "\n".join([*words, *texts["upstream_errors"], *texts["why"]]).lower()

    def note_id(self, request_id: str | None) -> None:
        if request_id and request_id[:200] not in (self.record.id, *self.other_ids):
            self.other_ids.append(request_id[:200])


def _held_text(record: Record) -> str:
    pieces = BothEnds(record.held_text()).labelled()
    return "".join(["\n…\n" if kind == "gap" else text for kind, text in pieces])


class Inspector:
    def __init__(self) -> None:
        self._latest: dict[str, _Entry] = {}  # both by id, the oldest first
        self._pinned = Recent[_Entry](_KEPT_PINNED)

    def clear(self) -> None:
        self._latest.clear()
        self._pinned.clear()

    def watch(self, record: Record, clients_id: str | None) -> None:
        record.stats.transcripts = Transcripts()
        entry = self._latest[record.id] = _Entry(record, record.stats.transcripts, time.time(), [])
        entry.note_id(clients_id)
        if len(self._latest) > _KEPT:
            del self._latest[self._least_wanted().record.id]

    def note_end(self, record: Record, begun: web.StreamResponse | None) -> None:
        """`begun` is None if the client left before its response."""
        record.held_text = [Piece("answer", _held_text(record))].copy  # a snapshot, so that the Reply is not kept
        if entry := self._find(record.id):
            entry.note_id(None if begun is None else begun.headers.get("X-Request-Id"))
            if begun is None or begun.status >= 400:  # a whole reply that was never sent
                entry.transcripts.sent = BothEnds()

    def answer(self, http: web.BaseRequest, path: str, config: Config) -> web.Response:
        if not config.inspector and path == PAGE and "text/html" in http.headers.get("Accept", ""):
            return page("think-proxy inspector", _SWITCHED_OFF, status=404)
        refusal = _refusal_of_key(http, path, config)
        if path == PAGE:  # it holds no data, and asks for the key
            status = refusal.status if refusal else 200
            return page("think-proxy inspector", asset("inspector.html"), script=asset("inspector.js"), status=status)
        if refusal:
            raise refusal
        if pinned := self._find(http.query.get("id", "")):
            self._pinned.put(pinned.record.id, pinned)
        entries = list(reversed(self._latest.values()))
        entries += [pinned] if pinned and pinned.record.id not in self._latest else []
        chosen = pinned or min(entries, key=lambda entry: entry.is_lookup, default=None)  # the latest of the others
        sought = http.query.get("find", "").split()[:_MOST_WORDS]
        data = {"requests": [entry.row(sought) for entry in entries], "chosen": chosen.texts() if chosen else None}
        response = web.Response(body=dumps(data), content_type="application/json", headers=PRIVATE)
        begin_session(response, http.headers.get("Authorization", "").removeprefix("Bearer "), config)
        return response

    def _least_wanted(self) -> _Entry:
        """Health checks and a web UI's files must not push out generations, nor short requests one that still runs."""
        finished = [entry for entry in self._latest.values() if entry.record.duration is not None]
        lookups = [entry for entry in finished if entry.is_lookup]
        return (lookups if len(lookups) > _KEPT_LOOKUPS else finished or list(self._latest.values()))[0]

    def _find(self, request_id: str) -> _Entry | None:
        return self._latest.get(request_id) or self._pinned.get(request_id)


def _refusal_of_key(http: web.BaseRequest, path: str, config: Config) -> Failure | None:
    """Raises where no key would help."""
    if not config.inspector:
        raise Failure(404, "The inspector is off; --inspector, or `inspector: true` in the config, switches it on")
    require_known_host(http, config)
    headers = http.headers
    followed_link = path == PAGE and headers.get("Sec-Fetch-Mode") == "navigate"
    other_site = headers.get("Sec-Fetch-Site", "none") not in ("none", "same-origin") and not followed_link
    if other_site or ("Origin" in headers and not is_same_origin(http)):
        raise Failure(403, "The inspector is closed to other origins")
    if has_session(http, config):
        return None
    try:
        _, profiles_of_key = admit(http, config, needs_key=True)
    except Failure as failure:
        return failure
    problem = "The inspector shows every client's replies, so a profile's key does not open it"
    return Failure(403, problem) if profiles_of_key else None
