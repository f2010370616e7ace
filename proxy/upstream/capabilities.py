"""Keeps what each model on each upstream can do, and decides when to ask again. `server_reports.py` does the asking.

Capabilities come from the upstream's reports, from what the config states, and from what replies have shown, which is
kept apart as *observed*. How long a report is kept depends on how the asking went:

    The upstream                        It is asked again      A complete earlier report
    ----------------------------------  ---------------------  ----------------------------------
    Answered                            After FRESH_SECONDS    Is replaced
    Was too busy (504)                  After FRESH_SECONDS    Still holds
    Was locked, down or still loading   By the next request    Still holds
    Lists the model as not loaded       By the next request    Is replaced, but may lend its context
"""

import asyncio
import contextlib
import dataclasses
import time
from functools import partial
from typing import Any, NamedTuple

from msgspec.structs import replace

from proxy.config.routing import Profiles, Router
from proxy.config.schema import StatedModel, Upstream
from proxy.failure import Failure
from proxy.jsonio import Json
from proxy.upstream.catalog import Catalog
from proxy.upstream.headers import Credentials
from proxy.upstream.inquirer import Inquirer
from proxy.upstream.listing import offered
from proxy.upstream.recent import Recent
from proxy.upstream.server_reports import props_of, reported_capabilities
from proxy.wire.dialects import CHAT_PATH, OllamaSettings
from proxy.wire.models import Capabilities, Model, capabilities_of, find_model
from proxy.wire.ollama_request import OLLAMA_CHAT_PATH, loading_fields
from proxy.wire.servers import SERVERS

FRESH_SECONDS = 30.0
_WAIT_SECONDS = 0.25  # for newer capabilities, where older ones are at hand: enough for any server that is not busy

_Key = tuple[str, str, StatedModel]  # the upstream's URL, its name for the model, and what the config states


def _key(upstream: Upstream, model: str) -> _Key:
    return upstream.url, upstream.name_for(model), upstream.stated(model)


class _Known(NamedTuple):
    """A model's latest report, and how far it can be relied on."""

    capabilities: Capabilities
    is_complete: bool  # the upstream has said all that it has to say
    was_answered: bool  # it was not too busy to
    stale_at: float


class CapabilityCache:
    """The capabilities of all models that were asked about lately. `Upstreams` has the only one.

    A parameter `model` that is a string is the client's name for it, and `name` is the upstream's.
    """

    def __init__(self, catalog: Catalog, inquirer: Inquirer) -> None:
        self._inquirer = inquirer
        self._catalog = catalog
        self._known = Recent[_Known]()
        self._observed = Recent[Json]()  # by the upstream's URL and its name for the model
        self._asked_contexts: dict[tuple[str, str], int] = {}  # likewise

    def ask_for_context(self, upstream: Upstream, name: str, tokens: int) -> None:
        """From now on, treats the model as if the config stated this context."""
        self._asked_contexts[upstream.url, name] = tokens
        self._known.forget_upstream(upstream.url)

    def observe(self, upstream: Upstream, name: str, **capabilities: Any) -> None:
        """Notes capabilities that no upstream reports, but that its replies and refusals show."""
        self._observed.put((upstream.url, name), (self._observed.get((upstream.url, name)) or {}) | capabilities)

    def forget(self, url: str) -> None:
        """Drops all that was reported or observed of an upstream's models."""
        self._known.forget_upstream(url)
        self._observed.forget_upstream(url)

    def with_observed(self, upstream: Upstream, capabilities: Capabilities) -> Capabilities:
        """Gives the capabilities with those from `observe` laid over them."""
        observed = self._observed.get((upstream.url, capabilities.name))
        return replace(capabilities, **observed) if observed else capabilities

    def latest(self, upstream: Upstream, model: str) -> Capabilities | None:
        """Gives the last report, however old, without asking the upstream. None if there is none."""
        known = self._known.get(_key(upstream, model))
        return known.capabilities if known else None

    def is_complete(self, upstream: Upstream, model: str) -> bool:
        """Tells whether the upstream has said all about the model, as one that is loading, busy or locked has not."""
        known = self._known.get(_key(upstream, model))
        return known is not None and known.is_complete

    async def of_server(self, upstream: Upstream, model: str, credentials: Credentials) -> Capabilities:
        """Gives only what every request needs, with the least asking: the kind of server, and how to load the model.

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
        return await self._inquirer.get(
            upstream, OLLAMA_CHAT_PATH, credentials.headers_for(upstream), no_chat, patience
        )

    async def for_request(
        self, upstream: Upstream, model: str, credentials: Credentials, *, anew: bool = False
    ) -> Capabilities:
        """Gives a model's capabilities, under the upstream's name for it.

        It asks the upstream only if they are unknown or stale, or if `anew`. With older ones at hand, it waits just a
        moment for the answer, which then arrives in the background.
        """
        key = _key(upstream, model)
        known = self._known.get(key)
        if anew or not known or time.monotonic() >= known.stale_at:
            ask = partial(self._list_and_ask, upstream, model, credentials)
            asking = self._inquirer.shared((*key, *credentials.headers_for(upstream).values()), ask)
            await asyncio.wait([asking], timeout=_WAIT_SECONDS if known else None)
            if not known or asking.done():
                return asking.result()
        return known.capabilities

    async def after_loading(
        self, upstream: Upstream, model: str, credentials: Credentials, patience: float
    ) -> Capabilities:
        """Has the upstream load a model, and gives its capabilities, since only then does it say all about it."""
        name = upstream.name_for(model)
        headers = credentials.headers_for(upstream)
        with contextlib.suppress(Failure):  # the chat itself will meet the same error
            if self._model(upstream, model).router_status:
                await self._inquirer.get(upstream, props_of(name), headers, patience=patience)
            elif (latest := await self.for_request(upstream, model, credentials)).server.loads_as_asked:
                await self.load(upstream, latest, OllamaSettings(), credentials, patience)
            else:
                chat = {"model": name, "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1}
                await self._inquirer.get(upstream, CHAT_PATH, headers, chat, patience)
        return await self._list_and_ask(upstream, model, credentials)

    async def for_clients(
        self, router: Router, profiles: Profiles, models: list[Model], credentials: Credentials
    ) -> list[Capabilities]:
        """Asks the upstreams anew, and gives the models' capabilities as clients are told them.

        They have the names that clients know, and a model counts as taking tools if the proxy can send them as text. It
        raises Failure while an upstream is still loading.
        """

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
        """Finds a model in the last list, or else makes one up, since a lone llama-server takes any name."""
        found = find_model(offered("", upstream, self._catalog.known(upstream)), model)
        return found or Model(model, "", upstream.name_for(model), {}, upstream.stated(model))

    async def _list_and_ask(self, upstream: Upstream, model: str, credentials: Credentials) -> Capabilities:
        await self._catalog.refresh(upstream, credentials)
        capabilities, _ = await self._ask(upstream, self._model(upstream, model), _key(upstream, model), credentials)
        return capabilities

    async def _ask(
        self, upstream: Upstream, model: Model, key: _Key, credentials: Credentials
    ) -> tuple[Capabilities, Failure | None]:
        """Asks about a model and keeps the report, as the table above says. Also gives any failure."""
        if asked_context := self._asked_contexts.get((upstream.url, model.served_as)):
            model = dataclasses.replace(model, stated=model.stated.model_copy(update={"context": asked_context}))
        known = self._known.get(key)
        _, name, _ = key
        capabilities = replace(capabilities_of(model, None), name=name)
        failure = self._catalog.known(upstream).failure
        has_props = model.loaded or model.router_status == "sleeping"
        if has_props and not failure:
            get = partial(self._inquirer.get, upstream, headers=credentials.headers_for(upstream))
            try:
                capabilities = await reported_capabilities(model, capabilities, get)
            except Failure as refusal:
                if refusal.status == 404 and f"'{model.served_as}' not found" in refusal.message:
                    return capabilities, refusal  # nothing is kept, since the model may be pulled at any moment
                failure = refusal
        says_more_soon = not has_props or (failure is not None and failure.status in (401, 403, 502, 503))
        is_busy = failure is not None and failure.status == 504  # it is left in peace for FRESH_SECONDS
        was_answered = not (says_more_soon or is_busy)
        is_complete = was_answered
        has_failed_for_now = failure is not None and not was_answered
        if known and known.is_complete and has_failed_for_now:
            capabilities = known.capabilities
            is_complete = True
        elif known and capabilities.context_awaits_loading and _has_had_a_context(known.capabilities):
            capabilities = replace(capabilities, context=known.capabilities.context, context_source="earlier")
        if (named := self._inquirer.server_names.get(upstream.url, "other")) != "other":
            capabilities = replace(capabilities, server_name=named)
        stale_at = 0 if says_more_soon else time.monotonic() + FRESH_SECONDS
        self._known.put(key, _Known(capabilities, is_complete, was_answered, stale_at))
        return capabilities, failure


def _has_had_a_context(capabilities: Capabilities) -> bool:
    """Tells whether a report has a context that is more than a reading of the server's flags."""
    return bool(capabilities.context) and capabilities.context_source != "flags"
