"""`think-proxy check`: what the config comes to, and whether its upstreams are there."""

import contextlib
from collections.abc import Iterator
from itertools import product

from proxy.commands.probe import probe_all
from proxy.commands.terminal import print_table, printable
from proxy.config.describe import profile_rows, rule_lines, setting_lines
from proxy.config.load import Source
from proxy.config.routing import NO_PROFILES, Router, matches
from proxy.config.schema import ClientRules
from proxy.upstream.health import Health, health_of_upstreams
from proxy.upstream.upstreams import Upstreams
from proxy.wire.models import with_aliases
from proxy.wire.servers import SERVERS


async def check(source: Source, *, probing: bool, model: str | None) -> int:
    config = source.load()
    print(f"{source.file}: valid" if source.file else "No config file; using the defaults")
    async with contextlib.aclosing(Upstreams()) as upstreams:
        health, model_warnings = await health_of_upstreams(upstreams, router := Router(config))
        rows = [[name, config.servers[name].url, *_models_and_state(one)] for name, one in health.items()]
        reachable = {name: one.models for name, one in health.items() if one.takes_requests}
        problems = sum(bool(one.problem) and not one.is_unused for one in health.values())
        print_table(["UPSTREAM", "URL", "MODELS", "STATE"], rows)
        print_table(["ROUTE", "MATCH", "UPSTREAM", "RULES"], list(_routes(router)))
        rows = [[name, "\n".join([f"/p/{name}/", *ways]), "\n".join(own)] for name, ways, own in profile_rows(router)]
        print_table(["PROFILE", "CHOSEN BY", "RULES"], rows)
        print("\nRules that are not shown have their default. A profile's rules beat a route's.")
        listed = {name for models in reachable.values() for name in with_aliases(models)}
        for warning in [*_config_warnings(router, listed), *(f"Warning: {one}" for one in model_warnings)]:
            print(printable(warning))
        for note in dict.fromkeys(_about_prompt_caches(upstreams, router)):
            print(note)
        if probing:
            problems += await probe_all(upstreams, router, reachable, model)
    return 1 if problems else 0


def _models_and_state(health: Health) -> list[str]:
    state = "not in use" if health.is_unused else f"FAILED: {health.problem}" if health.problem else "ok"
    return [", ".join(health.models) or "-", state]


def _about_prompt_caches(upstreams: Upstreams, router: Router) -> Iterator[str]:
    """A server does not say how it shares its cache, so only a running proxy can tell whether this is needed."""
    for upstream in router.config.servers.values():
        server = SERVERS[upstreams.catalog.server_names.get(upstream.url, "other")]
        if server.keeps_prompt_cache:
            rivalry = "conversations that run at once may take each other's cache, which the status page then shows"
            yield f"Note: {rivalry}. To keep them apart, {server.how_to_keep_caches_apart}."


def _routes(router: Router) -> Iterator[list[str]]:
    anywhere = "by model" if len(router.config.upstreams) > 1 else ", ".join(router.config.servers)
    for position, route in enumerate(router.config.routes):
        match = "\n".join(setting_lines(route.match.model_dump(exclude_defaults=True))) or "everything"
        rules = "\n".join(rule_lines(router.rules(position, NO_PROFILES)))
        yield [f"routes[{position}]", match, ", ".join(route.upstream) or anywhere, rules]
    yield ["defaults", "all else", anywhere, "\n".join(rule_lines(router.rules(None, NO_PROFILES)))]


def _config_warnings(router: Router, listed_models: set[str]) -> Iterator[str]:
    """About a config that is valid, but probably not what was meant."""
    config = router.config
    sections: dict[str, ClientRules] = {"defaults": config.defaults}
    sections |= {f"routes[{position}]": route for position, route in enumerate(config.routes)}
    sections |= {f"profiles.{name}": profile for name, profile in config.profiles.items()}
    for place, rules in sections.items():
        if "messages" in rules.request.set:
            yield f"Warning: {place}.request.set.messages replaces the conversation. To add to it, use `system_prompt`."
    for position in range(len(config.routes)):
        yield from _about_route(router, position)
    for alias, model in router.aliases(None).items():
        if listed_models and model not in listed_models:
            yield f"Note: no upstream lists `{model}`, for which `{alias}` stands. A lone llama-server takes any name."


def _about_route(router: Router, position: int) -> Iterator[str]:
    match, place = router.config.routes[position].match, f"routes[{position}]"
    if any(path.startswith("/p/") for path in match.path):
        yield f"Warning: {place}.match.path never matches /p/…, which is taken off first. Use `match.profile`."
    profiles = [name for name in router.config.profiles if matches(match.profile, name)]
    if match.profile and not profiles:
        yield f"Warning: {place}.match.profile matches no profile. Declare it under `profiles`."
        return
    # Each glob is tried as if it were a name.
    requests = product(match.model or ["*"], profiles or [""], match.path or ["*"])
    earlier = {router.route(model, profile or None, path) for model, profile, path in requests}
    if all(other is not None and other < position for other in earlier):
        yield f"Note: {place} is never reached, because an earlier route matches first."
