"""Answers what is asked under /_proxy/."""

from collections.abc import Collection

from aiohttp import web
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from proxy.failure import Failure
from proxy.observe.log import log
from proxy.observe.metrics import Metrics
from proxy.server.access import admit
from proxy.server.bodies import json_response
from proxy.server.pages import inspector
from proxy.server.pages.status import status_page
from proxy.server.visit import Visit

PREFIX = "/_proxy/"
MODELS_PAGE = "/_proxy/models"


class OwnPages:
    def __init__(self, metrics: Metrics, visits: Collection[Visit]) -> None:
        self._metrics = metrics
        self._visits = visits
        self.inspector = inspector.Inspector()

    async def answer(self, visit: Visit) -> web.Response:
        if f"{visit.path}/" == PREFIX:
            return await status_page(visit)
        if visit.path == "/_proxy/health":
            return json_response({"status": "ok"})
        if visit.path == "/_proxy/ready":
            ready = await visit.upstreams.catalog.any_up(visit.config)
            return json_response({"status": "ok" if ready else "no upstream is ready"}, 200 if ready else 503)
        if visit.path in (inspector.PAGE, inspector.DATA):
            return self.inspector.answer(visit)
        if visit.path == MODELS_PAGE:  # for `setup`; it says nothing that the keyless discovery calls do not
            admit(visit, needs_key=False)
            return json_response(await visit.upstreams.catalog.offer(visit.router, visit.credentials))
        admit(visit, needs_key=True)
        if visit.path != "/_proxy/metrics":
            raise Failure(
                404, "The proxy's own pages are /_proxy/, and under it health, ready, models, metrics and inspect"
            )
        self._metrics.open_streams.set(len(self._visits))
        self._metrics.count_dropped_log_lines(log.dropped)
        self._metrics.queue_depth.clear()
        for name, upstream in visit.config.servers.items():
            self._metrics.queue_depth.labels(name).set(visit.upstreams.pool.queued(upstream))
        return web.Response(body=generate_latest(self._metrics.registry), headers={"Content-Type": CONTENT_TYPE_LATEST})
