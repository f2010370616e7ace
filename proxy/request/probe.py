"""The probe: one tiny chat in the proxy's own words, whose reply shows how a model's replies begin.

A chat template may open the think block only with thinking on, or only after a user's turn. So a probe is made for one
`Situation`, and its finding holds for every request in that situation.
"""

import re
from typing import Any, NamedTuple

from msgspec.structs import replace

from proxy.config.schema import MODEL_FACTS, RequestEdits, Rules
from proxy.failure import Failure
from proxy.jsonio import Json, dumps
from proxy.request.build import UpstreamRequest
from proxy.request.edits import edited_by_config
from proxy.request.plan import Plan, make_plan
from proxy.text.chain import Chain, TextRules
from proxy.text.scanner import Scanner
from proxy.text.tags import Tags
from proxy.text.think import Opening
from proxy.wire.body import Body
from proxy.wire.delta import Delta, Token
from proxy.wire.dialects import CHAT, UNTRANSLATED, tool_call
from proxy.wire.models import Finding

PROBE_HEADER = "X-Think-Proxy-Probe"
PROBE_TOKENS = 64
SECOND_PROBE_TOKENS = 1024  # after a reply has contradicted the first
_QUESTION = {"role": "user", "content": "What is 1+1? Answer with the number only."}
_TOOL = {"name": "calculate", "description": "Gives the result.", "parameters": {"type": "object", "properties": {}}}
_CALL_ID = "probe0001"  # Mistral's templates take only nine letters or digits
_CALL = tool_call(_CALL_ID, "calculate", "{}")
_AFTER_USER = {"messages": [_QUESTION]}
_AFTER_TOOL = {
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
    """All that a probe depends on, besides the upstream and the model."""

    thinking_enabled: bool | None
    after_tool: bool  # the last message is a tool's result
    settings: bytes  # the request's fields that a template may read, as JSON
    edits: str  # the config's
    tags: Tags
    wants_raw_reasoning: bool


def situation_of(plan: Plan, request: UpstreamRequest) -> Situation:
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
    """It has the facts about the model from the waiting request's rules, and none of the client's own."""
    edited = edited_by_config(Body({}), plan.rules, is_chat=False).without(*_OWN_FIELDS, "reasoning_format")
    fields = edited | _settings(plan.body) | (_AFTER_TOOL if situation.after_tool else _AFTER_USER)
    fields |= {"stream": True, "max_tokens": tokens} | ({"model": plan.model} if plan.model else {})
    rules = Rules.model_construct(
        **{name: getattr(plan.rules, name) for name in MODEL_FACTS},
        request=RequestEdits(remove=plan.rules.request.remove),
        reasoning_format="none" if plan.wants_raw_reasoning else "auto",
    )
    probe = make_plan(CHAT, Body(fields), UNTRANSLATED, rules, plan.limits)
    return replace(probe, thinking=replace(probe.thinking, enabled=situation.thinking_enabled))


def _settings(body: Body) -> Json:
    if not body.has_any(_FIELDS_WITH_SETTINGS):
        return {}
    kwargs, effort = body.get("chat_template_kwargs"), body.get("reasoning_effort")
    pairs = [pair for pair in kwargs.items() if all(map(_is_setting, pair))] if isinstance(kwargs, dict) else []
    fields: Json = {"chat_template_kwargs": dict(sorted(pairs)[:_MOST_SETTINGS])} if pairs else {}
    return fields | ({"reasoning_effort": effort} if effort and _is_setting(effort) else {})


def _is_setting(value: Any) -> bool:
    return isinstance(value, int | float | str) and _SETTING.fullmatch(str(value)) is not None


class ProbeReader:
    """Reads the reply to a probe, up to where it shows how the model's replies begin."""

    def __init__(self, plan: Plan) -> None:
        self._reader = plan.new_reader()
        self._chain = Chain(TextRules(plan.text.tags, plan.text.limit), Opening())
        self._closing_tags = Scanner(self._chain.parser.tags.closers)
        self._most_tokens: int = plan.body.get("max_tokens")
        self.tokens = 0  # events with text
        self.finding: Finding | None = None  # until it is decided

    def feed(self, data: bytes) -> None:
        found = next(filter(None, map(self._see, self._reader.feed(data))), None)
        self.finding = found or (self.end() if self._reader.done else None)

    def end(self) -> Finding:
        if found := next(filter(None, map(self._see, self._reader.end(body_complete=True))), None):
            return found
        if self._reader.failed_finish or not self.tokens:
            raise Failure(502, "The upstream sent no reply")
        return "none"

    def _see(self, delta: Token | Delta) -> Finding | None:
        pieces, finish = ([delta.piece], None) if isinstance(delta, Token) else (delta.pieces, delta.finish)
        self.tokens += bool(pieces)
        if any(piece.kind == "reasoning" for piece in pieces):
            return "split"
        kinds = {out.kind for piece in pieces for out in self._chain.feed(piece)}
        if kinds <= {"answer"} and any(self._closing_tags.feed(piece.text)[1] for piece in pieces):
            return "opened"
        if kinds - {"answer", "call"}:
            return "inline"
        if self.tokens >= self._most_tokens or (self.tokens and finish == "length"):
            return "unclear"
        return "none" if finish in ("stop", "tool_calls", "length") else None
