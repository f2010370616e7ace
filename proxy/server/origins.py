"""The Host and Origin checks that keep web pages away from a local server.

Any page that the user opens can make the browser send requests to this machine. It shows itself in one of two ways:

    Header                               Verdict
    -----------------------------------  --------------------------------------------------------
    Host: rebound.example                Unknown: a site may have pointed its name at this machine
    Host: [::1]:8081, or a.local         Known: no site can own an address or a local name
    Origin: https://site.example         Another site
    Origin: http://localhost:3000        Not another site, since it is on this machine
    Origin: vscode-file://vscode-app     Not another site, but a desktop app

A name in `auth.allowed_hosts` passes both checks. `access.py` says what follows from a verdict.
"""

import ipaddress
import re
from functools import lru_cache

from aiohttp import web

from proxy.config.routing import matches
from proxy.config.schema import Config
from proxy.failure import Failure

_AUTHORITY = re.compile(r"(?:\[([0-9a-f:.]+)\]|([\w.-]+?)\.?)(?::\d*)?")
_LOCAL_SUFFIXES = (".localhost", ".local", ".internal", ".home.arpa")


def require_known_host(http: web.BaseRequest, config: Config) -> None:
    """Raises 403 unless the Host is an address, a local name, or listed in the config.

    A site can point its own name at this machine (DNS rebinding), but no address and no local name.
    """
    name = _host_name(http.headers.get("Host", "localhost"))
    if name is None or not (_is_local_name(name) or _is_listed(name, config)):
        message = f"The host name `{(name or '?')[:100]}` is not known here; add it to auth.allowed_hosts"
        raise Failure(403, message)


def is_preflight(http: web.BaseRequest) -> bool:
    """Returns whether this is a browser's question before a request from another origin.

    Such a question never carries a key, and it is the upstream that answers it.
    """
    if http.method != "OPTIONS" or http.body_exists:
        return False
    return "Origin" in http.headers and "Access-Control-Request-Method" in http.headers


def is_same_origin(http: web.BaseRequest) -> bool:
    """Returns whether the Origin names the host and port that the request was sent to."""
    return http.headers.get("Origin", "").lower().partition("://")[2] == http.headers.get("Host", "?").lower()


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def is_from_other_site(http: web.BaseRequest, config: Config) -> bool:
    """Returns whether a page of a site that is neither this machine's nor listed has sent the request.

    A page's GET may have no Origin, so Referer and Sec-Fetch-Site count too. Editors and desktop apps have no Origin,
    or one with a scheme of their own.
    """
    page = http.headers.get("Origin") or http.headers.get("Referer")
    if page is None:
        return http.headers.get("Sec-Fetch-Site") == "cross-site"
    scheme, _, address = page.lower().partition("://")
    authority = address.partition("/")[0]
    if scheme not in ("http", "https", "null") or authority == http.headers.get("Host", "?").lower():
        return False
    name = _host_name(authority)
    return name is None or not (is_loopback(name) or _is_listed(name, config))


@lru_cache(maxsize=64)
def _host_name(authority: str) -> str | None:
    """Returns the host without port, brackets or final dot, as `::1` for `[::1]:80`. None if it is malformed."""
    found = _AUTHORITY.fullmatch(authority.lower())
    return found and (found[1] or found[2])


@lru_cache(maxsize=64)
def _is_local_name(name: str) -> bool:
    """Returns whether no site can own this: an address, a name with no dot, or one with a local suffix."""
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return "." not in name or name.endswith(_LOCAL_SUFFIXES)
    return True


def _is_listed(name: str, config: Config) -> bool:
    return matches([config.listen.host, *config.auth.allowed_hosts], name, re.IGNORECASE)
