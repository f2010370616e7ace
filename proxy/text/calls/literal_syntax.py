"""Reads arguments that are written as Python's literals, or in Gemma's variant of them.

They become JSON. Nothing is evaluated, so `n=1+1` and `city=Oslo` are not read.
"""

import re
from collections.abc import Iterator

from proxy.jsonio import dumps, loads
from proxy.text.calls.cursor import Cursor, Form, Mismatch, WrittenCall

WORDS = {"True": "true", "False": "false", "None": "null"} | {word: word for word in ("true", "false", "null")}
UNFINISHED_STRING = re.compile(r'"(?:[^"\\]++|\\.?)*+"?', re.DOTALL)  # JSON's, or the beginning of one
_GEMMA_QUOTE = '<|"|>'
_GEMMA_STRING_END = re.compile(re.escape(_GEMMA_QUOTE))
# For each of Python's quotes, what stands between two of them: the `it\'s` of `'it\'s'`
_STRING_BODIES = {
    quote: re.compile(rf"(?:[^\\{quote[0]}]++|\\.?|(?!{quote}){quote[0]})*+", re.DOTALL)
    for quote in ('"""', "'''", '"', "'")
}
# `\n`, `\x01`, `\u00e9`, `\U0001f642`, or a backslash before any other character
_ESCAPE = re.compile(r"\\(x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U000[0-9a-fA-F]{5}|.)", re.DOTALL)
_ESCAPED = {"n": "\n", "r": "\r", "t": "\t", "\\": "\\"}
_SELDOM_MEANT_AS_ESCAPES = frozenset("abfv01234567'\"\n")  # Python has them, but so do paths, patterns and code
# A value without quotes: `True`, `-1.5`, or an `Oslo` that is then refused
_BARE_WORD = re.compile(r"[\w.+-]{1,1024}")
# The `city` of `city='Oslo'` or of Gemma's `city:<|"|>Oslo<|"|>`
_BARE_KEY = re.compile(r"[^\n:=,{}\[\]()<>]{1,1024}")
# A number as JSON has it: `-1.5e3`, but not `01`
_NUMBER = re.compile(r"-?(?:0|[1-9][0-9]*)(?:\.[0-9]+)?(?:[eE][+-]?[0-9]+)?")
_DEEPEST = 100


def gemma_arguments(cursor: Cursor, form: Form, name: str) -> list[WrittenCall]:
    """Reads Gemma's arguments: `{city:<|"|>Oslo<|"|>,n:2}`."""
    cursor.expect("{")
    start = cursor.at
    name = cursor.called(name)
    members = _members(cursor, ":", "}", 0)
    if any(",]" in outside for outside in cursor.text[start : cursor.at].split(_GEMMA_QUOTE)[::2]):
        raise Mismatch  # Gemma's template writes a null as nothing, so `[1,]` may have two items
    return [WrittenCall(name, json_object_text(members), frozenset(members), cursor.at)]


def python_calls(cursor: Cursor, form: Form, name: str) -> list[WrittenCall]:
    """Reads a list of calls as Llama 3.2 and LFM2 write it: `[get(city='Oslo', n=2), now()]`."""
    cursor.expect("[")
    calls = []
    for _ in _items(cursor, "]"):
        if not (head := cursor.follow("NAME (")):
            raise Mismatch
        name = cursor.called(head["NAME"])
        members = _members(cursor, "=", ")", 0)
        calls.append(WrittenCall(name, json_object_text(members), frozenset(members), cursor.at))
    if not calls:
        raise Mismatch
    return calls


def nearly_json(cursor: Cursor) -> str:
    """Reads a value that is nearly JSON, as `{'on': True,}`, and returns it as JSON.

    It may have Python's quotes and constants, a last comma, or a raw line break in a string.
    """
    return _value(cursor, 0, is_json=True)


def json_object_text(members: dict[str, str]) -> str:
    """Returns the text of an object with these members, whose values are JSON already."""
    return "{" + ",".join([f"{dumps(key).decode()}:{value}" for key, value in members.items()]) + "}"


def _items(cursor: Cursor, closer: str) -> Iterator[None]:
    """Goes through items that commas separate, up to `closer`. It stops at each, for the caller to read it."""
    while not cursor.take(closer):
        yield
        if not cursor.take(","):
            cursor.expect(closer)
            return


def _members(cursor: Cursor, separator: str, closer: str, depth: int, *, is_json: bool = False) -> dict[str, str]:
    """Reads the rest of `{a: 1}` or `(a=1)` after the opening bracket, and returns each key's value as JSON."""
    members = {}
    for _ in _items(cursor, closer):
        key = quoted_string(cursor, is_json=is_json)
        if key is None and not is_json:
            key = cursor.match(_BARE_KEY).rstrip() or None
        cursor.expect(separator)
        if key is None or key in members:
            raise Mismatch
        members[key] = _value(cursor, depth + 1, is_json=is_json)
    return members


def _value(cursor: Cursor, depth: int, *, is_json: bool) -> str:
    """Reads a constant, a number, an object, a list or a string, and returns it as JSON."""
    cursor.steps.spend(3)
    if depth > _DEEPEST:
        raise Mismatch
    if word := cursor.match(_BARE_WORD):
        if not (word in WORDS or _NUMBER.fullmatch(word)):
            raise Mismatch
        return WORDS.get(word, word)
    if cursor.take("{"):
        return json_object_text(_members(cursor, ":", "}", depth, is_json=is_json))
    if cursor.take("["):
        return "[" + ",".join([_value(cursor, depth + 1, is_json=is_json) for _ in _items(cursor, "]")]) + "]"
    if (string := quoted_string(cursor, is_json=is_json)) is None:
        raise Mismatch
    return dumps(string).decode()


def quoted_string(cursor: Cursor, *, is_json: bool) -> str | None:
    r"""Reads a string in any kind of quotes, and returns its value, or None if no quote comes next.

    With `is_json`, an escape that JSON lacks is not guessed at between double quotes. Even `\'` may be the value's own.
    """
    if is_json and cursor.sees('"'):
        written = cursor.match(UNFINISHED_STRING)
        try:
            return str(loads(written))
        except ValueError:
            raise Mismatch from None
    if cursor.take(_GEMMA_QUOTE):
        start = cursor.at
        return cursor.text[start : cursor.seek(_GEMMA_STRING_END).start()]
    for quote, body in _STRING_BODIES.items():
        if cursor.take(quote):
            written = body.match(cursor.text, cursor.at)[0]  # type: ignore[index]  # it matches the empty string
            cursor.steps.spend(written.count("\\"))
            cursor.at += len(written)
            cursor.expect(quote)
            return _unescaped(written, quote[0])
    return None


def _unescaped(written: str, quote: str) -> str:
    r"""Returns the value of a Python string's body, or raises Mismatch if that can be read in two ways.

    a\nb          It has only escapes, so this is a line break
    \d+           It has none, so it stays as it is
    C:\new\dir    It has both, and is not read
    C:\bin        Python's `\b` is seldom meant, so this is not read
    """
    escaped = _ESCAPED | {quote: quote}
    codes = set(_ESCAPE.findall(written))
    others = {code for code in codes if len(code) == 1 and code not in escaped}
    if not others:
        return _ESCAPE.sub(lambda code: escaped.get(code[1]) or chr(int(code[1][1:], 16)), written)
    if others != codes or not others.isdisjoint(_SELDOM_MEANT_AS_ESCAPES):
        raise Mismatch
    return written
