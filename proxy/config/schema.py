"""Every config key, with its type and default. docs/configuration.md describes them.

The docstring of a section goes into config.schema.json, where an editor shows it to the config's author. After a change
here, run `python -m tests.config.json_schema > config.schema.json`.
"""

import re
from functools import cached_property
from ipaddress import ip_address
from typing import Annotated, Any, Literal
from urllib.parse import urlsplit

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, field_validator, model_validator

from proxy.jsonio import Json

MAX_STRINGS, MAX_STRING_LENGTH = 128, 1024  # for start strings, and for stop strings

DEFAULT_TAGS = (
    ("<think>", "</think>"),
    ("[THINK]", "[/THINK]"),  # Ministral
    ("<seed:think>", "</seed:think>"),
    ("<mm:think>", "</mm:think>"),  # MiniMax M3
    ("<|START_THINKING|>", "<|END_THINKING|>"),  # Command R7B
    ("<|channel>thought", "<channel|>"),  # Gemma 4
    ("<|channel|>analysis<|message|>", "<|end|><|start|>assistant<|channel|>final<|message|>"),  # gpt-oss
)

COPILOT_LATE_LINES = ("Session folder: *", "[*] Current working directory: *", "- VSCODE_TARGET_SESSION_LOG: *")
NO_THINKING_PROFILE = "no-thinking"
BUILT_IN_PROFILES: dict[str, Json] = {
    "copilot": {
        "match": [{"headers": {"User-Agent": "GitHubCopilotChat/*"}}, {"headers": {"X-Initiator": "*"}}],
        "reasoning_fields": ["reasoning_content", "reasoning_text"],
        "reasoning_id": True,
        "history_reasoning": "restore",
        "promote_reasoning": True,
        "late_lines": list(COPILOT_LATE_LINES),
        "fixed_temperatures": [0, 0.1],
    },
    "answer-only": {"reasoning_format": "drop"},
    NO_THINKING_PROFILE: {"reasoning": "off"},
}

ReasoningFormat = Literal["auto", "deepseek", "deepseek-legacy", "none", "drop"]


def checked_strings(strings: list[str]) -> list[str]:
    """Gives start or stop strings without the empty ones. Raises ValueError if they are too many or too long."""
    strings = [string for string in strings if string]
    if len(strings) > MAX_STRINGS:
        raise ValueError(f"has more than {MAX_STRINGS} strings")
    if any(len(string) > MAX_STRING_LENGTH for string in strings):
        raise ValueError(f"has a string of more than {MAX_STRING_LENGTH} characters")
    return strings


def spellings(model: str) -> tuple[str, str]:
    """Gives a model's name, and the same with `:latest` added or taken off. To Ollama, both mean one model."""
    return model, model.removesuffix(":latest") if model.endswith(":latest") else f"{model}:latest"


def _filled(text: str) -> str:
    if not text.strip():
        raise ValueError("must not be empty")
    return text.strip()


def _key(text: str) -> str:
    key = _filled(text)
    if not key.isprintable():
        raise ValueError("must not hold a line break or another control character")
    return key


def checked_url(text: str, *, example: str, advice_on_keys: str) -> str:
    """Checks a server's address, and completes it: `box:8080/` becomes `http://box:8080`.

    Raises ValueError, which never quotes the address.
    """
    text = text.strip()
    text = (text if "://" in text else f"http://{text}").rstrip("/")
    try:
        parts = urlsplit(text)
        usable = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        usable = False
    if not usable or re.search(r"[^!-~]|[?#]", text):
        raise ValueError(f"must be an http or https address, such as {example}")
    if "@" in parts.netloc:
        raise ValueError(f"must not hold a user or password; {advice_on_keys}")
    return text


def _url(text: str) -> str:
    return checked_url(text, example="http://127.0.0.1:8080", advice_on_keys="use `api_key`")


def _ip_address(text: str) -> str:
    try:
        return str(ip_address(text))
    except ValueError:
        raise ValueError("must be an IP address, such as 127.0.0.1 or 0.0.0.0") from None


def _no_switch(value: Any) -> Any:
    """Refuses `true` and `false` where a number belongs."""
    if isinstance(value, bool):  # pydantic would read it as 0 or 1
        raise ValueError("must be a number")
    return value


def _switch_for(on: Any, off: Any) -> BeforeValidator:
    """Makes a validator that reads yes as `on` and no as `off`, in any spelling, and leaves other values."""
    words = dict.fromkeys(["true", "yes", "on"], on) | dict.fromkeys(["false", "no", "off"], off)

    def translate(value: Any) -> Any:
        return words.get(str(value).lower(), value) if isinstance(value, str | bool) else value

    return BeforeValidator(translate)


def _model_is_text(fields: Json) -> Json:
    if not isinstance(fields.get("model", ""), str):
        raise ValueError("`model` must be text; put it in quotes")
    return fields


def _not_taken(names: list[str]) -> list[str]:
    """Refuses a name for the reasoning's field that a message already uses for something else."""
    if taken := {"content", "role", "tool_calls"}.intersection(names):
        raise ValueError(f"`{min(taken)}` has another use; `reasoning_format: none` puts reasoning in the content")
    return names


def _one_pair(value: Any) -> Any:
    """Reads `tags: [a, b]` as short for `tags: [[a, b]]`."""
    is_flat_list = isinstance(value, list) and value and all(isinstance(item, str) for item in value)
    return [value] if is_flat_list else value


def _short_for(key: str) -> BeforeValidator:
    """Makes a validator that reads a bare string as a section with only this key."""
    return BeforeValidator(lambda value: {key: value} if isinstance(value, str) else value)


_OneOrMore = BeforeValidator(lambda value: value if isinstance(value, list) else [value])
_OrNone = BeforeValidator(lambda value: None if isinstance(value, str) and value.lower() == "none" else value)
Name = Annotated[str, AfterValidator(_filled)]
Names = Annotated[list[Name], _OneOrMore]
Globs = Annotated[list[Annotated[str, Field(min_length=1)]], _OneOrMore]  # for whole lines, so spaces count
Key = Annotated[str, AfterValidator(_key)]
Keys = Annotated[list[Key], _OneOrMore]
Strings = Annotated[list[str], _OneOrMore, AfterValidator(checked_strings)]
Whole = Annotated[int, Field(ge=0), BeforeValidator(_no_switch)]
Count = Annotated[int, Field(gt=0), BeforeValidator(_no_switch)]
Port = Annotated[int, Field(ge=0, le=65535), BeforeValidator(_no_switch)]
Seconds = Annotated[float, Field(gt=0, le=1e9), BeforeValidator(_no_switch)]


class Section(BaseModel):
    """A part of the config. It cannot be changed, and an unknown key in it is an error."""

    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True)


class RequestEdits(Section):
    """Changes to a request's JSON: fields to fill in where they are missing, to set, and to remove."""

    default: Annotated[Json, AfterValidator(_model_is_text)] = {}
    set: Annotated[Json, AfterValidator(_model_is_text)] = {}
    remove: Names = []


class Think(Section):
    """How a model marks its thoughts: with which tags, and whether its chat template opens the block."""

    opened: Annotated[Literal["auto", False, True, "always"], _switch_for(True, False)] = "auto"
    tags: Annotated[tuple[tuple[Name, Name], ...], BeforeValidator(_one_pair)] = DEFAULT_TAGS


class ClientRules(Section):
    """The rules that may depend on who asks, so that a profile may state them too."""

    start_strings: Strings = []
    stop: Strings = []
    stop_scope: Literal["all", "answer"] = "all"
    reasoning_format: ReasoningFormat = "auto"
    reasoning_fields: Annotated[Names, AfterValidator(_not_taken)] = ["reasoning_content"]
    promote_reasoning: bool = False
    reasoning_id: bool = False
    history_reasoning: Literal["keep", "restore", "drop"] = "keep"
    reasoning: Annotated[Literal["auto", "on", "off"], _switch_for("on", "off")] = "auto"
    reasoning_budget: Annotated[Count | None, _OrNone] = None
    cut_loops: bool = True
    ask_again: Annotated[int, Field(ge=0, le=5), BeforeValidator(_no_switch)] = 2
    ask_after_colon: bool = False
    system_prompt: Annotated[str | None, _OrNone] = None
    only_tools: Names = []
    hide_tools: Names = []
    tool_descriptions: dict[str, str] = {}
    late_lines: Globs = []
    read_ahead: bool = True
    fixed_temperatures: Annotated[list[Annotated[float, BeforeValidator(_no_switch)]], _OneOrMore] = []
    request: RequestEdits = RequestEdits()

    @model_validator(mode="before")
    @classmethod
    def _only_empty_strings_inherit(cls, data: Any) -> Any:
        """Treats `start_strings` or `stop` as left out if it has only empty strings. `[]` still clears it."""

        def blank(value: Any) -> bool:
            return value == "" or (isinstance(value, list) and bool(value) and all(item == "" for item in value))

        if not isinstance(data, dict):
            return data
        return {key: value for key, value in data.items() if not (key in ("start_strings", "stop") and blank(value))}


class Rules(ClientRules):
    """All rules: those that a profile may state too, and the facts about a model, which no profile has."""

    think: Annotated[Think | None, _switch_for({}, None)] = Think()  # None is `think: false`
    recover_tool_calls: bool = True
    mend_requests: bool = True
    tools_as_text: Literal["auto", "always", "never"] = "auto"
    check_calls: Literal["auto", "always", "never"] = "auto"

    @property
    def allows_tools_as_text(self) -> bool:
        """Whether tools may go to the model as text. Its calls then come as text, so `auto` needs their recovery."""
        return self.tools_as_text == "always" or (self.tools_as_text == "auto" and self.recover_tool_calls)


MODEL_FACTS = Rules.model_fields.keys() - ClientRules.model_fields.keys()


class RouteMatch(Section):
    """Which requests a route is for. Each key that is given must match, by one of its globs."""

    model: Names = []
    path: Names = []
    profile: Names = []


class Route(Rules):
    """The rules and upstreams for some requests. A request gets the first route that matches it."""

    match: RouteMatch = RouteMatch()
    upstream: Names = []


class ProfileMatch(Section):
    """The headers that choose a profile. Each must be there, and match one of its globs."""

    headers: dict[str, Names] = {}


class Profile(ClientRules):
    """The rules for one client program, or for whoever has one of its keys. They beat the route's."""

    match: Annotated[list[ProfileMatch], _OneOrMore] = []
    api_keys: Keys = []
    models: Names | None = None  # globs of those that its keys may use; None for all


class StatedModel(Section):
    """What an upstream calls a model, and what it does not report about it."""

    name: Name | None = None
    context: Count | None = None
    tools: bool | None = None
    vision: bool | None = None


_NOTHING_STATED = StatedModel.model_construct()


class Upstream(Section):
    """A model server: its address and key, how many requests it gets at once, and what is stated of its models."""

    url: Annotated[str, AfterValidator(_url)]
    api_key: Key | None = None
    splits_reasoning: bool = False
    translate: Literal["auto", "always", "never"] = "auto"
    max_concurrent: Count | None = None
    max_queue: Whole = 64
    models: dict[str, Annotated[StatedModel, _short_for("name")]] = {}

    @cached_property
    def origin(self) -> str:
        """The URL's scheme, host and port."""
        return "/".join(self.url.split("/")[:3])

    def address(self, target: str) -> str:
        """Gives the URL for a client's path and query: /v1 goes to the URL's own /vN, all else to the URL less that.

        With the URL `http://h/api/v3`, `/v1/models` goes to `http://h/api/v3/models`, and `/props` to
        `http://h/api/props`.
        """
        root, version = self._base
        if root != self.url and target.partition("?")[0] in ("/chat/completions", "/responses"):
            return self.url + target  # the client takes the proxy's own address for the base
        return root + version + target[3:] if target.startswith("/v1/") else root + target

    @property
    def base_path(self) -> str:
        """What stands in its own addresses where most servers have /v1."""
        return "".join(self._base).removeprefix(self.origin)

    def name_for(self, model: str) -> str:
        """Gives the upstream's name for a model, which is the client's unless the config states another."""
        return (self.models and self.stated(model).name) or model

    def stated(self, model: str) -> StatedModel:
        """Gives what the config states about a model, with or without `:latest`. That may be nothing."""
        return next((self.models[name] for name in spellings(model) if name in self.models), _NOTHING_STATED)

    @cached_property
    def _base(self) -> tuple[str, str]:
        """The URL without its closing /vN, and that version, which is /v1 if the URL has none."""
        version = re.search(r"/v\d+$", self.url.removeprefix(self.origin))
        return (self.url.removesuffix(version[0]), version[0]) if version else (self.url, "/v1")


class Listen(Section):
    """Where the proxy takes connections."""

    host: Name = "127.0.0.1"
    port: Port = 8081
    published_on: Annotated[str, AfterValidator(_ip_address)] | None = None  # where a container's host offers the port


class Auth(Section):
    """Who may use the proxy: the keys, and the public host names under which it may be reached without one."""

    api_keys: Keys = []
    allowed_hosts: Names = []


class Timeouts(Section):
    """How long the proxy waits for each thing, in seconds."""

    connect: Seconds = 5
    idle: Seconds = 600
    keepalive: Seconds = 10
    headers: Seconds = 60
    shutdown: Annotated[float, Field(ge=0, le=1e9), BeforeValidator(_no_switch)] = 30


class Limits(Section):
    """How large a request, a reply, held text and the folder of recordings may be, in bytes."""

    request_bytes: Count = 64 * 2**20
    reply_bytes: Count = 64 * 2**20
    held_bytes: Count = 8 * 2**20
    recorded_bytes: Count = 2**30


class Config(Section):
    """The whole config. Every key may be left out."""

    listen: Listen = Listen()
    upstreams: dict[str, Annotated[Upstream, _short_for("url")]] = {}
    defaults: Rules = Rules()
    routes: list[Route] = []
    profiles: dict[str, Profile] = Field({}, validate_default=True)
    auth: Auth = Auth()
    timeouts: Timeouts = Timeouts()
    limits: Limits = Limits()
    inspector: bool = False
    record: Annotated[str, Field(pattern=r"^[^\x00]*$")] | None = None  # a folder

    @field_validator("profiles", mode="before")
    @classmethod
    def _extend_built_ins(cls, profiles: Any) -> Any:
        """Adds the built-in profiles, under the config's own keys for them.

        A `match` that is one mapping joins the built-in ones, and a list replaces them.
        """
        if not isinstance(profiles, dict):
            return profiles
        profiles = dict(profiles)
        for name, built_in in BUILT_IN_PROFILES.items():
            if isinstance(own := profiles.get(name, {}), dict):
                profiles[name] = built_in | own
                if isinstance(own.get("match"), dict):
                    profiles[name]["match"] = [own["match"], *built_in.get("match", [])]
        return profiles

    @property
    def uses_default_ports(self) -> bool:
        return not self.upstreams

    @cached_property
    def servers(self) -> dict[str, Upstream]:
        """The upstreams, or with none named, llama-server's default ports and then Ollama's."""
        ports = {"llama-8080": 8080, "llama-9931": 9931, "ollama-11434": 11434}
        usual = {name: f"http://127.0.0.1:{port}" for name, port in ports.items() if port != self.listen.port}
        return self.upstreams or {name: Upstream(url=url) for name, url in usual.items()}

    @cached_property
    def upstream_bases(self) -> tuple[str, ...]:
        """The paths that stand for /v1 at some upstream, and /v1 itself: in lower case, the longest first."""
        bases = {"/v1", *(upstream.base_path.lower() for upstream in self.upstreams.values())}
        return tuple(sorted(bases, key=len, reverse=True))

    @cached_property
    def has_keys(self) -> bool:
        return bool(self.auth.api_keys) or any(profile.api_keys for profile in self.profiles.values())
