"""The headers that a proxy may pass on, in either direction."""

from multidict import CIMultiDict, CIMultiDictProxy

_HOP_BY_HOP = frozenset(
    {"connection", "keep-alive", "proxy-authenticate", "proxy-authorization", "proxy-connection"}
    | {"te", "trailer", "transfer-encoding", "upgrade"}
)
ABOUT_THE_BODY = frozenset({"content-length", "content-encoding", "content-md5", "content-digest", "digest", "etag"})


def end_to_end(headers: CIMultiDictProxy[str], *without: frozenset[str]) -> CIMultiDict[str]:
    """The names in `without` are in lower case."""
    kept, present = headers.copy(), set(map(str.lower, headers))
    named = ",".join(headers.getall("Connection")).lower().replace(" ", "").split(",") if "Connection" in kept else ()
    for unwanted in (_HOP_BY_HOP, named, *without):
        for name in present.intersection(unwanted):
            kept.popall(name, None)
    return kept
