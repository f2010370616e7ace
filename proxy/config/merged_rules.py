"""The rules that one request comes to, each with the section that states it: for `check` and the status page alike."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from proxy.config.describe import as_json
from proxy.config.routing import Layer, Profiles, Router, stated_rules
from proxy.config.schema import BUILT_IN_PROFILES, MODEL_FACTS
from proxy.failure import Failure
from proxy.jsonio import Json

KeyPath = tuple[str, ...]  # such as ("request", "set", "temperature")


class MergedRule(NamedTuple):
    """One value that a request gets, in words. `merged_rules` makes it, and `check` and the status page show it."""

    key: str  # such as `request.set.temperature`
    value: str  # as JSON
    origin: str  # such as `routes[0]` or `profiles.copilot (built in)`


def profiles_named(router: Router, names: Iterable[str]) -> Profiles:
    """Sorts names into the client's profile and the key's, which has `api_keys`. An empty name stands for none.

    Raises Failure if no request can have them.
    """
    known = router.config.profiles
    of_clients: list[str] = []
    of_keys: list[str] = []
    for name in dict.fromkeys(filter(None, names)):
        router.require_profile(name)
        if known[name].api_keys:
            of_keys.append(name)
        else:
            of_clients.append(name)
    if len(of_clients) > 1 or len(of_keys) > 1:
        raise Failure(400, "A request has at most one profile with `api_keys`, and one without")
    return Profiles(of_client=next(iter(of_clients), None), of_key=next(iter(of_keys), None))


def merged_rules(router: Router, model: str, profiles: Profiles, *paths: str) -> list[MergedRule]:
    """Lists the rules that some section states. The values are the router's own, so they are what a request gets."""
    routing = router.resolve(model, profiles, *paths)
    layers = router.layers(routing.route, profiles)
    layers_of_facts = layers
    if routing.model != model:
        layers_of_facts = router.layers_of_facts(routing.route, profiles, routing.model, *paths)
    rules = []
    for path, value in _leaves(stated_rules(routing.rules)):
        if origin := _origin(path, layers_of_facts if path[0] in MODEL_FACTS else layers):
            shown = value is not None if path == ("think",) else value  # the config spells it true or false
            rules.append(MergedRule(".".join(path), as_json(shown), origin))
    return rules


def _leaves(mapping: Json, above: KeyPath = ()) -> Iterator[tuple[KeyPath, Any]]:
    """Yields each value that merges as a whole, with its path. That is anything but a mapping that has keys."""
    for key, value in mapping.items():
        if isinstance(value, dict) and value:
            yield from _leaves(value, (*above, key))
        else:
            yield (*above, key), value


def _origin(path: KeyPath, layers: list[Layer]) -> str | None:
    """Names the highest layer that states the value. None if it is only a default."""
    for layer in reversed(layers):
        stated = dict(_leaves(stated_rules(layer.rules)))
        if path in stated:
            built_in = dict(_leaves(BUILT_IN_PROFILES.get(layer.place.removeprefix("profiles."), {})))
            is_built_in = path in built_in and built_in[path] == stated[path]
            return f"{layer.place} (built in)" if is_built_in else layer.place
    return None
