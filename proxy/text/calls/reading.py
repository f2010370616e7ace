"""Reads what stands at one place of a text: calls of some form, a call that cannot be read, or neither.

Each form that begins with the tag at that place is tried. Whether the calls count is for runs.py to decide.

    The text, where a tool `get` requires no argument            What is read
    -----------------------------------------------------------  ----------------------------------
    <tool_call>{"name": "get", "arguments": {}}</tool_call>      A call
    <tool_call>{"name": "get", "arguments": {}}                  A doubtful call, and unfinished
    <tool_call>{"name": "get", "arguments": [1]}</tool_call>     An unreadable call
    <tool_call>{"name": "other", "arguments": {}}</tool_call>    An unreadable call
    <tool_call> is a tag                                         Neither
"""

import re
from typing import NamedTuple

from proxy.jsonio import listed
from proxy.text.calls.cursor import Cursor, Form, Mismatch, Steps, WrittenCall, first_words
from proxy.text.calls.forms import FORMS, UNOPENED_JSON
from proxy.text.calls.quotations import NO_RESULTS, Markdown, ToolResults
from proxy.text.calls.tools import DeclaredTools
from proxy.text.scanner import Markers, markers


def _beginnings(form: Form) -> list[str]:
    """Returns the words that a call of this form can begin with, as `<tool_call>` and `<function=` for Qwen Coder."""
    section = first_words(form.section[0])
    return section + (first_words(form.head) if form.may_lack_section_start or not section else [])


_TAGGED_FORMS = [(word, form) for form in FORMS if not form.is_whole_answer for word in _beginnings(form)]
_BY_BEGINNING = {word: [form for other, form in _TAGGED_FORMS if other.startswith(word)] for word, _ in _TAGGED_FORMS}
BEGINNINGS = Markers(tuple(_BY_BEGINNING))
_LONGEST = max(map(len, _BY_BEGINNING))
_CHARACTERS_IN_A_STEP = 1000
_WHOLE_ANSWERS = [form for form in FORMS if form.is_whole_answer]
WHOLE_ANSWER_INITIALS = {"{", "[", *(word[0] for form in _WHOLE_ANSWERS for word in _beginnings(form))}


class Setting(NamedTuple):
    """What decides whether a call counts, and whether it may be completed.

    chain.py makes one for a reply, and `CallRecovery` brings a copy up to date for each search.
    """

    tools: DeclaredTools
    steps: Steps
    is_answer: bool = True  # False in a thought
    allows_doubtful: bool = True  # a call that lacks a tag, or that has none by its form
    is_uncut: bool = True  # the model ended the text itself
    is_constrained: bool = False  # the model could write nothing but a call, so a whole answer is not doubtful
    stops: tuple[str, ...] = ()  # text that may have to be cut at one of these stays text
    results: ToolResults = NO_RESULTS
    is_cut_short: bool = False  # the text ended at a limit like `max_tokens`
    follows_calls: bool = False  # that began the answer
    is_at_answer_start: bool = False  # this and the next two are about the text's first character
    is_at_line_start: bool = False
    markdown: Markdown = Markdown()
    may_be_whole_answer: bool = False  # the forms that look like ordinary data may be tried


class Reading(NamedTuple):
    """What `read_at` found at one place."""

    calls: list[WrittenCall]
    is_whole_answer: bool  # their form is one that nothing may come before
    is_unfinished: bool  # more text could change it
    text_until: int  # without calls: no other call begins before this place


def read_at(
    text: str, at: int, setting: Setting, *, as_whole_answer: bool = False, as_unopened: bool = False
) -> Reading:
    """Reads the calls at this place. Of the forms that fit, the one that takes the most text wins.

    `as_whole_answer` also tries the forms that look like ordinary data, and `as_unopened` tries `UNOPENED_JSON`.
    """
    forms = _BY_BEGINNING.get(BEGINNINGS.at(text, at) or "", [])
    if as_unopened:
        forms = [UNOPENED_JSON, *forms]
    if as_whole_answer:
        forms = _WHOLE_ANSWERS + forms
    calls: list[WrittenCall] = []
    is_whole_answer = False
    is_unfinished = BEGINNINGS.begin_with(text[at : at + _LONGEST + 1])
    begun: tuple[Cursor, Form] | None = None  # of the forms that saw a call begin, the one that got furthest
    for form in forms:
        cursor = Cursor(text, at, setting.tools, setting.steps, is_uncut=setting.is_uncut)
        found = _try_form(cursor, form, setting)
        if found and (not calls or found[-1].end > calls[-1].end):
            calls = found
            is_whole_answer = form.is_whole_answer
        has_begun = (cursor.has_opening_tag or form.may_lack_section_start) and cursor.call_name is not None
        if has_begun and (begun is None or cursor.at >= begun[0].at):
            begun = cursor, form
        is_unfinished = is_unfinished or cursor.ran_out
        setting.steps.spend(2 + (cursor.at - at) // _CHARACTERS_IN_A_STEP)
    if calls or not begun:
        return Reading(calls, is_whole_answer, is_unfinished, at + 1)
    cursor, form = begun
    end, is_prose = _end_of_unreadable_call(cursor, form)
    is_held = setting.is_answer and not (is_prose or any(stop in text[at:end] for stop in setting.stops))
    calls = [unreadable_call(cursor.call_name or "", text, at, end)] if is_held else []
    return Reading(calls, False, is_unfinished or cursor.ran_out, end)


def unreadable_call(name: str, text: str, start: int, end: int) -> WrittenCall:
    """Returns this stretch of text as a call that must not run, but that the model can be asked about."""
    return WrittenCall(name, text[start:end], frozenset(), end, is_doubtful=True, is_unreadable=True)


def _try_form(cursor: Cursor, form: Form, setting: Setting) -> list[WrittenCall]:
    """Returns the calls of this form at the cursor: none if it does not fit, or if they are too doubtful."""
    try:
        calls, is_doubtful = _read_section(cursor, form, setting)
    except Mismatch:
        return []
    can_only_be_a_call = setting.is_constrained and form.is_whole_answer
    is_doubtful = (is_doubtful or cursor.lacks_brace) and not can_only_be_a_call
    if is_doubtful and not (setting.allows_doubtful and all(_is_filled_in(call, cursor) for call in calls)):
        return []
    calls[-1] = calls[-1]._replace(end=cursor.at)
    return [
        call._replace(is_doubtful=is_doubtful, is_repaired=cursor.is_repaired, loose_end=form.loose_end)
        for call in calls
    ]


def _read_section(cursor: Cursor, form: Form, setting: Setting) -> tuple[list[WrittenCall], bool]:
    """Returns the calls between a form's outer tags, and whether they are doubtful. Raises Mismatch."""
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
        name = head.get("NAME") or re.sub(r":\d+$", "", head.get("NAME:N", ""))  # Kimi K2 writes `get:0`
        calls += [call._replace(id=head.get("ID", call.id)) for call in form.read_arguments(cursor, form, name)]
        if cursor.follow(form.tail) is None:
            lacks_tail = True
            _skip_mistaken_tail(cursor, form)
    if lacks_tail and form is UNOPENED_JSON:
        raise Mismatch
    if not (form.closing_tags or form.is_whole_answer or _is_set_apart(cursor)):
        raise Mismatch  # a quote that was not escaped has ended a value early
    return calls, cursor.follow(form.section[1]) is None or lacks_tail or not cursor.has_opening_tag


def _is_set_apart(cursor: Cursor) -> bool:
    """Whether a call ends in a tag, or whitespace, a tag or another call follows it.

    In `[TOOL_CALLS]get[ARGS]{"city": "a"}b"}` none does: the first `"}` is part of the value.
    """
    following = cursor.text[cursor.at : cursor.at + _LONGEST + 1]
    if cursor.text[cursor.at - 1] == ">" or not following[:1].strip():
        return True
    if following[0] in "<`" or BEGINNINGS.at(following, 0):
        return True
    may_become_a_call = BEGINNINGS.begin_with(following)
    if may_become_a_call:
        cursor.ran_out = True
    return may_become_a_call


def _skip_mistaken_tail(cursor: Cursor, form: Form) -> None:
    """Moves past a wrong closing tag, as the last of `<tool_call>{…}<tool_call>`, which SmolLM3 writes.

    It does so only before the end or another call. Anywhere else, the tag may be what opens that call.
    """
    start = cursor.at
    if not (any(map(cursor.take, form.mistaken_tails)) and (cursor.at_end() or cursor.sees(form.head))):
        cursor.at = start


def _is_filled_in(call: WrittenCall, cursor: Cursor) -> bool:
    """Whether the call has every argument that its tool requires."""
    return all(isinstance(key, str) and key in call.keys for key in listed(cursor.schema_of(call.name), "required"))


def _end_of_unreadable_call(cursor: Cursor, form: Form) -> tuple[int, bool]:
    """Returns where a call ends that could not be read, and whether it is only prose that mentions the tag.

    It reaches to its closing tag. Without one, or where it quotes another call, it reaches to the end of the text.
    """
    text = cursor.text
    found = None
    if not cursor.ran_out:
        closing = [word.removesuffix("?") for word in (form.section[1] or form.tail).split()[-1:]]
        found = markers((*BEGINNINGS.strings, *closing)).pattern.search(text, cursor.at)
        if found and found[0] in closing:
            return found.end(), False
    has_paragraphs = not (cursor.ran_out or found) and "\n\n" in text[cursor.at :].strip()
    cursor.ran_out = True
    return len(text), has_paragraphs or text.rstrip().endswith((".", "!", "?"))
