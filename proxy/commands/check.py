"""`think-proxy check`: what the config comes to, and whether its upstreams are there."""

import json
import sys
from collections.abc import Iterator

from proxy.commands.probe import MAX_TOKENS, Finding, probe
from proxy.config.load import Source
from proxy.config.routing import Router
from proxy.config.schema import Rules
from proxy.failure import Failure
from proxy.jsonio import Json
from proxy.rewrite.advice import advice_for_opened_block
from proxy.upstream.catalog import Catalog, offered
from proxy.upstream.transport import Transport

_FINDINGS: dict[Finding, str] = {
    "split": "split: the upstream sends reasoning in a field of its own",
    "inline": "inline: the reply starts with an opening tag",
    "opened": "opened by the template: the reply starts inside a block",
    "none": "no reasoning in this reply",
    "unclear": f"unclear: no tag within {MAX_TOKENS} tokens",
}


async def check(source: Source, *, probing: bool) -> int:
    config = source.load()
    print(f"{source.file}: valid" if source.file else "No config file; using the defaults")
    router, transport = Router(config), Transport()
    try:
        catalog = Catalog(transport)
        listings = await catalog.listings(config)
        rows, reachable, problems = [], {}, 0
        for name, listing in listings.items():
            upstream, failure = config.servers[name], listing.failure
            models = list(offered(name, upstream, listing))
            if failure and failure.status == 404 and upstream.models:
                failure = None  # it has no list, but the config states one
            if upstream.api_key and not failure:
                failure = await catalog.key_refusal(upstream)
            missing = [m for m in upstream.models if listing.entries and upstream.name_for(m) not in listing.entries]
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
        _table(["UPSTREAM", "URL", "MODELS", "STATE"], rows)
        _table(["ROUTE", "MATCH", "UPSTREAM", "RULES"], list(_routes(router)))
        _table(["PROFILE", "CHOSEN BY", "RULES"], list(_profiles(router)))
        print("\nRules that are not shown have their default. A profile's rules beat a route's.")
        for note in _notes(router, {model for models in reachable.values() for model in models}):
            print(f"Note: {_printable(note)}")
        if probing:
            problems += await _probe_all(transport, router, reachable)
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


def _printable(text: str) -> str:
    """An upstream's words must not steer the terminal."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def _table(heads: list[str], rows: list[list[str]]) -> None:
    lines = []
    for row in [heads, *rows]:
        cells = [cell.split("\n") for cell in row]
        lines += [[_printable(cell[n]) if n < len(cell) else "" for cell in cells] for n in range(max(map(len, cells)))]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    print()
    for line in lines:
        print("  ".join(map(str.ljust, line, widths)).rstrip())


async def _probe_all(transport: Transport, router: Router, models: dict[str, list[str]]) -> int:
    """Returns the number of problems."""
    rows, routes, failed = [], [], 0
    jobs = [(name, model) for name in models for model in models[name]]
    for position, (name, model) in enumerate(jobs, 1):
        label = f"Probing {_printable(model)} on {name} ({position} of {len(jobs)})"
        print(label, end="" if sys.stderr.isatty() else "\n", file=sys.stderr, flush=True)

        def progress(tokens: int, label: str = label) -> None:
            if sys.stderr.isatty():
                print(f"\r{label}: {tokens} tokens", end="", file=sys.stderr, flush=True)

        try:
            finding = await probe(transport, router, router.config.servers[name], model, progress)
        except Failure as failure:
            failed += 1
            rows.append([name, model, f"FAILED: {failure.message[:200]}"])
        else:
            changes, new_route = advice_for_opened_block(router, model, name) if finding == "opened" else ([], None)
            routes += [f"  - {new_route}"] if new_route else []
            failed += bool(changes)
            rows.append([name, model, "\n".join([_FINDINGS[finding], *(f"PROBLEM: {one}" for one in changes)])])
        print(end="\n" if sys.stderr.isatty() else "", file=sys.stderr)
    _table(["UPSTREAM", "MODEL", "REASONING"], rows)
    if routes:
        print("\nPaste this into the config; if it has `routes` already, add to those:\n\nroutes:")
        print(*map(_printable, dict.fromkeys(routes)), sep="\n")
    elif rows and not failed:
        print("\nThe config handles what was seen here.")
    return failed
