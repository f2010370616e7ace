"""A request and its rules in, one frozen Plan out: what the upstream is sent, and how its reply is filtered.

Where a request may set a rule itself, it beats the config; but not `reasoning`, and of two budgets the lower wins.
"""

from collections.abc import Callable
from typing import Any, get_args

import msgspec

from proxy.config.schema import (
    Limits,
    ReasoningFormat,
    RequestEdits,
    Rules,
    checked_strings,
)
from proxy.failure import Failure
from proxy.jsonio import dig, merged
from proxy.rewrite.history import edit_history
from proxy.rewrite.switch import budget_fields, read_budget, read_switch
from proxy.rewrite.system_prompt import add_system_prompt
from proxy.text.calls.cursor import Schemas
from proxy.text.chain import TextRules
from proxy.text.endings import END_TOKENS
from proxy.text.tags import Tags
from proxy.wire.body import Body, FieldPath
from proxy.wire.dialects import CHAT, NATIVE, Dialect
from proxy.wire.events import WriterOptions
from proxy.wire.reader import Reader
from proxy.wire.sse import Framer

_TIMINGS = ("timings_per_token",)  # llama-server's counts on every token, for usage where the proxy hangs up
_MOST_CHOICES = 4096
_FORMATS = get_args(ReasoningFormat)


class Plan(msgspec.Struct, frozen=True):
    dialect: Dialect
    body: Body  # after the edits; `Asking` adds the rest
    rules: Rules
    limits: Limits
    text: TextRules
    declared_tools: Callable[[], Schemas]
    writing: WriterOptions
    reasoning_format: ReasoningFormat
    asked_model: str  # the client's name for it, which the reply carries
    model: str  # after aliases
    choices: int  # for all prompts together
    prompts_opened: tuple[bool, ...]  # on the text routes: whether each prompt ends in an opening tag
    switch: bool | None  # thinking on, off or unsaid
    budget: int | None  # for a thought, in tokens
    cuts_loops: bool
    restores_history: bool  # the proxy chooses the field for earlier turns' reasoning
    optional_fields: dict[FieldPath, Any]  # added for the proxy's own ends, unless the upstream refuses them

    def new_reader(self) -> Reader:
        return Reader(
            self.dialect,
            Framer(self.limits.reply_bytes),
            choices=self.choices,
            hide_timings=_TIMINGS in self.optional_fields,
            may_lack_text=bool(self.writing.selected_fields),
        )

    def prompt_opens_block(self, choice: int) -> bool:
        return self.prompts_opened[choice * len(self.prompts_opened) // self.choices]

    def removes(self, path: FieldPath) -> bool:
        return any(".".join(path[:length]) in self.rules.request.remove for length in range(1, len(path) + 1))


def make_plan(
    dialect: Dialect,
    body: Body,
    rules: Rules,
    limits: Limits,
    *,
    is_translated: bool = False,
    switch: bool | None = None,
) -> Plan:
    """Edits `body` into what the upstream is sent. `switch` is the client's, if its own API has a field for one."""
    is_chat, asked_model, stream = dialect is CHAT, body.model, body.flag("stream")
    body.check_size("messages")  # now, since these two may first be read in the middle of the reply
    body.check_size("tools")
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
    reasoning_format = _reasoning_format(body, rules)
    if is_chat and rules.history_reasoning != "keep":
        edit_history(body, tags, restore=rules.history_reasoning == "restore")
    if is_chat and rules.system_prompt:
        add_system_prompt(body, rules.system_prompt)
    prompts = [None] if is_chat else _prompts(body.get("prompt"))
    if is_translated:  # no other API has room for several choices
        body.remove("n")
        body.remove("n_cmpl")
    per_prompt = body.get("n_cmpl") or body.get("n")
    choices = len(prompts) * (per_prompt if isinstance(per_prompt, int) and per_prompt > 1 else 1)
    if choices > _MOST_CHOICES:
        raise Failure.bad_field("n", f"times the number of prompts is more than {_MOST_CHOICES} choices")

    may_cut = is_chat and choices == 1 and reasoning_format not in ("none", "deepseek-legacy")
    budget = min(filter(None, [read_budget(body), rules.reasoning_budget]), default=None) if may_cut else None
    optional_fields = budget_fields(body, budget) if budget and rules.reasoning_budget else {}
    hangs_up_at_stop = bool(stops) and rules.stop_scope == "answer"
    # llama-server refuses logprobs together with tools in a stream.
    if not stream and (hangs_up_at_stop or budget) and not (body.get("logprobs") and body.has_items("tools")):
        optional_fields |= {("stream",): True, ("stream_options", "include_usage"): True}
    needs_usage = ("stream",) in optional_fields or (stream and include_usage)
    if hangs_up_at_stop and needs_usage and not body.get(_TIMINGS[0]):
        optional_fields[_TIMINGS] = True

    declared_tools = _DeclaredTools(body)
    may_call = is_chat and rules.recover_tool_calls and body.has_items("tools") and body.get("tool_choice") != "none"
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
            tools=declared_tools if may_call else None,
            json_answer=is_chat and dig(body.get("response_format"), "type") not in (None, "text"),
            end_tokens=_end_tokens(stops) if is_chat and tags else (),
        ),
        declared_tools=declared_tools,
        writing=WriterOptions(
            stream,
            include_usage,
            rules.reasoning_fields,
            rules.reasoning_id,
            limits.reply_bytes,
            _selected_fields(body) if dialect is NATIVE else None,
        ),
        reasoning_format=reasoning_format if is_chat or reasoning_format == "drop" else "none",
        asked_model=asked_model,
        model=body.model,
        choices=choices,
        prompts_opened=(False,) if is_chat else tuple([ends_in_opening_tag(prompt, tags) for prompt in prompts]),
        switch=_switch(body, rules, switch) if is_chat else None,
        budget=budget,
        cuts_loops=may_cut and rules.cut_loops,
        restores_history=is_chat and (rules.history_reasoning == "restore" or is_translated),
        optional_fields=optional_fields,
    )


def _edit(body: Body, edits: RequestEdits) -> None:
    for name in edits.remove:
        body.remove_at((name,) if name in body else tuple(name.split(".")))
    for key, value in edits.default.items():
        sent = body.get(key)
        body.set(key, value if sent is None else merged(value, sent))
    for key, value in edits.set.items():
        body.set(key, merged(body.get(key), value))


def _switch(body: Body, rules: Rules, in_own_api: bool | None) -> bool | None:
    if rules.reasoning != "auto":
        return rules.reasoning == "on"
    in_body = read_switch(body)
    return in_own_api if in_body is None else in_body


def _end_tokens(stops: list[str]) -> tuple[str, ...]:
    return tuple([token for token in END_TOKENS if token not in stops]) if stops else END_TOKENS


def _includes_usage(body: Body) -> bool:
    return dig(body.get("stream_options"), "include_usage") is True


def _strings(body: Body, key: str) -> list[str] | None:
    """None if the request leaves the choice to the config."""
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


def _prompts(prompt: Any) -> list[Any]:
    """A list is several prompts, unless it holds token numbers."""
    is_several = isinstance(prompt, list) and prompt and int not in set(map(type, prompt))
    return prompt if is_several else [prompt]


def ends_in_opening_tag(prompt: Any, tags: Tags) -> bool:
    end = prompt[-1] if isinstance(prompt, list) and prompt else dig(prompt, "prompt_string") or prompt
    return isinstance(end, str) and end.rstrip().endswith(tuple([opener for opener, _ in tags]))


def _selected_fields(body: Body) -> list[Any] | None:
    return fields if isinstance(fields := body.get("response_fields"), list) else None


class _DeclaredTools:
    """Decodes them when they are first asked for. Most replies never need them."""

    def __init__(self, body: Body) -> None:
        self._body = body
        self._schemas: Schemas | None = None

    def __call__(self) -> Schemas:
        if self._schemas is None:
            tools = self._body.get("tools") if self._body.has_items("tools") else []
            functions = [dig(tool, "function") for tool in tools]
            self._schemas = {f["name"]: f.get("parameters") for f in functions if isinstance(dig(f, "name"), str)}
        return self._schemas
