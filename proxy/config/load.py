"""Flags, environment and file, as one checked Config."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from ipaddress import ip_address
from pathlib import Path
from typing import Any, get_args, get_origin

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from proxy.config.document import Document, Place
from proxy.config.schema import Config, Profile, Route, RouteMatch, Rules, Section
from proxy.jsonio import dig

UPSTREAM: Place = ("upstreams", "", "url")  # "" stands for the first upstream's name
OWNER_KEY: Place = ("auth", "api_keys")  # an override here joins the file's keys


class ConfigError(Exception):
    def __init__(self, problems: list[str]) -> None:
        super().__init__("\n".join(problems))
        self.problems = problems


@dataclass(frozen=True)
class Source:
    """Where a config comes from. `overrides` beat the file; each has the name of its flag or variable."""

    file: Path | None = None
    overrides: Mapping[Place, tuple[str, Any]] = field(default_factory=dict)

    def read(self) -> bytes:
        try:
            return self.file.read_bytes() if self.file else b""
        except OSError as error:
            raise ConfigError([f"{self.file}: cannot be read: {error.strerror}"]) from None

    def load(self, content: bytes | None = None) -> Config:
        """Raises ConfigError with every problem, each as `file:line: key: what is wrong`."""
        document, content = Document(), self.read() if content is None else content
        if content:
            from proxy.config.yaml_reader import YamlReader  # imported here, since PyYAML takes a megabyte

            YamlReader(document).read(content)
        data = {} if document.data is None else document.data
        flags = {_override(data, place, value): name for place, (name, value) in self.overrides.items()}
        found = list(_unknown_upstreams(data))
        try:
            config = Config.model_validate(data)
            found += _loops(config)
            found += _limits_that_lock_nothing(config)
            found += _published_without_a_key(config)
        except ValidationError as error:
            found += [(details["loc"], _explain(details)) for details in error.errors()]
        unread = [place for place, _, _ in document.problems if place]
        problems = document.problems + [
            (place, document.line(place), message)
            for place, message in found
            if not any(place[: len(other)] == other for other in unread)
        ]
        if not problems:
            return config
        lines = []
        for place, line, message in sorted(problems, key=lambda problem: problem[1]):
            flag = next((name for start, name in flags.items() if start and place[: len(start)] == start), None)
            key = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in place).lstrip(".")
            lines.append(": ".join(filter(None, [flag] if flag else [f"{self.file}:{line}", key])) + f": {message}")
        raise ConfigError(lines)


def suggestion(word: object, choices: Iterable[str]) -> str:

    import difflib  # imported here, since a valid config never needs it

    choices = list(choices)
    close = difflib.get_close_matches(str(word)[:100].lower(), choices, n=1)
    return f"did you mean `{close[0]}`?" if close else f"known: {', '.join(choices) or 'none'}"


def _override(data: Any, place: Place, value: Any) -> Place:
    """Put the value in, and return its real place. A malformed section is left for the schema to report."""
    if place == UPSTREAM and isinstance(data, dict) and isinstance(upstreams := data.get("upstreams", {}), dict):
        name = next(iter(upstreams), "default")
        place = ("upstreams", name, "url")
        if isinstance(upstreams.get(name), str):
            upstreams[name] = {}
    for key in place[:-1]:
        data = data.setdefault(key, {}) if isinstance(data, dict) else None
    if not isinstance(data, dict):
        return ()
    if place == OWNER_KEY:
        keys = data.get("api_keys", [])
        data["api_keys"] = [*keys, value] if isinstance(keys, list) else [keys, value]
        return (*place, len(data["api_keys"]) - 1)
    data[place[-1]] = value
    return place


def _unknown_upstreams(data: Any) -> Iterator[tuple[Place, str]]:
    routes, upstreams = dig(data, "routes"), dig(data, "upstreams") or {}
    if isinstance(routes, list) and isinstance(upstreams, dict):
        for position, route in enumerate(routes):
            names = dig(route, "upstream")
            for name in names if isinstance(names, list) else [names]:
                if isinstance(name, str) and name not in upstreams:
                    yield ("routes", position, "upstream"), f"no upstream `{name}`; {suggestion(name, upstreams)}"


def _loops(config: Config) -> Iterator[tuple[Place, str]]:
    host, port = config.listen.host, config.listen.port
    own = {host, "127.0.0.1", "localhost"} if host in ("0.0.0.0", "127.0.0.1", "localhost") else {host}
    for name, upstream in config.upstreams.items():
        if upstream.origin in {f"http://{host}:{port}" for host in own}:
            yield ("upstreams", name, "url"), "is the proxy's own address; change this port or the proxy's"


def _limits_that_lock_nothing(config: Config) -> Iterator[tuple[Place, str]]:
    for name, profile in config.profiles.items():
        place = ("profiles", name, "models")
        if profile.models is not None and not profile.api_keys:
            yield place, "limits a key, so this profile needs `api_keys`"
        elif profile.models is not None and not config.auth.api_keys:
            yield place, "needs `auth.api_keys`, since without those a request with no key may use any model"


def _published_without_a_key(config: Config) -> Iterator[tuple[Place, str]]:
    address = config.listen.published_on
    if address and not ip_address(address).is_loopback and not config.auth.api_keys:
        problem = f"{address} is beyond loopback, and with no key in auth.api_keys whoever can reach it could use it"
        advice = "Under Compose, set PROXY_KEY in .env, or remove PUBLISH_ON there; then run `docker compose up -d`"
        yield ("listen", "published_on"), f"{problem}. {advice}"


def _explain(error: ErrorDetails) -> str:
    """Never quotes a free-form value, which may be a key."""
    place, value = error["loc"], error["input"]
    match error["type"]:
        case "extra_forbidden":
            section = _section_at(place[:-1])
            if section is Profile and place[-1] in Rules.model_fields:
                return "is a fact about a model, so it belongs in a route or in `defaults`"
            if section is Config and place[-1] in Rules.model_fields:
                return "is a rule, so it belongs under `defaults`, a route or a profile"
            if section is Route and place[-1] in RouteMatch.model_fields:
                return f"belongs under `match`, as in `match: {{{place[-1]}: ...}}`"
            return f"unknown key; {suggestion(place[-1], section.model_fields)}"
        case "literal_error":
            choices = error["ctx"]["expected"].replace(" or ", ", ").replace("'", "").lower().split(", ")
            return f"unknown value; {suggestion(value, choices)}"
        case "string_type" if isinstance(value, dict):
            return 'must be text, but YAML read a mapping here; put text with a colon in quotes, as in ["User:"]'
        case "string_type":
            return "must be text; put it in quotes"
        case "model_type":
            return f"must be a mapping of `key: value` lines; known keys: {', '.join(_section_at(place).model_fields)}"
        case "dict_type":
            example = ", as in `main: http://127.0.0.1:8080`" if place == ("upstreams",) else ""
            return f"must be a mapping of `name: value` lines{example}"
        case "int_parsing" | "float_parsing":
            unit = {"timeouts": " of seconds", "limits": " of bytes"}.get(str(place[0]), "")
            return f"must be a plain {'whole ' * (error['type'] == 'int_parsing')}number{unit}"
        case "list_type" | "tuple_type":
            return "must be a list"
        case "missing":
            return "is missing"
    return error["msg"].removeprefix("Value error, ").replace("Input should", "must")


def _section_at(place: Place) -> type[Section]:
    section: type[Section] = Config
    parts = iter(place)
    for part in parts:
        if isinstance(part, str):
            annotation: Any = section.model_fields[part].annotation
            if get_origin(annotation) is dict:
                next(parts)  # the entry's name
                annotation = get_args(annotation)[1]
            while get_args(annotation):
                annotation = get_args(annotation)[0]
            section = annotation
    return section
