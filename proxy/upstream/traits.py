"""What each model on each upstream can do, as last reported."""

import asyncio
import time
from collections import OrderedDict
from typing import NamedTuple
from urllib.parse import quote

from msgspec.structs import replace

from proxy.config.routing import Router
from proxy.config.schema import StatedModel, Upstream
from proxy.failure import Failure
from proxy.upstream.catalog import Catalog
from proxy.upstream.headers import OWN_CREDENTIALS, Credentials
from proxy.upstream.listing import offered
from proxy.wire.dialects import CHAT_PATH
from proxy.wire.models import Model, Offer, Traits, find_model, traits_of

MOST_MODELS = 256
FRESH_SECONDS = 30.0
_WAIT_SECONDS = 0.25  # for newer traits, where older ones are at hand: enough for any server that is not busy

_Key = tuple[str, str, StatedModel]  # the upstream's URL, its name for the model, and what the config states


class _Known(NamedTuple):
    traits: Traits
    is_complete: bool  # the upstream has said all that it has to say
    stale_at: float


class TraitsCache:
    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self._known: OrderedDict[_Key, _Known] = OrderedDict()  # the one that was asked about last comes last

    async def for_request(self, upstream: Upstream, model: str, credentials: Credentials) -> Traits:
        """Under the upstream's name for the model. It waits for the network only where they are unknown or stale."""
        unlisted = Model(model, "", upstream.name_for(model), {}, upstream.models.get(model, StatedModel()))
        known = self._known.get(key := (upstream.url, unlisted.served_as, unlisted.stated))

        async def ask() -> Traits:
            listing = await self._catalog.refresh(upstream, credentials)
            listed = find_model(offered("", upstream, listing), model)  # a lone llama-server takes any name
            return (await self._ask(upstream, listed or unlisted, key, credentials))[0]

        if not known or time.monotonic() >= known.stale_at:
            asking = self._catalog.shared((*key, *credentials.headers_for(upstream).values()), ask)
            await asyncio.wait([asking], timeout=_WAIT_SECONDS if known else None)
            if not known or asking.done():
                return asking.result()
        return replace(known.traits, is_llama_server=self._catalog.was_llama_server(upstream))

    async def for_clients(
        self, router: Router, profile: str | None, models: list[Model], credentials: Credentials
    ) -> list[Traits]:
        """Under the names that clients know. The upstreams are asked anew."""

        async def ask(upstream: Upstream, model: Model) -> Traits:
            traits, failure = await self._ask(
                upstream, model, (upstream.url, model.served_as, model.stated), credentials
            )
            if failure and failure.status == 503:  # it is still loading
                raise failure
            rules = router.resolve(model.name, profile, CHAT_PATH).rules
            has_tools_as_text = rules.allows_tools_as_text and model.stated.tools is not False  # rule X4
            return replace(traits, name=model.name, tools=traits.tools or has_tools_as_text)

        return await asyncio.gather(*(ask(router.config.servers[model.upstream], model) for model in models))

    async def offer(self, router: Router, credentials: Credentials = OWN_CREDENTIALS) -> Offer:
        models = list((await self._catalog.models(router, None, credentials)).values())
        return Offer(await self.for_clients(router, None, models, credentials), bool(router.config.auth.api_keys))

    async def _ask(
        self, upstream: Upstream, model: Model, key: _Key, credentials: Credentials
    ) -> tuple[Traits, Failure | None]:
        """Where the upstream does not say, what it said last still holds."""
        props, failure = None, self._catalog.known(upstream).failure
        if model.loaded and not failure:
            query = f"?model={quote(model.served_as, safe='', errors='replace')}&autoload=false"
            try:
                target = "/props" + (query if model.is_from_llama_router else "")
                props = await self._catalog.get(upstream, target, credentials.headers_for(upstream))
            except Failure as refusal:
                failure = refusal
        traits = replace(traits_of(model, props, is_llama_server=self._catalog.was_llama_server(upstream)), name=key[1])
        says_more_soon = not model.loaded or (failure is not None and failure.status in (401, 403, 502, 503))
        is_complete = not (says_more_soon or (failure and failure.status == 504))  # a busy one is left in peace
        if (known := self._known.pop(key, None)) and known.is_complete and not is_complete:
            traits, is_complete = known.traits, True
        self._known[key] = _Known(traits, is_complete, 0 if says_more_soon else time.monotonic() + FRESH_SECONDS)
        if len(self._known) > MOST_MODELS:
            self._known.popitem(last=False)
        return traits, failure
