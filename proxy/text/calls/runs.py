"""Finds the run of tool calls that counts in a text: one that begins the answer, or one that ends the reply.

A run is one or more calls with only whitespace between them. It *leads* if it begins the answer. A call is *doubtful*
if it lacks a tag, or if its form has none, as bare JSON. *Excess* is what must not be sent after a run.

    The answer                          What counts
    ----------------------------------  --------------------------------------------------------------
    CALL CALL                           Both
    CALL I will report back.            The call, since it leads, unless it is doubtful
    I will look. CALL                   The call, since it ends the reply, unless it is a quotation
    It has CALL in its third line.      Nothing. If a later call counts, left_as_text.py finds this one
    CALL Then the next. CALL So. CALL   All three, since calls begin and end the answer
    CALL <tool_response>made up         The call. The rest is excess, and there the reply ends
    The same CALL, 33 times             The calls so far, of which one is sent. The rest is excess
"""

import re
from itertools import takewhile
from typing import Literal, NamedTuple

from proxy.text.calls.cursor import WrittenCall
from proxy.text.calls.quotations import Markdown
from proxy.text.calls.reading import BEGINNINGS, Reading, Setting, read_at, unreadable_call
from proxy.text.scanner import Markers, skip_space
from proxy.text.tags import FENCES

MOST_CALLS = 1024  # in one reply
LOOP_LENGTH = 33  # identical calls in a row. Fewer may be meant, as presses of a key are
RESULT_TAG = "<tool_response>"
STARTS = Markers((*BEGINNINGS.strings, "{"))
_MOST_LOOKUPS = 32  # of calls in one text that are sought elsewhere
_WITHOUT_FENCE = re.compile(r"[<{\[].*[>}\]]", re.DOTALL)
_CALL_KEY = r"""["'](?:name|tool_name|type|function|arguments|parameters|args|id|tool_call_id)["']"""
JSON_CALL_START = re.compile(rf"(?:\[\s*)?\{{\s*{_CALL_KEY}")
_NEXT_START = re.compile(rf"{BEGINNINGS.pattern.pattern}|\{{(?=\s*+(?:{_CALL_KEY}|.{{0,14}}\Z))")
_OTHER_JSON = re.compile(rf'\s*\{{\s*(?!{_CALL_KEY})"')


class Run(NamedTuple):
    """All before `start` stays text. With no calls, what follows it is undecided."""

    start: int
    calls: list[WrittenCall]
    followed_by: Literal["nothing", "prose", "excess"] = "nothing"  # excess is made up, or goes round in a loop


def find_run(text: str, setting: Setting, enders: Markers, *, is_final: bool) -> Run:
    """`enders` end the reply if they come straight after a call. `is_final`: no more text will come."""
    start, markdown = 0, setting.markdown  # which is the state at `start`
    calls: list[WrittenCall] = []
    leads, may_be_whole_answer = setting.is_at_answer_start, setting.may_be_whole_answer
    at = skip_space(text) if leads else 0
    while at < len(text):
        setting.steps.spend(5)
        if not (leads or calls):
            if (found := _NEXT_START.search(text, at)) is None:
                return Run(max(at, STARTS.tail(text)), [])
            setting.steps.spend(sum(text.count(marks, start, found.start()) for marks in FENCES))
            start, at, markdown = found.start(), found.start(), markdown.after(text[start : found.start()])
        may_end = setting.is_answer and calls and (leads or not calls[-1].is_unreadable)
        ender = enders.at(text, at) if may_end else None
        if ender and not (markdown.has_odd_backticks or _is_quoted(text, start, calls, setting, markdown, leads=leads)):
            return Run(start, calls, "excess")
        starts_line = bool(calls) or leads or (text[at - 1] == "\n" if at else setting.is_at_line_start)
        as_unopened = text[at] == "{" and starts_line and setting.is_answer
        reading = read_at(text, at, setting, as_whole_answer=may_be_whole_answer, as_unopened=as_unopened)
        may_be_whole_answer = reading.is_whole_answer
        may_become_ender = bool(calls) and not ender and enders.begin_with(text[at : at + 256])
        if (reading.is_unfinished or may_become_ender) and not is_final:
            return Run(start, [])
        if not calls and markdown.has_odd_backticks and all(call.is_unreadable for call in reading.calls):
            reading = Reading([], False, False, at + 1)  # prose that shows how a call looks
        for call in reading.calls:
            calls.append(call)
            has_too_many = (len(calls) > MOST_CALLS or _ends_in_a_loop(calls)) and not markdown.has_odd_backticks
            if has_too_many and not _is_quoted(text, start, calls, setting, markdown, leads=leads):
                return Run(start, calls, "excess")
        if reading.calls:
            at = skip_space(text, calls[-1].end)
            continue
        is_in_answer = calls and setting.is_answer and not markdown.has_odd_backticks
        if is_in_answer and not _is_quoted(text, start, calls, setting, markdown, leads=leads):
            is_cut = setting.is_cut_short and not reading.is_unfinished
            so_far = Run(start, calls)
            if run := _before_prose(text, so_far, setting, enders, leads=leads, is_cut=is_cut, is_final=is_final):
                return run
        if reading.is_unfinished:  # what looks like a later call is only quoted in this one
            return Run(len(text), [])
        at, calls, leads = reading.text_until, [], False
    is_cut_thought = not setting.is_answer and (setting.is_cut_short or bool(setting.stops))
    if not (calls or leads):
        return Run(len(text), [])
    if not is_final or is_cut_thought or _is_quoted(text, start, calls, setting, markdown, leads=leads):
        return Run(start, [])
    return _with_leftover(text, Run(start, calls), setting, is_cut=False) or Run(start, calls)


def _before_prose(
    text: str, run: Run, setting: Setting, enders: Markers, *, leads: bool, is_cut: bool, is_final: bool
) -> Run | None:
    """Calls count before prose if they begin the answer, or if calls begin and end it. None if these do not."""
    certain = list(takewhile(lambda call: not call.is_doubtful, run.calls))
    is_sure = leads and certain and not any(call.loose_end for call in certain)
    if is_sure and certain == run.calls and _OTHER_JSON.match(text, certain[-1].end):
        return Run(run.start, certain, "excess")  # a result that the model has made up
    may_count = leads or setting.follows_calls
    if not (may_count or run.calls[0].loose_end):
        return None
    if not is_final:
        return Run(run.start, certain if is_sure else [], "prose")
    if broken := _with_leftover(text, run, setting, is_cut=is_cut):
        return broken
    if not may_count or (leads and certain):
        return Run(run.start, certain, "prose") if may_count else None
    later = setting._replace(
        is_at_answer_start=False, follows_calls=False, may_be_whole_answer=False, markdown=Markdown()
    )
    if not find_run(text[run.calls[-1].end :], later, enders, is_final=True).calls:
        return None
    # One that is doubtful must not run, but neither may it vanish while a later one does.
    return Run(run.start, [call._replace(is_unreadable=call.is_doubtful) for call in run.calls], "prose")


def _with_leftover(text: str, run: Run, setting: Setting, *, is_cut: bool) -> Run | None:
    """If a closing tag is left over after the calls, a value has passed for their end. Then all is unreadable."""
    readable = list(takewhile(lambda call: not call.is_unreadable, run.calls))
    if not (loose_end := readable[-1].loose_end if readable else ""):
        return None
    at, is_left_over = readable[-1].end, is_cut
    while not is_left_over and (place := text.find(loose_end, at)) >= 0:
        begun = BEGINNINGS.pattern.search(text, at, place + 1)
        calls = read_at(text, begun.start(), setting).calls if begun else []
        at, is_left_over = (calls[-1].end, calls[-1].is_unreadable) if calls else (at, True)
    return Run(run.start, [unreadable_call(readable[0].name, text, run.start, len(text))]) if is_left_over else None


def _is_quoted(
    text: str, start: int, calls: list[WrittenCall], setting: Setting, markdown: Markdown, *, leads: bool
) -> bool:
    """Whether the run at `start` is a quotation. `markdown` is the state there.

    Calls that lead and have all their tags are never one: a result may well hold a call that the model must make.
    """
    if markdown.is_in_fence or (markdown.is_set_off and not leads):
        return True
    for call in calls[:_MOST_LOOKUPS]:
        setting.steps.spend(2)
        if call.is_doubtful and markdown.has_odd_backticks:
            return True
        written = _WITHOUT_FENCE.search(text, start, call.end) if call.is_doubtful or not leads else None
        if written and setting.results.hold(written[0], setting.steps):
            return True
        start = call.end
    return False


def _ends_in_a_loop(calls: list[WrittenCall]) -> bool:
    latest = calls[-LOOP_LENGTH:]
    return len(latest) == LOOP_LENGTH and all(call[:2] == latest[0][:2] for call in latest)
