"""Config and request in, one frozen Plan out. The only place that knows precedence.

Rules come from the request, the profile, the route and `defaults`, in that order, key by key.
"""

import fnmatch
import re
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache, partial, reduce
from glob import escape
from typing import Any, get_args

import msgspec

from proxy.config.load import suggestion
from proxy.config.schema import (
    MAX_STRING_LENGTH,
    MAX_STRINGS,
    Config,
    Limits,
    ReasoningFormat,
    RequestEdits,
    Rules,
    Upstream,
    checked_strings,
)
from proxy.failure import Failure
from proxy.jsonio import decoded, dig, dumps, merged
from proxy.text.call_forms import Schemas
from proxy.text.chain import TextRules
from proxy.text.think import Tags
from proxy.wire.apis import CHAT, CHAT_PATH, Api
from proxy.wire.body import Body
from proxy.wire.history import edit_history

_FORMATS = get_args(ReasoningFormat)
_MAX_STRINGS_BYTES = MAX_STRINGS * MAX_STRING_LENGTH * 13  # a character may be spelled as two escapes of six


class Plan(msgspec.Struct, frozen=True):
    api: Api
    body: Body  # as the upstream gets it
    rules: Rules
    text: TextRules
    limits: Limits
    reasoning_format: ReasoningFormat
    asked_model: str  # the client's name for it, which the reply carries
    model: str  # after aliases
    stream: bool
    include_usage: bool
    own_timings: bool  # the proxy asked for llama-server's timings on every token, and the client did not
    opened: tuple[bool, ...]  # for each prompt: whether its reply starts inside a block
    choices_per_prompt: int

    def body_for(self, upstream: Upstream) -> bytes:
        name = upstream.name_for(self.model)
        return self.body.encode({"model": name} if name != self.model else {})

    def starts_opened(self, upstream: Upstream, choice: int) -> bool:
        return self.opened[choice // self.choices_per_prompt] and not (self.api is CHAT and upstream.splits_reasoning)


class Planner:
    def __init__(self, config: Config) -> None:
        self.config = config
        self._rules: dict[tuple[int | None, str | None], Rules] = {}
        self._matches = [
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
        for name, wanted in self._matches:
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

    def to_open(self, model: str, upstream: str) -> tuple[list[str], str | None]:
        """What the config lacks for a model whose template opens the block: changes in words, and any new route."""
        route, changes = self.route(model, CHAT_PATH), []
        if self.config.servers[upstream].splits_reasoning:
            changes.append(f"remove `splits_reasoning` from the upstream `{upstream}`")
        if (think := self.rules(route, None).think) and think.opened:
            return changes, None
        if route is not None:
            return [*changes, f"add `think: {{opened: true}}` to routes[{route}], which matches this model"], None
        match = f"match: {{model: {dumps(escape(model)).decode()}}}, " if model else ""
        return changes, f"{{{match}think: {{opened: true}}}}"

    def plan(self, api: Api, body: Body, route: int | None, profile: str | None) -> Plan:
        """Edits `body` into what the upstream is sent."""
        rules = self.rules(route, profile)
        asked_model, stream = body.model, body.flag("stream")
        asked_for_usage = _includes_usage(body)  # an edit may only be hiding that from the upstream
        _edit(body, rules.request)
        include_usage = asked_for_usage or _includes_usage(body)

        tags = rules.think.tags if rules.think else ()
        starts = _strings(body, "start_strings")
        body.remove("start_strings")
        stops = _strings(body, "stop") or rules.stop
        if stops and rules.stop_scope == "all":
            body.set("stop", stops)
        else:
            body.remove("stop")
        own_timings = (
            bool(stops) and rules.stop_scope == "answer" and _stream_from_upstream(body, stream, include_usage)
        )
        reasoning_format = _reasoning_format(body, rules)
        if api is CHAT and rules.history_reasoning != "keep":
            edit_history(body, tags, restore=rules.history_reasoning == "restore")

        recover = api is CHAT and rules.recover_tool_calls and body.has_items("tools")
        count = body.get("n_cmpl") or body.get("n")
        return Plan(
            api=api,
            body=body,
            rules=rules,
            text=TextRules(
                tags=tags,
                limit=self.config.limits.held_bytes,
                starts=tuple(rules.start_strings if starts is None else starts),
                stops=tuple(stops),
                tools=partial(_schemas, body) if recover and body.get("tool_choice") != "none" else None,
                json_answer=api is CHAT and dig(body.get("response_format"), "type") not in (None, "text"),
            ),
            limits=self.config.limits,
            reasoning_format=reasoning_format if api is CHAT or reasoning_format == "drop" else "none",
            asked_model=asked_model,
            model=body.model,
            stream=stream,
            include_usage=include_usage,
            own_timings=own_timings,
            opened=(_template_opened(body, rules),) if api is CHAT else _prompts_opened(body.get("prompt"), tags),
            choices_per_prompt=count if isinstance(count, int) and count > 1 else 1,
        )


def matches(globs: list[str], text: str, flags: int = 0) -> bool:
    return text in globs or any(_compiled(glob, flags)(text) for glob in globs)


@lru_cache(maxsize=4096)
def _compiled(glob: str, flags: int) -> Callable[[str], object]:
    return re.compile(fnmatch.translate(glob), flags).match


def _edit(body: Body, edits: RequestEdits) -> None:
    for key in edits.remove:
        body.remove(key)
    for key, value in edits.default.items():
        sent = body.get(key)
        body.set(key, value if sent is None else merged(value, sent))
    for key, value in edits.set.items():
        body.set(key, merged(body.get(key), value))


def _includes_usage(body: Body) -> bool:
    return dig(body.get("stream_options"), "include_usage") is True


def _strings(body: Body, key: str) -> list[str] | None:
    """None if the request leaves the choice to the config."""
    if body.size(key) > _MAX_STRINGS_BYTES:
        raise Failure.bad_field(key, f"is over the limit of {MAX_STRINGS} strings of {MAX_STRING_LENGTH} characters")
    value = body.get(key)
    if value is None:
        return None
    strings = [value] if isinstance(value, str) else value
    if not isinstance(strings, list) or not all(isinstance(string, str) for string in strings):
        raise Failure.bad_field(key, "must be a string or a list of strings")
    try:
        return (checked_strings(strings) or None) if strings else []
    except ValueError as error:
        raise Failure.bad_field(key, str(error)) from None


def _stream_from_upstream(body: Body, stream: bool, include_usage: bool) -> bool:
    """Prepare to hang up at a stop string, before the upstream reports usage. True if timings were added."""
    if not stream:
        body.set("stream", True)
        body.set("stream_options", merged(body.get("stream_options"), {"include_usage": True}))
    if (stream and not include_usage) or body.get("timings_per_token"):
        return False
    body.set("timings_per_token", True)
    return True


def _reasoning_format(body: Body, rules: Rules) -> ReasoningFormat:
    sent = body.get("reasoning_format")
    if sent is not None and sent not in _FORMATS:
        raise Failure.bad_field("reasoning_format", f"must be one of {', '.join(_FORMATS)}")
    chosen: ReasoningFormat = sent or rules.reasoning_format
    if chosen == "none":
        body.set("reasoning_format", "none")
    elif sent not in ("auto", "deepseek"):
        body.remove("reasoning_format")
    return chosen


def _template_opened(body: Body, rules: Rules) -> bool:
    if not (rules.think and rules.think.opened):
        return False
    messages = body.objects("messages")
    if messages and decoded(messages[-1].get("role")) == "assistant":
        return False
    options = body.get("chat_template_kwargs")
    switched_off = any(
        get("enable_thinking") is False or get("reasoning_effort") == "none"
        for get in (body.get, partial(dig, options))
    )
    return rules.think.opened == "always" or not switched_off


def _prompts_opened(prompt: Any, tags: Tags) -> tuple[bool, ...]:
    """A list is several prompts, unless it holds token numbers."""
    several = isinstance(prompt, list) and prompt and not any(isinstance(part, int) for part in prompt)
    openers = tuple(opener for opener, _ in tags)

    def opened(one: Any) -> bool:
        end = one[-1] if isinstance(one, list) and one else dig(one, "prompt_string") or one
        return isinstance(end, str) and end.rstrip().endswith(openers)

    return tuple(map(opened, prompt if several else [prompt]))


def _schemas(body: Body) -> Schemas:
    functions = [dig(tool, "function") for tool in body.get("tools")]
    return {one["name"]: one.get("parameters") for one in functions if isinstance(dig(one, "name"), str)}
