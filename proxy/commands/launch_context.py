"""Gives an agent the context that it needs, on a server that loads a model as it is asked to, and keeps it loaded."""

import asyncio
import contextlib
from collections.abc import AsyncIterator

from msgspec.structs import replace

from proxy.config.schema import Upstream
from proxy.failure import Failure
from proxy.server.app import Proxy
from proxy.upstream.headers import OWN_CREDENTIALS
from proxy.wire.dialects import OllamaSettings
from proxy.wire.models import Capabilities

_RENEWAL_SECONDS = 60
# Not for ever, so that a model is unloaded as usual after the launcher has ended, or was killed.
_KEEP_LOADED = OllamaSettings({"keep_alive": "5m"})


def with_enough_context(models: list[Capabilities], small: Capabilities | None, needed: int) -> list[Capabilities]:
    """The models, with the context that each will be asked for. The first is the one in use, and has been loaded.

    It is asked for even where it is enough now: that may be an earlier launch's, and not the server's default.
    """
    default = models[0].context if models[0].context_source == "server" else None
    raised = []
    for model in models:
        is_only_for_titles = model == small and model is not models[0]
        if model.server.loads_as_asked and model.context_source != "config" and not is_only_for_titles:
            wanted = max(needed, model.context or default or 0)
            model = replace(model, context=min(wanted, model.trained_context or wanted), context_source="config")
        raised.append(model)
    return raised


@contextlib.asynccontextmanager
async def keeping_loaded(proxy: Proxy, models: list[Capabilities]) -> AsyncIterator[None]:
    """Has the proxy ask for the models' contexts. It loads the first at once, and keeps loaded whichever is in use."""
    wanted = [model for model in models if model.context_to_ask_for]
    listed = await proxy.upstreams.catalog.models(proxy.router, None, OWN_CREDENTIALS) if wanted else {}
    renewals = []
    for model in wanted:
        if (found := listed.get(model.name)) and model.context_to_ask_for:
            upstream = proxy.router.config.servers[found.upstream]
            proxy.upstreams.capabilities.ask_for_context(upstream, found.served_as, model.context_to_ask_for)
            renewals.append(_renew(proxy, upstream, found.served_as, loads_it=model is models[0]))
    tasks = list(map(asyncio.create_task, renewals))
    try:
        yield
    finally:
        for task in tasks:
            task.cancel()


async def _renew(proxy: Proxy, upstream: Upstream, name: str, *, loads_it: bool) -> None:
    """Keeps a model loaded while it is loaded as we ask. Loading it again could evict one that the user has picked."""
    cache = proxy.upstreams.capabilities
    patience = proxy.router.config.timeouts.idle
    while True:
        if not loads_it:
            await asyncio.sleep(_RENEWAL_SECONDS)
        with contextlib.suppress(Failure):  # the agent's next request will meet the same error, and show it
            model = await cache.for_request(upstream, name, OWN_CREDENTIALS, anew=True)
            if loads_it or model.loaded_context == model.context:
                await cache.load(upstream, model, _KEEP_LOADED, OWN_CREDENTIALS, patience)
        loads_it = False
