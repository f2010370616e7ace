"""A request and its rules in, one frozen Plan out: the client's wishes, decided once. `build.py` makes a body of them.

Where a request may set a rule itself, it beats the config; but not `reasoning`, and of two budgets the lower wins.
"""

import re
from functools import partial
from typing import Any, get_args

import msgspec

from proxy.config.schema import Limits, ReasoningFormat, Rules, checked_strings
from proxy.failure import Failure
from proxy.jsonio import dig
from proxy.request.edits import edited_by_config
from proxy.request.repeats import text_of_results
from proxy.request.shown_tools import allowed_tools, is_shown, with_shown_tools
from proxy.request.thinking import read_budget, read_thinking_enabled
from proxy.text.calls.quotations import ToolResults
from proxy.text.calls.tools import DeclaredTools, Schemas
from proxy.text.chain import TextRules
from proxy.text.endings import END_TOKENS
from proxy.text.tags import Tags
from proxy.wire.body import Body, FieldPath
from proxy.wire.dialects import CHAT, NATIVE, ClientNeeds, Dialect
from proxy.wire.events import WriterOptions

OUTPUT_LIMITS = ("max_tokens", "max_completion_tokens", "n_predict")
USAGE = ("stream_options", "include_usage")
_MOST_CHOICES = 4096
_FORMATS = get_args(ReasoningFormat)
_FILL_IN_THE_MIDDLE = re.compile(r"<[|｜\[]?fim[_▁-]|<\|code_(?:middle|suffix)\|>|<MID>|\[SUFFIX]")  # in a prompt


class ThinkingPlan(msgspec.Struct, frozen=True):
    enabled: bool | None = None  # None leaves it to the model
    budget: int | None = None  # in tokens
    cuts_loops: bool = False
    may_retry: bool = False  # after a reply that is only a thought


class ToolPlan(msgspec.Struct, frozen=True):
    declared: DeclaredTools  # by the client. A call is judged by all of them, though the config may hide some
    choice: Any  # the request's `tool_choice`
    callable: bool  # some are declared, and `tool_choice` does not forbid them
    forbidden: bool  # by `tool_choice: none`
    shown: bool  # the model is shown some
    in_use: bool  # some are shown, or the conversation has their results
    may_be_text: bool  # they may be written into the messages
    may_retry: bool  # after a faulty call

    @property
    def named(self) -> str | None:
        """The declared one that `tool_choice` names."""
        name = dig(self.choice, "function", "name")
        return name if isinstance(name, str) and name in self.declared.schemas else None


class Plan(msgspec.Struct, frozen=True):
    dialect: Dialect
    body: Body  # after the config's edits
    client: ClientNeeds
    rules: Rules
    limits: Limits
    text: TextRules
    tools: ToolPlan
    thinking: ThinkingPlan
    writing: WriterOptions
    reasoning_format: ReasoningFormat
    wants_raw_reasoning: bool  # the upstream is asked to leave it in the content
    reports_stop_string: bool  # the client sent some, and must be told which one matched
    has_fixed_temperature: bool  # one that the client's user cannot change, and on which a model that thinks loops
    asked_model: str  # the client's name for it, which the reply carries
    model: str  # after aliases
    choices: int  # for all prompts together
    prompts_opened: tuple[bool, ...]  # on the text routes: whether each prompt ends in an opening tag

    @property
    def lets_server_split(self) -> bool:
        """Whether llama-server is asked to split the reasoning out, whatever its own flag says."""
        is_unstated = self.rules.think is not None and self.rules.think.opened == "auto"
        is_forbidden = self.wants_raw_reasoning or "reasoning_format" in self.rules.request.remove
        return self.dialect is CHAT and is_unstated and not is_forbidden

    def shown_tools(self) -> list[str]:
        return [name for name in self.tools.declared.schemas if is_shown(name, self.rules)]

    def demanded_tools(self) -> list[str]:
        """One of which must be called; none if no call is demanded."""
        if "required" in (self.tools.choice, dig(self.tools.choice, "allowed_tools", "mode")):
            return self.shown_tools()
        return [self.tools.named] if self.tools.named else []

    @property
    def text_for_a_call(self) -> TextRules:
        """For a reply that is constrained to be one."""
        tags, limit = self.text.tags, self.text.limit
        return TextRules(tags, limit, tools=self.tools.declared, end_tokens=END_TOKENS, is_constrained=True)

    def prompt_opens_block(self, choice: int) -> bool:
        return self.prompts_opened[choice * len(self.prompts_opened) // self.choices]

    def removes(self, path: FieldPath) -> bool:
        return any(".".join(path[:length]) in self.rules.request.remove for length in range(1, len(path) + 1))


def make_plan(dialect: Dialect, sent: Body, client: ClientNeeds, rules: Rules, limits: Limits) -> Plan:
    is_chat, asked_model = dialect is CHAT, sent.model
    if (stream := sent.get("stream")) is not None and not isinstance(stream, bool):
        raise Failure.bad_field("stream", "must be true or false")
    sent.check_size("messages")  # now, since these two may first be read in the middle of the reply
    sent.check_size("tools")
    body = edited_by_config(sent, rules, is_chat=is_chat, clients_late_lines=client.late_lines)
    include_usage = sent.at(USAGE) is True or body.at(USAGE) is True  # an edit may only be hiding it from the upstream

    tags = rules.think.tags if rules.think else ()
    starts = _strings(body, "start_strings")
    stops = _strings(body, "stop") or rules.stop
    prompts = [None] if is_chat else _prompts(body.get("prompt"))
    reasoning_format = _reasoning_format(body, rules, not is_chat and _fills_middle(body, client, prompts))
    if client.hides_reasoning and reasoning_format == "auto":
        reasoning_format = "drop"
    per_prompt = 1 if client.is_translated else body.get("n_cmpl") or body.get("n")
    choices = len(prompts) * (per_prompt if isinstance(per_prompt, int) and per_prompt > 1 else 1)
    if choices > _MOST_CHOICES:
        raise Failure.bad_field("n", f"times the number of prompts is more than {_MOST_CHOICES} choices")

    end_tokens = tuple([token for token in END_TOKENS if token not in stops]) if stops else END_TOKENS
    body, tools = _plan_tools(body, rules, choices, is_chat=is_chat)
    recovers_calls = tools.callable and (rules.recover_tool_calls or rules.allows_tools_as_text)
    selected_fields = body.get("response_fields") if dialect is NATIVE else None
    return Plan(
        dialect=dialect,
        body=body,
        client=client,
        rules=rules,
        limits=limits,
        text=TextRules(
            tags=tags,
            limit=limits.held_bytes,
            starts=tuple(rules.start_strings if starts is None else starts),
            stops=tuple(stops),
            tools=tools.declared if recovers_calls else None,
            json_answer=is_chat and dig(body.get("response_format"), "type") not in (None, "text"),
            results=ToolResults(partial(text_of_results, body)),
            end_tokens=end_tokens if is_chat and tags else (),
        ),
        tools=tools,
        thinking=_plan_thinking(body, rules, client, choices, reasoning_format) if is_chat else ThinkingPlan(),
        writing=WriterOptions(
            bool(stream),
            include_usage,
            rules.reasoning_fields,
            rules.reasoning_id,
            limits.reply_bytes,
            selected_fields if isinstance(selected_fields, list) else None,
        ),
        reasoning_format=reasoning_format if is_chat or reasoning_format == "drop" else "none",
        wants_raw_reasoning=reasoning_format == "none",
        reports_stop_string=client.reports_stop_string and "stop" in sent,
        has_fixed_temperature=is_chat and _has_fixed_temperature(sent, rules),
        asked_model=asked_model,
        model=body.model,
        choices=choices,
        prompts_opened=(False,) if is_chat else tuple([ends_in_opening_tag(prompt, tags) for prompt in prompts]),
    )


def _plan_tools(body: Body, rules: Rules, choices: int, *, is_chat: bool) -> tuple[Body, ToolPlan]:
    """Also gives the body with only the tools that the model is shown."""
    has_tools, declared = is_chat and body.has_items("tools"), DeclaredTools(partial(_schemas, body))
    choice = body.get("tool_choice") if is_chat else None
    body = with_shown_tools(body, rules) if has_tools else body
    is_callable, shown = has_tools and choice != "none", has_tools and body.has_items("tools")
    in_use = shown or (is_chat and body.has_in_a_message("tool_call_id"))
    may_retry = is_callable and shown and choices == 1 and rules.ask_again > 0
    may_be_text = in_use and rules.allows_tools_as_text
    return body, ToolPlan(declared, choice, is_callable, choice == "none", shown, in_use, may_be_text, may_retry)


def _plan_thinking(
    body: Body, rules: Rules, client: ClientNeeds, choices: int, shown_as: ReasoningFormat
) -> ThinkingPlan:
    """The first that says whether to think counts: the config, the body, or a field of the client's own API."""
    enabled = read_thinking_enabled(body) if rules.reasoning == "auto" else rules.reasoning == "on"
    enabled = client.thinking_enabled if enabled is None else enabled
    if enabled is None and client.hides_reasoning and shown_as == "drop":  # a title must not keep the user waiting
        enabled = False
    if choices > 1 or shown_as in ("none", "deepseek-legacy"):  # a thought in the content cannot be cut and closed
        return ThinkingPlan(enabled)
    budget = min(filter(None, [read_budget(body), rules.reasoning_budget]), default=None)
    return ThinkingPlan(enabled, budget, rules.cut_loops, may_retry=True)


def _has_fixed_temperature(sent: Body, rules: Rules) -> bool:
    if not rules.fixed_temperatures or "temperature" in rules.request.set:
        return False
    return sent.get("temperature") in rules.fixed_temperatures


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


def _fills_middle(body: Body, client: ClientNeeds, prompts: list[Any]) -> bool:
    has_marker = any(isinstance(prompt, str) and _FILL_IN_THE_MIDDLE.search(prompt) for prompt in prompts)
    return client.fills_middle or has_marker or bool(body.get("suffix"))


def _reasoning_format(body: Body, rules: Rules, fills_middle: bool) -> ReasoningFormat:
    """An editor would put a think block into the user's file."""
    sent = body.get("reasoning_format")
    if sent is not None and sent not in _FORMATS:
        raise Failure.bad_field("reasoning_format", f"must be one of {', '.join(_FORMATS)}")
    is_stated = "reasoning_format" in rules.model_fields_set
    return sent or ("drop" if fills_middle and not is_stated else rules.reasoning_format)


def _prompts(prompt: Any) -> list[Any]:
    """A list is several prompts, unless it holds token numbers."""
    is_several = isinstance(prompt, list) and prompt and int not in set(map(type, prompt))
    return prompt if is_several else [prompt]


def ends_in_opening_tag(prompt: Any, tags: Tags) -> bool:
    end = prompt[-1] if isinstance(prompt, list) and prompt else dig(prompt, "prompt_string") or prompt
    return isinstance(end, str) and end.rstrip().endswith(tuple([opener for opener, _ in tags]))


def _schemas(body: Body) -> Schemas:
    tools = allowed_tools(body, body.get("tools")) if body.has_items("tools") else []
    functions = [dig(tool, "function") for tool in tools]
    return {one["name"]: one.get("parameters") for one in functions if isinstance(dig(one, "name"), str)}
