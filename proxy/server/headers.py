"""Which headers cross the proxy, in each direction."""

from multidict import CIMultiDict, CIMultiDictProxy

from proxy.config.schema import Upstream
from proxy.server.access import is_same_origin
from proxy.server.visit import Visit

_HOP_BY_HOP = frozenset(
    {"connection", "keep-alive", "proxy-authenticate", "proxy-authorization", "proxy-connection"}
    | {"te", "trailer", "transfer-encoding", "upgrade"}
)
_NOT_FOR_UPSTREAM = frozenset({"host", "expect", "x-proxy-profile"})
ABOUT_THE_BODY = frozenset({"content-length", "content-encoding", "content-md5", "content-digest", "digest", "etag"})
NO_BUFFERING = {"X-Accel-Buffering": "no"}  # for an nginx in front


def end_to_end(headers: CIMultiDictProxy[str], without: frozenset[str] = frozenset()) -> CIMultiDict[str]:
    named = ",".join(headers.getall("Connection", ())).lower().replace(" ", "").split(",")
    return CIMultiDict(
        [
            (name, value)
            for name, value in headers.items()
            if (lower := name.lower()) not in _HOP_BY_HOP and lower not in without and lower not in named
        ]
    )


def for_upstream(visit: Visit, upstream: Upstream, without: frozenset[str] = frozenset()) -> CIMultiDict[str]:
    """The upstream sees its own Host. An Origin that matched ours matches that; any other stays foreign."""
    headers = end_to_end(visit.request.headers, _NOT_FOR_UPSTREAM | without)
    if "Origin" in headers and is_same_origin(visit):
        headers["Origin"] = upstream.origin
    for name in ("Authorization", "X-Api-Key"):
        headers.popall(name, None)
    headers.extend(credentials(visit, upstream))
    return headers


def credentials(visit: Visit | None, upstream: Upstream) -> dict[str, str]:
    """The upstream's key, which is not lent to other sites' pages; or the client's, unless it is the proxy's own."""
    if upstream.api_key and (visit is None or visit.trusted):
        return {"Authorization": f"Bearer {upstream.api_key}"}
    if visit is None:
        return {}
    sent = visit.request.headers
    return {
        name: sent[name]
        for name in ("Authorization", "X-Api-Key")
        if name in sent and name not in visit.own_key_headers
    }
