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

PAGE = "/_proxy/inspect"
DATA = "/_proxy/inspect/requests"
_KEPT = 50
_KEPT_LOOKUPS = 10
_KEPT_PINNED = 8  # for several pages at once
_MOST_WORDS = 20  # of a filter
_SWITCHED_OFF = """<h1><a href="/_proxy/">think-proxy</a> inspector</h1>
<p>The inspector is off. To switch it on, start the proxy with <code>--inspector</code>, or put
<code>inspector: true</code> in its config file, which takes no restart.</p>"""


@dataclass
class _Entry:
    """One request that the inspector keeps. Its record goes on changing while the request runs."""

    record: Record
    transcripts: Transcripts
    time: float
    other_ids: list[str]  # the client's X-Request-Id, and the upstream's

    @property
    def is_lookup(self) -> bool:
        return self.record.method in ("GET", "HEAD", "OPTIONS")

    def row(self, sought: list[str]) -> Json:
        """Returns the request's row in the page's list.

        `sought` are the words of the page's filter. `found` has those that are in the request's texts; the page itself
        looks for them in the row.
        """
        record = self.record
        texts = self._searchable_text() if sought else ""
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
        """Returns what the page shows of the chosen request: what came in, what went out, the steps, and why."""
        transcripts = self.transcripts
        sent = transcripts.sent.labelled()
        if transcripts.client_error is not None:
            sent = [*sent, ("error", transcripts.client_error)]
        return {
            "id": self.record.id,
            "upstream": self._received(),
            "upstream_errors": transcripts.upstream_errors,
            "client": sent,
            "shortened": any(tried.text and tried.text.characters_left_out for tried in self.record.stats.tries),
            "steps": timeline(self.record),
            "why": explain(self.record.stats),
        }

    def _received(self) -> Labelled:
        """Returns the upstream's text of all tries, with a line before each retry, and then what is still held."""
        pieces: Labelled = []
        for number, tried in enumerate(self.record.stats.tries, 1):
            if tried.reason:
                after = f"after this note: {tried.note}" if tried.note else "which goes on from the thought"
                pieces.append(("retry", f"\nTry {number}, {after}\n"))
            if tried.text:
                pieces += tried.text.labelled()
        if held := _held_text(self.record):
            pieces.append(("held", held))
        return pieces

    def _searchable_text(self) -> str:
        texts = self.texts()
        words = [f"{kind} {text}" for kind, text in texts["upstream"] + texts["client"]]
        return "\n".join([*words, *texts["upstream_errors"], *texts["why"]]).lower()

    def note_id(self, request_id: str | None) -> None:
        """Keeps another id by which the request can be found."""
        if request_id and request_id[:200] not in (self.record.id, *self.other_ids):
            self.other_ids.append(request_id[:200])


def _held_text(record: Record) -> str:
    """Returns the text that a reply holds back. Of a long one it gives only both ends."""
    pieces = BothEnds(record.held_text()).labelled()
    return "".join(["\n…\n" if kind == "gap" else text for kind, text in pieces])


class Inspector:
    """Keeps the latest requests with their texts, and answers the page and its calls for data.

    `app.py` calls `watch` and `note_end` for each request while the inspector is on. A request that a page asks for by
    its id is *pinned*, so that newer ones do not push it out while it is being read.
    """

    def __init__(self) -> None:
        self._latest: dict[str, _Entry] = {}  # both by id, the oldest first
        self._pinned = Recent[_Entry](_KEPT_PINNED)

    def clear(self) -> None:
        self._latest.clear()
        self._pinned.clear()

    def watch(self, record: Record, clients_id: str | None) -> None:
        """Begins to keep a request that has just come, and drops another if there are too many."""
        record.stats.transcripts = Transcripts()
        entry = _Entry(record, record.stats.transcripts, time.time(), [])
        self._latest[record.id] = entry
        entry.note_id(clients_id)
        if len(self._latest) > _KEPT:
            del self._latest[self._least_wanted().record.id]

    def note_end(self, record: Record, begun: web.StreamResponse | None) -> None:
        """Notes that a request is over. `begun` is its response, or None if the client left before that."""
        record.held_text = [Piece("answer", _held_text(record))].copy  # a snapshot, so that the Reply is not kept
        if entry := self._find(record.id):
            entry.note_id(None if begun is None else begun.headers.get("X-Request-Id"))
            if begun is None or begun.status >= 400:  # a whole reply that was never sent
                entry.transcripts.sent = BothEnds()

    def answer(self, http: web.BaseRequest, path: str, config: Config) -> web.Response:
        """Returns the page, or the JSON that its script asks for: all rows, and the texts of one request."""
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
        if pinned and pinned.record.id not in self._latest:
            entries.append(pinned)
        # With none pinned, it shows the latest request that is no lookup, or failing that the latest lookup.
        chosen = pinned or min(entries, key=lambda entry: entry.is_lookup, default=None)
        sought = http.query.get("find", "").split()[:_MOST_WORDS]
        data = {"requests": [entry.row(sought) for entry in entries], "chosen": chosen.texts() if chosen else None}
        response = web.Response(body=dumps(data), content_type="application/json", headers=PRIVATE)
        begin_session(response, http.headers.get("Authorization", "").removeprefix("Bearer "), config)
        return response

    def _least_wanted(self) -> _Entry:
        """Returns the entry to drop: the oldest lookup if there are many, or else the oldest that has ended.

        Health checks and a web UI's files must not push out generations, nor short requests one that still runs.
        """
        finished = [entry for entry in self._latest.values() if entry.record.duration is not None]
        lookups = [entry for entry in finished if entry.is_lookup]
        if len(lookups) > _KEPT_LOOKUPS:
            return lookups[0]
        if finished:
            return finished[0]
        return next(iter(self._latest.values()))

    def _find(self, request_id: str) -> _Entry | None:
        return self._latest.get(request_id) or self._pinned.get(request_id)


def _refusal_of_key(http: web.BaseRequest, path: str, config: Config) -> Failure | None:
    """Returns the refusal that the owner's key would lift, or None if the request may see the inspector.

    Where no key would help, as for another site or with the inspector off, it raises the refusal instead.
    """
    if not config.inspector:
        raise Failure(404, "The inspector is off; --inspector, or `inspector: true` in the config, switches it on")
    require_known_host(http, config)
    headers = http.headers
    followed_link = path == PAGE and headers.get("Sec-Fetch-Mode") == "navigate"
    other_site = headers.get("Sec-Fetch-Site", "none") not in ("none", "same-origin") and not followed_link
    other_origin = "Origin" in headers and not is_same_origin(http)
    if other_site or other_origin:
        raise Failure(403, "The inspector is closed to other origins")
    if has_session(http, config):
        return None
    try:
        _, profiles_of_key = admit(http, config, needs_key=True)
    except Failure as failure:
        return failure
    problem = "The inspector shows every client's replies, so a profile's key does not open it"
    return Failure(403, problem) if profiles_of_key else None
