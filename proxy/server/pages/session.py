"""The cookie by which a key is typed once for both pages. It is not the key, and opens nothing but those pages."""

import hmac

from aiohttp import web

from proxy.config.schema import Config
from proxy.server.access import is_among


def has_session(http: web.BaseRequest, config: Config) -> bool:
    return is_among(http.cookies.get(_name(config), ""), list(map(_token, config.auth.api_keys)))


def begin_session(response: web.StreamResponse, key: str, config: Config) -> None:
    """If it is one of the owner's keys. The path keeps the cookie from upstreams."""
    if is_among(key, config.auth.api_keys):
        response.set_cookie(_name(config), _token(key), path="/_proxy", httponly=True, samesite="Strict")


def _name(config: Config) -> str:
    return f"think_proxy_{config.listen.port}"  # a browser shares cookies between ports


def _token(key: str) -> str:
    return hmac.new(key.encode(errors="replace"), b"think-proxy pages", "sha256").hexdigest()
