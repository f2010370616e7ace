"""Where every request comes in: admitted, sent down one of four ways, and accounted for.

the proxy's own pages  |  discovery  |  a generation, which is rewritten  |  the relay
"""

import asyncio
from collections.abc import AsyncIterator, Callable

from aiohttp import web
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from proxy.config.schema import Config
from proxy.failure import Failure
from proxy.jsonio import Json, dumps
from proxy.plan import Plan, Planner
from proxy.server import discovery, inspector
from proxy.server.access import admit, is_preflight
from proxy.server.bodies import check_length, request_text
from proxy.server.catalog import Catalog
from proxy.server.log import log, origin
from proxy.server.metrics import Metrics
from proxy.server.pool import Pool
from proxy.server.relay import Relay
from proxy.server.rewrite import Generation
from proxy.server.transport import Transport
from proxy.server.visit import Visit
from proxy.wire import ollama
from proxy.wire.apis import BY_PATH, CHAT, CHAT_PATH, Api
from proxy.wire.body import Body
from proxy.wire.writers import Writer, writer_for

SERVER_OPTIONS: Json = {
    "handler_cancellation": True,  # by default, generation goes on after the client has left
    "auto_decompress": False,  # by default, an unpacked body is relayed under its old Content-Encoding
    "access_log": None,
}
_CLIENT_LEFT = 499  # nginx's number for it


class Proxy:
    """Made inside the running event loop."""

    def __init__(self, config: Config) -> None:
        self._transport = Transport()
        self._catalog = Catalog(self._transport)
        self._metrics = Metrics()
        self._pool = Pool(self._metrics)
        self._inspector = inspector.Inspector()
        self._advised: set[str] = set()
        self.visits: set[Visit] = set()
        self.closing = False
        self.configure(config)
        self.app = web.Application()
        self.app.router.add_route("*", "/{path:(?s:.*)}", self._handle)
        self.app.cleanup_ctx.append(self._lifetime)

    def configure(self, config: Config) -> None:
        """For the requests that come from now on."""
        self.planner = Planner(config)
        self._pool.configure(config)
        if not config.inspector:
            self._inspector.records.clear()
        for upstream in config.upstreams.values():
            if upstream.max_concurrent:  # later it may be too busy to say
                self._catalog.refresh(upstream)

    async def _lifetime(self, app: web.Application) -> AsyncIterator[None]:
        yield
        self._catalog.close()
        await self._transport.close()

    async def _handle(self, request: web.Request) -> web.StreamResponse:
        visit = Visit(request, self.planner)
        record, own = visit.record, visit.path.startswith("/_proxy/")
        if not own:
            self.visits.add(visit)
        try:
            if self.closing:
                raise Failure(503, "The proxy is shutting down", headers=[("Retry-After", "1")])
            response = await (self._own_page(visit) if own else self._dispatch(visit))
        except Failure as failure:
            response = _error_response(visit, failure)
        except (asyncio.CancelledError, ConnectionError):
            record.status = 101 if record.status == 101 else _CLIENT_LEFT  # a WebSocket has no other end
            raise asyncio.CancelledError from None
        except RecursionError:
            response = _error_response(visit, Failure(400, "The JSON is nested too deeply"))
        except Exception as error:
            log.error("fault in the proxy", id=record.id, error=origin(error))
            response = _error_response(visit, Failure(500, f"A fault in the proxy; its log has it under {record.id}"))
        else:
            record.status = response.status
        finally:
            if not own:
                self.visits.discard(visit)
                self._account(visit)
        if self.closing:
            response.force_close()
        return response

    async def _dispatch(self, visit: Visit) -> web.StreamResponse:
        request, path = visit.request, visit.path
        keyed = admit(visit, needs_key=not (path in discovery.KEYLESS or is_preflight(visit)))
        named = visit.named_profile or request.headers.get("X-Proxy-Profile") or None
        visit.record.profile = visit.planner.profile(named, keyed, request.headers)
        check_length(visit)
        if is_preflight(visit):
            return await self._relay(visit)
        if path in BY_PATH and request.method == "POST":
            target = path + "".join(visit.target.partition("?")[1:])
            return await self._generate(visit, BY_PATH[path], Body(await request_text(visit)), target, writer_for)
        if path == "/api/chat":
            return await self._ollama_chat(visit)
        merged = path == "/v1/models" and request.method == "GET" and discovery.merges_models(visit.planner)
        if call := discovery.merged_list if merged else discovery.OLLAMA_CALLS.get(path):
            visit.record.api = "discovery"
            return _json(await call(visit, self._catalog))
        if path.startswith("/api/"):
            discovery.refuse_unsupported(path)
        if f"{path}/".startswith("/v1/stream/"):
            raise Failure(404, "The proxy does not replay streams, since a replay would pass by its rules")
        return await self._relay(visit)

    async def _generate(
        self, visit: Visit, api: Api, body: Body, target: str, new_writer: Callable[[Plan], Writer]
    ) -> web.StreamResponse:
        record = visit.record
        record.api, record.model = api.name, body.model
        record.route = visit.planner.route(record.model, visit.path, target.partition("?")[0])
        if visit.config.inspector:
            self._inspector.watch(record)
        plan = visit.planner.plan(api, body, record.route, record.profile)
        upstreams = await self._catalog.upstreams_for(visit, record.route, plan.model)
        return await Generation(visit, plan, target, new_writer(plan), self._transport).run(self._pool, upstreams)

    async def _ollama_chat(self, visit: Visit) -> web.StreamResponse:
        chat = ollama.chat_request(Body(await request_text(visit)))
        chat["model"] = await self._catalog.known_name(visit, chat["model"])
        if not chat["messages"]:  # how Ollama's clients have a model loaded
            return web.Response(
                body=ollama.line(chat["model"], done=True, done_reason="load"), content_type="application/json"
            )
        return await self._generate(visit, CHAT, Body(chat), CHAT_PATH, ollama.OllamaWriter)

    async def _relay(self, visit: Visit) -> web.StreamResponse:
        record, relay = visit.record, Relay(visit, self._transport)
        record.api = "relay"
        record.model = await relay.model()
        record.route = visit.planner.route(record.model, visit.path)
        upstreams = await self._catalog.upstreams_for(visit, record.route, record.model)
        return await self._pool.serve(visit, upstreams, relay.attempt, slot=visit.request.method == "POST")

    async def _own_page(self, visit: Visit) -> web.Response:
        match visit.path:
            case "/_proxy/health":
                return _json({"status": "ok"})
            case "/_proxy/ready":
                ready = await self._catalog.any_up(visit.planner)
                return _json({"status": "ok" if ready else "no upstream is ready"}, 200 if ready else 503)
            case inspector.PAGE | inspector.DATA:
                return self._inspector.answer(visit)
        admit(visit, needs_key=True)
        if visit.path != "/_proxy/metrics":
            raise Failure(404, "The proxy's own pages are health, ready, metrics and inspect")
        self._metrics.open_streams.set(len(self.visits))
        self._metrics.queue_depth.clear()
        for name, upstream in visit.config.servers.items():
            self._metrics.queue_depth.labels(name).set(self._pool.queued(upstream))
        return web.Response(body=generate_latest(self._metrics.registry), headers={"Content-Type": CONTENT_TYPE_LATEST})

    def _account(self, visit: Visit) -> None:
        record = visit.record
        record.duration = record.elapsed()
        self._metrics.count(record)
        (log.warning if record.error else log.info)("request", **record.summary())
        tag, model = record.tally.unopened_tag, record.model[:200]
        news = model not in self._advised and len(self._advised) < 1000
        if tag and news and record.api == CHAT.name and record.upstream:
            self._advised.add(model)
            changes, new_route = visit.planner.to_open(model, record.upstream)
            changes += [f"routes: [{new_route}]"] if new_route else []
            log.warning(
                "a reply had a closing tag that nothing opened; if the chat template opens the block, this mends it",
                model=model,
                tag=tag,
                setting="; ".join(changes) or "think: {opened: always}",
            )


def _json(data: Json, status: int = 200) -> web.Response:
    return web.Response(status=status, body=dumps(data), content_type="application/json")


def _error_response(visit: Visit, failure: Failure) -> web.Response:
    visit.record.error = failure.cause
    if visit.record.status:  # headers have gone out, so only a broken connection can say it
        visit.hang_up()
    else:
        visit.record.status = failure.status
    in_ollama = visit.path.startswith("/api/")
    response = _json({"error": failure.message} if in_ollama else failure.body(), failure.status)
    response.headers.extend(failure.headers)
    return response
