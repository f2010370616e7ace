"""Resolves a request's path once, so that what is judged is what is sent."""

import re
from functools import lru_cache
from typing import NamedTuple
from urllib.parse import quote, unquote

from proxy.apis import registry

_PROFILE_PREFIX = re.compile(r"/+p/+([^/?]+)")


class Target(NamedTuple):
    profile: str | None  # the one that the URL names
    client_path: str  # in its one plain spelling
    path: str  # the same, but with /v1 in place of an upstream's own base
    plain: str  # that path, escaped again, and the query as it was spelled
    relayed: str  # the path and query to pass on: as they were spelled, where that can only mean `path`


@lru_cache(maxsize=64)
def resolve(raw_target: str, upstream_bases: tuple[str, ...]) -> Target:
    """`upstream_bases`: such as /api/v1, in lower case."""
    spelled, mark, query = raw_target.partition("#")[0].partition("?")
    profile = None
    if prefix := _PROFILE_PREFIX.match(spelled):
        profile, spelled = unquote(prefix[1]), spelled[prefix.end() :]
    spelled = "/" + spelled.lstrip("/")
    segments = unquote(spelled).split("/")
    client_path = _without_dots(segments)
    base = next((base for base in upstream_bases if client_path.lower().startswith(f"{base}/")), "")
    version = "/v1" if base else ""
    path = registry.usual_spelling(version + client_path[len(base) :])
    plain = quote(path, safe="/:@") + mark + query
    is_unambiguous = {".", ".."}.isdisjoint(segments) and (not base or spelled.startswith(f"{base}/"))
    as_spelled = version + spelled[len(base) :] + mark + query
    return Target(profile, client_path, path, plain, as_spelled if is_unambiguous else plain)


def _without_dots(segments: list[str]) -> str:
    kept: list[str] = []
    for segment in segments:
        if segment == "..":
            del kept[-1:]
        elif segment not in ("", "."):
            kept.append(segment)
    return "/" + "/".join(kept)
