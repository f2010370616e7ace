"""What each model on each upstream can do, as last reported."""

import asyncio
import contextlib
import dataclasses
import time
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, NamedTuple
from urllib.parse import quote

from msgspec.structs import replace

from proxy.config.routing import Profiles, Router
from proxy.config.schema import StatedModel, Upstream
from proxy.failure import Failure
from proxy.jsonio import Json, dig, listed
from proxy.upstream.catalog import Catalog, offered
from proxy.upstream.headers import Credentials
from proxy.upstream.recent import Recent
from proxy.wire import model_reports as reports
from proxy.wire.dialects import CHAT_PATH, OllamaSettings
from proxy.wire.models import Capabilities, Model, capabilities_of, find_model
from proxy.wire.ollama_request import OLLAMA_CHAT_PATH, loading_fields
from proxy.wire.servers import SERVERS

FRESH_SECONDS = 30.0
_WAIT_SECONDS = 0.25  # for newer capabilities, where older ones are at hand: enough for any server that is not busy
_HAS_ONLY_A_LIST = ("FastFlowLM", "rkllama")  # by `owned_by`. They imitate Ollama's routes, but not what those do

_Key = tuple[str, str, StatedModel]  # the upstream's URL, its name for the model, and what the config states


def _key(upstream: Upstream, model: str) -> _Key:
    return upstream.url, upstream.name_for(model), upstream.stated(model)


class _Known(NamedTuple):
    capabilities: Capabilities
    is_complete: bool  # the upstream has said all that it has to say
    was_answered: bool  # it was not too busy to
    stale_at: float


class CapabilityCache:
    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self._known = Recent[_Known]()
        self._observed = Recent[Json]()  # by the upstream's URL and its name for the model
        self._asked_contexts: dict[tuple[str, str], int] = {}  # likewise

    def ask_for_context(self, upstream: Upstream, name: str, tokens: int) -> None:
        """From now on, treats the model as if the config stated this context."""
        self._asked_contexts[upstream.url, name] = tokens
        self._known.forget_upstream(upstream.url)

    def observe(self, upstream: Upstream, name: str, **capabilities: Any) -> None:
        """For those that no upstream reports, but that its replies and refusals show."""
        self._observed.put((upstream.url, name), (self._observed.get((upstream.url, name)) or {}) | capabilities)

    def forget(self, url: str) -> None:
        self._known.forget_upstream(url)
        self._observed.forget_upstream(url)

    def with_observed(self, upstream: Upstream, capabilities: Capabilities) -> Capabilities:
        observed = self._observed.get((upstream.url, capabilities.name))
        return replace(capabilities, **observed) if observed else capabilities

    def latest(self, upstream: Upstream, model: str) -> Capabilities | None:
        """Without asking the upstream."""
        known = self._known.get(_key(upstream, model))
        return known.capabilities if known else None

    def is_complete(self, upstream: Upstream, model: str) -> bool:
        """Not if the upstream was loading, busy or locked when it was asked."""
        known = self._known.get(_key(upstream, model))
        return known is not None and known.is_complete

    async def of_server(self, upstream: Upstream, model: str, credentials: Credentials) -> Capabilities:
        """As much as any request needs, with as little asking as can be: the kind of server, and how to load the model.

        The model's latest reply counts before the list, which a switch such as llama-swap writes itself.
        """
        name = upstream.name_for(model)
        known = self._known.get(_key(upstream, model))
        server_name = (self._observed.get((upstream.url, name)) or {}).get("server_name")
        if not server_name and known and known.was_answered:
            server_name = known.capabilities.server_name
        if not server_name and (named := await self._catalog.server_name(upstream, credentials)) != "other":
            server_name = named
        if server_name and SERVERS[server_name].chat_api == "openai":
            return Capabilities(name, server_name=server_name)
        return await self.for_request(upstream, model, credentials)

    async def load(
        self,
        upstream: Upstream,
        model: Capabilities,
        settings: OllamaSettings,
        credentials: Credentials,
        patience: float,
    ) -> Any:
        """Has a server that `loads_as_asked` load a model, or keep it loaded. Gives its answer. Raises Failure."""
        no_chat = {"model": model.name, "messages": [], "stream": False} | loading_fields(settings, model)
        return await self._catalog.get(upstream, OLLAMA_CHAT_PATH, credentials.headers_for(upstream), no_chat, patience)

    async def for_request(
        self, upstream: Upstream, model: str, credentials: Credentials, *, anew: bool = False
    ) -> Capabilities:
        """Under the upstream's name for the model. It waits for the network only where they are unknown or stale."""
        known = self._known.get(key := _key(upstream, model))
        if anew or not known or time.monotonic() >= known.stale_at:
            ask = partial(self._list_and_ask, upstream, model, credentials)
            asking = self._catalog.shared((*key, *credentials.headers_for(upstream).values()), ask)
            await asyncio.wait([asking], timeout=_WAIT_SECONDS if known else None)
            if not known or asking.done():
                return asking.result()
        return known.capabilities

    async def after_loading(
        self, upstream: Upstream, model: str, credentials: Credentials, patience: float
    ) -> Capabilities:
        """Has the upstream load a model, since only then does it say all about it."""
        name, headers = upstream.name_for(model), credentials.headers_for(upstream)
        with contextlib.suppress(Failure):  # the chat itself will meet the same error
            if self._model(upstream, model).router_status:
                await self._catalog.get(upstream, _props_of(name), headers, patience=patience)
            elif (latest := await self.for_request(upstream, model, credentials)).server.loads_as_asked:
                await self.load(upstream, latest, OllamaSettings(), credentials, patience)
            else:
                chat = {"model": name, "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1}
                await self._catalog.get(upstream, CHAT_PATH, headers, chat, patience)
        return await self._list_and_ask(upstream, model, credentials)

    async def for_clients(
        self, router: Router, profiles: Profiles, models: list[Model], credentials: Credentials
    ) -> list[Capabilities]:
        """Under the names that clients know. The upstreams are asked anew."""

        async def ask(upstream: Upstream, model: Model) -> Capabilities:
            key = upstream.url, model.served_as, model.stated
            capabilities, failure = await self._ask(upstream, model, key, credentials)
            if failure and failure.status == 503:  # it is still loading
                raise failure
            rules = router.resolve(model.name, profiles, CHAT_PATH).rules
            has_tools_as_text = rules.allows_tools_as_text and model.stated.tools is not False
            return replace(capabilities, name=model.name, tools=capabilities.tools or has_tools_as_text)

        return await asyncio.gather(*(ask(router.config.servers[model.upstream], model) for model in models))

    def _model(self, upstream: Upstream, model: str) -> Model:
        """It need not be listed: a lone llama-server takes any name."""
        found = find_model(offered("", upstream, self._catalog.known(upstream)), model)
        return found or Model(model, "", upstream.name_for(model), {}, upstream.stated(model))

    async def _list_and_ask(self, upstream: Upstream, model: str, credentials: Credentials) -> Capabilities:
        await self._catalog.refresh(upstream, credentials)
        return (await self._ask(upstream, self._model(upstream, model), _key(upstream, model), credentials))[0]

    async def _ask(
        self, upstream: Upstream, model: Model, key: _Key, credentials: Credentials
    ) -> tuple[Capabilities, Failure | None]:
        """Where the upstream does not say, what it said last still holds."""
        if asked_context := self._asked_contexts.get((upstream.url, model.served_as)):
            model = dataclasses.replace(model, stated=model.stated.model_copy(update={"context": asked_context}))
        listing, known = self._catalog.known(upstream), self._known.get(key)
        capabilities, failure = replace(capabilities_of(model, None), name=key[1]), listing.failure
        has_props = model.loaded or model.router_status == "sleeping"
        if has_props and not failure:
            get = partial(self._catalog.get, upstream, headers=credentials.headers_for(upstream))
            try:
                capabilities = await _reported(model, capabilities, get)
            except Failure as refusal:
                if refusal.status == 404 and f"'{model.served_as}' not found" in refusal.message:
                    return capabilities, refusal  # nothing is kept, since the model may be pulled at any moment
                failure = refusal
        says_more_soon = not has_props or (failure is not None and failure.status in (401, 403, 502, 503))
        is_complete = not (says_more_soon or (failure and failure.status == 504))  # a busy one is left in peace
        was_answered = is_complete and not (failure and failure.status == 504)
        if known and known.is_complete and failure and not was_answered:
            capabilities, is_complete = known.capabilities, True
        elif known and capabilities.context_awaits_loading and _has_had_a_context(known.capabilities):
            capabilities = replace(capabilities, context=known.capabilities.context, context_source="earlier")
        if (named := self._catalog.server_names.get(upstream.url, "other")) != "other":
            capabilities = replace(capabilities, server_name=named)
        stale_at = 0 if says_more_soon else time.monotonic() + FRESH_SECONDS
        self._known.put(key, _Known(capabilities, is_complete, was_answered, stale_at))
        return capabilities, failure


def _has_had_a_context(capabilities: Capabilities) -> bool:
    return bool(capabilities.context) and capabilities.context_source != "flags"


def _props_of(name: str) -> str:
    return f"/props?model={quote(name, safe='', errors='replace')}"


async def _reported(model: Model, from_list: Capabilities, get: Callable[..., Awaitable[Any]]) -> Capabilities:
    """From the first of the servers' own APIs that this upstream has."""

    async def page(target: str) -> Any:
        try:
            found = await get(target)
        except Failure as failure:
            if failure.status != 404:
                raise
            return None
        return None if dig(found, "error") else found  # LM Studio answers an unknown path with status 200

    name = from_list.name
    if props := await page(f"{_props_of(model.served_as)}&autoload=false" if model.router_status else "/props"):
        return replace(capabilities_of(model, props), name=name)
    if model.labels is not None:
        return reports.with_lemonades_report(from_list, await page("/v1/health"))
    if model.entry.get("owned_by") in _HAS_ONLY_A_LIST:
        return from_list
    if not isinstance(running := dig(await page("/api/ps"), "models"), list):
        return reports.with_lm_studios_report(from_list, listed(await page("/api/v1/models"), "models"))
    shown, loaded = await get("/api/show", body={"model": name}), reports.ollamas_entries_for(name, running)
    if running and not loaded:  # it may run as its copy
        installed = listed(await page("/api/tags"), "models")
        digests = [dig(one, "digest") for one in reports.ollamas_entries_for(name, installed)]
        loaded = [one for one in running if dig(one, "digest") in filter(None, digests)]
    if not loaded and (weights := reports.weights_and_context(shown)):  # or as another that was made from the same file
        others = [(one, await get("/api/show", body={"model": dig(one, "model")})) for one in running]
        loaded = [one for one, its_own in others if reports.weights_and_context(its_own) == weights]
    return reports.with_ollamas_report(from_list, model.stated, shown, loaded[0] if loaded else None)
