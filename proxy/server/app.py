"""Where every request comes in. It is admitted, answered in one of four ways, and accounted for.

A page of the proxy's own  |  a document from a client API  |  a generation, which is rewritten  |  the relay
"""

import asyncio
from collections.abc import AsyncIterator

from aiohttp import web

from proxy.apis import registry
from proxy.apis.base import ClientApi, Endpoint, GenerationJob
from proxy.config.routing import Router
from proxy.config.schema import Config
from proxy.failure import Failure
from proxy.jsonio import Json
from proxy.observe.learning import LearningLog
from proxy.observe.log import log, type_and_place
from proxy.observe.metrics import Metrics
from proxy.rewrite.advice import advice_for_opened_block
from proxy.rewrite.beliefs import Beliefs
from proxy.rewrite.plan import make_plan
from proxy.server import pages
from proxy.server.access import admit, is_preflight
from proxy.server.bodies import check_length, json_response
from proxy.server.generation import Generation
from proxy.server.relay import Relay
from proxy.server.services import VisitServices
from proxy.server.visit import Visit
from proxy.upstream.catalog import Catalog
from proxy.upstream.pool import Pool
from proxy.upstream.transport import Transport
from proxy.wire.dialects import CHAT

SERVER_OPTIONS: Json = {
    "handler_cancellation": True,  # aiohttp by default lets a handler run on after its client has left
    "auto_decompress": False,  # an unpacked body would be relayed under its old Content-Encoding
    "access_log": None,
}
_CLIENT_LEFT = 499  # nginx's number for it


class Proxy:
    """Made inside the running event loop."""

    def __init__(self, config: Config) -> None:
        self.visits: set[Visit] = set()
        self.closing = False
        self._transport = Transport()
        self._catalog = Catalog(self._transport)
        self._metrics = Metrics()
        self._pool = Pool(self._metrics)
        self._pages = pages.Pages(self._catalog, self._pool, self._metrics, self.visits)
        self._learning_log = LearningLog()
        self.configure(config)
        self.app = web.Application()
        self.app.router.add_route("*", "/{path:(?s:.*)}", self._handle)
        self.app.cleanup_ctx.append(self._lifetime)

    def configure(self, config: Config) -> None:
        """For the requests that come from now on."""
        self.router, self._beliefs = Router(config), Beliefs()
        self._pool.configure(config)
        if not config.inspector:
            self._pages.inspector.records.clear()
        for upstream in config.upstreams.values():
            if upstream.max_concurrent:  # later it may be too busy to list its models
                self._catalog.refresh(upstream)

    async def _lifetime(self, app: web.Application) -> AsyncIterator[None]:
        yield
        self._catalog.close()
        await self._transport.close()

    async def _handle(self, request: web.Request) -> web.StreamResponse:
        visit = Visit(request, self.router, self._beliefs)
        record, is_own_page = visit.record, visit.path.startswith(pages.PREFIX)
        api, endpoint = registry.find(visit.path)
        if not is_own_page:
            self.visits.add(visit)
        try:
            if self.closing:
                raise Failure(503, "The proxy is shutting down", headers=[("Retry-After", "1")])
            response = await (self._pages.answer(visit) if is_own_page else self._dispatch(visit, endpoint))
            record.status = response.status
        except (asyncio.CancelledError, ConnectionError):
            is_websocket = isinstance(visit.outlet.response, web.WebSocketResponse)  # leaving is how one ends
            record.status = 101 if is_websocket else _CLIENT_LEFT
            raise asyncio.CancelledError from None
        except Exception as error:
            response = _error_response(visit, api, _as_failure(error, record.id))
        finally:
            if not is_own_page:
                self.visits.discard(visit)
                self._account(visit)
        if self.closing:
            response.force_close()
        return response

    async def _dispatch(self, visit: Visit, endpoint: Endpoint | None) -> web.StreamResponse:
        request, record = visit.request, visit.record
        asks_permission = is_preflight(visit)
        if asks_permission or (endpoint and endpoint.method not in (None, request.method)):
            endpoint = None
        profiles_of_key = admit(visit, needs_key=not (asks_permission or (endpoint and endpoint.keyless)))
        named = visit.named_profile or request.headers.get("X-Proxy-Profile") or None
        visit.profile = record.profile = visit.router.profile(named, profiles_of_key, request.headers)
        check_length(visit)
        if endpoint:
            record.api = endpoint.label or record.api
            answer = await endpoint.answer(VisitServices(visit, self._catalog))
            if isinstance(answer, GenerationJob):
                return await self._generate(visit, answer)
            if answer is not None:
                return json_response(answer)
        return await self._relay(visit)

    async def _generate(self, visit: Visit, job: GenerationJob) -> web.StreamResponse:
        record, router = visit.record, visit.router
        record.api, record.model = job.dialect.name, job.body.model
        routing = router.resolve(record.model, visit.profile, visit.path, job.target.partition("?")[0])
        record.route = routing.route
        if visit.config.inspector:
            self._pages.inspector.watch(record)
        plan = make_plan(job.dialect, job.body, routing.rules, visit.config.limits, is_translated=job.is_translated)
        upstreams = await self._catalog.upstreams_for(router, routing.route, plan.model, visit.credentials)
        try:
            return await Generation(visit, job, plan, self._transport).run(self._pool, upstreams)
        finally:
            if plan.dialect is CHAT and (record.tally.unopened_tag or record.tally.belief_changes):
                where = (router, record.upstream or "", plan.model)
                advice = advice_for_opened_block(*where, alias_route=routing.alias_route, path=visit.path)
                self._learning_log.report(record, plan.model, advice)

    async def _relay(self, visit: Visit) -> web.StreamResponse:
        record, relay = visit.record, Relay(visit, self._transport)
        record.api = "relay"
        model = record.model = await relay.model()
        route = record.route = visit.router.route(model, visit.path)
        upstreams = await self._catalog.upstreams_for(visit.router, route, model, visit.credentials)
        return await relay.run(self._pool, upstreams)

    def _account(self, visit: Visit) -> None:
        record = visit.record
        record.duration = record.elapsed()
        self._metrics.count(record)
        (log.warning if record.error else log.info)("request", **record.summary())


def _as_failure(error: Exception, request_id: str) -> Failure:
    if isinstance(error, Failure):
        return error
    if isinstance(error, RecursionError):
        return Failure(400, "The JSON is nested too deeply")
    log.error("fault in the proxy", id=request_id, error=type_and_place(error))
    return Failure(500, f"A fault in the proxy; its log has it under {request_id}")


def _error_response(visit: Visit, api: ClientApi, failure: Failure) -> web.Response:
    visit.record.error, visit.record.status = failure.cause, failure.status
    if visit.outlet.response is not None:  # headers are out, so only a broken connection can say it
        visit.record.status = visit.outlet.response.status
        visit.outlet.hang_up()
    response = json_response(api.error(failure), failure.status)
    response.headers.extend(failure.headers)
    return response
