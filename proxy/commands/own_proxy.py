"""A proxy that a command runs for itself, on a loopback port that every user of the machine can reach."""

import contextlib
from collections.abc import AsyncIterator

from aiohttp import web

from proxy.config.schema import Config, Listen
from proxy.observe.log import log
from proxy.server.access import is_among, key_in_header
from proxy.server.app import Proxy
from proxy.server.client_stream import json_response
from proxy.server.listening import listening
from proxy.server.pages import inspector, own_pages
from proxy.server.pages.session import has_session
from proxy.upstream.headers import KEY_HEADERS

# These ask no upstream. The inspector checks the key by itself, and its page is where the owner types it.
_OPEN_PATHS = ("/_proxy/health", inspector.PAGE, inspector.DATA)
_REFUSAL = f"This proxy serves only the command that started it. With --inspector, its owner can open {inspector.PAGE}"


@contextlib.asynccontextmanager
async def own_proxy(config: Config, key: str, port: int = 0) -> AsyncIterator[tuple[Proxy, str]]:
    """Runs a proxy that requires `key`, or one of the config's `auth.api_keys`, and gives it and its address.

    It is stricter than one that keeps running: even a list of models needs a key, since the upstream's key is used to
    get it. No key that a client sends is passed on to an upstream.
    """
    auth = config.auth.model_copy(update={"api_keys": [key, *config.auth.api_keys]})
    config = config.model_copy(update={"auth": auth})
    proxy = Proxy(config)

    async def handle(http: web.BaseRequest) -> web.StreamResponse:
        http = _without_other_keys(http, auth.api_keys)
        has_key = any(name in http.headers for name in KEY_HEADERS)
        if has_key or _needs_no_key(http, proxy.router.config):
            return await proxy.handle(http)
        log.info("refused a request without the key", method=http.method, path=http.path[:200])
        response = json_response({"error": {"type": "authentication_error", "message": _REFUSAL}}, 401)
        response.headers["WWW-Authenticate"] = "Bearer"
        return response

    async with contextlib.aclosing(proxy), listening(handle, Listen(port=port)) as (_, port):
        proxy.configure(config.model_copy(update={"listen": Listen(port=port)}))  # the port names the pages' cookie
        yield proxy, f"http://127.0.0.1:{port}"


def _without_other_keys(http: web.BaseRequest, own_keys: list[str]) -> web.BaseRequest:
    """Drops each key that is not the proxy's: an agent may send the one that the user has for a cloud."""
    headers = http.headers.copy()
    for name in KEY_HEADERS:
        for value in headers.popall(name, ()):
            if is_among(key_in_header(value), own_keys):
                headers.add(name, value)
    return http.clone(headers=headers)


def _needs_no_key(http: web.BaseRequest, config: Config) -> bool:
    """Whether it asks for an open path, or for the status page with the owner's cookie."""
    path = http.raw_path.partition("?")[0].rstrip("/")
    return path in _OPEN_PATHS or (f"{path}/" == own_pages.PREFIX and has_session(http, config))
