r"""Reads arguments that are written as JSON. They are passed on to the letter, unless they are only nearly right.

The model writes          The arguments
------------------------  -----------------------------------------------
{"n": 1.10}               The same text
{'on': True,}             {"on":true}
"{\"city\": \"Oslo\"}"    {"city": "Oslo"}
{"city": "Oslo"           The brace is added, if the model ended the text
{"n": 3                   Not read, since the number may have been cut
{city: "Oslo"}            Not read
"""

import contextlib
import gc
import json
import re
from typing import Any

import msgspec

from proxy.jsonio import dumps, has_many_values, is_strict_json, loads, loads_exactly
from proxy.text.calls.cursor import Cursor, Form, Mismatch, OutOfSteps, Steps, WrittenCall
from proxy.text.calls.literal_syntax import UNFINISHED_STRING, nearly_json, quoted_string
from proxy.text.calls.tools import DeclaredTools
from proxy.text.scanner import skip_space

# All that JSON has between two brackets, as `"a": "}", "on": true, "n": -1e3, "more": `
_UP_TO_A_BRACKET = re.compile(r'(?:[\s\d:,.+\-Eaeflnrstu]++|"(?:[^"\\]++|\\.)*+")*+', re.DOTALL)
# The key in `{name: "get"}`
_BARE_KEY = re.compile(r"\w{1,32}")
_DEEPEST = 500
_MANY_BRACKETS = 2000
_LONGEST_TOKEN = 12  # that may be unfinished: a pair of escapes
_skim = json.JSONDecoder(parse_int=len, parse_float=len, object_pairs_hook=len).raw_decode  # it keeps little
_ENDS_OF_WHOLE_VALUES = tuple("\"'}]el")  # the letters end true, false and null. A number may have been cut
# What each key of a call stands for.
_ROLES = {key: key for key in ("name", "arguments", "id", "type", "function")}
_ROLES |= {"tool_name": "name", "parameters": "arguments", "args": "arguments", "tool_call_id": "id"}
_members = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode


def json_arguments(cursor: Cursor, form: Form, name: str) -> list[WrittenCall]:
    """Reads the arguments of a call whose name came before them: `{"city": "Oslo"}`."""
    if not cursor.sees("{"):
        raise Mismatch
    name = cursor.called(name)
    return [WrittenCall(name, *_arguments(_value(cursor, may_lack_brace=True)), cursor.at)]


def json_call(cursor: Cursor, form: Form, name: str, *, is_wrapped: bool = False) -> list[WrittenCall]:
    """Reads `{"name": "get", "arguments": {"city": "Oslo"}}`, alone or in OpenAI's wrapper.

    That wrapper is `{"type": "function", "function": …}`, and `is_wrapped` says that the cursor is inside it.
    """
    cursor.expect("{")
    fields: dict[str, Any] = {}
    while not fields or (cursor.take(",") and not cursor.sees("}")):
        role = _ROLES.get(_key(cursor))
        is_wrapped_twice = is_wrapped and role == "function"
        if role is None or role in fields or is_wrapped_twice:
            raise Mismatch
        fields[role] = json_call(cursor, form, name, is_wrapped=True) if role == "function" else _value(cursor)
        if role == "name":
            name = cursor.called(_parsed(fields[role]))
        elif role == "type" and fields[role] != '"function"' and not cursor.has_opening_tag:
            raise Mismatch
    if not cursor.take("}"):
        if fields.keys().isdisjoint(("arguments", "function")):
            raise Mismatch
        _add_missing_brace(cursor)
    if "function" in fields and fields.keys().isdisjoint(("name", "arguments")):
        return [call._replace(end=cursor.at) for call in fields["function"]]
    may_be_data = "arguments" not in fields and not cursor.has_opening_tag  # as {"name": "get"}
    if "name" not in fields or "function" in fields or may_be_data:
        raise Mismatch
    arguments, keys = _arguments(fields.get("arguments", "{}"))
    may_be_a_schema = {"type", "properties"} <= keys and not has_many_values(arguments)
    if may_be_a_schema and _parsed(arguments) == cursor.schema_of(name):
        raise Mismatch  # it only repeats the tool's declaration
    return [WrittenCall(name, arguments, keys, cursor.at, _parsed(fields.get("id", "0")))]


def json_calls(cursor: Cursor, form: Form, name: str) -> list[WrittenCall]:
    """Reads one call as `json_call` does, or a list of them."""
    if not cursor.take("["):
        return json_call(cursor, form, name)
    calls = json_call(cursor, form, name)
    while cursor.take(",") and not cursor.sees("]"):
        calls += json_call(cursor, form, name)
    cursor.expect("]")
    return calls


def json_calls_by_key(cursor: Cursor, form: Form, name: str) -> list[WrittenCall]:
    """Reads Apertus's list, in which each tool's name is a key: `[{"get": {"city": "Oslo"}}]`."""
    calls: list[WrittenCall] = []
    while cursor.take("," if calls else "["):
        cursor.expect("{")
        calls += json_arguments(cursor, form, _key(cursor))
        cursor.expect("}")
    if not (calls and cursor.take("]")):
        raise Mismatch
    return calls


def parsed_arguments(text: str, tools: DeclaredTools, steps: Steps, *, is_uncut: bool) -> list[str]:
    """Returns the arguments of a call that the server parsed, as valid JSON, or nothing if they cannot be read.

    Objects that are glued together, as `{"n": 1}{"n": 2}`, give one text each.
    """
    may_lack_brace = is_uncut and text.rstrip().endswith(_ENDS_OF_WHOLE_VALUES)
    endings = ("", "}") if may_lack_brace else ("",)
    for ending in endings:
        cursor = Cursor(text + ending, 0, tools, steps)
        with contextlib.suppress(Mismatch, OutOfSteps):
            found = []
            while not cursor.at_end():
                found.append(_arguments(_value(cursor))[0])
            return found
    return []


def _key(cursor: Cursor) -> str:
    """Reads a key and its colon. Where no tag announces a call, it gives up at the first letter that no key has."""
    is_known = cursor.has_opening_tag or any(cursor.sees(f"{quote}{key}{quote}") for key in _ROLES for quote in "\"'")
    key = quoted_string(cursor, is_json=True) if is_known else None
    may_be_bare_key = key is None and cursor.has_opening_tag
    if may_be_bare_key and cursor.match(_BARE_KEY) and cursor.sees(":"):
        cursor.call_name = cursor.call_name or ""  # it is meant as a call
    if key is None or not cursor.take(":"):
        raise Mismatch
    cursor.call_name = cursor.call_name or ""
    return key


def _value(cursor: Cursor, *, may_lack_brace: bool = False) -> str:
    """Reads the next value, and returns it as valid JSON."""
    if not (cursor.sees("{") or cursor.sees("[")):
        return nearly_json(cursor)
    start = cursor.at
    depth = _skip_brackets(cursor)
    text = cursor.text[start : cursor.at].strip()
    may_be_completed = depth == 1 and may_lack_brace and text.endswith(_ENDS_OF_WHOLE_VALUES)
    if may_be_completed and is_strict_json(f"{text}}}"):
        _add_missing_brace(cursor)
        return f"{text}}}"
    if not depth and is_strict_json(text):
        return text
    if depth and cursor.at == len(cursor.text):  # it is JSON so far, and only unfinished
        raise Mismatch
    cursor.at = start
    cursor.is_repaired = True
    return nearly_json(cursor)


def _skip_brackets(cursor: Cursor) -> int:
    """Moves past an object or a list, and returns how many brackets stay open.

    It stops at the first character that JSON does not have outside a string.
    """
    start = cursor.at
    depth = 0
    for _ in range(_MANY_BRACKETS):
        cursor.match(_UP_TO_A_BRACKET)
        bracket = cursor.text[cursor.at : cursor.at + 1]
        if not bracket or bracket not in "{[]}":
            cursor.match(UNFINISHED_STRING)
            return depth
        cursor.at += 1
        depth += 1 if bracket in "{[" else -1
        if not 0 < depth <= _DEEPEST:
            return depth
    _skip_strict_json(cursor, start)
    return 0


def _skip_strict_json(cursor: Cursor, start: int) -> None:
    """Moves past the value at `start`. That is much quicker than going from bracket to bracket, but mends nothing."""
    cursor.steps.spend(sum(cursor.text.count(bracket, start) for bracket in "[{") // 8)
    gc.disable()  # collections among millions of new lists would take most of the time, and find nothing
    try:
        cursor.at = _skim(cursor.text, skip_space(cursor.text, start))[1]
    except json.JSONDecodeError as error:
        cursor.at = len(cursor.text) if error.msg.startswith("Unterminated") else error.pos
        if cursor.at + _LONGEST_TOKEN >= len(cursor.text):
            cursor.ran_out = True
        raise Mismatch from None
    except RecursionError:
        raise Mismatch from None
    finally:
        gc.enable()


def _add_missing_brace(cursor: Cursor) -> None:
    """Notes that a last `}` is missing, as in `{"city": "Oslo"</tool_call>`, or raises Mismatch.

    Only one may be missing, only at the end or before a tag, and only after a value that cannot have been cut.
    """
    ends_well = cursor.text[max(0, cursor.at - 64) : cursor.at].rstrip().endswith(_ENDS_OF_WHOLE_VALUES)
    may_add_one = cursor.is_uncut and ends_well and not cursor.lacks_brace
    if not (may_add_one and (cursor.at_end() or cursor.sees("<"))):
        raise Mismatch
    cursor.lacks_brace = cursor.is_repaired = True


def _arguments(text: str) -> tuple[str, frozenset[str]]:
    r"""Returns arguments as the text of a JSON object, and its keys.

    They may be encoded twice, as `"{\"city\": \"Oslo\"}"`, and then have a raw line break in a string.
    """
    if text.startswith('"'):
        text = _parsed(text)
    try:
        return text, frozenset(_members(text))
    except (msgspec.MsgspecError, UnicodeError, RecursionError):
        value = None if has_many_values(text) else _parsed(text)
        if not isinstance(value, dict):
            raise Mismatch from None
        return dumps(loads_exactly(text)).decode(), frozenset(value)


def _parsed(text: str) -> Any:
    """Returns the value of this JSON, or raises Mismatch."""
    try:
        return loads(text, finite=True)
    except ValueError:
        raise Mismatch from None
