"""A browser at / or /v1 gets the upstream's page there, such as llama-server's web UI, or else the status page."""

from aiohttp import ClientResponse, web

from proxy.config.schema import Upstream
from proxy.failure import Failure
from proxy.server.access import admit_with_profile
from proxy.server.pages.status import status_page
from proxy.server.relay import NO_SUCH_ROUTE, Declined, Relay
from proxy.server.visit import Visit
from proxy.upstream.pool import FAILOVER_STATUSES


def is_browser_at_root(visit: Visit) -> bool:
    request = visit.request
    return visit.path in ("/", "/v1") and request.method == "GET" and "text/html" in request.headers.get("Accept", "")


async def answer(visit: Visit) -> web.StreamResponse:
    status = 200
    try:
        admit_with_profile(visit, needs_key=True)
        return await Relay(visit, _has_no_page).run()
    except Declined:
        pass
    except Failure as failure:
        if failure.status not in (401, *FAILOVER_STATUSES) or visit.outlet.response is not None:
            raise
        status = 401 if failure.status == 401 else 200
    visit.record.api = "discovery"
    return await status_page(visit, status)


def _has_no_page(upstream: Upstream, answer: ClientResponse) -> bool:
    return answer.status in NO_SUCH_ROUTE or (answer.status >= 400 and answer.content_type != "text/html")
