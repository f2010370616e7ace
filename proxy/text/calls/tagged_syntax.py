r"""Reads arguments that are written as a key in a tag, and a value up to an end tag.

These forms escape nothing, so a value may hold the form's own tags. Those are paired like brackets, and a call is read
only where that leaves one way to cut it into values. In Qwen Coder's form:

    After `<parameter=city>`                       The value
    ---------------------------------------------  -----------------------------------------
    \na\n</parameter>\n</function>                 a
    \na</parameter> b\n</parameter>\n</function>   a</parameter> b
    \na\n</parameter>\n</parameter>\n</function>   a, since the tag was doubled
    \na\n<parameter=n>\n1\n</parameter>…           a, since the end tag is missing
    \na\nb\n<parameter=n>\n1\n</parameter>…        Not read: it may be a file that has the tag
    \na\n</city>\n</function>                      Not read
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
# MiniCPM5's way to write a value that has `<`, `&` or a line break: `<![CDATA[a < b]]>`
_CDATA = re.compile(r"<!\[CDATA\[(.*)]]>", re.DOTALL)
_CDATA_END = re.compile("]]>")
_LINE_END = re.compile(r"[ \t]*+[\r\n]")
# A value such as "\nOslo\n"
_ONE_FRAMED_LINE = re.compile(r"\n[^\n<]*+\n")  # no file's text, so a slip in the tag after it is only a slip


@dataclass(frozen=True)
class Tagged:
    """Holds the tags that one form puts around each argument, and serves as that form's `read_arguments`."""

    key: str  # a template. A WORD in it says whether the value is a string
    value_end: str  # KEY in it stands for the value's key
    frames_values: bool = False  # the chat template puts a line break on each side
    may_use_cdata: bool = False  # a value may stand in `<![CDATA[…]]>`
    nests: bool = False  # it writes objects and lists as tags too, and those are not read

    def __call__(self, cursor: Cursor, form: Form, name: str) -> list[WrittenCall]:
        """Reads all the arguments of one call, up to its closing tag."""
        if not (cursor.sees(self.key) or _sees_ending(cursor, form) or cursor.tools.find(name)):
            raise Mismatch
        members: dict[str, str] = {}
        schema = cursor.schema_of(cursor.called(name))
        while not _sees_ending(cursor, form) and (tag := cursor.follow(self.key)):
            key = tag["KEY"]
            if key in members or (members and not _allows_key(schema, key)):
                raise Mismatch  # the value before it was cut in the wrong place
            value = self._value(cursor, form, key, schema)
            if "WORD" in tag:
                types = frozenset() if tag["WORD"] in _SAYS_STRING else _NO_STRING
            elif self.may_use_cdata and (wrapped := _CDATA.fullmatch(value)):
                value = wrapped[1]
                types = frozenset()
            else:
                value = self._unframed(value)
                types = cursor.tools.types(dig(schema, "properties", key), schema)
            members[key] = _typed(value, types, cursor)
        may_lack_ending = members and cursor.is_uncut and not form.section[1]
        if not (_sees_ending(cursor, form) or may_lack_ending):
            raise Mismatch  # more arguments might have come
        return [WrittenCall(name, json_object_text(members), frozenset(members), cursor.at)]

    def _value(self, cursor: Cursor, form: Form, key: str, schema: Any) -> str:
        """Reads one value and its end tag, and returns the value as it was written.

        It goes from one of the form's tags to the next, and decides at each whether that is the value's own.
        """
        text = cursor.text
        start = cursor.at
        value_end = self.value_end.replace("KEY", key)
        marks = markers((value_end, *first_words(form.head), *first_words(self.key), *first_words(form.tail))).pattern
        open_keys = 0  # key tags inside the value that no end tag has closed yet
        quotes_a_call = False
        has_tags = False  # the value so far holds one of the form's tags
        if self.may_use_cdata and text.startswith("<![CDATA[", start):
            cursor.seek(_CDATA_END)
        while True:
            place = cursor.at = cursor.seek(marks).start()
            is_one_line = self.frames_values and not has_tags and _ONE_FRAMED_LINE.fullmatch(text, start, place)
            if cursor.take(value_end):
                if is_one_line and _LINE_END.match(text, cursor.at) and cursor.take(value_end):
                    cursor.is_repaired = True  # the tag was doubled
                if open_keys:
                    open_keys -= 1
                    if not quotes_a_call and self._could_end_value(cursor, form, schema):
                        raise Mismatch
                elif self._ends_value(cursor, form, value_end):
                    return text[start:place]
                elif cursor.sees(value_end) and (text[place - 1] == "\n" or not self.frames_values):
                    raise Mismatch  # it may be doubled, or be the value's own last word
            elif cursor.sees(form.head) and first_words(form.head) != first_words(self.key):
                quotes_a_call = True
                cursor.at = place + 1
            elif not has_tags and cursor.is_uncut and _is_all_that_is_left(cursor, form):  # the last end tag is missing
                if text[start:place].rstrip().rpartition("\n")[2].lstrip().startswith("</"):
                    raise Mismatch  # it is there, but misspelled, as `</city>`
                cursor.is_repaired = True
                return text[start:place]
            elif tag := cursor.follow(self.key):
                if self.nests:
                    raise Mismatch
                if is_one_line and _declares_key(schema, tag["KEY"]) and text.startswith("\n", cursor.at):
                    cursor.at = place
                    cursor.is_repaired = True  # the end tag is missing
                    return text[start:place]
                open_keys += 1
            else:
                cursor.at = place + 1
            has_tags = True
            cursor.steps.spend(3)

    def _could_end_value(self, cursor: Cursor, form: Form, schema: Any) -> bool:
        """Whether the end tag just read may also be the real one: the call's end or a declared key follows it."""
        start = cursor.at
        tag = cursor.follow(self.key)
        cursor.at = start
        return _sees_ending(cursor, form) or (tag is not None and _declares_key(schema, tag["KEY"]))

    def _ends_value(self, cursor: Cursor, form: Form, value_end: str) -> bool:
        """Whether the end tag just read ends the value. If the call's closing tags are the value's own, it skips them.

        They are its own in the middle of a line, if another end tag is to come:

            x</parameter></function></tool_call> and so on</parameter>
        """
        if not _sees_ending(cursor, form):
            return cursor.sees(self.key) or cursor.at_end() or cursor.sees(form.head)
        start = cursor.at
        for tag in (form.tail, form.section[1]):
            cursor.follow(tag)
        after = cursor.at
        markup = ("<", *first_words(form.head), *first_words(form.section[0]))
        is_in_mid_line = not (_LINE_END.match(cursor.text, after) or cursor.at_end() or any(map(cursor.sees, markup)))
        cursor.at = start
        if not is_in_mid_line:
            return True
        later = markers((value_end, *first_words(form.head))).pattern.search(cursor.text, after)
        if later is None:
            cursor.ran_out = True
        elif later[0] == value_end:
            cursor.at = after
        return cursor.at == start

    def _unframed(self, value: str) -> str:
        """Returns the value without the line break that the chat template puts on each side."""
        if not self.frames_values:
            return value
        line_break = "\r\n" if value.startswith("\r\n") and value.endswith("\r\n") else "\n"
        return value.removeprefix(line_break).removesuffix(line_break)


def _declares_key(schema: Any, key: str) -> bool:
    return dig(schema, "properties", key) is not None


def _allows_key(schema: Any, key: str) -> bool:
    """Whether the schema declares this key, or leaves room for keys that it does not declare."""
    is_open = not dig(schema, "properties") or schema.get("additionalProperties") or schema.get("patternProperties")
    return bool(is_open) or _declares_key(schema, key)


def _sees_ending(cursor: Cursor, form: Form) -> bool:
    """Whether a closing tag of the call or of its section comes next."""
    return any(cursor.sees(tag) for tag in (form.tail, form.section[1]) if tag)


def _is_all_that_is_left(cursor: Cursor, form: Form) -> bool:
    """Whether all of the call's closing tags come next, and end the text."""
    start = cursor.at
    is_the_end = cursor.follow(f"{form.tail} {form.section[1]}") is not None and cursor.at_end()
    cursor.at = start
    return is_the_end


def _typed(value: str, types: frozenset[str], outer: Cursor) -> str:
    """Returns the value as JSON. It stays a string where the schema allows one, or where it is nothing else.

    So `True` gives true for a boolean, but "True" for a string; and `[1` gives "[1" even for a list.
    """
    literal = value.strip()
    if types and "string" not in types:
        literal = WORDS.get(literal, literal)  # chat templates print Python's words
        if is_strict_json(literal):
            return literal
        with contextlib.suppress(Mismatch):  # and its lists and dicts
            cursor = Cursor(literal, 0, outer.tools, outer.steps)
            if literal.startswith(("[", "{")):
                as_json = nearly_json(cursor)
                if cursor.at_end():
                    return as_json
    return "null" if literal == "null" and "null" in types else dumps(value).decode()
