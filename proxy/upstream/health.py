"""Whether each upstream works, and whether its models suit an agent: for `check` and the status page alike."""

import asyncio
from collections.abc import Iterable
from typing import NamedTuple

from proxy.agents import TERMINAL_AGENTS
from proxy.agents.warnings import warning_about
from proxy.config.routing import Router
from proxy.config.schema import Config, Upstream
from proxy.failure import Failure
from proxy.upstream.capabilities import CapabilityCache
from proxy.upstream.catalog import Catalog
from proxy.upstream.headers import OWN_CREDENTIALS, Credentials
from proxy.upstream.listing import offered
from proxy.wire.models import Capabilities, Model

NO_MODELS = "The upstream lists no chat models. Get one, as with `ollama pull NAME`, or state them in the config."


class Health(NamedTuple):
    models: dict[str, Model]
    answers: bool
    problem: str | None = None
    takes_requests: bool = False  # it may, though it lacks a model that the config states
    is_unused: bool = False  # a default port, where another one works


async def health_of_upstreams(
    catalog: Catalog, config: Config, credentials: Credentials = OWN_CREDENTIALS, patience: float | None = None
) -> dict[str, Health]:
    async def in_time(name: str) -> Health:
        try:
            return await asyncio.wait_for(_health(catalog, config, name, credentials), patience)
        except TimeoutError:
            models = offered(name, config.servers[name], catalog.known(config.servers[name]))
            return Health(models, answers=False, problem=f"It has not answered in {patience} s; it may just be busy")

    found = dict(zip(config.servers, await asyncio.gather(*map(in_time, config.servers)), strict=True))
    if config.uses_default_ports and any(one.takes_requests for one in found.values()):
        return {name: one._replace(is_unused=not one.takes_requests) for name, one in found.items()}
    return found


async def _health(catalog: Catalog, config: Config, name: str, credentials: Credentials) -> Health:
    upstream = config.servers[name]
    listing = await catalog.refresh(upstream, credentials)
    models, failure = offered(name, upstream, listing), listing.problem(upstream)
    if upstream.api_key and credentials.may_use_upstream_key and not failure:
        failure = await catalog.key_refusal(upstream)
    if failure:
        return Health(models, listing.up, failure.message)
    missing = [one for one in upstream.models if listing.entries and upstream.name_for(one) not in listing.by_any_name]
    return Health(models, answers=True, problem=f"it does not list {missing}" if missing else None, takes_requests=True)


async def chat_models_of(
    capabilities: CapabilityCache,
    router: Router,
    health: dict[str, Health],
    credentials: Credentials = OWN_CREDENTIALS,
    patience: float | None = None,
) -> list[tuple[Upstream, Capabilities]]:
    """Those that the upstreams describe in time. For the others, the upstream's health says why."""

    async def described(model: Model) -> list[tuple[Upstream, Capabilities]]:
        try:
            found = await asyncio.wait_for(capabilities.for_clients(router, None, [model], credentials), patience)
        except (Failure, TimeoutError):
            return []
        return [(router.config.servers[model.upstream], one) for one in found if one.purpose == "chat"]

    listed = [model for one in health.values() if one.answers for model in one.models.values()]
    lists = await asyncio.gather(*(described(model) for model in listed if not model.may_be_uninstalled))
    return [pair for pairs in lists for pair in pairs]


def model_warnings(health: dict[str, Health], models: Iterable[Capabilities]) -> list[str]:
    if any(one.takes_requests for one in health.values()) and not any(one.models for one in health.values()):
        return [NO_MODELS]
    return list(dict.fromkeys(filter(None, (warning_about(model, TERMINAL_AGENTS) for model in models))))
