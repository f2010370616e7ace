"""One client request: where it is going, and the objects that each own one part of its state."""

import re
from collections.abc import Awaitable, Callable
from functools import lru_cache
from typing import TypeVar
from urllib.parse import unquote

from aiohttp import ClientResponse, web
from multidict import CIMultiDict

from proxy.config.routing import Router, Routing
from proxy.config.schema import Config, Upstream
from proxy.observe.record import Record
from proxy.rewrite.beliefs import Beliefs
from proxy.server.outlet import Outlet
from proxy.upstream.credentials import KEY_HEADERS, Credentials
from proxy.upstream.headers import ABOUT_THE_BODY, end_to_end
from proxy.upstream.trip import Trip
from proxy.upstream.upstreams import Upstreams
from proxy.wire.body import Body

_PROFILE_PREFIX = re.compile(r"/+p/+([^/?]+)")
_NOT_FOR_UPSTREAM = frozenset({"host", "expect", "x-proxy-profile", *map(str.lower, KEY_HEADERS)})
# With X-Conversation-Id, llama-server goes on generating after the client left, and keeps the raw text for replay.
_NOT_WITH_A_NEW_BODY = ABOUT_THE_BODY | {"x-conversation-id"}
T = TypeVar("T")
_NOT_ADMITTED = Credentials({}, may_use_upstream_key=False)


@lru_cache(maxsize=64)
def split_target(target: str) -> tuple[str | None, str, str]:
    """The profile that the URL names; the path and query to relay, as spelled; the path in its one plain spelling."""
    profile = None
    if prefix := _PROFILE_PREFIX.match(target):
        profile, target = unquote(prefix[1]), target[prefix.end() :]
    parts: list[str] = []
    for part in unquote(target.partition("?")[0]).split("/"):
        if part == "..":
            del parts[-1:]
        elif part not in ("", "."):
            parts.append(part)
    return profile, "/" + target.lstrip("/"), "/" + "/".join(parts)


class Visit:
    """It keeps the config that it began with, whatever is loaded meanwhile."""

    def __init__(self, request: web.Request, router: Router, beliefs: Beliefs, upstreams: Upstreams) -> None:
        self.request = request
        self.router = router
        self.beliefs = beliefs
        self.upstreams = upstreams
        self.config: Config = router.config
        target = request.raw_path if request.raw_path.startswith("/") else request.rel_url.raw_path_qs
        self.named_profile, self.target, self.path = split_target(target)
        self.sent_body: bytes | None = None  # this and the next are kept once they are read
        self.body: Body | None = None
        self.profile: str | None = None
        self.credentials = _NOT_ADMITTED
        self.record = Record(request.method, self.path)  # what is reported; nothing is decided by it
        self.outlet = Outlet(request)  # whether headers are out
        self.trip = Trip()  # whether another upstream may be tried

    @property
    def is_same_origin(self) -> bool:
        headers = self.request.headers
        return headers.get("Origin", "").lower().partition("://")[2] == headers.get("Host", "?").lower()

    def headers_for(self, upstream: Upstream, without: frozenset[str] = frozenset()) -> CIMultiDict[str]:
        """The upstream sees its own Host. An Origin that matched ours matches that; any other stays foreign."""
        headers = end_to_end(self.request.headers, _NOT_FOR_UPSTREAM | without)
        if "Origin" in headers and self.is_same_origin:
            headers["Origin"] = upstream.origin
        headers.extend(self.credentials.headers_for(upstream))
        return headers

    async def route(self, model: str, *upstream_paths: str) -> tuple[Routing, list[str]]:
        """The rules for a request that names this model, and the upstreams to try."""
        routing = self.router.resolve(model, self.profile, self.path, *upstream_paths)
        self.record.model, self.record.route = model, routing.route
        return routing, await self.upstreams.catalog.upstreams_for(
            self.router, routing.route, routing.model, self.credentials
        )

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
