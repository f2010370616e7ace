"""Reads the thinking switch, effort and budget in any client's spelling, and writes them in every server's.

Servers agree on no field, and most ignore one that they do not know. So all spellings are sent at once, and
`refusals.py` drops any that is refused.

field                                | read by, among others
-------------------------------------+---------------------------------------------
chat_template_kwargs.enable_thinking | llama-server, vLLM, SGLang
chat_template_kwargs.thinking        | vLLM and SGLang, for DeepSeek and Kimi
enable_thinking                      | Lemonade
think                                | FastFlowLM
reasoning_effort: "none"             | Ollama's /v1, newer builds of llama-server
thinking_budget_tokens               | llama-server
thinking_token_budget                | vLLM
"""

import re
from collections.abc import Sequence
from typing import Any

from proxy.jsonio import dig
from proxy.wire.body import Body, FieldPath

_KWARGS = "chat_template_kwargs"
_SENT_SWITCHES: tuple[FieldPath, ...] = (
    (_KWARGS, "enable_thinking"),
    (_KWARGS, "thinking"),
    ("enable_thinking",),
    ("think",),
)
SWITCHES = (*_SENT_SWITCHES, ("thinking",), ("reasoning", "enabled"))  # the first that says something counts
EFFORTS: tuple[FieldPath, ...] = (("reasoning_effort",), (_KWARGS, "reasoning_effort"), ("reasoning", "effort"))
_SENT_BUDGETS: tuple[FieldPath, ...] = (("thinking_budget_tokens",), ("thinking_token_budget",))
BUDGETS = (*_SENT_BUDGETS, ("reasoning_budget_tokens",), ("thinking", "budget_tokens"))
_EFFORT_LEVELS = ("minimal", "low", "medium", "high", "xhigh", "max")
_SAYING_FIELDS = frozenset(path[0] for path in (*SWITCHES, *EFFORTS, *BUDGETS))  # most requests have none


def read_thinking_enabled(body: Body) -> bool | None:
    """Returns whether the request switches thinking on or off, or None if it does not say.

    The effort "none" means off, unless a switch says otherwise. No other effort counts as a switch.
    """
    if not body.has_any(_SAYING_FIELDS):
        return None
    for path in SWITCHES:
        thinking_enabled = _as_switch(body.at(path))
        if thinking_enabled is not None:
            return thinking_enabled
    return False if any(body.at(path) == "none" for path in EFFORTS) else None


def remove_opposite(body: Body, thinking_enabled: bool) -> None:
    """Removes every switch and effort that contradicts `thinking_enabled`, since a server may read that one."""
    for path in SWITCHES:
        if _as_switch(body.at(path)) is (not thinking_enabled):
            body.remove_at(path)
    for path in EFFORTS:
        effort = body.at(path)
        effort_asks_for_thinking = effort != "none"
        if effort is not None and effort_asks_for_thinking != thinking_enabled:
            body.remove_at(path)


def switch_fields(thinking_enabled: bool) -> dict[FieldPath, Any]:
    """Returns the fields that switch thinking on or off, in every server's spelling."""
    switches = dict.fromkeys(_SENT_SWITCHES, thinking_enabled)
    return switches if thinking_enabled else switches | {("reasoning_effort",): "none"}


def read_effort(body: Body) -> str | None:
    """Returns the first effort that the request names, such as "high", or None."""
    if not body.has_any(_SAYING_FIELDS):
        return None
    return next((effort for effort in map(body.at, EFFORTS) if isinstance(effort, str)), None)


def replace_effort(body: Body, effort: str) -> None:
    """Puts `effort` into each field in which the request has one."""
    for path in EFFORTS:
        if body.at(path) is not None:
            body.set_at(path, effort)


def nearest_named_effort(body: Body, tried: Sequence[str], refusal: str) -> str | None:
    """Picks an effort that the refusal names and that was not tried: the next lower one, or else the lowest.

    xhigh    "Supported values: high, medium, low."   ->  high
    minimal  "reasoning_effort must be low or high"   ->  low
    high     "Unknown reasoning_effort: high"         ->  None
    """
    own = read_effort(body)
    if own is None:
        return None
    named = [level for level in _EFFORT_LEVELS if level not in (own, *tried) and re.search(rf"\b{level}\b", refusal)]
    lower = [level for level in named if own not in _EFFORT_LEVELS[: _EFFORT_LEVELS.index(level)]]
    if lower:
        return lower[-1]
    return named[0] if named else None


def read_budget(body: Body) -> int | None:
    """Returns the lowest positive thinking budget that the request names, in tokens, or None."""
    if not body.has_any(_SAYING_FIELDS):
        return None
    values = [body.at(path) for path in BUDGETS]
    return min((value for value in values if type(value) is int and value >= 1), default=None)


def budget_fields(body: Body, tokens: int) -> dict[FieldPath, Any]:
    """Returns the fields that set the budget to `tokens`, in every server's spelling.

    A budget that the client named is lowered too, since a server may read that one first.
    """
    return dict.fromkeys([*_SENT_BUDGETS, *(path for path in BUDGETS if body.at(path) is not None)], tokens)


def _as_switch(value: Any) -> bool | None:
    """Reads true, false, or Anthropic's {"type": "enabled"} and {"type": "disabled"}. Anything else gives None."""
    if isinstance(value, bool):
        return value
    kind = dig(value, "type")
    return kind == "enabled" if kind in ("enabled", "disabled") else None
