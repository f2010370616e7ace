"""Plans the probe: one tiny chat in the proxy's own words, whose reply shows how a model's replies begin.

A chat template may open the think block only with thinking on, as Qwen3.5's does, or not after a tool's result, as
DeepSeek V3.1's. So a probe is made for one `Situation`, and its finding holds for every request in that situation.
`server/probing.py` says when one is sent, and `reply/probe_reader.py` reads its reply.
"""

import re
from typing import Any, NamedTuple

from msgspec.structs import replace

from proxy.config.schema import MODEL_FACTS, RequestEdits, Rules
from proxy.jsonio import Json, dumps, merged
from proxy.request.build import UpstreamRequest
from proxy.request.edits import edited_by_config
from proxy.request.instructions import NO_THINK, Role
from proxy.request.plan import Plan, make_plan
from proxy.text.tags import Tags
from proxy.wire.body import Body
from proxy.wire.dialects import CHAT, UNTRANSLATED, OllamaSettings, tool_call

PROBE_HEADER = "X-Think-Proxy-Probe"
PROBE_TOKENS = 64
LONG_PROBE_TOKENS = 2048  # where a reply has contradicted the first, or was cut before any tag
_QUESTION = {"role": "user", "content": "What is 1+1? Answer with the number only."}
_TOOL = {"name": "calculate", "description": "Gives the result.", "parameters": {"type": "object", "properties": {}}}
_CALL_ID = "probe0001"  # Mistral's templates take only nine letters or digits
_CALL = tool_call(_CALL_ID, "calculate", "{}")
_AFTER_USER: Json = {"messages": [_QUESTION]}
_AFTER_TOOL: Json = {
    "messages": [
        _QUESTION,
        {"role": "assistant", "content": "", "tool_calls": [_CALL]},
        {"role": "tool", "tool_call_id": _CALL_ID, "content": "2"},
    ],
    "tools": [{"type": "function", "function": _TOOL}],
}
_SETTING = re.compile(r"[\w.-]{0,32}", re.ASCII)  # any longer text among the template's arguments may be a user's
_MOST_SETTINGS = 32
_FIELDS_WITH_SETTINGS = frozenset({"chat_template_kwargs", "reasoning_effort"})
# The config's edits apply to a probe too, but not to these.
_OWN_FIELDS = ("stop", "start_strings", "n", "n_cmpl", "max_completion_tokens", "n_predict", "tools", "tool_choice")


class Situation(NamedTuple):
    """All that a probe depends on, besides the upstream and the model. Requests that agree in it share a finding."""

    thinking_enabled: bool | None
    after_tool: bool  # the last message is a tool's result
    settings: bytes  # the request's fields that a template may read, as JSON
    edits: str  # the config's `request` edits, as text
    tags: Tags
    wants_raw_reasoning: bool
    no_think_role: Role | None = None  # who writes `/no_think`; only for a reply that was cut before any tag


def situation_of(plan: Plan, request: UpstreamRequest) -> Situation:
    """Returns the situation in which the reply to this request will begin."""
    edits = plan.rules.request
    return Situation(
        request.thinking_enabled,
        plan.tools.in_use and not request.retries and plan.body.last_role == "tool",
        dumps(_settings(plan.body)),
        repr(edits) if edits.model_fields_set else "",
        plan.text.tags,
        plan.wants_raw_reasoning,
    )


def probe_plan(plan: Plan, situation: Situation, tokens: int = PROBE_TOKENS) -> Plan:
    """Makes the plan for a probe in this situation, on behalf of the request that waits with `plan`.

    It takes the facts about the model from that request's rules, and nothing that the user has written.
    """
    edited = edited_by_config(Body({}), plan.rules, is_chat=False).without(*_OWN_FIELDS, "reasoning_format")
    fields = edited | _settings(plan.body) | (_AFTER_TOOL if situation.after_tool else _AFTER_USER)
    if situation.no_think_role == "system":
        fields["messages"] = [{"role": "system", "content": NO_THINK}, *fields["messages"]]
    elif situation.no_think_role == "user":
        fields["messages"] = [_QUESTION | {"content": f"{_QUESTION['content']} {NO_THINK}"}, *fields["messages"][1:]]
    fields |= {"stream": True, "max_tokens": tokens}
    if plan.model:
        fields["model"] = plan.model
    rules = Rules.model_construct(
        **{name: getattr(plan.rules, name) for name in MODEL_FACTS},
        request=RequestEdits(remove=plan.rules.request.remove),
        reasoning_format="none" if plan.wants_raw_reasoning else "auto",
    )
    probe = make_plan(CHAT, Body(fields), UNTRANSLATED._replace(for_ollama=_same_loading(plan)), rules, plan.limits)
    return replace(probe, thinking=replace(probe.thinking, enabled=situation.thinking_enabled))


def _same_loading(plan: Plan) -> OllamaSettings:
    """Returns the request's settings for loading the model, so that Ollama need not load it again after the probe.

    Left out are the stop strings, and a `keep_alive` that would unload the model at once.
    """
    settings = plan.client.for_ollama
    fields = merged({key: plan.body.get(key) for key in ("options", "keep_alive") if key in plan.body}, settings.fields)
    options = fields.get("options")
    if isinstance(options, dict):
        fields["options"] = {key: value for key, value in options.items() if key != "stop"}
    if fields.get("keep_alive") in (0, "0", "0s", "0m"):
        del fields["keep_alive"]
    return settings._replace(fields=fields)


def _settings(body: Body) -> Json:
    """Returns the request's effort and its short template arguments, which may change how a reply begins."""
    if not body.has_any(_FIELDS_WITH_SETTINGS):
        return {}
    kwargs = body.get("chat_template_kwargs")
    effort = body.get("reasoning_effort")
    fields: Json = {}
    if isinstance(kwargs, dict):
        pairs = [(key, value) for key, value in kwargs.items() if _is_setting(key) and _is_setting(value)]
        if pairs:
            fields["chat_template_kwargs"] = dict(sorted(pairs)[:_MOST_SETTINGS])
    if effort and _is_setting(effort):
        fields["reasoning_effort"] = effort
    return fields


def _is_setting(value: Any) -> bool:
    """Whether a value is a number, a boolean or one short word, and so unlikely to be a user's text."""
    return isinstance(value, int | float | str) and _SETTING.fullmatch(str(value)) is not None
