"""Resolves a request's path once, so that what is judged is what is sent.

A path has many spellings. If the proxy read one as a harmless route and the server read it as another, a request would
get around the keys and the rules. For example, with an upstream whose base is /api/v1:

    The client asks for        `path`                `relayed`
    -------------------------  --------------------  --------------------
    /v1/a%2fb                  /v1/a/b               /v1/a%2fb
    /v1/x/%2e%2e/a             /v1/a                 /v1/a
    /p/copilot/v1/models?a=1   /v1/models            /v1/models?a=1
    /api/v1/chat/completions   /v1/chat/completions  /v1/chat/completions
"""

import re
from functools import lru_cache
from typing import NamedTuple
from urllib.parse import quote, unquote

from proxy.apis import registry

_PROFILE_PREFIX = re.compile(r"/+p/+([^/?]+)")


class Target(NamedTuple):
    """The forms of one request's path: for the log, for matching, and for sending on."""

    profile: str | None  # the one that the URL names
    client_path: str  # in its one plain spelling
    path: str  # the same, but with /v1 in place of an upstream's own base
    plain: str  # that path, escaped again, and the query as it was spelled
    relayed: str  # the path and query to pass on: as they were spelled, where that can only mean `path`


@lru_cache(maxsize=64)
def resolve(raw_target: str, upstream_bases: tuple[str, ...]) -> Target:
    """Returns the forms of a request's target. `upstream_bases` are such as /api/v1, in lower case."""
    spelled, mark, query = raw_target.partition("#")[0].partition("?")
    profile = None
    if prefix := _PROFILE_PREFIX.match(spelled):
        profile = unquote(prefix[1])
        spelled = spelled[prefix.end() :]
    spelled = "/" + spelled.lstrip("/")
    segments = unquote(spelled).split("/")
    client_path = _without_dots(segments)
    base = next((base for base in upstream_bases if client_path.lower().startswith(f"{base}/")), "")
    version = "/v1" if base else ""
    path = registry.usual_spelling(version + client_path[len(base) :])
    plain = quote(path, safe="/:@") + mark + query
    has_dots = "." in segments or ".." in segments
    base_is_spelled_plainly = not base or spelled.startswith(f"{base}/")
    is_unambiguous = base_is_spelled_plainly and not has_dots
    as_spelled = version + spelled[len(base) :] + mark + query
    return Target(profile, client_path, path, plain, as_spelled if is_unambiguous else plain)


def _without_dots(segments: list[str]) -> str:
    """Joins a path's segments, with `.`, `..` and empty ones resolved. It never climbs above the root."""
    kept: list[str] = []
    for segment in segments:
        if segment == "..":
            del kept[-1:]
        elif segment not in ("", "."):
            kept.append(segment)
    return "/" + "/".join(kept)
