"""Finds the run of tool calls that ends a text."""

import re
from collections.abc import Callable
from typing import NamedTuple

from proxy.jsonio import dig
from proxy.text.calls.cursor import Cursor, Form, Mismatch, Schemas, WrittenCall, first_words
from proxy.text.calls.forms import FORMS
from proxy.text.scanner import Markers, skip_space

_MOST_READINGS = 32  # of one text by attempts that fail; past that it stays text, which keeps the work linear


def _beginnings(form: Form) -> list[str]:
    section = first_words(form.section[0])
    return section + (first_words(form.head) if form.may_lack_section_start or not section else [])


_TAGGED_FORMS = [(word, form) for form in FORMS if not form.is_whole_answer for word in _beginnings(form)]
_BY_BEGINNING = {word: [form for other, form in _TAGGED_FORMS if other == word] for word, _ in _TAGGED_FORMS}
BEGINNINGS = Markers(tuple(_BY_BEGINNING))
_LONGEST = max(map(len, _BY_BEGINNING))
_WHOLE_ANSWERS = [form for form in FORMS if form.is_whole_answer]
_WHOLE_ANSWER_INITIALS = {"{", *(word[0] for form in _WHOLE_ANSWERS for word in _beginnings(form))}


class Setting(NamedTuple):
    """What decides whether a doubtful call counts (rule C3)."""

    tools: Callable[[], Schemas]
    allows_doubtful: bool  # a call that lacks a tag, or that has none by its form
    is_answer: bool
    may_be_whole_answer: bool


class Run(NamedTuple):
    start: int
    calls: list[WrittenCall]


class _Reading(NamedTuple):
    """What stands at one place."""

    calls: list[WrittenCall]
    is_whole_answer: bool
    is_unfinished: bool
    characters_read: int


def may_begin_whole_answer(text: str) -> bool:
    """A quick test for the answer's first token."""
    at = skip_space(text)
    return at == len(text) or text[at] in _WHOLE_ANSWER_INITIALS


def undecided_from(text: str, setting: Setting) -> int:
    """All before this place stays text, however the text goes on."""
    return _find_run(text, setting, gives_up=lambda reading: reading.is_unfinished).start


def final_run(text: str, setting: Setting, *, starts_in_code: bool) -> Run:
    """What looks like a last call is none if it is quoted in an unfinished one, or is doubtful and quoted as code."""
    run = _find_run(text, setting, gives_up=lambda reading: reading.is_unfinished and not reading.calls)
    is_in_code = (starts_in_code + text.count("`", 0, run.start)) % 2
    if not run.calls or (is_in_code and any(call.is_doubtful for call in run.calls)):
        return Run(len(text), [])
    return run


def _find_run(text: str, setting: Setting, gives_up: Callable[[_Reading], bool]) -> Run:
    run, at, wasted = Run(0, []), 0, 0
    may_be_whole_answer = setting.may_be_whole_answer
    while wasted <= _MOST_READINGS * len(text):
        if not (may_be_whole_answer or run.calls):
            if (found := BEGINNINGS.pattern.search(text, at)) is None:
                return Run(max(at, BEGINNINGS.tail(text)), [])
            run, at = Run(found.start(), []), found.start()
        reading = _read_at(text, at, _WHOLE_ANSWERS if may_be_whole_answer else [], setting)
        may_be_whole_answer = reading.is_whole_answer
        if gives_up(reading):
            return Run(run.start, [])
        if reading.calls:
            run.calls.extend(reading.calls)
            if (at := skip_space(text, reading.calls[-1].end)) == len(text):
                return run
        else:
            run, at, wasted = Run(at, []), at + 1, wasted + reading.characters_read
    return Run(len(text), [])


def _read_at(text: str, at: int, more_forms: list[Form], setting: Setting) -> _Reading:
    """Of the forms that fit, the one that takes the most text wins."""
    calls: list[WrittenCall] = []
    is_whole_answer, is_unfinished, characters_read = False, BEGINNINGS.begin_with(text[at : at + _LONGEST + 1]), 0
    for form in more_forms + _BY_BEGINNING.get(BEGINNINGS.at(text, at) or "", []):
        cursor = Cursor(text, at, setting.tools)
        if (found := _try_form(cursor, form, setting)) and not (calls and calls[-1].end >= found[-1].end):
            calls, is_whole_answer = found, form.is_whole_answer
        is_unfinished, characters_read = is_unfinished or cursor.ran_out, characters_read + cursor.at - at
    return _Reading(calls, is_whole_answer, is_unfinished, characters_read)


def _try_form(cursor: Cursor, form: Form, setting: Setting) -> list[WrittenCall]:
    try:
        calls, is_doubtful = _read_section(cursor, form, setting)
    except Mismatch:
        return []
    if is_doubtful and not (setting.allows_doubtful and all(_is_filled_in(call, setting.tools()) for call in calls)):
        return []
    return [*calls[:-1], calls[-1]._replace(end=cursor.at, is_doubtful=is_doubtful)]


def _read_section(cursor: Cursor, form: Form, setting: Setting) -> tuple[list[WrittenCall], bool]:
    """Its calls, and whether they are doubtful."""
    is_doubtful = form.is_whole_answer
    if cursor.follow(form.section[0]) is None:
        if not (form.may_lack_section_start and setting.is_answer and setting.allows_doubtful):
            raise Mismatch
        form, is_doubtful = form._replace(section=("", form.section[1])), True
    calls: list[WrittenCall] = []
    while not calls or (form.section[0] and cursor.sees(form.head or "{")):  # fenced JSON has no head
        if (head := cursor.follow(form.head)) is None:
            raise Mismatch
        name = head.get("NAME") or re.sub(r":\d+$", "", head.get("NAME:N", ""))
        read = form.read_arguments(cursor, form, name and cursor.declared(name))
        calls += [call._replace(id=head.get("ID", call.id)) for call in read]
        is_doubtful |= cursor.follow(form.tail) is None
    return calls, cursor.follow(form.section[1]) is None or is_doubtful


def _is_filled_in(call: WrittenCall, schemas: Schemas) -> bool:
    required = dig(schemas[call.name], "required")
    return not isinstance(required, list) or all(isinstance(key, str) and key in call.keys for key in required)
