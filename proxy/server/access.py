"""Who may ask: keys, and the Host and Origin checks that keep web pages away from a local server."""

import hmac
import ipaddress
import re
from functools import lru_cache
from typing import NamedTuple

from aiohttp import web

from proxy.config.routing import matches
from proxy.config.schema import Config
from proxy.failure import Failure
from proxy.upstream.headers import KEY_HEADERS, OWN_CREDENTIALS, Credentials

_AUTHORITY = re.compile(r"(?:\[([0-9a-f:.]+)\]|([\w.-]+?)\.?)(?::\d*)?")
_LOCAL_SUFFIXES = (".localhost", ".local", ".internal", ".home.arpa")


class Admission(NamedTuple):
    credentials: Credentials
    profiles_of_key: list[str] | None  # those that have the client's key; None if it sent none of the proxy's keys


def admit(http: web.BaseRequest, config: Config, *, needs_key: bool) -> Admission:
    """Checks a request's key, or else its Host. Raises 401 or 403."""
    headers = http.headers
    profiles: list[str] = []
    with_proxy_key = set()
    for header in KEY_HEADERS if config.has_keys else ():
        for value in headers.getall(header, ()):
            key = key_in_header(value)
            owners = [name for name, profile in config.profiles.items() if is_among(key, profile.api_keys)]
            if is_among(key, config.auth.api_keys) or owners:
                with_proxy_key.add(header)
                profiles += owners
    if not with_proxy_key:
        if needs_key and config.auth.api_keys:
            message = "The key is missing or wrong. Send the proxy's as `Authorization: Bearer KEY` or `X-Api-Key: KEY`"
            raise Failure(401, message, headers=[("WWW-Authenticate", "Bearer")])
        require_known_host(http, config)
    other_keys = {name: headers[name] for name in KEY_HEADERS if name in headers and name not in with_proxy_key}
    keyless = keyless_credentials(http, config)
    credentials = Credentials(other_keys, bool(with_proxy_key) or keyless.may_use_upstream_key, keyless.origin)
    return Admission(credentials, profiles if with_proxy_key else None)


def key_in_header(value: str) -> str:
    return re.sub(r"(?i)^bearer\s+", "", value.strip())


def keyless_credentials(http: web.BaseRequest, config: Config) -> Credentials:
    if is_preflight(http) or _from_other_site(http, config):
        return Credentials({}, may_use_upstream_key=False, origin=http.headers.get("Origin"))
    return OWN_CREDENTIALS


def hide_upstreams_from_a_stranger(failure: Failure, http: web.BaseRequest, config: Config) -> None:
    """Some calls need no key, and their errors may hold an upstream's address."""
    if config.auth.api_keys and any(upstream.origin in failure.message for upstream in config.servers.values()):
        try:
            admit(http, config, needs_key=True)
        except Failure:
            failure.message, failure.fields = "No upstream can answer this now. With a key, the error says why", {}


def require_known_host(http: web.BaseRequest, config: Config) -> None:
    """A site can point its own name at this machine (DNS rebinding), but no address and no local name."""
    name = _host_name(http.headers.get("Host", "localhost"))
    if name is None or not (_is_local_name(name) or _is_listed(name, config)):
        message = f"The host name `{(name or '?')[:100]}` is not known here; add it to auth.allowed_hosts"
        raise Failure(403, message)


def is_preflight(http: web.BaseRequest) -> bool:
    """A browser's question before a request from another origin. It never carries a key; the upstream answers."""
    if http.method != "OPTIONS" or http.body_exists:
        return False
    return "Origin" in http.headers and "Access-Control-Request-Method" in http.headers


def is_same_origin(http: web.BaseRequest) -> bool:
    return http.headers.get("Origin", "").lower().partition("://")[2] == http.headers.get("Host", "?").lower()


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _from_other_site(http: web.BaseRequest, config: Config) -> bool:
    """A page's GET may have no Origin. Editors and desktop apps have none, or one with a scheme of their own."""
    if (page := http.headers.get("Origin") or http.headers.get("Referer")) is None:
        return http.headers.get("Sec-Fetch-Site") == "cross-site"
    scheme, _, address = page.lower().partition("://")
    authority = address.partition("/")[0]
    if scheme not in ("http", "https", "null") or authority == http.headers.get("Host", "?").lower():
        return False
    name = _host_name(authority)
    return name is None or not (is_loopback(name) or _is_listed(name, config))


def is_among(key: str, keys: list[str]) -> bool:
    """It takes the same time whichever key matches."""
    sent = key.encode(errors="surrogateescape")
    return sum(hmac.compare_digest(sent, known.encode(errors="surrogateescape")) for known in keys) > 0


@lru_cache(maxsize=64)
def _host_name(authority: str) -> str | None:
    found = _AUTHORITY.fullmatch(authority.lower())
    return found and (found[1] or found[2])


@lru_cache(maxsize=64)
def _is_local_name(name: str) -> bool:
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return "." not in name or name.endswith(_LOCAL_SUFFIXES)
    return True


def _is_listed(name: str, config: Config) -> bool:
    return matches([config.listen.host, *config.auth.allowed_hosts], name, re.IGNORECASE)


def has_session(http: web.BaseRequest, config: Config) -> bool:
    """By the cookie with which a key is typed only once. It is not the key, and opens only the proxy's own pages."""
    return is_among(http.cookies.get(_cookie_name(config), ""), list(map(_cookie_value, config.auth.api_keys)))


def begin_session(response: web.StreamResponse, key: str, config: Config) -> None:
    """If it is one of the owner's keys. The path keeps the cookie from upstreams."""
    if is_among(key, config.auth.api_keys):
        response.set_cookie(_cookie_name(config), _cookie_value(key), path="/_proxy", httponly=True, samesite="Strict")


def _cookie_name(config: Config) -> str:
    return f"think_proxy_{config.listen.port}"  # a browser shares cookies between ports


def _cookie_value(key: str) -> str:
    return hmac.new(key.encode(errors="replace"), b"think-proxy pages", "sha256").hexdigest()
