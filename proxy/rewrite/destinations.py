"""The blocks that each kind of text goes into, for each reasoning format (its table is in docs/behaviour.md)."""

from proxy.config.schema import ReasoningFormat
from proxy.text.pieces import Kind
from proxy.wire.events import BlockKind

Destinations = dict[Kind, tuple[BlockKind, ...]]

_SPLIT: Destinations = {"reasoning": ("reasoning",), "answer": ("answer",)}
_RAW: Destinations = {"reasoning": ("answer",), "markup": ("answer",), "close": ("answer",), "answer": ("answer",)}
_BY_FORMAT: dict[ReasoningFormat, Destinations] = {
    "auto": _SPLIT,
    "deepseek": _SPLIT,
    "drop": {"answer": ("answer",)},
    "none": _RAW,
    "deepseek-legacy": _RAW | {"reasoning": ("reasoning", "answer")},
}


def destinations(reasoning_format: ReasoningFormat, reasoning_fields: list[str]) -> Destinations:
    wanted = _BY_FORMAT[reasoning_format]
    if reasoning_fields:
        return wanted
    return _BY_FORMAT["none" if "markup" in wanted else "drop"]  # reasoning has nowhere of its own to go
