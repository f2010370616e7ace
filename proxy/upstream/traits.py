"""What each model on each upstream can do, as last reported."""

import asyncio
import contextlib
import time
from collections.abc import Mapping
from typing import Any, NamedTuple
from urllib.parse import quote

from msgspec.structs import replace

from proxy.config.routing import Router
from proxy.config.schema import StatedModel, Upstream
from proxy.failure import Failure
from proxy.jsonio import Json, dig
from proxy.upstream.catalog import Catalog
from proxy.upstream.headers import OWN_CREDENTIALS, Credentials
from proxy.upstream.listing import offered
from proxy.upstream.recent import Recent
from proxy.wire.dialects import CHAT_PATH
from proxy.wire.models import Model, Offer, Traits, find_model, is_from_a_catalogue, traits_of
from proxy.wire.ollama_models import with_ollamas_word

FRESH_SECONDS = 30.0
_WAIT_SECONDS = 0.25  # for newer traits, where older ones are at hand: enough for any server that is not busy

_Key = tuple[str, str, StatedModel]  # the upstream's URL, its name for the model, and what the config states


def _key(upstream: Upstream, model: Model) -> _Key:
    return upstream.url, model.served_as, model.stated


class _Known(NamedTuple):
    traits: Traits
    is_complete: bool  # the upstream has said all that it has to say
    stale_at: float


class TraitsCache:
    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self._known = Recent[_Known]()
        self._observed = Recent[Json]()  # by the upstream's URL and its name for the model

    def observe(self, upstream: Upstream, name: str, **traits: Any) -> None:
        """For those that no upstream reports, but that its replies and refusals show."""
        self._observed.put((upstream.url, name), (self._observed.get((upstream.url, name)) or {}) | traits)

    def with_observed(self, upstream: Upstream, traits: Traits) -> Traits:
        return replace(traits, **observed) if (observed := self._observed.get((upstream.url, traits.name))) else traits

    def is_complete(self, upstream: Upstream, model: str) -> bool:
        """Not if the upstream was loading, busy or locked when it was asked."""
        known = self._known.get((upstream.url, upstream.name_for(model), upstream.stated(model)))
        return known is not None and known.is_complete

    async def for_request(self, upstream: Upstream, model: str, credentials: Credentials) -> Traits:
        """Under the upstream's name for the model. It waits for the network only where they are unknown or stale."""
        unlisted = Model(model, "", upstream.name_for(model), {}, upstream.stated(model))
        known = self._known.get(key := _key(upstream, unlisted))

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

    async def after_loading(self, upstream: Upstream, model: str, credentials: Credentials, patience: float) -> Traits:
        """Has Ollama load a model as a chat would. Only then does it say which context that chat will get."""
        unlisted = Model(model, "", upstream.name_for(model), {}, upstream.stated(model))
        with contextlib.suppress(Failure):  # the chat itself will meet the same error
            headers = credentials.headers_for(upstream)
            await self._catalog.get(upstream, "/api/generate", headers, {"model": unlisted.served_as}, patience)
        return (await self._ask(upstream, unlisted, _key(upstream, unlisted), credentials))[0]

    async def for_clients(
        self, router: Router, profile: str | None, models: list[Model], credentials: Credentials
    ) -> list[Traits]:
        """Under the names that clients know. The upstreams are asked anew."""

        async def ask(upstream: Upstream, model: Model) -> Traits:
            traits, failure = await self._ask(upstream, model, _key(upstream, model), credentials)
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
        failure = self._catalog.known(upstream).failure
        traits = replace(traits_of(model, None), name=key[1])
        if model.loaded and not failure:
            try:
                traits = await self._reported(upstream, model, traits, credentials.headers_for(upstream))
            except Failure as refusal:
                failure = refusal
        traits = replace(traits, is_llama_server=self._catalog.was_llama_server(upstream))
        says_more_soon = not model.loaded or (failure is not None and failure.status in (401, 403, 502, 503))
        is_complete = not (says_more_soon or (failure and failure.status == 504))  # a busy one is left in peace
        if (known := self._known.get(key)) and known.is_complete and not is_complete:
            traits, is_complete = known.traits, True
        if known and traits.is_ollama and not traits.context:  # Ollama has unloaded it
            traits = replace(traits, context=known.traits.context)
        self._known.put(key, _Known(traits, is_complete, 0 if says_more_soon else time.monotonic() + FRESH_SECONDS))
        return traits, failure

    async def _reported(self, upstream: Upstream, model: Model, listed: Traits, headers: Mapping[str, str]) -> Traits:
        """From llama-server's /props, or else from Ollama's own API, which some NPU servers only imitate."""
        query = f"?model={quote(model.served_as, safe='', errors='replace')}&autoload=false"
        try:
            props = await self._catalog.get(upstream, "/props" + (query if model.is_from_llama_router else ""), headers)
            return replace(traits_of(model, props), name=listed.name)
        except Failure as failure:
            if failure.status != 404 or model.labels is not None or is_from_a_catalogue(model.entry):
                raise
        if not isinstance(running := dig(await self._catalog.get(upstream, "/api/ps", headers), "models"), list):
            return listed
        shown = await self._catalog.get(upstream, "/api/show", headers, {"model": listed.name})
        return with_ollamas_word(listed, model.stated, shown, running)
