"""Whether each upstream works, and whether its models suit an agent: for `check` and the status page alike."""

import asyncio
import contextlib
from typing import NamedTuple

from proxy.agents import TERMINAL_AGENTS
from proxy.agents.warnings import Caution, about_the_context, about_tools, cautions
from proxy.config.routing import NO_PROFILES, Router
from proxy.config.schema import Config
from proxy.failure import Failure
from proxy.upstream.headers import OWN_CREDENTIALS, Credentials
from proxy.upstream.listing import offered
from proxy.upstream.overflows import Overflow
from proxy.upstream.upstreams import Upstreams
from proxy.wire.models import Capabilities, Model
from proxy.wire.servers import SERVERS

NO_MODELS = "The upstream lists no chat models. Get one, as with `ollama pull NAME`, or state them in the config."


class Health(NamedTuple):
    """How one upstream is doing, as `check` and the status page show it."""

    models: dict[str, Model]
    answers: bool
    problem: str | None = None
    takes_requests: bool = False  # it may, though it lacks a model that the config states
    is_unused: bool = False  # a default port, where another one works


async def health_of_upstreams(
    upstreams: Upstreams, router: Router, credentials: Credentials = OWN_CREDENTIALS, patience: float | None = None
) -> tuple[dict[str, Health], list[Caution]]:
    """Gives each upstream's health by its name, and warnings about the chat models that are described in time."""
    config = router.config

    async def in_time(name: str) -> Health:
        try:
            async with asyncio.timeout(patience):
                return await _health(upstreams, config, name, credentials)
        except TimeoutError:
            models = offered(name, config.servers[name], upstreams.catalog.known(config.servers[name]))
            return Health(models, answers=False, problem=f"It has not answered in {patience} s; it may just be busy")

    async def described_in_time(model: Model) -> Capabilities | None:
        with contextlib.suppress(Failure, TimeoutError):  # then its upstream's health says why
            async with asyncio.timeout(patience):
                (described,) = await upstreams.capabilities.for_clients(router, NO_PROFILES, [model], credentials)
                return described
        return None

    health = dict(zip(config.servers, await asyncio.gather(*map(in_time, config.servers)), strict=True))
    any_works = any(state.takes_requests for state in health.values())
    if any_works and config.uses_default_ports:
        health = {name: state._replace(is_unused=not state.takes_requests) for name, state in health.items()}
    if any_works and not any(state.models for state in health.values()):
        return health, [Caution(NO_MODELS)]
    listed = [model for state in health.values() if state.answers for model in state.models.values()]
    installed = [model for model in listed if not model.may_be_uninstalled]
    descriptions = await asyncio.gather(*map(described_in_time, installed))
    chat_models: list[Capabilities] = []
    from_traffic: list[str | None] = []
    for model, described in zip(installed, descriptions, strict=True):
        if described and described.purpose == "chat":
            chat_models.append(described)
            if overflow := upstreams.overflows.of(config.servers[model.upstream], model.served_as, described):
                from_traffic.append(_about_overflow(described, overflow))
    from_traffic += [upstreams.read_prompts.rivalry(upstream.url) for upstream in config.servers.values()]
    warnings = [*cautions(chat_models, _about_context), *cautions(chat_models, about_tools)]
    return health, warnings + [Caution(text) for text in dict.fromkeys(from_traffic) if text]


async def _health(upstreams: Upstreams, config: Config, name: str, credentials: Credentials) -> Health:
    """Asks one upstream for its list, tries its key, and looks for the models that the config states."""
    upstream = config.servers[name]
    listing = await upstreams.catalog.refresh(upstream, credentials)
    models = offered(name, upstream, listing)
    failure = listing.problem(upstream)
    # A server may give its list to anyone, and still refuse a chat for its key. Its /props shows that.
    server = SERVERS[upstreams.inquirer.server_names.get(upstream.url, "other")]
    may_need_a_key = upstream.api_key or server.lists_for_anyone
    if may_need_a_key and credentials.may_use_upstream_key and not failure:
        try:
            await upstreams.inquirer.get(upstream, "/props", credentials.headers_for(upstream))
        except Failure as refusal:
            failure = refusal if refusal.status == 401 else None
    if failure:
        return Health(models, listing.up, failure.message)
    missing = [
        model for model in upstream.models if listing.entries and upstream.name_for(model) not in listing.by_any_name
    ]
    return Health(models, answers=True, problem=f"it does not list {missing}" if missing else None, takes_requests=True)


def _about_context(model: Capabilities) -> list[str]:
    """Words what is wrong with a model's context. That it is unknown until the model is loaded is no fault."""
    return [] if model.context_awaits_loading else about_the_context(model, TERMINAL_AGENTS)


def _about_overflow(model: Capabilities, overflow: Overflow) -> str:
    size = f" of {overflow.context:,} tokens" if overflow.context else ""
    return f"Conversations that were too long for {model.name}'s context{size}: {overflow.times}. {overflow.advice}"
