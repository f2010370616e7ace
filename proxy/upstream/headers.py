"""Decides which headers a proxy may pass on, in either direction, and which key an upstream is sent."""

from collections.abc import Mapping

import msgspec
from multidict import CIMultiDict, CIMultiDictProxy

from proxy.config.schema import Upstream

KEY_HEADERS = ("Authorization", "X-Api-Key")
_HOP_BY_HOP = frozenset(
    {"connection", "keep-alive", "proxy-authenticate", "proxy-authorization", "proxy-connection"}
    | {"te", "trailer", "transfer-encoding", "upgrade"}
)
ABOUT_THE_BODY = frozenset({"content-length", "content-encoding", "content-md5", "content-digest", "digest", "etag"})


def end_to_end(headers: CIMultiDictProxy[str], *without: frozenset[str]) -> CIMultiDict[str]:
    """Copies the headers, less those that are about one connection and those in `without`, given in lower case."""
    kept = headers.copy()
    present = set(map(str.lower, headers))
    named = ",".join(headers.getall("Connection")).lower().replace(" ", "").split(",") if "Connection" in kept else ()
    for unwanted in (_HOP_BY_HOP, named, *without):
        for name in present.intersection(unwanted):
            kept.popall(name, None)
    return kept


class Credentials(msgspec.Struct, frozen=True):
    """Which key an upstream is sent, and on whose behalf."""

    client_keys: Mapping[str, str]  # by header; none of them is one of the proxy's own keys
    may_use_upstream_key: bool  # not so for another site's page that acts without a key
    origin: str | None = None  # that page's, so that the upstream's own check decides on all that is sent for it

    def headers_for(self, upstream: Upstream) -> Mapping[str, str]:
        """Gives the headers with the key: the upstream's own if it has one that may be used, else the client's."""
        uses_own = upstream.api_key and self.may_use_upstream_key
        keys = {"Authorization": f"Bearer {upstream.api_key}"} if uses_own else self.client_keys
        return {**keys, "Origin": self.origin} if self.origin else keys


OWN_CREDENTIALS = Credentials({}, may_use_upstream_key=True)  # for what the proxy asks by itself
