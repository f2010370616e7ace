"""Gateways repeat the reasoning in fields of their own. Where it is withheld, so are these (rule T5)."""

from typing import Any

from proxy.jsonio import Json
from proxy.wire.delta import Extras
from proxy.wire.dialects import REASONING_FIELDS

_COPIES = frozenset({*REASONING_FIELDS, "reasoning_details", "thinking_blocks"})
_VENDOR_FIELDS = "provider_specific_fields"


def without_reasoning(extras: Extras) -> Extras:
    return Extras(_cleaned(extras.event), _cleaned(extras.choice), _cleaned(extras.message))


def _cleaned(fields: Json) -> Json:
    kept = {key: value for key, value in fields.items() if key not in _COPIES}
    return kept | {_VENDOR_FIELDS: _cleaned_in_depth(kept[_VENDOR_FIELDS])} if _VENDOR_FIELDS in kept else kept


def _cleaned_in_depth(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_cleaned_in_depth, value))
    if not isinstance(value, dict):
        return value
    kept = {key: _cleaned_in_depth(inner) for key, inner in value.items() if key not in _COPIES}
    return {key: inner for key, inner in kept.items() if inner != {}}
