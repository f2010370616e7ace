"""A request and its rules in, one frozen Plan out: the client's wishes, decided once. `fit.py` makes a body of them.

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
from proxy.request.repeats import is_in_a_result
from proxy.request.shown_tools import allowed_tools, is_shown, with_shown_tools
from proxy.request.switch import read_budget, read_switch
from proxy.text.calls.tools import DeclaredTools, Schemas
from proxy.text.chain import TextRules
from proxy.text.endings import END_TOKENS
from proxy.text.tags import Tags
from proxy.wire.body import Body, FieldPath
from proxy.wire.dialects import CHAT, NATIVE, ClientNeeds, Dialect
from proxy.wire.events import WriterOptions
from proxy.wire.reader import Reader
from proxy.wire.sse import Framer

OUTPUT_LIMITS = ("max_tokens", "max_completion_tokens", "n_predict")
_MOST_CHOICES = 4096
_FORMATS = get_args(ReasoningFormat)
_FILL_IN_THE_MIDDLE = re.compile(r"<[|｜\[]?fim[_▁-]|<\|code_(?:middle|suffix)\|>|<MID>|\[SUFFIX]")  # in a prompt


class Plan(msgspec.Struct, frozen=True):
    dialect: Dialect
    body: Body  # after the config's edits
    client: ClientNeeds
    rules: Rules
    limits: Limits
    text: TextRules
    tools: DeclaredTools
    tool_choice: Any
    may_call: bool  # tools are declared, and not forbidden
    shows_tools: bool
    may_ask_for_a_call: bool
    may_ask_for_an_answer: bool
    may_have_tool_results: bool
    may_send_tools_as_text: bool  # or earlier calls
    writing: WriterOptions
    reasoning_format: ReasoningFormat
    wants_raw_reasoning: bool  # the upstream is asked to leave it in the content
    reports_stop_string: bool  # the client sent some, and must be told which one matched
    asked_model: str  # the client's name for it, which the reply carries
    model: str  # after aliases
    choices: int  # for all prompts together
    prompts_opened: tuple[bool, ...]  # on the text routes: whether each prompt ends in an opening tag
    switch: bool | None  # thinking on, off or unsaid
    budget: int | None  # for a thought, in tokens
    cuts_loops: bool

    def new_reader(self, *, hide_timings: bool = False) -> Reader:
        return Reader(
            self.dialect,
            Framer(self.limits.reply_bytes),
            choices=self.choices,
            hide_timings=hide_timings,
            may_lack_text=bool(self.writing.selected_fields),
        )

    @property
    def named_tool(self) -> str | None:
        """The declared one that `tool_choice` names."""
        name = dig(self.tool_choice, "function", "name")
        return name if isinstance(name, str) and name in self.tools.schemas else None

    @property
    def lets_server_split(self) -> bool:
        """Whether llama-server is asked to split the reasoning out, whatever its own flag says."""
        is_unstated = self.rules.think is not None and self.rules.think.opened == "auto"
        is_forbidden = self.wants_raw_reasoning or "reasoning_format" in self.rules.request.remove
        return self.dialect is CHAT and is_unstated and not is_forbidden

    def shown_tools(self) -> list[str]:
        return [name for name in self.tools.schemas if is_shown(name, self.rules)]

    def demanded_tools(self) -> list[str]:
        """One of which must be called; none if no call is demanded."""
        if "required" in (self.tool_choice, dig(self.tool_choice, "allowed_tools", "mode")):
            return self.shown_tools()
        return [self.named_tool] if self.named_tool else []

    @property
    def text_for_a_call(self) -> TextRules:
        """For a reply that is constrained to be one."""
        return TextRules(self.text.tags, self.text.limit, tools=self.tools, end_tokens=END_TOKENS, is_constrained=True)

    def prompt_opens_block(self, choice: int) -> bool:
        return self.prompts_opened[choice * len(self.prompts_opened) // self.choices]

    def removes(self, path: FieldPath) -> bool:
        return any(".".join(path[:length]) in self.rules.request.remove for length in range(1, len(path) + 1))


def make_plan(dialect: Dialect, sent: Body, client: ClientNeeds, rules: Rules, limits: Limits) -> Plan:
    is_chat, asked_model, stream = dialect is CHAT, sent.model, sent.flag("stream")
    sent.check_size("messages")  # now, since these two may first be read in the middle of the reply
    sent.check_size("tools")
    body = edited_by_config(sent, rules, is_chat=is_chat)
    include_usage = _includes_usage(sent) or _includes_usage(body)  # an edit may only be hiding it from the upstream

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

    may_cut = is_chat and choices == 1 and reasoning_format not in ("none", "deepseek-legacy")
    has_tools = is_chat and body.has_items("tools")
    tools, tool_choice = DeclaredTools(partial(_schemas, body)), body.get("tool_choice") if has_tools else None
    may_call = has_tools and tool_choice != "none"
    body = with_shown_tools(body, rules) if has_tools else body  # a call is judged by all that the client declared
    shows_tools = has_tools and body.has_items("tools")
    uses_tools = shows_tools or (is_chat and body.has_in_a_message("tool_call_id"))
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
            tools=tools if may_call and (rules.recover_tool_calls or rules.allows_tools_as_text) else None,
            json_answer=is_chat and dig(body.get("response_format"), "type") not in (None, "text"),
            is_in_a_result=partial(is_in_a_result, body),
            prefill=client.prefill,
            end_tokens=_end_tokens(stops) if is_chat and tags else (),
        ),
        tools=tools,
        tool_choice=tool_choice,
        may_call=may_call,
        shows_tools=shows_tools,
        may_ask_for_a_call=may_call and shows_tools and choices == 1 and rules.ask_again > 0,
        may_ask_for_an_answer=may_cut,
        may_have_tool_results=uses_tools,
        may_send_tools_as_text=uses_tools and rules.allows_tools_as_text,
        writing=WriterOptions(
            stream,
            include_usage,
            rules.reasoning_fields,
            rules.reasoning_id,
            limits.reply_bytes,
            _selected_fields(body) if dialect is NATIVE else None,
        ),
        reasoning_format=reasoning_format if is_chat or reasoning_format == "drop" else "none",
        wants_raw_reasoning=reasoning_format == "none",
        reports_stop_string=client.reports_stop_string and "stop" in sent,
        asked_model=asked_model,
        model=body.model,
        choices=choices,
        prompts_opened=(False,) if is_chat else tuple([ends_in_opening_tag(prompt, tags) for prompt in prompts]),
        switch=_switch(body, rules, client.switch) if is_chat else None,
        budget=min(filter(None, [read_budget(body), rules.reasoning_budget]), default=None) if may_cut else None,
        cuts_loops=may_cut and rules.cut_loops,
    )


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


def _selected_fields(body: Body) -> list[Any] | None:
    return fields if isinstance(fields := body.get("response_fields"), list) else None


def _schemas(body: Body) -> Schemas:
    functions = (
        [dig(tool, "function") for tool in allowed_tools(body, body.get("tools"))] if body.has_items("tools") else []
    )
    return {one["name"]: one.get("parameters") for one in functions if isinstance(dig(one, "name"), str)}
