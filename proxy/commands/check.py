"""`think-proxy check`: what the config comes to, and whether its upstreams are there."""

import contextlib
from collections.abc import Iterator

from proxy.commands.config_warnings import config_warnings
from proxy.commands.probe import probe_all
from proxy.commands.terminal import print_table, printable
from proxy.config.describe import profile_rows, rule_lines, setting_lines
from proxy.config.load import Source
from proxy.config.routing import Router
from proxy.upstream.health import Health, health_of_upstreams
from proxy.upstream.upstreams import Upstreams
from proxy.wire.models import with_aliases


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
        for warning in [*config_warnings(router, listed), *(f"Warning: {one}" for one in model_warnings)]:
            print(printable(warning))
        if probing:
            problems += await probe_all(upstreams, router, reachable, model)
    return 1 if problems else 0


def _models_and_state(health: Health) -> list[str]:
    state = "not in use" if health.is_unused else f"FAILED: {health.problem}" if health.problem else "ok"
    return [", ".join(health.models) or "-", state]


def _routes(router: Router) -> Iterator[list[str]]:
    anywhere = "by model" if len(router.config.upstreams) > 1 else ", ".join(router.config.servers)
    for position, route in enumerate(router.config.routes):
        match = "\n".join(setting_lines(route.match.model_dump(exclude_defaults=True))) or "everything"
        rules = "\n".join(rule_lines(router.rules(position, None)))
        yield [f"routes[{position}]", match, ", ".join(route.upstream) or anywhere, rules]
    yield ["defaults", "all else", anywhere, "\n".join(rule_lines(router.rules(None, None)))]
