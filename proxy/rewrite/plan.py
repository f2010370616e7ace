"""A request and its rules in, one frozen Plan out: what the upstream is sent, and how its reply is filtered.

Where a request may set a rule itself, it beats the config.
"""

from functools import partial
from typing import Any, get_args

import msgspec

from proxy.config.schema import (
    MAX_STRING_LENGTH,
    MAX_STRINGS,
    Limits,
    ReasoningFormat,
    RequestEdits,
    Rules,
    Upstream,
    checked_strings,
)
from proxy.failure import Failure
from proxy.jsonio import decoded, dig, merged
from proxy.rewrite.history import edit_history
from proxy.text.call_forms import Schemas
from proxy.text.chain import TextRules
from proxy.text.think import Tags
from proxy.wire.body import Body
from proxy.wire.dialects import CHAT, Dialect
from proxy.wire.events import WriterOptions
from proxy.wire.reader import Reader

_FORMATS = get_args(ReasoningFormat)
_MAX_STRINGS_BYTES = MAX_STRINGS * MAX_STRING_LENGTH * 13  # a character may be spelled as two escapes of six


class Plan(msgspec.Struct, frozen=True):
    dialect: Dialect
    body: Body  # as the upstream gets it
    rules: Rules
    limits: Limits
    text: TextRules
    writing: WriterOptions
    reasoning_format: ReasoningFormat
    asked_model: str  # the client's name for it, which the reply carries
    model: str  # after aliases
    added_timings: bool  # the proxy asked for llama-server's timings on every token, and the client did not
    opened: tuple[bool, ...]  # for each prompt: whether its reply starts inside a block
    choices: int  # for all prompts together

    def body_for(self, upstream: Upstream) -> bytes:
        name = upstream.name_for(self.model)
        return self.body.encode({"model": name} if name != self.model else {})

    def new_reader(self) -> Reader:
        return Reader(self.dialect, self.limits.reply_bytes, choices=self.choices, hide_timings=self.added_timings)

    def starts_opened(self, upstream: Upstream, choice: int) -> bool:
        prompt = choice * len(self.opened) // self.choices
        return self.opened[prompt] and not (self.dialect is CHAT and upstream.splits_reasoning)


def make_plan(dialect: Dialect, body: Body, rules: Rules, limits: Limits) -> Plan:
    """Edits `body` into what the upstream is sent."""
    is_chat, asked_model, stream = dialect is CHAT, body.model, body.flag("stream")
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
    may_hang_up = bool(stops) and rules.stop_scope == "answer"
    added_timings = may_hang_up and _stream_from_upstream(body, stream, include_usage)
    reasoning_format = _reasoning_format(body, rules)
    if is_chat and rules.history_reasoning != "keep":
        edit_history(body, tags, restore=rules.history_reasoning == "restore")

    may_call = is_chat and rules.recover_tool_calls and body.has_items("tools") and body.get("tool_choice") != "none"
    opened = (_template_opened(body, rules),) if is_chat else _prompts_opened(body.get("prompt"), tags)
    per_prompt = body.get("n_cmpl") or body.get("n")
    return Plan(
        dialect=dialect,
        body=body,
        rules=rules,
        limits=limits,
        text=TextRules(
            tags=tags,
            limit=limits.held_bytes,
            starts=tuple(rules.start_strings if starts is None else starts),
            stops=tuple(stops),
            tools=partial(_schemas, body) if may_call else None,
            json_answer=is_chat and dig(body.get("response_format"), "type") not in (None, "text"),
        ),
        writing=WriterOptions(stream, include_usage, rules.reasoning_fields, rules.reasoning_id, limits.reply_bytes),
        reasoning_format=reasoning_format if is_chat or reasoning_format == "drop" else "none",
        asked_model=asked_model,
        model=body.model,
        added_timings=added_timings,
        opened=opened,
        choices=len(opened) * (per_prompt if isinstance(per_prompt, int) and per_prompt > 1 else 1),
    )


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
