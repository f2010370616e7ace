"""Arguments written as a key in a tag, and a value up to an end tag.

These forms escape nothing, so a value may hold its own end tag, or quote a whole call. An end tag counts only where the
next key or the call's ending follows it, and the calls that a value quotes are paired like brackets.
"""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from proxy.jsonio import dig, dumps
from proxy.text.calls.cursor import Cursor, Form, Mismatch, WrittenCall, first_words
from proxy.text.calls.literal_syntax import WORDS, json_object_text
from proxy.text.scanner import markers

_STATED_TYPES = {"true": {"string"}, "false": {"any"}}  # by whether the tag says that the value is a string
_LINE_END = re.compile(r"[ \t]*+[\r\n]")


@dataclass(frozen=True)
class Tagged:
    key: str  # a template. A WORD in it says whether the value is a string
    value_end: str
    frames_values: bool = True  # with a line break on each side; if not, they are left out only where both are there

    def __call__(self, cursor: Cursor, form: Form, name: str) -> list[WrittenCall]:
        members: dict[str, str] = {}
        schema = cursor.tools()[name]
        while tag := cursor.follow(self.key):
            if (key := tag["KEY"]) in members:
                raise Mismatch
            members[key] = ""
            value = self._value(
                cursor, form, lambda other: other not in members and _property(schema, other) is not None
            )
            if stated := _STATED_TYPES.get(tag.get("WORD", "")):
                members[key] = _typed(value, stated)
            else:
                members[key] = _typed(self._unframed(value), _types(_property(schema, key), schema))
        if not (_sees_ending(cursor, form) or (members and not form.section[1])):
            raise Mismatch  # more arguments might have come
        return [WrittenCall(name, json_object_text(members), frozenset(members), cursor.at)]

    def _value(self, cursor: Cursor, form: Form, may_come_next: Callable[[str], bool]) -> str:
        marks = markers((self.value_end, *first_words(form.head), *first_words(self.key))).pattern
        start, quoted_calls, passed_an_ending = cursor.at, 0, False
        while True:
            mark = cursor.seek(marks)
            if mark[0] != self.value_end:
                cursor.at = mark.start()
                if cursor.sees(f"{form.head} {self.key}"):
                    if passed_an_ending:  # that was the call's true end, and prose followed it
                        raise Mismatch
                    quoted_calls += 1
                elif not quoted_calls and (tag := cursor.follow(self.key)) and may_come_next(tag["KEY"]):
                    raise Mismatch  # this value lacks its end tag
                cursor.at = mark.end()
            elif quoted_calls:
                quoted_calls -= _sees_ending(cursor, form)
            elif cursor.sees(self.key) or _ends_the_call(cursor, form, must_be_whole=passed_an_ending):
                return cursor.text[start : mark.start()]
            elif _sees_ending(cursor, form):
                _pass_quoted_ending(cursor, form)
                passed_an_ending = True

    def _unframed(self, value: str) -> str:
        inner, breaks = re.subn(r"\A\r?\n|\r?\n\Z", "", value)
        return inner if self.frames_values or breaks == 2 else value


def _pass_quoted_ending(cursor: Cursor, form: Form) -> None:
    """Text follows it. If that is on a new line, or the call lacked its opening tag, the call was an example."""
    for tag in (form.tail, form.section[1]):
        cursor.follow(tag)
    if _LINE_END.match(cursor.text, cursor.at) or (form.section[1] and not form.section[0]):
        raise Mismatch


def _property(schema: Any, key: str) -> Any:
    return dig(schema, "properties", key)


def _sees_ending(cursor: Cursor, form: Form) -> bool:
    return any(cursor.sees(tag) for tag in (form.tail, form.section[1]) if tag)


def _ends_the_call(cursor: Cursor, form: Form, *, must_be_whole: bool) -> bool:
    """Whether closing tags follow, and then nothing or more markup."""
    start = cursor.at
    closed = [cursor.follow(tag) is not None for tag in (form.tail, form.section[1]) if tag]
    ends = cursor.at_end() or cursor.sees("<" if any(closed) else form.head)
    cursor.at = start
    return ends and (all(closed) or not must_be_whole)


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
    literal = WORDS.get(value.strip(), value.strip())  # chat templates print Python's words
    if (types and "string" not in types) or (literal == "null" and "null" in types):
        try:
            json.loads(literal, parse_constant=int)  # int() refuses NaN and Infinity, as JSON does
        except (ValueError, RecursionError):
            pass
        else:
            return literal
    return dumps(value).decode()
