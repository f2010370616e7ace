"""`think-proxy check`: what the config comes to, and whether its upstreams are there."""

import contextlib
from collections.abc import Iterable, Iterator
from itertools import product

from proxy.commands.probe import probe_all
from proxy.commands.terminal import print_table, printable
from proxy.config.describe import as_json, profile_rows, route_rows
from proxy.config.load import ConfigError, Source
from proxy.config.merged_rules import profiles_named
from proxy.config.routing import Profiles, Router, matches
from proxy.config.schema import ClientRules
from proxy.failure import Failure
from proxy.upstream.health import Health, health_of_upstreams
from proxy.upstream.preview import preview
from proxy.upstream.upstreams import Upstreams
from proxy.wire.models import with_aliases
from proxy.wire.servers import SERVERS


async def check(source: Source, *, probing: bool, model: str | None, profile_names: list[str]) -> int:
    """Prints the config and its upstreams' health. With `profile_names`, also what they get for the model."""
    config = source.load()
    router = Router(config)
    try:
        profiles = profiles_named(router, profile_names)
    except Failure as failure:
        raise ConfigError([f"--profile: {printable(failure.message)}"]) from None
    print(f"{source.file}: valid" if source.file else "No config file; using the defaults")
    async with contextlib.aclosing(Upstreams()) as upstreams:
        health, model_warnings = await health_of_upstreams(upstreams, router)
        rows = [[name, config.servers[name].url, *_models_and_state(state)] for name, state in health.items()]
        reachable = {name: state.models for name, state in health.items() if state.takes_requests}
        problems = sum(bool(state.problem) and not state.is_unused for state in health.values())
        print_table(["UPSTREAM", "URL", "MODELS", "STATE"], rows)
        print_table(["ROUTE", "MATCH", "UPSTREAM", "RULES"], list(_routes(router)))
        print_table(["PROFILE", "CHOSEN BY", "RULES"], list(_profiles(router)))
        print("\nRules that are not shown have their default. A profile's rules beat a route's.")
        listed = {name for models in reachable.values() for name in with_aliases(models)}
        for warning in _config_warnings(router, listed):
            print(printable(warning))
        for caution in model_warnings:
            print(_lines([f"Warning: {caution.text}", *(f"  {name}" for name in caution.models)]))
        for note in dict.fromkeys(_about_prompt_caches(upstreams, router)):
            print(note)
        if profile_names:
            problems += await _print_preview(upstreams, router, model or "", profiles)
        if probing:
            problems += await probe_all(upstreams, router, reachable, model)
    return 1 if problems else 0


async def _print_preview(upstreams: Upstreams, router: Router, model: str, profiles: Profiles) -> int:
    """Prints what a chat request gets, and returns the number of problems: 1 if it is refused."""
    names = " and ".join(f"`{name}`" for name in profiles if name is not None) or "no profile"
    request = f"A chat request for `{model}` with {names}" if model else f"A chat request with no model and {names}"
    print()
    try:
        answer = await preview(upstreams, router, model, profiles)
    except Failure as failure:
        print(printable(f"{request} is refused: {failure.message}"))
        if not model:
            print("Name a model with --model.")
        return 1
    print(printable(f"{request} has the route: {answer.route}"))
    print_table(["UPSTREAM", "ASKED FOR", "FROM"], [list(map(printable, row)) for row in answer.destinations])
    if answer.rules:
        print_table(["RULE", "VALUE", "FROM"], [list(map(printable, rule)) for rule in answer.rules])
    return 0


def _lines(texts: Iterable[str]) -> str:
    """Puts each text on one line of its own, whatever it holds."""
    return "\n".join(map(printable, texts))


def _models_and_state(health: Health) -> list[str]:
    state = "not in use" if health.is_unused else f"FAILED: {health.problem}" if health.problem else "ok"
    return [_lines(health.models) or "-", state]


def _about_prompt_caches(upstreams: Upstreams, router: Router) -> Iterator[str]:
    """A server does not say how it shares its cache, so only a running proxy can tell whether this is needed."""
    for upstream in router.config.servers.values():
        server = SERVERS[upstreams.inquirer.server_names.get(upstream.url, "other")]
        if server.keeps_prompt_cache:
            rivalry = "conversations that run at once may take each other's cache, which the status page then shows"
            yield f"Note: {rivalry}. To keep them apart, {server.how_to_keep_caches_apart}."


def _routes(router: Router) -> Iterator[list[str]]:
    for route in route_rows(router):
        yield [route.place, _lines(route.match), _lines(route.upstreams), _lines(route.rules)]


def _profiles(router: Router) -> Iterator[list[str]]:
    for profile in profile_rows(router):
        limit = [] if profile.models is None else [f"models: {as_json(profile.models)}"]
        yield [profile.name, _lines([f"/p/{profile.name}/", *profile.chosen_by]), _lines([*profile.rules, *limit])]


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
    match = router.config.routes[position].match
    place = f"routes[{position}]"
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
