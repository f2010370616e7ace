"""The thinking switch and budget: read in any client's spelling, and sent in every server's."""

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
    if not body.has_any(_SAYING_FIELDS):
        return None
    for path in SWITCHES:
        if (thinking_enabled := _as_switch(body.at(path))) is not None:
            return thinking_enabled
    return False if any(body.at(path) == "none" for path in EFFORTS) else None


def remove_opposite(body: Body, thinking_enabled: bool) -> None:
    for path in SWITCHES:
        if _as_switch(body.at(path)) is (not thinking_enabled):
            body.remove_at(path)
    for path in EFFORTS:
        if body.at(path) is not None and (body.at(path) == "none") is thinking_enabled:
            body.remove_at(path)


def switch_fields(thinking_enabled: bool) -> dict[FieldPath, Any]:
    switches = dict.fromkeys(_SENT_SWITCHES, thinking_enabled)
    return switches if thinking_enabled else switches | {("reasoning_effort",): "none"}


def read_effort(body: Body) -> str | None:
    efforts = map(body.at, EFFORTS) if body.has_any(_SAYING_FIELDS) else ()
    return next((effort for effort in efforts if isinstance(effort, str)), None)


def replace_effort(body: Body, effort: str) -> None:
    for path in EFFORTS:
        if body.at(path) is not None:
            body.set_at(path, effort)


def nearest_named_effort(body: Body, tried: Sequence[str], refusal: str) -> str | None:
    """The next lower one that the refusal names, or else the lowest."""
    if (own := read_effort(body)) is None:
        return None
    named = [level for level in _EFFORT_LEVELS if level not in (own, *tried) and re.search(rf"\b{level}\b", refusal)]
    lower = [level for level in named if own not in _EFFORT_LEVELS[: _EFFORT_LEVELS.index(level)]]
    return lower[-1] if lower else named[0] if named else None


def read_budget(body: Body) -> int | None:
    if not body.has_any(_SAYING_FIELDS):
        return None
    values = [body.at(path) for path in BUDGETS]
    return min((value for value in values if type(value) is int and value >= 1), default=None)


def budget_fields(body: Body, tokens: int) -> dict[FieldPath, Any]:
    """A budget that the client named is lowered too, since a server may read that one first."""
    return dict.fromkeys([*_SENT_BUDGETS, *(path for path in BUDGETS if body.at(path) is not None)], tokens)


def _as_switch(value: Any) -> bool | None:
    kind = dig(value, "type")
    return value if isinstance(value, bool) else kind == "enabled" if kind in ("enabled", "disabled") else None
