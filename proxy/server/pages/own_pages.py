"""Answers what is asked under /_proxy/."""

from collections.abc import Collection

from aiohttp import web
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from proxy.failure import Failure
from proxy.observe.log import log
from proxy.observe.metrics import Metrics
from proxy.observe.record import Record
from proxy.server.access import admit, keyless_credentials
from proxy.server.client_request import ClientRequest
from proxy.server.client_stream import json_response
from proxy.server.pages import inspector, status

PREFIX = "/_proxy/"
MODELS_PAGE = "/_proxy/models"


class OwnPages:
    def __init__(self, metrics: Metrics, open_requests: Collection[Record]) -> None:
        self._metrics = metrics
        self._open_requests = open_requests
        self.inspector = inspector.Inspector()

    async def answer(self, request: ClientRequest) -> web.Response:
        if f"{request.path}/" == PREFIX:
            return await status.answer(request)
        if request.path == "/_proxy/health":
            return json_response({"status": "ok"})
        if request.path == "/_proxy/ready":
            ready = await request.upstreams.catalog.any_up(
                request.config, keyless_credentials(request.http, request.config)
            )
            return json_response({"status": "ok" if ready else "no upstream is ready"}, 200 if ready else 503)
        if request.path in (inspector.PAGE, inspector.DATA):
            return self.inspector.answer(request.http, request.path, request.config)
        if request.path == MODELS_PAGE:  # for `setup`; it says nothing that the keyless discovery calls do not
            credentials, _ = admit(request.http, request.config, needs_key=False)
            return json_response(await request.upstreams.capabilities.offer(request.router, credentials))
        admit(request.http, request.config, needs_key=True)
        if request.path != "/_proxy/metrics":
            raise Failure(
                404, "The proxy's own pages are /_proxy/, and under it health, ready, models, metrics and inspect"
            )
        self._metrics.open_streams.set(len(self._open_requests))
        self._metrics.count_dropped_log_lines(log.dropped)
        self._metrics.queue_depth.clear()
        for name, upstream in request.config.servers.items():
            self._metrics.queue_depth.labels(name).set(request.upstreams.pool.queued(upstream))
        return web.Response(body=generate_latest(self._metrics.registry), headers={"Content-Type": CONTENT_TYPE_LATEST})
