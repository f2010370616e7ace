"""Turns a request and its rules into one frozen `Plan`: the client's wishes, decided once.

A plan knows no upstream, so it holds for every try and across a failover. `build.py` makes a body of it for each.

Where a request may set a rule itself, it beats the config; but not `reasoning`, and of two budgets the lower wins:

the config            | the request                  | the plan
----------------------+------------------------------+-------------------
stop: [A]             | stop: [B]                    | stops at B
stop: [A]             | stop: []                     | stops at A
reasoning: off        | enable_thinking: true        | thinking off
reasoning_budget: 500 | thinking_budget_tokens: 2000 | a budget of 500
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
# The markers in a prompt for the middle of a file, such as <|fim_prefix|> or <MID>.
_FILL_IN_THE_MIDDLE = re.compile(r"<[|｜\[]?fim[_▁-]|<\|code_(?:middle|suffix)\|>|<MID>|\[SUFFIX]")


class ThinkingPlan(msgspec.Struct, frozen=True):
    """Whether the model should think, and what the proxy may do about a thought that does not end in an answer."""

    enabled: bool | None = None  # None leaves it to the model
    budget: int | None = None  # in tokens
    cuts_loops: bool = False  # a thought that goes round in circles is cut
    may_retry: bool = False  # after a reply that is only a thought


class ToolPlan(msgspec.Struct, frozen=True):
    """The request's tools, and what the proxy may do with them and with the calls to them."""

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
        """The name of the tool that `tool_choice` demands, if it names a declared one."""
        name = dig(self.choice, "function", "name")
        return name if isinstance(name, str) and name in self.declared.schemas else None


class Plan(msgspec.Struct, frozen=True):
    """All that is decided about a request before an upstream is chosen.

    `make_plan` makes it. `build.py` reads it to make each request, and `reply/` to treat each response.
    """

    dialect: Dialect  # in which the upstream is asked
    body: Body  # after the config's edits
    client: ClientNeeds  # what its API asks for beyond the body
    rules: Rules
    limits: Limits
    text: TextRules  # for the filters that read the reply
    tools: ToolPlan
    thinking: ThinkingPlan
    writing: WriterOptions
    reasoning_format: ReasoningFormat
    wants_raw_reasoning: bool  # the upstream is asked to leave the reasoning in the content
    reports_stop_string: bool  # the client sent stop strings, and must be told which one matched
    has_fixed_temperature: bool  # one that the client's user cannot change, and on which a model that thinks loops
    asked_model: str  # the client's name for it, which the reply carries
    model: str  # after aliases
    choices: int  # for all prompts together
    prompts_opened: tuple[bool, ...]  # on the text routes: whether each prompt ends in an opening tag

    @property
    def lets_server_split(self) -> bool:
        """Whether a server that can is asked to split the reasoning out, whatever its own flag says.

        That is llama-server. It is not asked if the config states how replies begin, or if the reasoning is wanted raw.
        """
        is_unstated = self.rules.think is not None and self.rules.think.opened == "auto"
        is_forbidden = self.wants_raw_reasoning or "reasoning_format" in self.rules.request.remove
        return self.dialect is CHAT and is_unstated and not is_forbidden

    def shown_tools(self) -> list[str]:
        """Returns the names of the declared tools that the config does not hide."""
        return [name for name in self.tools.declared.schemas if is_shown(name, self.rules)]

    def demanded_tools(self) -> list[str]:
        """Returns the names of the tools of which one must be called. The list is empty if no call is demanded."""
        if "required" in (self.tools.choice, dig(self.tools.choice, "allowed_tools", "mode")):
            return self.shown_tools()
        return [self.tools.named] if self.tools.named else []

    @property
    def text_for_a_call(self) -> TextRules:
        """The rules that take the place of `text` for a reply that is constrained to be one call."""
        return TextRules(
            self.text.tags, self.text.limit, tools=self.tools.declared, end_tokens=END_TOKENS, is_constrained=True
        )

    def prompt_opens_block(self, choice: int) -> bool:
        """Whether the prompt of this choice ends in an opening tag. The choices are numbered prompt by prompt."""
        return self.prompts_opened[choice * len(self.prompts_opened) // self.choices]

    def removes(self, path: FieldPath) -> bool:
        """Whether the config's `request.remove` names this field, or one that holds it. The proxy then adds none."""
        return any(".".join(path[:length]) in self.rules.request.remove for length in range(1, len(path) + 1))


def make_plan(dialect: Dialect, sent: Body, client: ClientNeeds, rules: Rules, limits: Limits) -> Plan:
    """Makes the plan for the body that a client `sent`. Raises a Failure with status 400 for a field that is bad."""
    is_chat = dialect is CHAT
    asked_model = sent.model
    stream = sent.get("stream")
    if stream is not None and not isinstance(stream, bool):
        raise Failure.bad_field("stream", "must be true or false")
    sent.check_size("messages")  # now, since these two may first be read in the middle of the reply
    sent.check_size("tools")
    body = edited_by_config(sent, rules, is_chat=is_chat, clients_late_lines=client.late_lines)
    include_usage = sent.at(USAGE) is True or body.at(USAGE) is True  # an edit may only be hiding it from the upstream

    tags = rules.think.tags if rules.think else ()
    starts = _strings(body, "start_strings")
    stops = _strings(body, "stop") or rules.stop
    prompts = [None] if is_chat else _prompts(body.get("prompt"))
    fills_middle = not is_chat and _fills_middle(body, client, prompts)
    reasoning_format = _reasoning_format(body, rules, fills_middle)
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
    """Returns the body with only the tools that the model is shown, and the plan for the tools."""
    has_tools = is_chat and body.has_items("tools")
    declared = DeclaredTools(partial(_schemas, body))  # from the body that still has them all
    choice = body.get("tool_choice") if is_chat else None
    if has_tools:
        body = with_shown_tools(body, rules)
    is_callable = has_tools and choice != "none"
    shown = has_tools and body.has_items("tools")
    in_use = shown or (is_chat and body.has_in_a_message("tool_call_id"))
    may_ask_again = choices == 1 and rules.ask_again > 0
    return body, ToolPlan(
        declared=declared,
        choice=choice,
        callable=is_callable,
        forbidden=choice == "none",
        shown=shown,
        in_use=in_use,
        may_be_text=in_use and rules.allows_tools_as_text,
        may_retry=is_callable and shown and may_ask_again,
    )


def _plan_thinking(
    body: Body, rules: Rules, client: ClientNeeds, choices: int, shown_as: ReasoningFormat
) -> ThinkingPlan:
    """Decides whether the model thinks, and for how long.

    The first that says whether to think counts: the config, the body, or a field of the client's own API.
    """
    enabled = read_thinking_enabled(body) if rules.reasoning == "auto" else rules.reasoning == "on"
    if enabled is None:
        enabled = client.thinking_enabled
    if enabled is None and client.hides_reasoning and shown_as == "drop":  # a title must not keep the user waiting
        enabled = False
    if choices > 1 or shown_as in ("none", "deepseek-legacy"):  # a thought in the content cannot be cut and closed
        return ThinkingPlan(enabled)
    budget = min(filter(None, [read_budget(body), rules.reasoning_budget]), default=None)
    return ThinkingPlan(enabled, budget, rules.cut_loops, may_retry=True)


def _has_fixed_temperature(sent: Body, rules: Rules) -> bool:
    """Whether the client sent one of the rules' `fixed_temperatures`, and the config does not set another."""
    if not rules.fixed_temperatures or "temperature" in rules.request.set:
        return False
    return sent.get("temperature") in rules.fixed_temperatures


def _strings(body: Body, key: str) -> list[str] | None:
    """Reads a field that is a string or a list of them. Returns None if the request leaves it to the config."""
    value = body.get(key)
    if value is None:
        return None
    strings = [value] if isinstance(value, str) else value
    if not isinstance(strings, list) or not all(isinstance(string, str) for string in strings):
        raise Failure.bad_field(key, "must be a string or a list of strings")
    if not strings:
        return []
    try:
        return checked_strings(strings) or None
    except ValueError as error:
        raise Failure.bad_field(key, str(error)) from None


def _fills_middle(body: Body, client: ClientNeeds, prompts: list[Any]) -> bool:
    """Whether a text completion asks for the middle of a file, as an editor's does."""
    has_marker = any(isinstance(prompt, str) and _FILL_IN_THE_MIDDLE.search(prompt) for prompt in prompts)
    return client.fills_middle or has_marker or bool(body.get("suffix"))


def _reasoning_format(body: Body, rules: Rules, fills_middle: bool) -> ReasoningFormat:
    """Returns the form in which the client gets reasoning: the request's, or else the config's.

    For the middle of a file the default is `drop`, since an editor would put a think block into the user's file.
    """
    sent = body.get("reasoning_format")
    if sent is not None and sent not in _FORMATS:
        raise Failure.bad_field("reasoning_format", f"must be one of {', '.join(_FORMATS)}")
    is_stated = "reasoning_format" in rules.model_fields_set
    return sent or ("drop" if fills_middle and not is_stated else rules.reasoning_format)


def _prompts(prompt: Any) -> list[Any]:
    """Returns the prompts of a text completion. A list is several prompts, unless it holds token numbers."""
    is_several = isinstance(prompt, list) and prompt and int not in set(map(type, prompt))
    return prompt if is_several else [prompt]


def ends_in_opening_tag(prompt: Any, tags: Tags) -> bool:
    """Whether a prompt ends in a tag such as `<think>`, so that its reply begins inside a thought.

    The prompt is a string, a list of strings and token numbers, or llama-server's object with a `prompt_string`.
    """
    end = prompt[-1] if isinstance(prompt, list) and prompt else dig(prompt, "prompt_string") or prompt
    return isinstance(end, str) and end.rstrip().endswith(tuple([opener for opener, _ in tags]))


def _schemas(body: Body) -> Schemas:
    """Returns the schema of each tool's arguments, by name, for the tools that `tool_choice` allows."""
    tools = allowed_tools(body, body.get("tools")) if body.has_items("tools") else []
    functions = [dig(tool, "function") for tool in tools]
    return {
        function["name"]: function.get("parameters") for function in functions if isinstance(dig(function, "name"), str)
    }
