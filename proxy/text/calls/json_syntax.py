"""Arguments written as JSON. They are passed on to the letter, unless they have to be mended to be JSON."""

import re
from typing import Any

import msgspec

from proxy.jsonio import dumps, loads
from proxy.text.calls.cursor import Cursor, Form, Mismatch, WrittenCall

_STRING = r'"(?:[^"\\]++|\\.)*+"'
_UNFINISHED_STRING = re.compile(r'"(?:[^"\\]++|\\.?)*+"?', re.DOTALL)
_UP_TO_A_BRACKET = re.compile(rf"(?:[\s\d:,.+\-Eaeflnrstu]++|{_STRING})*+", re.DOTALL)
_SCALAR = re.compile(r"[\w.+-]{1,32}")
_DEEPEST = 500
_KEYS = ("name", "arguments", "parameters", "id", "type")
_members = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode


def json_arguments(cursor: Cursor, form: Form, name: str) -> list[WrittenCall]:
    """{"city": "Oslo"}"""
    if not cursor.sees("{"):
        raise Mismatch
    return [WrittenCall(name, *_arguments(_value(cursor)), cursor.at)]


def json_call(cursor: Cursor, form: Form, name: str) -> list[WrittenCall]:
    """{"name": "get", "arguments": {"city": "Oslo"}}"""
    cursor.expect("{")
    if form.is_whole_answer and not cursor.sees('"name"'):
        raise Mismatch
    fields: dict[str, str] = {}
    while not fields or cursor.take(","):
        key = next((key for key in _KEYS if key not in fields and cursor.take(f'"{key}"')), None)
        if key is None:
            raise Mismatch
        cursor.expect(":")
        fields[key] = _value(cursor)
        if key == "name":
            name = cursor.declared(_parsed(fields[key]))
    cursor.expect("}")
    written = [fields[key] for key in ("arguments", "parameters") if key in fields]
    if not name or len(written) > 1 or (form.is_whole_answer and not written):
        raise Mismatch
    return [WrittenCall(name, *_arguments(written[0] if written else "{}"), cursor.at, _parsed(fields.get("id", "0")))]


def json_calls(cursor: Cursor, form: Form, name: str) -> list[WrittenCall]:
    """One such call, or a list of them."""
    if not cursor.take("["):
        return json_call(cursor, form, name)
    calls = json_call(cursor, form, name)
    while cursor.take(","):
        calls += json_call(cursor, form, name)
    cursor.expect("]")
    return calls


def _value(cursor: Cursor) -> str:
    """The text of the next value. It gives up at the first character that JSON does not have outside a string."""
    if not (cursor.sees("{") or cursor.sees("[")):
        return cursor.match(_UNFINISHED_STRING) or cursor.match(_SCALAR)
    text, start, depth = cursor.text, cursor.at, 0
    while depth <= _DEEPEST:
        cursor.match(_UP_TO_A_BRACKET)
        bracket = text[cursor.at : cursor.at + 1]
        if not bracket or bracket not in "{[]}":
            cursor.match(_UNFINISHED_STRING)
            break
        cursor.at += 1
        depth += 1 if bracket in "{[" else -1
        if not depth:
            return text[start : cursor.at].lstrip()
    raise Mismatch


def _arguments(text: str) -> tuple[str, frozenset[str]]:
    """As valid JSON, and their keys. They may be encoded twice, or have a raw line break in a string."""
    if text.startswith('"'):
        text = _parsed(text)
    try:
        return text, frozenset(_members(text))
    except (msgspec.MsgspecError, UnicodeError, RecursionError):
        if not isinstance(value := _parsed(text), dict):
            raise Mismatch from None
        return dumps(value).decode(), frozenset(value)


def _parsed(text: str) -> Any:
    try:
        return loads(text, finite=True)
    except ValueError:
        raise Mismatch from None
