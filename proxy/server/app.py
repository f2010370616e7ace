"""Where every request comes in. It is admitted, handed to `dispatch.py` or the proxy's own pages, and accounted for."""

import asyncio

from aiohttp import web

from proxy.apis import registry
from proxy.apis.base import ClientApi
from proxy.config.routing import Router
from proxy.config.schema import Config
from proxy.failure import Failure
from proxy.jsonio import Json
from proxy.observe.log import log, type_and_place
from proxy.observe.metrics import Metrics
from proxy.rewrite.beliefs import Beliefs
from proxy.server.access import admit_with_profile, is_preflight
from proxy.server.bodies import check_length, invite_body, json_response
from proxy.server.dispatch import Dispatcher
from proxy.server.outlet import is_large
from proxy.server.pages import front_door, own_pages
from proxy.server.visit import Visit
from proxy.upstream.alarms import Alarms
from proxy.upstream.upstreams import Upstreams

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
        self._alarms = Alarms()
        self._metrics = Metrics()
        self._upstreams = Upstreams(self._metrics)
        self._pages = own_pages.OwnPages(self._metrics, self.visits)
        self._dispatcher = Dispatcher()
        self.configure(config)

    def configure(self, config: Config) -> None:
        """For the requests that come from now on."""
        self.router, self._beliefs = Router(config), Beliefs()
        self._upstreams.configure(config)
        if not config.inspector:
            self._pages.inspector.clear()

    async def aclose(self) -> None:
        await self._upstreams.close()

    async def handle(self, request: web.BaseRequest) -> web.StreamResponse:
        visit = Visit(request, self.router, self._beliefs, self._upstreams, self._alarms)
        record, is_own_page = visit.record, f"{visit.path}/".startswith(own_pages.PREFIX)
        if not is_own_page:
            self.visits.add(visit)
            if visit.config.inspector:
                self._pages.inspector.watch(visit)
        response = None
        try:
            response = await self._answer(visit, is_own_page)
            if self.closing:
                response.force_close()
            if visit.outlet.response is None and is_large(response):  # aiohttp sends any other at once
                await visit.outlet.finish(response)
            record.status = response.status
            return response
        except (asyncio.CancelledError, ConnectionError):
            is_websocket = isinstance(visit.outlet.response, web.WebSocketResponse)  # leaving is how one ends
            record.status = 101 if is_websocket else _CLIENT_LEFT
            raise asyncio.CancelledError from None
        finally:
            if not is_own_page:
                self.visits.discard(visit)
                self._account(visit)
                if visit.config.inspector:
                    self._pages.inspector.note_end(visit, response)

    async def _answer(self, visit: Visit, is_own_page: bool) -> web.StreamResponse:
        api, endpoint = registry.find(visit.request.method, visit.path)
        visit.record.client_api = api.name
        try:
            if self.closing:
                raise Failure(503, "The proxy is shutting down", headers=[("Retry-After", "1")])
            if not visit.request.rel_url.raw_path.startswith("/"):  # CONNECT HOST, or OPTIONS *
                raise Failure(404, "The request names no path")
            if "Expect" in visit.request.headers:
                await invite_body(visit)
            if is_own_page:
                return await self._pages.answer(visit)
            if front_door.is_browser_at_root(visit):
                return await front_door.answer(visit)
            asks_permission = is_preflight(visit)
            admit_with_profile(visit, needs_key=not (asks_permission or (endpoint and endpoint.keyless)))
            check_length(visit)
            return await self._dispatcher.answer(visit, None if asks_permission else endpoint)
        except ConnectionError:
            raise
        except Exception as error:
            return await _error_response(visit, api, _as_failure(error, visit.record.id))

    def _account(self, visit: Visit) -> None:
        record = visit.record
        record.duration = record.elapsed()
        if visit.outlet.client_stalled:
            record.error = f"The client stopped reading for {visit.config.timeouts.idle:g} s (timeouts.idle)"
        self._metrics.count(record)
        log.put("warning" if record.error else "info", "request", record.summary())


def _as_failure(error: Exception, request_id: str) -> Failure:
    if isinstance(error, Failure):
        return error
    if isinstance(error, RecursionError):
        return Failure(400, "The JSON is nested too deeply")
    log.error("fault in the proxy", id=request_id, error=type_and_place(error))
    return Failure(500, f"A fault in the proxy; its log has it under {request_id}")


async def _error_response(visit: Visit, api: ClientApi, failure: Failure) -> web.StreamResponse:
    visit.record.note_failure(failure)
    if visit.outlet.response is not None:  # headers are out, so only a broken connection can say it
        await visit.outlet.break_off()
        return visit.outlet.response
    response = json_response(
        api.error(failure), (failure.is_full_context and api.full_context_status) or failure.status
    )
    response.headers.extend(failure.headers)
    response.headers.setdefault("X-Request-Id", visit.record.id)
    return response
