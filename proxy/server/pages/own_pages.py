"""Answers what is asked under /_proxy/, and a browser at the proxy's address."""

import asyncio
from collections.abc import Collection

from aiohttp import ClientResponse, web
from prometheus_client import CONTENT_TYPE_LATEST

from proxy.failure import Failure
from proxy.observe.record import Record
from proxy.server.access import keyless_credentials
from proxy.server.client_request import ClientRequest
from proxy.server.client_stream import json_response
from proxy.server.config_state import ConfigState
from proxy.server.pages import inspector, status
from proxy.server.relay import Declined, Relay

PREFIX = "/_proxy/"
MODELS_PAGE = "/_proxy/models"
_WAIT_FOR_A_PAGE_SECONDS = 0.75


class OwnPages:
    """Holds what the pages show of the running proxy. `app.py` has one, and gives it each request under /_proxy/."""

    def __init__(self, open_requests: Collection[Record], config_state: ConfigState) -> None:
        self._config_state = config_state
        self._open_requests = open_requests
        self.inspector = inspector.Inspector()

    async def status_page(self, request: ClientRequest) -> web.Response:
        return await status.answer(request, self._open_requests, self._config_state)

    async def answer(self, request: ClientRequest) -> web.Response:
        """Answers by the path. Each page decides for itself whether it needs a key."""
        if f"{request.path}/" == PREFIX:
            return await self.status_page(request)
        if request.path == "/_proxy/health":
            return json_response({"status": "ok"})
        if request.path == "/_proxy/ready":
            credentials = keyless_credentials(request.http, request.config)
            ready = await request.upstreams.catalog.any_up(request.config, credentials)
            return json_response({"status": "ok" if ready else "no upstream is ready"}, 200 if ready else 503)
        if request.path in (inspector.PAGE, inspector.DATA):
            return self.inspector.answer(request.http, request.path, request.config)
        if request.path == MODELS_PAGE:  # for `setup`; it says nothing that the keyless discovery calls do not
            request.admit(needs_key=False)
            return json_response(await request.upstreams.offer(request.router, request.profiles, request.credentials))
        request.admit(needs_key=True)
        if request.path != "/_proxy/metrics":
            raise Failure(
                404, f"The proxy's own pages are {PREFIX}, and under it health, ready, models, metrics and inspect"
            )
        servers = request.config.servers
        queued = {name: request.upstreams.pool.queued(upstream) for name, upstream in servers.items()}
        text = request.upstreams.metrics.as_text(len(self._open_requests), queued)
        return web.Response(body=text, headers={"Content-Type": CONTENT_TYPE_LATEST})


async def front_door(request: ClientRequest, pages: OwnPages) -> web.StreamResponse:
    """Answers a browser at / or /v1 with the status page, unless the upstream promptly serves a page there.

    llama-server does, with its web UI.
    """

    def has_no_page(answer: ClientResponse) -> bool:
        is_page = answer.status == 304 or (answer.status == 200 and answer.content_type == "text/html")
        if is_page:
            waiting.reschedule(None)  # the page may take its time from here on
        return not is_page

    request.record.api = "discovery"
    try:
        request.admit(needs_key=True)
        async with asyncio.timeout(_WAIT_FOR_A_PAGE_SECONDS) as waiting:
            return await Relay(request, has_no_page).run()
    except (Declined, TimeoutError):
        pass
    except Failure as failure:
        page_can_help = failure.status >= 500 or failure.status == 401
        if request.stream.response is not None or not page_can_help:
            raise
        if failure.status == 401:  # the owner's cookie is sent only there
            return web.Response(status=303, headers={"Location": "/_proxy/"})
    request.record.api = "discovery"
    return await pages.status_page(request)
