"""A proxy that a command runs for itself, on a loopback port."""

import contextlib
from collections.abc import AsyncIterator

from aiohttp import web

from proxy.config.schema import Auth, Config, Listen
from proxy.server.app import Proxy
from proxy.server.run import listening
from proxy.upstream.headers import KEY_HEADERS


@contextlib.asynccontextmanager
async def own_proxy(config: Config, key: str, port: int = 0) -> AsyncIterator[str]:
    """Gives its address. If the config has keys, it also takes `key`. No other key is passed on to an upstream."""
    if config.auth.api_keys:
        config = config.model_copy(update={"auth": Auth(api_keys=[key, *config.auth.api_keys])})
    proxy = Proxy(config)

    async def handle(http: web.BaseRequest) -> web.StreamResponse:
        headers = http.headers.copy()
        for name in KEY_HEADERS:
            if not (config.auth.api_keys and headers.get(name, "").endswith(key)):
                headers.popall(name, None)
        return await proxy.handle(http.clone(headers=headers))

    async with contextlib.aclosing(proxy), listening(handle, Listen(port=port)) as (_, port):
        yield f"http://127.0.0.1:{port}"
