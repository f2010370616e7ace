"""Arguments written as a key in a tag, and a value up to an end tag.

These forms escape nothing, so a value may hold the form's own tags. Those are paired like brackets, and a call is read
only where that leaves one way to cut it into values.
"""

import contextlib
import re
from dataclasses import dataclass
from typing import Any

from proxy.jsonio import dig, dumps, is_strict_json
from proxy.text.calls.cursor import Cursor, Form, Mismatch, WrittenCall, first_words
from proxy.text.calls.literal_syntax import WORDS, json_object_text, nearly_json
from proxy.text.scanner import markers

_SAYS_STRING = ("true", "string")  # in a tag that states its value's type
_NO_STRING = frozenset({"other"})
_CDATA = re.compile(r"<!\[CDATA\[(.*)]]>", re.DOTALL)
_CDATA_END = re.compile("]]>")
_LINE_END = re.compile(r"[ \t]*+[\r\n]")
_ONE_FRAMED_LINE = re.compile(r"\n[^\n<]*+\n")  # no file's text, so a slip in the tag after it is only a slip


@dataclass(frozen=True)
class Tagged:
    key: str  # a template. A WORD in it says whether the value is a string
    value_end: str  # KEY in it stands for the value's key
    frames_values: bool = False  # the chat template puts a line break on each side
    may_use_cdata: bool = False
    nests: bool = False  # it writes objects and lists as tags too, and those are not read

    def __call__(self, cursor: Cursor, form: Form, name: str) -> list[WrittenCall]:
        if not (cursor.sees(self.key) or _sees_ending(cursor, form) or cursor.tools.find(name)):
            raise Mismatch
        members: dict[str, str] = {}
        schema = cursor.schema_of(cursor.called(name))
        while not _sees_ending(cursor, form) and (tag := cursor.follow(self.key)):
            if (key := tag["KEY"]) in members or (members and not _allows_key(schema, key)):
                raise Mismatch  # the value before it was cut in the wrong place
            value = self._value(cursor, form, key, schema)
            if "WORD" in tag:
                types = frozenset() if tag["WORD"] in _SAYS_STRING else _NO_STRING
            elif self.may_use_cdata and (wrapped := _CDATA.fullmatch(value)):
                value, types = wrapped[1], frozenset()
            else:
                value, types = self._unframed(value), cursor.tools.types(dig(schema, "properties", key), schema)
            members[key] = _typed(value, types, cursor)
        if not (_sees_ending(cursor, form) or (members and cursor.is_uncut and not form.section[1])):
            raise Mismatch  # more arguments might have come
        return [WrittenCall(name, json_object_text(members), frozenset(members), cursor.at)]

    def _value(self, cursor: Cursor, form: Form, key: str, schema: Any) -> str:
        text, start, value_end = cursor.text, cursor.at, self.value_end.replace("KEY", key)
        marks = markers((value_end, *first_words(form.head), *first_words(self.key), *first_words(form.tail))).pattern
        open_keys, quotes_a_call, has_tags = 0, False, False
        if self.may_use_cdata and text.startswith("<![CDATA[", start):
            cursor.seek(_CDATA_END)
        while True:
            place = cursor.at = cursor.seek(marks).start()
            is_one_line = self.frames_values and not has_tags and _ONE_FRAMED_LINE.fullmatch(text, start, place)
            if cursor.take(value_end):
                if is_one_line and _LINE_END.match(text, cursor.at) and cursor.take(value_end):
                    cursor.is_mended = True  # the tag was doubled
                if open_keys:
                    open_keys -= 1
                    if not quotes_a_call and self._could_end_value(cursor, form, schema):
                        raise Mismatch
                elif self._ends_value(cursor, form, value_end):
                    return text[start:place]
                elif cursor.sees(value_end) and (text[place - 1] == "\n" or not self.frames_values):
                    raise Mismatch  # it may be doubled, or be the value's own last word
            elif cursor.sees(form.head) and first_words(form.head) != first_words(self.key):
                quotes_a_call, cursor.at = True, place + 1
            elif not has_tags and cursor.is_uncut and _is_all_that_is_left(cursor, form):  # the last end tag is missing
                if text[start:place].rstrip().rpartition("\n")[2].lstrip().startswith("</"):
                    raise Mismatch  # it is there, but misspelled
                cursor.is_mended = True
                return text[start:place]
            elif tag := cursor.follow(self.key):
                if self.nests:
                    raise Mismatch
                if is_one_line and _declares_key(schema, tag["KEY"]) and text.startswith("\n", cursor.at):
                    cursor.at, cursor.is_mended = place, True  # the end tag is missing
                    return text[start:place]
                open_keys += 1
            else:
                cursor.at = place + 1
            has_tags = True
            cursor.steps.spend(3)

    def _could_end_value(self, cursor: Cursor, form: Form, schema: Any) -> bool:
        start = cursor.at
        tag, cursor.at = cursor.follow(self.key), start
        return _sees_ending(cursor, form) or (tag is not None and _declares_key(schema, tag["KEY"]))

    def _ends_value(self, cursor: Cursor, form: Form, value_end: str) -> bool:
        """After an end tag. Closing tags in the middle of a line are the value's own, if another end tag is to come."""
        if not _sees_ending(cursor, form):
            return cursor.sees(self.key) or cursor.at_end() or cursor.sees(form.head)
        start = cursor.at
        for tag in (form.tail, form.section[1]):
            cursor.follow(tag)
        after, markup = cursor.at, ("<", *first_words(form.head), *first_words(form.section[0]))
        is_in_mid_line = not (_LINE_END.match(cursor.text, after) or cursor.at_end() or any(map(cursor.sees, markup)))
        cursor.at = start
        if not is_in_mid_line:
            return True
        later = markers((value_end, *first_words(form.head))).pattern.search(cursor.text, after)
        cursor.ran_out |= later is None
        if later and later[0] == value_end:
            cursor.at = after
        return cursor.at == start

    def _unframed(self, value: str) -> str:
        if not self.frames_values:
            return value
        line_break = "\r\n" if value.startswith("\r\n") and value.endswith("\r\n") else "\n"
        return value.removeprefix(line_break).removesuffix(line_break)


def _declares_key(schema: Any, key: str) -> bool:
    return dig(schema, "properties", key) is not None


def _allows_key(schema: Any, key: str) -> bool:
    is_open = not dig(schema, "properties") or schema.get("additionalProperties") or schema.get("patternProperties")
    return bool(is_open) or _declares_key(schema, key)


def _sees_ending(cursor: Cursor, form: Form) -> bool:
    return any(cursor.sees(tag) for tag in (form.tail, form.section[1]) if tag)


def _is_all_that_is_left(cursor: Cursor, form: Form) -> bool:
    """Whether all of the call's closing tags come next, and end the text."""
    start = cursor.at
    is_the_end = cursor.follow(f"{form.tail} {form.section[1]}") is not None and cursor.at_end()
    cursor.at = start
    return is_the_end


def _typed(value: str, types: frozenset[str], outer: Cursor) -> str:
    """The value as JSON. It stays a string where the schema allows one, or where it is nothing else."""
    literal = value.strip()
    if types and "string" not in types:
        if is_strict_json(literal := WORDS.get(literal, literal)):  # chat templates print Python's words
            return literal
        with contextlib.suppress(Mismatch):  # and its lists and dicts
            cursor = Cursor(literal, 0, outer.tools, outer.steps)
            if literal.startswith(("[", "{")) and (as_json := nearly_json(cursor)) and cursor.at_end():
                return as_json
    return "null" if literal == "null" and "null" in types else dumps(value).decode()
