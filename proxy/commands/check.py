"""`think-proxy check`: what the config comes to, and whether its upstreams are there."""

from collections.abc import Iterator

from proxy.commands.probe_report import probe_all
from proxy.commands.remarks import remarks
from proxy.commands.terminal import print_table, printable
from proxy.config.describe import profile_rows, rule_lines, setting_lines
from proxy.config.load import Source
from proxy.config.routing import Router
from proxy.failure import Failure
from proxy.observe.context_needs import AGENT_NEEDS, context_warnings
from proxy.upstream.catalog import Catalog
from proxy.upstream.listing import offered
from proxy.upstream.traits import TraitsCache
from proxy.upstream.transport import Transport
from proxy.wire.models import with_aliases


async def check(source: Source, *, probing: bool, model: str | None) -> int:
    config = source.load()
    print(f"{source.file}: valid" if source.file else "No config file; using the defaults")
    router, transport = Router(config), Transport()
    try:
        catalog = Catalog(transport)
        listings = await catalog.listings(config)
        rows, reachable, problems = [], {}, 0
        for name, listing in listings.items():
            upstream, failure = config.servers[name], listing.problem(config.servers[name])
            models = offered(name, upstream, listing)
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
        if reachable and config.uses_default_ports:
            problems = 0  # one of the default ports is enough
            rows = [row if row[0] in reachable else [*row[:3], "not in use"] for row in rows]
        print_table(["UPSTREAM", "URL", "MODELS", "STATE"], rows)
        print_table(["ROUTE", "MATCH", "UPSTREAM", "RULES"], list(_routes(router)))
        print_table(["PROFILE", "CHOSEN BY", "RULES"], list(_profiles(router)))
        print("\nRules that are not shown have their default. A profile's rules beat a route's.")
        listed = {name for models in reachable.values() for name in with_aliases(models)}
        for remark in remarks(router, listed):
            print(printable(remark))
        for warning in await _context_warnings(catalog, router):
            print(printable(warning))
        if probing:
            problems += await probe_all(transport, router, reachable, model)
    finally:
        await transport.close()
    return 1 if problems else 0


async def _context_warnings(catalog: Catalog, router: Router) -> list[str]:
    try:
        offer = await TraitsCache(catalog).offer(router)
    except Failure:  # the table has said why
        return []
    models = [model for model in offer.models if model.purpose == "chat" and not model.may_be_uninstalled]
    return [f"Warning: {warning}" for model in models for warning in context_warnings(model, AGENT_NEEDS.values())]


def _routes(router: Router) -> Iterator[list[str]]:
    anywhere = "by model" if len(router.config.upstreams) > 1 else ", ".join(router.config.servers)
    for position, route in enumerate(router.config.routes):
        match = "\n".join(setting_lines(route.match.model_dump(exclude_defaults=True))) or "everything"
        rules = "\n".join(rule_lines(router.rules(position, None)))
        yield [f"routes[{position}]", match, ", ".join(route.upstream) or anywhere, rules]
    yield ["defaults", "all else", anywhere, "\n".join(rule_lines(router.rules(None, None)))]


def _profiles(router: Router) -> Iterator[list[str]]:
    for name, ways, rules in profile_rows(router):
        yield [name, "\n".join([f"/p/{name}/", *ways]), "\n".join(rules)]
