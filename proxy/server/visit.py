"""One client request: where it is going, and the objects that each own one part of its state."""

from collections.abc import Awaitable, Callable
from typing import TypeVar

from aiohttp import ClientResponse, web
from multidict import CIMultiDict

from proxy.config.routing import Router, Routing
from proxy.config.schema import Config, Upstream
from proxy.observe.record import Record
from proxy.rewrite.beliefs import Beliefs
from proxy.server.outlet import Outlet
from proxy.server.paths import resolve
from proxy.upstream.alarms import Alarms
from proxy.upstream.credentials import KEY_HEADERS, Credentials
from proxy.upstream.headers import ABOUT_THE_BODY, end_to_end
from proxy.upstream.trip import Trip
from proxy.upstream.upstreams import Upstreams
from proxy.wire.body import Body

_NOT_FOR_UPSTREAM = frozenset({"host", "expect", "x-proxy-profile", *map(str.lower, KEY_HEADERS)})
# With X-Conversation-Id, llama-server goes on generating after the client left, and keeps the raw text for replay.
_NOT_WITH_A_NEW_BODY = ABOUT_THE_BODY | {"x-conversation-id"}
_NOT_ADMITTED = Credentials({}, may_use_upstream_key=False)

T = TypeVar("T")
Routed = tuple[Routing, list[str]]  # the rules for a request, and the names of the upstreams to try


class Visit:
    """It keeps the config that it began with, whatever is loaded meanwhile."""

    def __init__(
        self, request: web.BaseRequest, router: Router, beliefs: Beliefs, upstreams: Upstreams, alarms: Alarms
    ) -> None:
        self.request = request
        self.router = router
        self.beliefs = beliefs
        self.upstreams = upstreams
        self.alarms = alarms
        self.config: Config = router.config
        target = request.raw_path if request.raw_path.startswith("/") else request.rel_url.raw_path_qs
        self.target = resolve(target, self.config.upstream_bases)
        self.path = self.target.path
        self.sent_body: bytes | None = None  # this and the next are kept once they are read
        self.body: Body | None = None
        self.profile: str | None = None
        self.credentials = _NOT_ADMITTED
        self.record = Record(request.method, self.target.client_path)  # what is reported; nothing is decided by it
        self.outlet = Outlet(request, self.config.timeouts.idle)  # whether headers are out
        self.trip = Trip(alarms)  # whether another upstream may be tried

    @property
    def is_same_origin(self) -> bool:
        headers = self.request.headers
        return headers.get("Origin", "").lower().partition("://")[2] == headers.get("Host", "?").lower()

    def headers_for(self, upstream: Upstream, without: frozenset[str] = frozenset()) -> CIMultiDict[str]:
        """The proxy's own Origin is left out, since servers differ in which they allow. A foreign one stays."""
        headers = end_to_end(self.request.headers, _NOT_FOR_UPSTREAM, without)
        if "Origin" in headers and self.is_same_origin:
            del headers["Origin"]
        headers.extend(self.credentials.headers_for(upstream))
        return headers

    async def route(self, model: str, *upstream_paths: str) -> Routed:
        routing = self.router.resolve(model, self.profile, self.target.client_path, self.path, *upstream_paths)
        self.record.model, self.record.route = model, routing.route
        return routing, await self.upstreams.chooser.upstreams_for(
            self.router, routing.route, routing.model, self.credentials
        )

    async def route_without_rules(self, model: str, *upstream_paths: str) -> tuple[str, list[str]]:
        """The model that is meant, and the upstreams to try."""
        route = self.router.route(model, self.profile, self.target.client_path, self.path, *upstream_paths)
        self.record.model, self.record.route = model, route
        meant = self.router.alias_target(model, route)
        return meant, await self.upstreams.chooser.upstreams_for(self.router, route, meant, self.credentials)

    async def wait_for_client(self) -> None:
        """Until it has taken most of what was written."""
        with self.trip.waiting_for_client():
            await self.outlet.drain()

    async def any_is_llama_server(self, names: list[str]) -> bool:
        servers, catalog = self.config.servers, self.upstreams.catalog
        return any([await catalog.is_llama_server(servers[name], self.credentials) for name in names])

    def serve(
        self, names: list[str], attempt: Callable[[Upstream, bool], Awaitable[T]], *, takes_slot: bool
    ) -> Awaitable[T]:
        return self.upstreams.pool.serve(self.trip, self.record, self.config, names, attempt, takes_slot=takes_slot)

    def post_json(
        self, upstream: Upstream, target: str, body: bytes, *, is_translated: bool
    ) -> Awaitable[ClientResponse]:
        headers = self.headers_for(upstream, _NOT_WITH_A_NEW_BODY)
        headers["Accept-Encoding"] = "identity"
        if "Origin" not in headers:  # a page's type stays, since an upstream may refuse a form from another site
            headers["Content-Type"] = "application/json"
        if is_translated and "X-Api-Key" in headers:  # a server with only OpenAI's API does not read that one
            headers.setdefault("Authorization", f"Bearer {headers['X-Api-Key']}")
        return self.upstreams.transport.send(
            upstream, "POST", target, headers, body, connect=self.config.timeouts.connect
        )
