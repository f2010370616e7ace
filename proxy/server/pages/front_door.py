"""A browser at / or /v1 gets the status page, unless the upstream promptly serves a page there."""

import asyncio

from aiohttp import ClientResponse, web

from proxy.failure import Failure
from proxy.server.client_request import ClientRequest
from proxy.server.pages import status as status_page
from proxy.server.relay import Declined, Relay

_PATIENCE = 0.75  # seconds


async def answer(request: ClientRequest) -> web.StreamResponse:
    def has_no_page(answer: ClientResponse) -> bool:
        is_page = answer.status == 304 or (answer.status == 200 and answer.content_type == "text/html")
        if is_page:
            waiting.reschedule(None)
        return not is_page

    request.record.api = "discovery"
    try:
        request.admit(needs_key=True)
        async with asyncio.timeout(_PATIENCE) as waiting:
            return await Relay(request, has_no_page).run()
    except (Declined, TimeoutError):
        pass
    except Failure as failure:
        if request.stream.response is not None or (failure.status < 500 and failure.status != 401):
            raise
        if failure.status == 401:  # the owner's cookie is sent only there
            return web.Response(status=303, headers={"Location": "/_proxy/"})
    request.record.api = "discovery"
    return await status_page.answer(request)
