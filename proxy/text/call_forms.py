"""Reads one tool call that a model wrote as text (rule C1 in docs/behaviour.md)."""

import json
import re
from typing import Any

import msgspec

from proxy.jsonio import Json, decoded, dig, dumps, loads
from proxy.text.call_spans import CLOSE, NAME, OPEN, spans
from proxy.text.pieces import Call

Schemas = dict[str, Any]  # each declared tool's `parameters`, by the tool's name

# For each tagged form: the whole of it, what starts a value, and what ends one.
_TAGGED = [
    (re.compile(whole, re.DOTALL), re.compile(key), re.compile(rf"{end}\s*+(?:{key}|\Z)"))
    for whole, key, end in [
        (r"<function=([^<>]++)>\s*+(.*)</function>", r"<parameter=([^<>]++)>", "</parameter>"),
        (rf"({NAME}++)\s*+(.*)", r"<arg_key>([^<>]++)</arg_key>\s*+<arg_value>", "</arg_value>"),
    ]
]
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}  # as chat templates print them


def read_call(text: str, schemas: Schemas) -> Call | None:
    """None if the call is malformed or its tool was not declared."""
    inner = text[len(OPEN) : -len(CLOSE)].strip()
    try:
        name, arguments = _json_form(inner) if inner.startswith("{") else _tagged_form(inner, schemas)
    except (ValueError, RecursionError):
        return None
    return Call(name, arguments) if isinstance(name, str) and name in schemas else None


def _json_form(text: str) -> tuple[Any, str]:
    try:
        fields: Json = msgspec.json.decode(text, type=dict[str, msgspec.Raw])  # keeps the arguments to the letter
    except (msgspec.DecodeError, UnicodeError):
        fields = loads(text)
    written = fields.pop("arguments" if "arguments" in fields else "parameters", {})
    value = decoded(written)
    arguments = value if isinstance(value, str) else dumps(written).decode()
    if fields.keys() - {"name", "id", "type"} or not isinstance(loads(arguments), dict):
        raise ValueError("not a call")
    return decoded(fields.get("name")), arguments


def _tagged_form(text: str, schemas: Schemas) -> tuple[str, str]:
    for whole, first_key, value_end in _TAGGED:
        if call := whole.fullmatch(text):
            name = call[1].strip()
            root = schemas.get(name)
            members = [
                f"{dumps(key).decode()}:{_typed(value, _types(dig(root, 'properties', key), root))}"
                for key, value in _values(call[2], first_key, value_end).items()
            ]
            return name, "{" + ",".join(members) + "}"
    raise ValueError("not a call")


def _values(body: str, first_key: re.Pattern[str], value_end: re.Pattern[str]) -> dict[str, str]:
    values: dict[str, str] = {}
    outline = _without_inner_calls(body)
    key = first_key.match(outline)
    while key and key[1]:
        name, end = key[1].strip(), value_end.search(outline, key.end())
        if end is None or name in values:
            raise ValueError("a value is cut off, or given twice")
        values[name] = re.sub(r"\A\r?\n|\r?\n\Z", "", body[key.end() : end.start()])
        key = end
    if body and not values:
        raise ValueError("not arguments")
    return values


def _without_inner_calls(body: str) -> str:
    """Blank out the calls that a value quotes, so that their tags end nothing."""
    parts, done = [], len(body)
    for end, (start, *_) in reversed(spans(body).items()):
        if end <= done:
            parts += [body[end:done], "." * (end - start)]
            done = start
    return body[:done] + "".join(reversed(parts))


def _types(schema: Any, root: Any, depth: int = 3) -> set[str]:
    """The JSON types that a schema allows; empty if it does not say."""
    if not isinstance(schema, dict) or depth < 0:
        return set()
    named = schema.get("type")
    types = {name for name in (named if isinstance(named, list) else [named]) if isinstance(name, str)}
    if isinstance(choices := schema.get("enum"), list):
        types |= {"string" if isinstance(choice, str) else "null" if choice is None else "any" for choice in choices}
    inner = [part for key in ("anyOf", "oneOf", "allOf") if isinstance(schema.get(key), list) for part in schema[key]]
    if isinstance(reference := schema.get("$ref"), str):
        inner.append(dig(root, *reference.split("/")[1:]))
    return types.union(*(_types(part, root, depth - 1) for part in inner))


def _typed(value: str, types: set[str]) -> str:
    """The value as JSON. It stays a string where the schema allows one, or where it is nothing else."""
    literal = _PYTHON_WORDS.get(value.strip(), value.strip())
    if (types and "string" not in types) or (literal == "null" and "null" in types):
        try:
            json.loads(literal, parse_constant=int)  # int() refuses NaN and Infinity, as JSON does
        except ValueError:
            pass
        else:
            return literal
    return dumps(value).decode()
