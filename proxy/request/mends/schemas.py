"""Mends in tool schemas what a server cannot turn into a grammar."""

from typing import Any

from proxy.jsonio import Json, dig
from proxy.text.calls.tools import listed

# Where a schema holds further schemas. Anything else, such as `default` or `enum`, is data.
_BY_NAME = ("properties", "patternProperties", "dependentSchemas", "$defs", "definitions")
_ONE_OR_A_LIST = (
    *("items", "prefixItems", "contains", "additionalProperties", "propertyNames"),
    *("anyOf", "oneOf", "allOf", "not", "if", "then", "else"),
)


def schemas_for_a_grammar(tools: list[Json]) -> list[Json]:
    return [
        tool | {"function": tool["function"] | {"parameters": _mended(root, root)}}
        if (root := dig(tool, "function", "parameters"))
        else tool
        for tool in tools
    ]


def _mended(schema: Any, root: Any) -> Any:
    if isinstance(schema, list):
        return [_mended(one, root) for one in schema]
    if not isinstance(schema, dict):
        return {} if schema is True else schema
    mended = dict(schema)
    if "array" in (listed(schema, "type") or [schema.get("type")]) and schema.keys().isdisjoint(
        ("items", "prefixItems")
    ):
        mended["items"] = {}
    for key, value in schema.items():
        if (key == "pattern" and not _is_anchored(value)) or (key == "$ref" and not _leads_somewhere(value, root)):
            del mended[key]
        elif key in _BY_NAME and isinstance(value, dict):
            mended[key] = {name: _mended(one, root) for name, one in value.items()}
        elif key in _ONE_OR_A_LIST and (key, value) != ("additionalProperties", True):  # which a grammar does take
            mended[key] = _mended(value, root)
    return mended


def _is_anchored(pattern: Any) -> bool:
    return isinstance(pattern, str) and pattern.startswith("^") and pattern.endswith("$")


def _leads_somewhere(reference: Any, root: Any) -> bool:
    """As llama-server follows it: not to the root itself, and with no escapes."""
    if not (isinstance(reference, str) and reference.startswith("#/")):
        return False
    target = root
    for step in reference.split("/")[1:]:
        if isinstance(target, list):
            target = target[int(step)] if step.isdecimal() and len(step) < 10 and int(step) < len(target) else None
        else:
            target = dig(target, step)
    return isinstance(target, dict | bool)
