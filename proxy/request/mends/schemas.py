"""Mends in tool schemas what a server cannot turn into a grammar."""

import re
from typing import Any

from proxy.jsonio import Json, dig, dumps, listed

# Where a schema holds further schemas. Anything else, such as `default` or `enum`, is data.
_BY_NAME = ("properties", "patternProperties", "dependentSchemas", "$defs", "definitions")
_ONE_OR_A_LIST = (
    *("items", "prefixItems", "contains", "additionalProperties", "propertyNames"),
    *("anyOf", "oneOf", "allOf", "not", "if", "then", "else"),
)
# In llama.cpp, a pattern with `\d` or a limit of 2,000 breaks the grammar for all tools. Nested limits may multiply.
_LIMITS = ("pattern", "minLength", "maxLength", "minItems", "maxItems")
_RISKY_LIMIT = re.compile(rb'"pattern":"|"m(?:in|ax)(?:Length|Items)":\d\d')


def may_break_a_grammar(tools: Any) -> bool:
    """Some builds of llama-server then refuse the request. Others generate with no grammar, and do not say so."""
    return _RISKY_LIMIT.search(dumps(tools)) is not None


def schemas_for_a_grammar(tools: list[Json], without: tuple[str, ...] = ()) -> list[Json]:
    return [
        tool | {"function": tool["function"] | {"parameters": _mended(root, root, without)}}
        if (root := dig(tool, "function", "parameters"))
        else tool
        for tool in tools
    ]


def schemas_without_limits(tools: list[Json]) -> list[Json]:
    return schemas_for_a_grammar(tools, _LIMITS)


def _mended(schema: Any, root: Any, without: tuple[str, ...]) -> Any:
    if isinstance(schema, list):
        return [_mended(one, root, without) for one in schema]
    if not isinstance(schema, dict):
        return {} if schema is True else schema
    mended = dict(schema)
    types = listed(schema, "type") or [schema.get("type")]
    if "array" in types and "items" not in schema and "prefixItems" not in schema:
        mended["items"] = {}
    for key, value in schema.items():
        is_loose_pattern = key == "pattern" and not _is_anchored(value)
        if key in without or is_loose_pattern or (key == "$ref" and not _leads_somewhere(value, root)):
            del mended[key]
        elif key in _BY_NAME and isinstance(value, dict):
            mended[key] = {name: _mended(one, root, without) for name, one in value.items()}
        elif key in _ONE_OR_A_LIST and (key, value) != ("additionalProperties", True):  # which a grammar does take
            mended[key] = _mended(value, root, without)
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
