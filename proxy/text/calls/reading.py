"""Reads what stands at one place of a text: calls of some form, a call that cannot be read, or neither."""

import re
from typing import NamedTuple

from proxy.text.calls.cursor import Cursor, Form, Mismatch, WrittenCall, first_words
from proxy.text.calls.forms import FORMS, UNOPENED_JSON
from proxy.text.calls.tools import DeclaredTools, listed
from proxy.text.scanner import Markers, markers, skip_space


def _beginnings(form: Form) -> list[str]:
    section = first_words(form.section[0])
    return section + (first_words(form.head) if form.may_lack_section_start or not section else [])


_TAGGED_FORMS = [(word, form) for form in FORMS if not form.is_whole_answer for word in _beginnings(form)]
_BY_BEGINNING = {word: [form for other, form in _TAGGED_FORMS if other.startswith(word)] for word, _ in _TAGGED_FORMS}
BEGINNINGS = Markers(tuple(_BY_BEGINNING))
_LONGEST = max(map(len, _BY_BEGINNING))
_WHOLE_ANSWERS = [form for form in FORMS if form.is_whole_answer]
WHOLE_ANSWER_INITIALS = {"{", "[", *(word[0] for form in _WHOLE_ANSWERS for word in _beginnings(form))}


class Setting(NamedTuple):
    """What decides whether a doubtful call counts (rule C3), and whether a brace may be added (rule C5)."""

    tools: DeclaredTools
    is_answer: bool
    allows_doubtful: bool = True  # a call that lacks a tag, or that has none by its form
    is_uncut: bool = True  # the model ended the text itself
    is_constrained: bool = False  # the model could write nothing but a call, so a whole answer is not doubtful
    stops: tuple[str, ...] = ()  # text that may have to be cut at one of these stays text
    is_cut_short: bool = False
    is_at_answer_start: bool = False  # this and the next two are about the text's first character
    is_at_line_start: bool = False
    is_in_code: bool = False
    may_be_whole_answer: bool = False


class Reading(NamedTuple):
    calls: list[WrittenCall]
    is_whole_answer: bool
    is_unfinished: bool  # more text could change it
    characters_read: int


def read_at(text: str, at: int, setting: Setting, *, leads: bool, as_whole_answer: bool, as_unopened: bool) -> Reading:
    """Of the forms that fit, the one that takes the most text wins. `leads`: only calls come before it."""
    forms = _WHOLE_ANSWERS * as_whole_answer + [UNOPENED_JSON] * as_unopened
    calls: list[WrittenCall] = []
    is_whole_answer, is_unfinished, characters_read = False, BEGINNINGS.begin_with(text[at : at + _LONGEST + 1]), 0
    begun: tuple[Cursor, Form] | None = None  # a form whose opening tag is there, and the beginning of a call
    for form in forms + _BY_BEGINNING.get(opening := BEGINNINGS.at(text, at) or "", []):
        cursor = Cursor(text, at, setting.tools, is_uncut=setting.is_uncut)
        cursor.begins_answer = leads
        if (found := _try_form(cursor, form, setting)) and not (calls and calls[-1].end >= found[-1].end):
            calls, is_whole_answer = found, form.is_whole_answer
        if cursor.has_opening_tag and cursor.call_name is not None:
            begun = cursor, form
        is_unfinished, characters_read = is_unfinished or cursor.ran_out, characters_read + cursor.at - at
    if begun and not calls and setting.is_answer and not setting.is_cut_short:
        calls = _unreadable_call(*begun, at, opening)
        calls = [call for call in calls if not any(stop in call.arguments for stop in setting.stops)]
        is_unfinished |= begun[0].ran_out
    return Reading(calls, is_whole_answer, is_unfinished, characters_read)


def _try_form(cursor: Cursor, form: Form, setting: Setting) -> list[WrittenCall]:
    try:
        calls, is_doubtful = _read_section(cursor, form, setting)
    except Mismatch:
        return []
    is_doubtful = (is_doubtful or cursor.lacks_brace) and not (setting.is_constrained and form.is_whole_answer)
    if is_doubtful and not (setting.allows_doubtful and all(_is_filled_in(call, cursor) for call in calls)):
        return []
    calls[-1] = calls[-1]._replace(end=cursor.at)
    return [call._replace(is_doubtful=is_doubtful, is_mended=cursor.is_mended) for call in calls]


def _read_section(cursor: Cursor, form: Form, setting: Setting) -> tuple[list[WrittenCall], bool]:
    """Its calls, and whether they are doubtful."""
    cursor.has_opening_tag = not (form.is_whole_answer or form is UNOPENED_JSON)
    if cursor.follow(form.section[0]) is None:
        cursor.has_opening_tag = False
        if not (form.may_lack_section_start and setting.is_answer and setting.allows_doubtful):
            raise Mismatch
        form = form._replace(section=("", form.section[1]))
    calls: list[WrittenCall] = []
    lacks_tail = False
    while not calls or (form.section[0] and cursor.sees(form.head or "{")):  # JSON in a section has no head
        if (head := cursor.follow(form.head)) is None:
            raise Mismatch
        name = head.get("NAME") or re.sub(r":\d+$", "", head.get("NAME:N", ""))
        calls += [call._replace(id=head.get("ID", call.id)) for call in form.read_arguments(cursor, form, name)]
        if cursor.follow(form.tail) is None:
            lacks_tail = True
            _skip_mistaken_tail(cursor, form)
    if lacks_tail and form is UNOPENED_JSON:
        raise Mismatch
    return calls, cursor.follow(form.section[1]) is None or lacks_tail or not cursor.has_opening_tag


def _skip_mistaken_tail(cursor: Cursor, form: Form) -> None:
    """Only before the end or another call. Anywhere else, the tag may be what opens that call."""
    start = cursor.at
    if not (any(map(cursor.take, form.mistaken_tails)) and (cursor.at_end() or cursor.sees(form.head))):
        cursor.at = start


def _is_filled_in(call: WrittenCall, cursor: Cursor) -> bool:
    return all(isinstance(key, str) and key in call.keys for key in listed(cursor.schema_of(call.name), "required"))


def _unreadable_call(cursor: Cursor, form: Form, start: int, opening: str) -> list[WrittenCall]:
    """It reaches to its closing tag. Without one it reaches to the end, unless a new call or prose follows."""
    text, found = cursor.text, None
    has_paragraphs = False
    if not cursor.ran_out:
        closing = (form.section[1] or form.tail).split()[-1:]
        found = markers((opening, *(word.removesuffix("?") for word in closing))).pattern.search(text, cursor.at)
        cursor.ran_out = found is None
        has_paragraphs = found is None and "\n\n" in text[cursor.at :].strip()
        if found and found[0] in form.mistaken_tails and skip_space(text, found.end()) == len(text):
            found, cursor.ran_out = None, True  # it opens no new call
    if found[0] == opening if found else has_paragraphs or text.rstrip().endswith((".", "!", "?")):
        return []
    end = found.end() if found else len(text)
    return [
        WrittenCall(cursor.call_name or "", text[start:end], frozenset(), end, is_doubtful=True, is_unreadable=True)
    ]
