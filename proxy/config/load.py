"""Makes one checked Config of flags, environment and file. `mistakes.py` words what the schema finds wrong."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from ipaddress import ip_address
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from proxy.config.document import Document, Place
from proxy.config.mistakes import in_plain_words, suggestion
from proxy.config.schema import Config
from proxy.jsonio import dig

UPSTREAM: Place = ("upstreams", "", "url")  # "" stands for the first upstream's name
OWNER_KEY: Place = ("auth", "api_keys")  # an override here joins the file's keys


class ConfigError(Exception):
    """A config cannot be used. `problems` has one line for each thing that is wrong with it."""

    def __init__(self, problems: list[str]) -> None:
        super().__init__("\n".join(problems))
        self.problems = problems


@dataclass(frozen=True)
class Source:
    """Where a config comes from. `overrides` beat the file; each has the name of its flag or variable."""

    file: Path | None = None
    overrides: Mapping[Place, tuple[str, Any]] = field(default_factory=dict)

    def read(self) -> bytes:
        """Gives the file's bytes, which are empty if there is no file. Raises ConfigError."""
        try:
            return self.file.read_bytes() if self.file else b""
        except OSError as error:
            raise ConfigError([f"{self.file}: cannot be read: {error.strerror}"]) from None

    def load(self, content: bytes | None = None) -> Config:
        """Gives the config, from `content` if the caller has already read the file.

        Raises ConfigError with every problem, each as `file:line: key: what is wrong`.
        """
        if content is None:
            content = self.read()
        document = Document()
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
            found += [(details["loc"], in_plain_words(details)) for details in error.errors()]
        # Where a value could not be read, what the schema says of it would only mislead.
        unread = [place for place, _, _ in document.problems if place]
        problems = document.problems + [
            (place, document.line(place), message)
            for place, message in found
            if not any(place[: len(other)] == other for other in unread)
        ]
        if not problems:
            return config
        problems.sort(key=lambda problem: problem[1])
        raise ConfigError([f"{self._where(place, line, flags)}: {message}" for place, line, message in problems])

    def _where(self, place: Place, line: int, flags: Mapping[Place, str]) -> str:
        """Names the flag or variable that gave a value, or else its place, as `my.yaml:3: routes[0].think`."""
        flag = next((name for start, name in flags.items() if start and place[: len(start)] == start), None)
        if flag:
            return flag
        key = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in place).lstrip(".")
        return f"{self.file}:{line}: {key}" if key else f"{self.file}:{line}"


def _override(data: Any, place: Place, value: Any) -> Place:
    """Puts a flag's value into the data, and gives its real place. A malformed section is left to the schema."""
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
    """Finds the upstreams that routes name and the config lacks. It takes plain data, which may be malformed."""
    routes = dig(data, "routes")
    upstreams = dig(data, "upstreams") or {}
    if isinstance(routes, list) and isinstance(upstreams, dict):
        for position, route in enumerate(routes):
            names = dig(route, "upstream")
            if not isinstance(names, list):
                names = [names]
            for name in names:
                if isinstance(name, str) and name not in upstreams:
                    yield ("routes", position, "upstream"), f"no upstream `{name}`; {suggestion(name, upstreams)}"


def _loops(config: Config) -> Iterator[tuple[Place, str]]:
    """Finds the upstreams whose address is the proxy's own."""
    host = config.listen.host
    port = config.listen.port
    own = {host, "127.0.0.1", "localhost"} if host in ("0.0.0.0", "127.0.0.1", "localhost") else {host}
    for name, upstream in config.upstreams.items():
        if upstream.origin in {f"http://{own_host}:{port}" for own_host in own}:
            yield ("upstreams", name, "url"), "is the proxy's own address; change this port or the proxy's"


def _limits_that_lock_nothing(config: Config) -> Iterator[tuple[Place, str]]:
    """Finds the profiles whose `models` would keep nobody from any model."""
    for name, profile in config.profiles.items():
        place = ("profiles", name, "models")
        if profile.models is not None and not profile.api_keys:
            yield place, "limits a key, so this profile needs `api_keys`"
        elif profile.models is not None and not config.auth.api_keys:
            yield place, "needs `auth.api_keys`, since without those a request with no key may use any model"


def _published_without_a_key(config: Config) -> Iterator[tuple[Place, str]]:
    """Finds a port that a container's host offers beyond loopback, while no key guards it."""
    address = config.listen.published_on
    if address and not ip_address(address).is_loopback and not config.auth.api_keys:
        problem = f"{address} is beyond loopback, and with no key in auth.api_keys whoever can reach it could use it"
        advice = "Under Compose, set PROXY_KEY in .env, or remove PUBLISH_ON there; then run `docker compose up -d`"
        yield ("listen", "published_on"), f"{problem}. {advice}"
