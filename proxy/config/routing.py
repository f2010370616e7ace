"""Which profiles and which route a request gets, and the rules that they come to.

Rules lie in layers, and a higher one beats a lower, key by key:

    the key's profile       who is asking: `alice`
    the client's profile    with which program: `copilot`
    the route               for which model
    `defaults`

`request/plan.py` then weighs the request's own fields against the result.
"""

import fnmatch
import re
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, lru_cache, reduce
from typing import NamedTuple

import msgspec

from proxy.config.mistakes import suggestion
from proxy.config.schema import MODEL_FACTS, ClientRules, Config, Route, Rules, spellings
from proxy.failure import Failure
from proxy.jsonio import Json, merged


class Profiles(NamedTuple):
    """The names of a request's profiles. It may have both, one, or none."""

    of_client: str | None = None  # chosen by the URL, a header or a `match`
    of_key: str | None = None

    @property
    def top(self) -> str | None:
        """The one that routes match, and that the queue, the log and the metrics know the request by."""
        return self.of_client if self.of_key is None else self.of_key


NO_PROFILES = Profiles()


class Routing(msgspec.Struct, frozen=True):
    """What the config makes of one request."""

    route: int | None  # its position
    rules: Rules
    model: str  # the one that is finally asked for
    is_name_removed: bool = False  # by `request.remove`, so the name only chooses the upstream


class Layer(NamedTuple):
    """A section of the config that has rules."""

    place: str  # such as `routes[0]` or `profiles.alice`
    rules: ClientRules


class Router:
    """Applies one config. It keeps each merge of rules, so a request pays only for matching."""

    def __init__(self, config: Config) -> None:
        self.config = config
        self._rules: dict[tuple[int | None, Profiles], Rules] = {}
        self._alias_rules: dict[tuple[int | None, Profiles, int | None], Rules] = {}
        self._header_matches = [
            (name, match.headers)
            for name, profile in config.profiles.items()
            for match in profile.match
            if match.headers
        ]

    def profiles(self, named: str | None, of_key: Sequence[str] | None, headers: Mapping[str, str]) -> Profiles:
        """Chooses a request's profiles. Raises Failure for one that does not exist, or that is another key's.

        `named` comes from the URL or a header. `of_key` are the profiles that have the client's key; it is None if the
        client sent none of the proxy's keys.
        """
        known = self.config.profiles

        def is_another_keys(name: str) -> bool:
            return of_key is not None and bool(known[name].api_keys) and name not in of_key

        if named is not None:
            self.require_profile(named)
        if named is not None and is_another_keys(named):
            raise Failure(403, f"The profile `{named}` has keys of its own, and this key is not one of them")
        keys_profile = None
        if of_key:
            keys_profile = named if named in of_key else of_key[0]
        if named is not None and named != keys_profile:
            return Profiles(named, keys_profile)
        for name, wanted in self._header_matches:
            if name != keys_profile and _has_headers(headers, wanted) and not is_another_keys(name):
                return Profiles(name, keys_profile)
        return Profiles(None, keys_profile)

    def require_profile(self, name: str) -> None:
        """Raises a 400 that suggests a name, unless the config has this profile."""
        if name not in self.config.profiles:
            raise Failure(400, f"There is no profile `{name[:100]}`; {suggestion(name, self.config.profiles)}")

    def allowed_models(self, profiles: Profiles) -> list[str] | None:
        """Gives the globs to which the key's profile limits a request. None if it may use any model."""
        return None if profiles.of_key is None else self.config.profiles[profiles.of_key].models

    def route(self, model: str, profile: str | None, *paths: str) -> int | None:
        """Gives the position of the first route that matches, if any does. One of the `paths` is enough."""
        for position, route in enumerate(self.config.routes):
            has_model = not route.match.model or matches_model(route.match.model, model)
            has_path = not route.match.path or any(matches(route.match.path, path) for path in paths)
            if has_model and has_path and _is_for(route, profile):
                return position
        return None

    def upstreams(self, route: int | None) -> list[str]:
        """Gives the upstreams that a route names. The list is empty if it names none, or if there is no route."""
        return [] if route is None else self.config.routes[route].upstream

    def aliases(self, profile: str | None) -> dict[str, str]:
        """Maps each name that a route spells out and replaces to the model that it sets. The first route wins."""
        return {
            name: route.request.set["model"]
            for route in reversed(self.config.routes)
            for name in route.match.model
            if "model" in route.request.set and not re.search(r"[*?\[]", name) and _is_for(route, profile)
        }

    @cached_property
    def renames_models(self) -> bool:
        """Whether an alias, or an upstream's own name for a model, may take the place of a client's name."""
        has_aliases = any(route.match.model and "model" in route.request.set for route in self.config.routes)
        stated_models = [model for upstream in self.config.upstreams.values() for model in upstream.models.values()]
        return has_aliases or any(model.name for model in stated_models)

    def resolve(self, model: str, profiles: Profiles, *paths: str) -> Routing:
        """Routes a generation. The facts about a model follow the one that is finally asked for."""
        route = self.route(model, profiles.top, *paths)
        rules = self.rules(route, profiles)
        final = _final_model(model, rules)
        if final == model:
            return Routing(route, rules, model, _removes_the_name(rules))
        key = (route, profiles, self.route(final, profiles.top, *paths))
        if key not in self._alias_rules:
            facts = _merged_rules(self.layers_of_facts(route, profiles, final, *paths))
            self._alias_rules[key] = rules.model_copy(update={name: getattr(facts, name) for name in MODEL_FACTS})
        return Routing(route, self._alias_rules[key], final)

    def resolve_without_rules(self, model: str, profiles: Profiles, *paths: str) -> Routing:
        """Routes a request that rules do not edit. A model that is set for all requests is meant for chat alone."""
        route = self.route(model, profiles.top, *paths)
        if model and route is not None:
            globs = self.config.routes[route].match.model
            if globs and "*" not in globs:
                model = self.config.routes[route].request.set.get("model") or model
        return Routing(route, self.config.defaults, model)

    def rules(self, route: int | None, profiles: Profiles) -> Rules:
        """Gives the rules that a route and profiles come to. They are merged once, and then kept."""
        if (route, profiles) not in self._rules:
            self._rules[route, profiles] = _merged_rules(self.layers(route, profiles))
        return self._rules[route, profiles]

    def layers(self, route: int | None, profiles: Profiles) -> list[Layer]:
        """Lists the sections whose rules a request gets, from the lowest up."""
        return [Layer("defaults", self.config.defaults), *self._route_layers(route), *self._profile_layers(profiles)]

    def layers_of_facts(self, route: int | None, profiles: Profiles, final_model: str, *paths: str) -> list[Layer]:
        """Lists the sections that state the facts about a model which has replaced the client's, lowest first.

        An alias's own route beats the model's. But it says nothing about a model that a profile has set.
        """
        is_set_by_a_profile = any("model" in layer.rules.request.set for layer in self._profile_layers(profiles))
        models_route = self.route(final_model, profiles.top, *paths)
        alias_route = None if is_set_by_a_profile else route
        return [Layer("defaults", self.config.defaults), *self._route_layers(models_route, alias_route)]

    def _route_layers(self, *positions: int | None) -> list[Layer]:
        routes = self.config.routes
        return [Layer(f"routes[{position}]", routes[position]) for position in positions if position is not None]

    def _profile_layers(self, profiles: Profiles) -> list[Layer]:
        names = [profiles.of_client, profiles.of_key]
        return [Layer(f"profiles.{name}", self.config.profiles[name]) for name in names if name is not None]


def _final_model(asked: str, rules: Rules) -> str:
    """Gives the model that a request names once the `request` edits have run."""
    edits = rules.request
    default: str = edits.default.get("model") or ""
    if default and "model" in edits.remove:
        asked = ""
    return edits.set.get("model") or asked or default


def _removes_the_name(rules: Rules) -> bool:
    """Tells whether the `request` edits leave a request with no `model` at all."""
    edits = rules.request
    return "model" in edits.remove and "model" not in edits.set and "model" not in edits.default


def _has_headers(headers: Mapping[str, str], wanted: Mapping[str, list[str]]) -> bool:
    return all(name in headers and matches(globs, headers[name]) for name, globs in wanted.items())


def _is_for(route: Route, profile: str | None) -> bool:
    return not route.match.profile or (profile is not None and matches(route.match.profile, profile))


def stated_rules(rules: ClientRules) -> Json:
    """Gives the rules that a section spells out, without their defaults and without its other keys, such as `match`."""
    return rules.model_dump(include=set(Rules.model_fields), exclude_unset=True)


def _merged_rules(layers: list[Layer]) -> Rules:
    """Merges the layers from the lowest up. Only what a layer states counts, and not its defaults."""
    stated = [stated_rules(layer.rules) for layer in layers]
    return Rules.model_validate(reduce(merged, stated))


def matches_model(globs: list[str], model: str) -> bool:
    """Tells whether a glob matches a model's name, in any case. A spelled-out name may lack or add `:latest`."""
    return matches(globs, model, re.IGNORECASE) or spellings(model)[1] in globs


def matches(globs: list[str], text: str, flags: int = 0) -> bool:
    """Tells whether a glob matches the text. Each also matches its own text, so brackets need no escaping."""
    return text in globs or any(_compiled(glob, flags)(text) for glob in globs)


@lru_cache(maxsize=4096)
def _compiled(glob: str, flags: int) -> Callable[[str], object]:
    return re.compile(fnmatch.translate(glob), flags).match
