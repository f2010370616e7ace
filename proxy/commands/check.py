"""`think-proxy check`: what the config comes to, and whether its upstreams are there."""

import json
from collections.abc import Iterator

from proxy.commands.probe_report import probe_all
from proxy.commands.terminal import print_table, printable
from proxy.config.load import Source
from proxy.config.routing import Router
from proxy.config.schema import Rules
from proxy.jsonio import Json
from proxy.upstream.catalog import Catalog
from proxy.upstream.listing import offered
from proxy.upstream.transport import Transport
from proxy.wire.models import aliases_of


async def check(source: Source, *, probing: bool, model: str | None) -> int:
    config = source.load()
    print(f"{source.file}: valid" if source.file else "No config file; using the defaults")
    router, transport = Router(config), Transport()
    try:
        catalog = Catalog(transport)
        listings = await catalog.listings(config)
        rows, reachable, problems = [], {}, 0
        for name, listing in listings.items():
            upstream, failure = config.servers[name], listing.failure
            models = offered(name, upstream, listing)
            if failure and failure.status == 404 and upstream.models:
                failure = None  # it has no list, but the config states one
            if upstream.api_key and not failure:
                failure = await catalog.key_refusal(upstream)
            missing = [
                m for m in upstream.models if listing.entries and upstream.name_for(m) not in listing.by_any_name
            ]
            state = (
                f"FAILED: {failure.message}" if failure else f"FAILED: it does not list {missing}" if missing else "ok"
            )
            rows.append([name, upstream.url, ", ".join(models) or "-", state])
            problems += state != "ok"
            if not failure:
                reachable[name] = models
        if reachable and not config.upstreams:
            problems = 0  # one of the two default ports is enough
            rows = [row if row[0] in reachable else [*row[:3], "not in use"] for row in rows]
        print_table(["UPSTREAM", "URL", "MODELS", "STATE"], rows)
        print_table(["ROUTE", "MATCH", "UPSTREAM", "RULES"], list(_routes(router)))
        print_table(["PROFILE", "CHOSEN BY", "RULES"], list(_profiles(router)))
        print("\nRules that are not shown have their default. A profile's rules beat a route's.")
        for note in _notes(
            router,
            {name for models in reachable.values() for m in models.values() for name in (m.name, *aliases_of(m.entry))},
        ):
            print(f"Note: {printable(note)}")
        if probing:
            problems += await probe_all(transport, router, reachable, model)
    finally:
        await transport.close()
    return 1 if problems else 0


def _notes(router: Router, listed: set[str]) -> Iterator[str]:
    for position, route in enumerate(router.config.routes):
        models, paths = route.match.model or ["*"], route.match.path or ["*"]
        earlier = {router.route(model, path) for model in models for path in paths}  # each glob, taken as a name
        if all(other is not None and other < position for other in earlier):
            yield f"routes[{position}] is never reached, because an earlier route matches first."
    for alias, model in router.aliases().items():
        if listed and model not in listed:
            yield f"no upstream lists `{model}`, for which `{alias}` stands. A lone llama-server takes any name."


def _routes(router: Router) -> Iterator[list[str]]:
    anywhere = "by model" if len(router.config.upstreams) > 1 else ", ".join(router.config.servers)
    for position, route in enumerate(router.config.routes):
        match = _settings(route.match.model_dump(exclude_defaults=True)) or "everything"
        yield [
            f"routes[{position}]",
            match,
            ", ".join(route.upstream) or anywhere,
            _rules(router.rules(position, None)),
        ]
    yield ["defaults", "all else", anywhere, _rules(router.rules(None, None))]


def _profiles(router: Router) -> Iterator[list[str]]:
    for name, profile in router.config.profiles.items():
        ways = [f"/p/{name}/", *(["its key"] if profile.api_keys else [])]
        ways += [_settings(match.headers).replace("\n", " and ") for match in profile.match]
        yield [name, "\n".join(ways), _rules(router.rules(None, name))]


def _rules(rules: Rules) -> str:
    stated = rules.model_dump(exclude_unset=True) | ({} if rules.think else {"think": False})
    return _settings(stated) or "-"


def _settings(settings: Json) -> str:
    return "\n".join(f"{key}: {json.dumps(value, ensure_ascii=False)}" for key, value in settings.items())
