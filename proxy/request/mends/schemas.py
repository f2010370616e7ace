"""Mends in tool schemas what a server cannot turn into a grammar.

llama-server holds calls to a grammar that it makes of all tools' schemas, so one odd schema can fail a request. Only
the upstream gets the mended schemas. Calls are still judged by the client's own.

in a schema                   | becomes
------------------------------+-------------------------------
true                          | {}
{"type": "array"}             | {"type": "array", "items": {}}
{"pattern": "a"}, without ^ $ | {}
{"$ref": "#/$defs/gone"}      | {}
"""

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
    """Whether the tools have a pattern, or a limit of two digits or more, on which a grammar may fail.

    Some builds of llama-server then refuse the request. Others generate with no grammar, and do not say so.
    """
    return _RISKY_LIMIT.search(dumps(tools)) is not None


def schemas_for_a_grammar(tools: list[Json], without: tuple[str, ...] = ()) -> list[Json]:
    """Returns the tools with their schemas mended, and with none of the keywords in `without`."""

    def mended(tool: Json) -> Json:
        root = dig(tool, "function", "parameters")
        if not root:
            return tool
        return tool | {"function": tool["function"] | {"parameters": _mended(root, root, without)}}

    return list(map(mended, tools))


def schemas_without_limits(tools: list[Json]) -> list[Json]:
    """Returns the tools with their schemas mended, and with no pattern and no limit on a length."""
    return schemas_for_a_grammar(tools, _LIMITS)


def _mended(schema: Any, root: Any, without: tuple[str, ...]) -> Any:
    """Returns a mended copy of a schema, or of a list of them. References are looked up in `root`."""
    if isinstance(schema, list):
        return [_mended(inner, root, without) for inner in schema]
    if not isinstance(schema, dict):
        return {} if schema is True else schema
    mended = dict(schema)
    types = listed(schema, "type") or [schema.get("type")]
    if "array" in types and "items" not in schema and "prefixItems" not in schema:
        mended["items"] = {}
    for key, value in schema.items():
        is_loose_pattern = key == "pattern" and not _is_anchored(value)
        is_dead_reference = key == "$ref" and not _leads_somewhere(value, root)
        if key in without or is_loose_pattern or is_dead_reference:
            del mended[key]
        elif key in _BY_NAME and isinstance(value, dict):
            mended[key] = {name: _mended(inner, root, without) for name, inner in value.items()}
        elif key in _ONE_OR_A_LIST and (key, value) != ("additionalProperties", True):  # which a grammar does take
            mended[key] = _mended(value, root, without)
    return mended


def _is_anchored(pattern: Any) -> bool:
    return isinstance(pattern, str) and pattern.startswith("^") and pattern.endswith("$")


def _leads_somewhere(reference: Any, root: Any) -> bool:
    """Whether a `$ref` leads to a schema as llama-server follows it: not to the root itself, and with no escapes."""
    if not (isinstance(reference, str) and reference.startswith("#/")):
        return False
    target = root
    for step in reference.split("/")[1:]:
        if isinstance(target, list):
            is_index = step.isdecimal() and len(step) < 10 and int(step) < len(target)
            target = target[int(step)] if is_index else None
        else:
            target = dig(target, step)
    return isinstance(target, dict | bool)
