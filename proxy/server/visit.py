"""One client request: where it is going, and the objects that each own one part of its state."""

import re
from functools import lru_cache
from urllib.parse import unquote

from aiohttp import web
from multidict import CIMultiDict

from proxy.config.routing import Router
from proxy.config.schema import Config, Upstream
from proxy.observe.record import Record
from proxy.rewrite.beliefs import Beliefs
from proxy.server.outlet import Outlet
from proxy.upstream.credentials import KEY_HEADERS, Credentials
from proxy.upstream.headers import end_to_end
from proxy.upstream.trip import Trip

_PROFILE_PREFIX = re.compile(r"/+p/+([^/?]+)")
_NOT_FOR_UPSTREAM = frozenset({"host", "expect", "x-proxy-profile", *map(str.lower, KEY_HEADERS)})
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

    def __init__(self, request: web.Request, router: Router, beliefs: Beliefs) -> None:
        self.request = request
        self.router = router
        self.beliefs = beliefs
        self.config: Config = router.config
        target = request.raw_path if request.raw_path.startswith("/") else request.rel_url.raw_path_qs
        self.named_profile, self.target, self.path = split_target(target)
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
