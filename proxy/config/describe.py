"""The config's sections in words, for `check` and the status page. No key is among them."""

import json
from collections.abc import Iterator
from typing import Any, NamedTuple

from proxy.config.routing import NO_PROFILES, Profiles, Router
from proxy.config.schema import ClientRules, Rules
from proxy.jsonio import Json


class RouteRow(NamedTuple):
    """A route, or `defaults`, as `check` and the status page list it."""

    place: str
    match: list[str]
    upstreams: list[str]
    rules: list[str]  # with those of `defaults`


class ProfileRow(NamedTuple):
    """A profile, as `check` and the status page list it."""

    name: str
    chosen_by: list[str]  # besides its URL
    models: list[str] | None  # the globs to which its keys are limited; None for any model
    rules: list[str]  # only its own, since what lies under them depends on the model


class AliasRow(NamedTuple):
    """A name that stands for another model, as the status page lists it."""

    name: str
    model: str
    profile: str | None  # None if it is not for one profile alone


def printable(text: str) -> str:
    """Spells out what cannot be seen, since foreign text must neither steer a terminal nor turn a line around."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def route_rows(router: Router) -> Iterator[RouteRow]:
    """Yields a row for each route, and a last one for `defaults`."""
    anywhere = ["by model"] if len(router.config.upstreams) > 1 else list(router.config.servers)
    for position, route in enumerate(router.config.routes):
        match = _setting_lines(route.match.model_dump(exclude_defaults=True)) or ["everything"]
        rules = _rule_lines(router.rules(position, NO_PROFILES))
        yield RouteRow(f"routes[{position}]", match, route.upstream or anywhere, rules)
    yield RouteRow("defaults", ["all else"], anywhere, _rule_lines(router.rules(None, NO_PROFILES)))


def profile_rows(router: Router) -> Iterator[ProfileRow]:
    for name, profile in router.config.profiles.items():
        ways = [" and ".join(_setting_lines(match.headers)) for match in profile.match]
        rules = _setting_lines(profile.model_dump(include=set(ClientRules.model_fields), exclude_unset=True)) or ["-"]
        if profile.api_keys:
            yield ProfileRow(name, ["its key", *ways], router.allowed_models(Profiles(of_key=name)), rules)
        else:
            yield ProfileRow(name, ways, None, rules)


def alias_rows(router: Router) -> Iterator[AliasRow]:
    """Yields the aliases of a request with no profile, and then those that a profile adds or changes."""
    common = router.aliases(None)
    for name, model in sorted(common.items()):
        yield AliasRow(name, model, None)
    for profile in router.config.profiles:
        for name, model in sorted(router.aliases(profile).items() - common.items()):
            yield AliasRow(name, model, profile)


def _setting_lines(settings: Json) -> list[str]:
    return [f"{key}: {as_json(value)}" for key, value in settings.items()]


def _rule_lines(rules: Rules) -> list[str]:
    """Words the rules that are stated."""
    stated = rules.model_dump(exclude_unset=True)
    if not rules.think:
        stated["think"] = False  # as the config spells it
    return _setting_lines(stated) or ["-"]
