"""Which profile and route a request gets, and the rules that they come to. The only place that knows precedence.

The profile beats the route, which beats `defaults`, key by key.
"""

import fnmatch
import re
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache, reduce

from proxy.config.load import suggestion
from proxy.config.schema import Config, Rules
from proxy.failure import Failure
from proxy.jsonio import merged


class Router:
    def __init__(self, config: Config) -> None:
        self.config = config
        self._rules: dict[tuple[int | None, str | None], Rules] = {}
        self._header_matches = [
            (name, list(match.headers.items()))
            for name, profile in config.profiles.items()
            for match in profile.match
            if match.headers
        ]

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
            for key, globs in wanted:
                if key not in headers or not matches(globs, headers[key]):
                    break
            else:
                return name
        return None

    def route(self, model: str, *paths: str) -> int | None:
        """The position of the first route that matches."""
        for position, route in enumerate(self.config.routes):
            models, globs = route.match.model, route.match.path
            if (not models or matches(models, model, re.IGNORECASE)) and (
                not globs or any(matches(globs, path) for path in paths)
            ):
                return position
        return None

    def upstreams(self, route: int | None) -> list[str]:
        """Those that the route names, if any."""
        return [] if route is None else self.config.routes[route].upstream

    def aliases(self) -> dict[str, str]:
        """The names that routes spell out and replace with another model's."""
        return {
            name: route.request.set["model"]
            for route in reversed(self.config.routes)
            for name in route.match.model
            if "model" in route.request.set and not re.search(r"[*?\[]", name)
        }

    def rules(self, route: int | None, profile: str | None) -> Rules:
        if (route, profile) not in self._rules:
            layers = [
                self.config.defaults,
                None if route is None else self.config.routes[route],
                None if profile is None else self.config.profiles[profile],
            ]
            stated = [
                layer.model_dump(include=set(Rules.model_fields), exclude_unset=True) for layer in layers if layer
            ]
            self._rules[route, profile] = Rules.model_validate(reduce(merged, stated))
        return self._rules[route, profile]


def matches(globs: list[str], text: str, flags: int = 0) -> bool:
    return text in globs or any(_compiled(glob, flags)(text) for glob in globs)


@lru_cache(maxsize=4096)
def _compiled(glob: str, flags: int) -> Callable[[str], object]:
    return re.compile(fnmatch.translate(glob), flags).match
