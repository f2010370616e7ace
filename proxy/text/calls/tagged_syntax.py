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

_SAYS_STRING = ("true", "string")  # in a tag that states its value's type
_NO_STRING = frozenset({"other"})
_CDATA = re.compile(r"<!\[CDATA\[(.*)]]>", re.DOTALL)
_LINE_END = re.compile(r"[ \t]*+[\r\n]")


@dataclass(frozen=True)
class Tagged:
    key: str  # a template. A WORD in it says whether the value is a string
    value_end: str  # KEY in it stands for the value's key
    frames_values: bool = True  # with a line break on each side; if not, they are left out only where both are there
    may_use_cdata: bool = False
    nests: bool = False  # it writes objects and lists as tags too, and those are not read

    def __call__(self, cursor: Cursor, form: Form, name: str) -> list[WrittenCall]:
        if not (cursor.sees(self.key) or _sees_ending(cursor, form) or cursor.tools.find(name)):
            raise Mismatch
        members: dict[str, str] = {}
        schema = cursor.schema_of(cursor.called(name))
        while not _sees_ending(cursor, form) and (tag := cursor.follow(self.key)):
            if (key := tag["KEY"]) in members:
                raise Mismatch
            members[key] = ""
            value = self._value(
                cursor, form, key, lambda other: other not in members and _property(schema, other) is not None
            )
            if self.nests and first_words(self.key)[0] in value:
                raise Mismatch
            if "WORD" in tag:
                members[key] = _typed(value, frozenset() if tag["WORD"] in _SAYS_STRING else _NO_STRING)
            elif self.may_use_cdata and (wrapped := _CDATA.fullmatch(value)):
                members[key] = _typed(wrapped[1], frozenset())
            else:
                members[key] = _typed(self._unframed(value), cursor.tools.types(_property(schema, key), schema))
        if not (_sees_ending(cursor, form) or (members and not form.section[1])):
            raise Mismatch  # more arguments might have come
        return [WrittenCall(name, json_object_text(members), frozenset(members), cursor.at)]

    def _value(self, cursor: Cursor, form: Form, key: str, may_come_next: Callable[[str], bool]) -> str:
        text, value_end = cursor.text, self.value_end.replace("KEY", key)
        marks = markers((value_end, *first_words(form.head), *first_words(self.key), *first_words(form.tail))).pattern
        start, quoted_calls, quotes_a_call, passed_an_ending = cursor.at, 0, False, False
        while True:
            place = cursor.at = cursor.seek(marks).start()
            if cursor.take(value_end):
                if quoted_calls:
                    quoted_calls -= _sees_ending(cursor, form)
                elif self._ends_value(cursor, form, value_end, must_be_whole=passed_an_ending):
                    if text[start:place].rstrip().endswith(f"\n{value_end}"):  # three of them
                        raise Mismatch
                    return text[start:place]
                elif _sees_ending(cursor, form):
                    if _is_followed_by_prose(cursor, form, value_end):
                        return text[start:place]
                    passed_an_ending = True
                continue
            if cursor.sees(f"{form.head} {self.key}"):
                if passed_an_ending:  # that was the call's true end, and prose followed it
                    cursor.call_name = None
                    raise Mismatch
                quoted_calls += 1
            elif not quoted_calls and self._lacks_its_end(cursor, form, may_come_next):
                last_line = text[start:place].rstrip().rpartition("\n")[2]
                if quotes_a_call or value_end in text[start:place] or last_line.lstrip().startswith("</"):
                    raise Mismatch  # the end tag may be there after all, but misspelled
                cursor.is_mended = True
                return text[start:place]
            quotes_a_call |= cursor.sees(form.head)
            cursor.at = place + 1

    def _ends_value(self, cursor: Cursor, form: Form, value_end: str, *, must_be_whole: bool) -> bool:
        """After an end tag. A second one on a line of its own is passed over (rule C5)."""
        after_first = cursor.at
        is_doubled = bool(_LINE_END.match(cursor.text, cursor.at)) and cursor.take(value_end)
        sees_key = cursor.sees(self.key) and not _sees_ending(cursor, form)
        if sees_key or _ends_the_call(cursor, form, must_be_whole=must_be_whole):
            cursor.is_mended |= is_doubled
            return True
        if is_doubled and _sees_ending(cursor, form):  # prose follows, so it is not clear which tag was meant
            raise Mismatch
        cursor.at = after_first
        return False

    def _lacks_its_end(self, cursor: Cursor, form: Form, may_come_next: Callable[[str], bool]) -> bool:
        """Whether the next key starts a line here, or all the call's closing tags end the text (rule C5)."""
        place = cursor.at
        if (tag := cursor.follow(self.key)) and may_come_next(tag["KEY"]):
            if cursor.text[place - 1] != "\n":
                raise Mismatch
            is_the_end = True
        elif tag and cursor.text[place - 1] == "\n" and _LINE_END.match(cursor.text, cursor.at):
            raise Mismatch  # it looks like the next key, but the tool has no such argument
        else:
            cursor.at = place
            is_the_end = cursor.follow(f"{form.tail} {form.section[1]}") is not None and cursor.at_end()
        cursor.at = place
        return is_the_end

    def _unframed(self, value: str) -> str:
        inner, breaks = re.subn(r"\A\r?\n|\r?\n\Z", "", value)
        return inner if self.frames_values or breaks == 2 else value


def _is_followed_by_prose(cursor: Cursor, form: Form, value_end: str) -> bool:
    """Closing tags come next, and then text: prose, or more of a value that quotes them, to which the cursor moves.

    On the same line it is taken for the value. But a call that begins the answer counts even before prose, so there
    it depends on whether an end tag is still to come.
    """
    start = cursor.at
    is_closed = None not in [cursor.follow(tag) for tag in (form.tail, form.section[1])]
    if form.section[1] and not form.section[0]:  # the call lacked its opening tag
        raise Mismatch
    is_prose = bool(_LINE_END.match(cursor.text, cursor.at))
    if cursor.begins_answer:
        stops = (value_end, *first_words(form.head)) if is_prose else (value_end,)
        later = markers(stops).pattern.search(cursor.text, cursor.at)
        cursor.ran_out |= later is None
        if is_prose and later and later[0] == value_end:
            cursor.call_name = None  # it is no broken call either
            raise Mismatch
        is_prose |= is_closed and later is None and cursor.is_uncut
    cursor.at = start if is_prose else cursor.at
    return is_prose


def _property(schema: Any, key: str) -> Any:
    return dig(schema, "properties", key)


def _sees_ending(cursor: Cursor, form: Form) -> bool:
    return any(cursor.sees(tag) for tag in (form.tail, form.section[1]) if tag)


def _ends_the_call(cursor: Cursor, form: Form, *, must_be_whole: bool) -> bool:
    """Whether closing tags follow, and then nothing or more markup."""
    start = cursor.at
    closed = [cursor.follow(tag) is not None for tag in (form.tail, form.section[1]) if tag]
    more_markup = ["<", *first_words(form.head), *first_words(form.section[0])] if any(closed) else [form.head]
    ends = cursor.at_end() or any(map(cursor.sees, more_markup))
    cursor.at = start
    return ends and (all(closed) or not must_be_whole)


def _typed(value: str, types: frozenset[str]) -> str:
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
