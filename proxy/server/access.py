"""Who may ask, judged by keys, and which key the request then carries upstream.

    The request has                     It is               An upstream's own key is
    ----------------------------------  ------------------  --------------------------------------
    The owner's key, or a profile's     Admitted            Lent to it
    Neither, and one is needed          Refused with 401
    Neither, and an unknown Host        Refused with 403
    Neither, and another site's Origin  Admitted            Not lent, so that no page can spend it
    Neither, otherwise                  Admitted            Lent to it

A key is needed if `auth.api_keys` has any, and the route is not a keyless one. A header that holds one of the proxy's
keys never goes upstream. `origins.py` judges Host and Origin, and `pages/session.py` has the pages' cookie.
"""

import hmac
import re
from typing import NamedTuple

from aiohttp import web

from proxy.config.schema import Config
from proxy.failure import Failure
from proxy.server.origins import is_from_other_site, is_preflight, require_known_host
from proxy.upstream.headers import KEY_HEADERS, OWN_CREDENTIALS, Credentials


class Admission(NamedTuple):
    """What `admit` has found out about a request that may go on."""

    credentials: Credentials
    profiles_of_key: list[str] | None  # those that have the client's key; None if it sent none of the proxy's keys


def admit(http: web.BaseRequest, config: Config, *, needs_key: bool) -> Admission:
    """Checks a request's key, or else its Host, and returns what it may use. Raises 401 or 403."""
    headers = http.headers
    with_proxy_key, profiles = _find_proxy_keys(http, config)
    if not with_proxy_key:
        if needs_key and config.auth.api_keys:
            message = "The key is missing or wrong. Send the proxy's as `Authorization: Bearer KEY` or `X-Api-Key: KEY`"
            raise Failure(401, message, headers=[("WWW-Authenticate", "Bearer")])
        require_known_host(http, config)
    other_keys = {name: headers[name] for name in KEY_HEADERS if name in headers and name not in with_proxy_key}
    keyless = keyless_credentials(http, config)
    may_use_upstream_key = bool(with_proxy_key) or keyless.may_use_upstream_key
    credentials = Credentials(other_keys, may_use_upstream_key, keyless.origin)
    return Admission(credentials, profiles if with_proxy_key else None)


def _find_proxy_keys(http: web.BaseRequest, config: Config) -> tuple[set[str], list[str]]:
    """Returns the names of the headers that hold one of the proxy's keys, and the profiles that have those keys."""
    header_names: set[str] = set()
    profiles: list[str] = []
    if not config.has_keys:
        return header_names, profiles
    for header in KEY_HEADERS:
        for value in http.headers.getall(header, ()):
            key = key_in_header(value)
            profiles_of_key = [name for name, profile in config.profiles.items() if is_among(key, profile.api_keys)]
            if is_among(key, config.auth.api_keys) or profiles_of_key:
                header_names.add(header)
                profiles += profiles_of_key
    return header_names, profiles


def key_in_header(value: str) -> str:
    """Returns the key in a header's value, which is either `Bearer KEY` or the bare key."""
    return re.sub(r"(?i)^bearer\s+", "", value.strip())


def keyless_credentials(http: web.BaseRequest, config: Config) -> Credentials:
    """Returns the credentials of a request with no key. Another site's page is not lent an upstream's key."""
    if is_preflight(http) or is_from_other_site(http, config):
        return Credentials({}, may_use_upstream_key=False, origin=http.headers.get("Origin"))
    return OWN_CREDENTIALS


def hide_upstreams_from_a_stranger(failure: Failure, http: web.BaseRequest, config: Config) -> None:
    """Replaces an error that names an upstream's address, if there are keys and the client has none.

    Some calls need no key, so anyone may get their errors.
    """
    if config.auth.api_keys and any(upstream.origin in failure.message for upstream in config.servers.values()):
        try:
            admit(http, config, needs_key=True)
        except Failure:
            failure.message = "No upstream can answer this now. With a key, the error says why"
            failure.fields = {}


def is_among(key: str, keys: list[str]) -> bool:
    """Returns whether a key is one of these. It compares all, so that it takes the same time whichever matches."""
    sent = key.encode(errors="surrogateescape")
    comparisons = [hmac.compare_digest(sent, known.encode(errors="surrogateescape")) for known in keys]
    return any(comparisons)
