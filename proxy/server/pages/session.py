"""The cookie with which the owner types a key into the proxy's pages only once.

It is a hash made with the key, not the key itself, and it opens only the proxy's own pages. Nothing is stored, so a
cookie holds for as long as its key is in the config.
"""

import hmac

from aiohttp import web

from proxy.config.schema import Config
from proxy.server.access import is_among


def has_session(http: web.BaseRequest, config: Config) -> bool:
    """Returns whether the request has the cookie of one of the owner's keys."""
    return is_among(http.cookies.get(_cookie_name(config), ""), list(map(_cookie_value, config.auth.api_keys)))


def begin_session(response: web.StreamResponse, key: str, config: Config) -> None:
    """Sets the cookie, if the key is one of the owner's. Its path keeps it from being relayed to upstreams."""
    if is_among(key, config.auth.api_keys):
        response.set_cookie(_cookie_name(config), _cookie_value(key), path="/_proxy", httponly=True, samesite="Strict")


def _cookie_name(config: Config) -> str:
    return f"think_proxy_{config.listen.port}"  # a browser shares cookies between ports


def _cookie_value(key: str) -> str:
    return hmac.new(key.encode(errors="replace"), b"think-proxy pages", "sha256").hexdigest()
