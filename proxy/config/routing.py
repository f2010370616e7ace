"""Which profile and route a request gets, and the rules that they come to.

The profile beats the route, which beats `defaults`, key by key. `request/plan.py` weighs the request against them.
"""

import fnmatch
import re
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, lru_cache, reduce

import msgspec

from proxy.config.load import suggestion
from proxy.config.schema import MODEL_FACTS, ClientRules, Config, Route, Rules, spellings
from proxy.failure import Failure
from proxy.jsonio import merged


class Routing(msgspec.Struct, frozen=True):
    route: int | None  # its position
    rules: Rules
    model: str  # the one that is finally asked for


class Router:
    def __init__(self, config: Config) -> None:
        self.config = config
        self._rules: dict[tuple[int | None, str | None], Rules] = {}
        self._alias_rules: dict[tuple[int | None, str | None, int | None], Rules] = {}
        profiles = config.profiles.items()
        self._header_matches = [(name, one.headers) for name, rules in profiles for one in rules.match if one.headers]

    def profile(self, named: str | None, keyed: Sequence[str], headers: Mapping[str, str]) -> str | None:
        """`named` comes from the URL or a header; `keyed` are the profiles that the client's key belongs to."""
        profiles = self.config.profiles
        if named is not None:
            if named not in profiles:
                raise Failure(400, f"There is no profile `{named[:100]}`; {suggestion(named, profiles)}")
            if keyed and named not in keyed:
                raise Failure(403, f"This key belongs to the profile `{keyed[0]}`, and cannot pick `{named}`")
            return named
        if keyed:
            return keyed[0]
        for name, wanted in self._header_matches:
            for key, globs in wanted.items():
                if key not in headers or not matches(globs, headers[key]):
                    break
            else:
                return name
        return None

    def route(self, model: str, profile: str | None, *paths: str) -> int | None:
        """The position of the first route that matches."""
        for position, route in enumerate(self.config.routes):
            has_model = not route.match.model or _names(route.match.model, model)
            has_path = not route.match.path or any(matches(route.match.path, path) for path in paths)
            if has_model and has_path and _is_for(route, profile):
                return position
        return None

    def upstreams(self, route: int | None) -> list[str]:
        """Those that the route names, if any."""
        return [] if route is None else self.config.routes[route].upstream

    def aliases(self, profile: str | None) -> dict[str, str]:
        """The names that routes spell out and replace with another model's."""
        return {
            name: route.request.set["model"]
            for route in reversed(self.config.routes)
            for name in route.match.model
            if "model" in route.request.set and not re.search(r"[*?\[]", name) and _is_for(route, profile)
        }

    def resolve_without_rules(self, model: str, profile: str | None, *paths: str) -> Routing:
        """For requests that rules do not edit. A model that is set for all requests is meant for chat alone."""
        route = self.route(model, profile, *paths)
        if route is not None and (globs := self.config.routes[route].match.model) and "*" not in globs:
            model = self.config.routes[route].request.set.get("model") or model
        return Routing(route, self.config.defaults, model)

    @cached_property
    def renames_models(self) -> bool:
        has_aliases = any(route.match.model and "model" in route.request.set for route in self.config.routes)
        return has_aliases or any(one.name for u in self.config.upstreams.values() for one in u.models.values())

    def resolve(self, model: str, profile: str | None, *paths: str) -> Routing:
        """The facts about a model follow the one that is finally asked for."""
        route = self.route(model, profile, *paths)
        rules = self.rules(route, profile)
        final = rules.request.set.get("model") or model or rules.request.default.get("model") or ""
        if final == model:
            return Routing(route, rules, model)
        profile_chose = profile is not None and "model" in self.config.profiles[profile].request.set
        alias_route = None if profile_chose else route
        key = (route, profile, self.route(final, profile, *paths))
        if key not in self._alias_rules:
            facts = _layered([self.config.defaults, *self._routes(key[2], alias_route)])
            self._alias_rules[key] = rules.model_copy(update={name: getattr(facts, name) for name in MODEL_FACTS})
        return Routing(route, self._alias_rules[key], final)

    def rules(self, route: int | None, profile: str | None) -> Rules:
        if (route, profile) not in self._rules:
            profiles = [] if profile is None else [self.config.profiles[profile]]
            self._rules[route, profile] = _layered([self.config.defaults, *self._routes(route), *profiles])
        return self._rules[route, profile]

    def _routes(self, *positions: int | None) -> list[Route]:
        return [self.config.routes[position] for position in positions if position is not None]


def _names(globs: list[str], model: str) -> bool:
    """A name that is spelled out counts with or without `:latest`."""
    return matches(globs, model, re.IGNORECASE) or spellings(model)[1] in globs


def _is_for(route: Route, profile: str | None) -> bool:
    return not route.match.profile or (profile is not None and matches(route.match.profile, profile))


def _layered(layers: list[ClientRules]) -> Rules:
    stated = [layer.model_dump(include=set(Rules.model_fields), exclude_unset=True) for layer in layers]
    return Rules.model_validate(reduce(merged, stated))


def matches(globs: list[str], text: str, flags: int = 0) -> bool:
    return text in globs or any(_compiled(glob, flags)(text) for glob in globs)


@lru_cache(maxsize=4096)
def _compiled(glob: str, flags: int) -> Callable[[str], object]:
    return re.compile(fnmatch.translate(glob), flags).match
