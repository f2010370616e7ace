"""The thinking switch and budget: read in any client's spelling, and sent in every server's (rules R1, R2, B1)."""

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
BUDGETS: tuple[FieldPath, ...] = (
    ("thinking_budget_tokens",),
    ("thinking_token_budget",),
    ("reasoning_budget_tokens",),
    ("thinking", "budget_tokens"),
)
_SAYING_FIELDS = frozenset(path[0] for path in (*SWITCHES, *EFFORTS, *BUDGETS))  # most requests have none


def read_switch(body: Body) -> bool | None:
    if not body.has_any(_SAYING_FIELDS):
        return None
    for path in SWITCHES:
        if (switch := _as_switch(body.at(path))) is not None:
            return switch
    return False if any(body.at(path) == "none" for path in EFFORTS) else None


def remove_opposite(body: Body, switch: bool) -> None:
    for path in SWITCHES:
        if _as_switch(body.at(path)) is (not switch):
            body.remove_at(path)
    for path in EFFORTS:
        if body.at(path) is not None and (body.at(path) == "none") is switch:
            body.remove_at(path)


def switch_fields(switch: bool) -> dict[FieldPath, Any]:
    return dict.fromkeys(_SENT_SWITCHES, switch) | ({} if switch else {("reasoning_effort",): "none"})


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
