"""The latest generations, in memory only, and the page that shows them."""

import base64
import hashlib
import re
from collections import deque
from functools import cache
from importlib.resources import files

from aiohttp import web

from proxy.failure import Failure
from proxy.jsonio import Json, dumps
from proxy.observe.record import Record
from proxy.rewrite.tally import TRANSCRIPT_BYTES, Transcripts
from proxy.server.access import admit, require_known_host
from proxy.server.visit import Visit

PAGE, DATA = "/_proxy/inspect", "/_proxy/inspect/requests"
_KEPT = 50
_PRIVATE = {
    "Cache-Control": "no-store",
    "X-Content-Type-Options": "nosniff",
    "Cross-Origin-Resource-Policy": "same-origin",
}


@cache
def _page() -> tuple[str, dict[str, str]]:
    """With a policy that lets only the page's own script and style run."""
    html = files(__package__).joinpath("inspector.html").read_text(encoding="utf-8")
    policy = "default-src 'none'; connect-src 'self'; frame-ancestors 'none'; form-action 'none'; base-uri 'none'"
    for tag, source in re.findall(r"<(script|style)>(.*?)</\1>", html, re.DOTALL):
        policy += f"; {tag}-src 'sha256-{base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()}'"
    return html, _PRIVATE | {"Content-Security-Policy": policy}


class Inspector:
    def __init__(self) -> None:
        self.records: deque[Record] = deque(maxlen=_KEPT)

    def watch(self, record: Record) -> None:
        record.tally.transcripts = Transcripts()
        self.records.appendleft(record)

    def answer(self, visit: Visit) -> web.Response:
        if not visit.config.inspector:
            raise Failure(404, "The inspector is off; `inspector: true` in the config switches it on")
        require_known_host(visit)
        headers = visit.request.headers
        followed_link = visit.path == PAGE and headers.get("Sec-Fetch-Mode") == "navigate"
        other_site = headers.get("Sec-Fetch-Site", "none") not in ("none", "same-origin") and not followed_link
        if other_site or ("Origin" in headers and not visit.is_same_origin):
            raise Failure(403, "The inspector is closed to other origins")
        try:
            if admit(visit, needs_key=True):
                raise Failure(403, "The inspector shows every client's replies, so a profile's key does not open it")
            refused = None
        except Failure as failure:
            if visit.path == DATA:
                raise
            refused = failure  # the page holds no data, and asks for the key
        if visit.path == PAGE:
            html, policy = _page()
            return web.Response(
                status=refused.status if refused else 200, text=html, content_type="text/html", headers=policy
            )
        chosen = next((r for r in self.records if r.id == visit.request.query.get("id")), None)
        chosen = chosen or next(iter(self.records), None)
        data = {"requests": [record.summary() for record in self.records], "chosen": chosen and _texts(chosen)}
        return web.Response(body=dumps(data), content_type="application/json", headers=_PRIVATE)


def _texts(record: Record) -> Json:
    both = record.tally.transcripts or Transcripts()
    received, sent = ([(piece.kind, piece.text) for piece in side.pieces()] for side in (both.received, both.sent))
    held = "".join(piece.text[:TRANSCRIPT_BYTES] for piece in record.held_text())[:TRANSCRIPT_BYTES]
    return {
        "id": record.id,
        "upstream": received + ([("held", held)] if held else []),
        "client": sent,
        "shortened": both.received.size >= TRANSCRIPT_BYTES,
    }
