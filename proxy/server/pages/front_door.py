"""A browser at / or /v1 gets the upstream's page there, such as llama-server's web UI, or else the status page."""

from aiohttp import ClientResponse, web

from proxy.failure import Failure
from proxy.reply.beliefs import Beliefs
from proxy.server.client_request import ClientRequest
from proxy.server.pages.status import status_page
from proxy.server.relay import NO_SUCH_ROUTE, Declined, Relay
from proxy.upstream.pool import FAILOVER_STATUSES


async def answer(request: ClientRequest, beliefs: Beliefs) -> web.StreamResponse:
    status = 200
    try:
        request.admit(needs_key=True)
        return await Relay(request, _has_no_page).run()
    except Declined:
        pass
    except Failure as failure:
        if failure.status not in (401, *FAILOVER_STATUSES) or request.stream.response is not None:
            raise
        status = 401 if failure.status == 401 else 200
    request.record.api = "discovery"
    return await status_page(request, beliefs, status)


def _has_no_page(answer: ClientResponse) -> bool:
    return answer.status in NO_SUCH_ROUTE or (answer.status >= 400 and answer.content_type != "text/html")
