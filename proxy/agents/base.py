"""What describes an agent, and the pieces that several agents' settings share."""

import re
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlsplit

from proxy.agents.shell import is_powershell, quoted
from proxy.jsonio import Json
from proxy.wire.models import Capabilities

KEY_VARIABLE = "THINK_PROXY_KEY"


class Served(NamedTuple):
    """What an agent has to be told, and the environment in which it will run."""

    url: str  # with /v1
    models: list[Capabilities]  # the first is the one to use
    small: Capabilities | None  # for titles and other side requests
    needs_key: bool
    environment: Mapping[str, str]

    @property
    def no_proxy(self) -> dict[str, str]:
        """Without these variables, the agents send even a request for 127.0.0.1 to the user's HTTP_PROXY."""
        listed = ",".join(self.environment.get(name, "") for name in ("NO_PROXY", "no_proxy")).split(",")
        hosts = dict.fromkeys(filter(None, [*map(str.strip, listed), urlsplit(self.url).hostname]))
        return dict.fromkeys(("NO_PROXY", "no_proxy"), "*" if "*" in hosts else ",".join(hosts))


class Setup(NamedTuple):
    text: str  # to paste
    notes: list[str]


class SavedChoice(NamedTuple):
    """Where an agent's picker saves the chosen model. A local one there would break the agent's next plain run."""

    file: Path  # of the user's, in JSON or TOML
    keys: list[str]  # "model", and those that the picker writes with it


class Launch(NamedTuple):
    arguments: list[str]
    variables: Mapping[str, str | None]  # None unsets one
    files: Mapping[Path, str] = {}
    saved_choice: SavedChoice | None = None


class Program(NamedTuple):
    command: str
    npm_package: str
    launch: Callable[[Served, Path, list[str]], Launch]  # from a folder for its files, and the user's arguments


class Agent(NamedTuple):
    """docs/prompts.md and docs/models.md say where the figures come from."""

    name: str
    title: str
    first_prompt: int  # tokens, for a request of a few words
    context: int  # tokens that it needs in order to work
    setup: Callable[[Served], Setup]
    program: Program | None = None  # None for an editor
    setup_lists_all_models: bool = False


def without_profile(address: str) -> str:
    """Gives a proxy's address without the /p/PROFILE at its end."""
    return re.sub(r"(?<!/)/p/[^/]+$", "", address)


def context_in_words(model: Capabilities) -> str:
    return f"{'a' if model.context else 'an assumed'} context of {model.context_or_assumed:,} tokens"


def output_limit(model: Capabilities) -> int:
    """In tokens. It is generous, since reasoning counts against it."""
    return min(model.context_or_assumed // 4, 32768)


def input_limit(model: Capabilities) -> int:
    return model.context_or_assumed - output_limit(model)


def merged(users: Json, ours: Json) -> Json:
    """Lays our settings over the user's, at every depth. The user's keys keep their order, which may decide a rule."""
    result = users | ours
    for key, value in ours.items():
        if isinstance(value, dict) and isinstance(users.get(key), dict):
            result[key] = merged(users[key], value)
    return result


def shell_lines(variables: Mapping[str, str], key_variable: str | None, unset: Iterable[str] = ()) -> str:
    """For sh, or for PowerShell. The key itself is never printed."""
    if is_powershell():
        lines = [f"$env:{name} = $null" for name in unset]
        lines += [f"$env:{name} = {quoted(value)}" for name, value in variables.items()]
        key = f"$env:{key_variable} = $env:{KEY_VARIABLE}"
    else:
        lines = [f"unset {quoted(name)}" for name in unset]
        lines += [f"export {name}={quoted(value)}" for name, value in variables.items()]
        key = f'export {key_variable}="${KEY_VARIABLE}"'
    return "\n".join([*lines, key] if key_variable else lines)
