"""The headers that a proxy may pass on, in either direction."""

from multidict import CIMultiDict, CIMultiDictProxy

_HOP_BY_HOP = frozenset(
    {"connection", "keep-alive", "proxy-authenticate", "proxy-authorization", "proxy-connection"}
    | {"te", "trailer", "transfer-encoding", "upgrade"}
)
ABOUT_THE_BODY = frozenset({"content-length", "content-encoding", "content-md5", "content-digest", "digest", "etag"})


def end_to_end(headers: CIMultiDictProxy[str], without: frozenset[str] = frozenset()) -> CIMultiDict[str]:
    named = ",".join(headers.getall("Connection", ())).lower().replace(" ", "").split(",")
    return CIMultiDict(
        [
            (name, value)
            for name, value in headers.items()
            if (lower := name.lower()) not in _HOP_BY_HOP and lower not in without and lower not in named
        ]
    )
