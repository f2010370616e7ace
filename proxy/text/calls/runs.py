"""Finds the run of tool calls that counts in a text: one that begins the answer, or one that ends the reply."""

import contextlib
import re
from collections import deque
from collections.abc import Iterator
from itertools import takewhile
from typing import Literal, NamedTuple

from proxy.text.calls.code import Code
from proxy.text.calls.cursor import Cursor, Mismatch, OutOfSteps, Steps, WrittenCall
from proxy.text.calls.forms import UNOPENED_JSON
from proxy.text.calls.json_syntax import json_calls
from proxy.text.calls.reading import BEGINNINGS, Reading, Setting, read_at, unreadable_call
from proxy.text.calls.tools import DeclaredTools
from proxy.text.scanner import Markers, skip_space
from proxy.text.tags import FENCES

MOST_CALLS = 1024  # in one reply
LOOP_LENGTH = 8  # identical calls in a row
RESULT_TAG = "<tool_response>"
STARTS = Markers((*BEGINNINGS.strings, "{"))
_MOST_LOOKUPS = 32  # of calls in one text that are sought elsewhere
_WITHOUT_FENCE = re.compile(r"[<{\[].*[>}\]]", re.DOTALL)
_CALL_KEY = r"""["'](?:name|tool_name|type|function|arguments|parameters|args|id|tool_call_id)["']"""
_JSON_CALL_START = re.compile(rf"(?:\[\s*)?\{{\s*{_CALL_KEY}")
_NEXT_START = re.compile(rf"{BEGINNINGS.pattern.pattern}|\{{(?=\s*+(?:{_CALL_KEY}|.{{0,14}}\Z))")
_OTHER_JSON = re.compile(rf'\s*\{{\s*(?!{_CALL_KEY})"')


class Run(NamedTuple):
    """All before `start` stays text. With no calls, what follows it is undecided."""

    start: int
    calls: list[WrittenCall]
    followed_by: Literal["nothing", "prose", "excess"] = "nothing"  # excess is made up, or goes round in a loop


def find_run(text: str, setting: Setting, enders: Markers, *, is_final: bool) -> Run:
    """`enders` end the reply if they come straight after a call. `is_final`: no more text will come."""
    start, code = 0, setting.code  # which is the state at `start`
    calls: list[WrittenCall] = []
    leads, may_be_whole_answer = setting.is_at_answer_start, setting.may_be_whole_answer
    at = skip_space(text) if leads else 0
    while at < len(text):
        setting.steps.spend(5)
        if not (leads or calls):
            if (found := _NEXT_START.search(text, at)) is None:
                return Run(max(at, STARTS.tail(text)), [])
            setting.steps.spend(sum(text.count(marks, start, found.start()) for marks in FENCES))
            start, at, code = found.start(), found.start(), code.after(text[start : found.start()])
        may_end = setting.is_answer and calls and (leads or not calls[-1].is_unreadable)
        ender = enders.at(text, at) if may_end else None
        if ender and not (code.has_odd_backticks or _is_quoted(text, start, calls, setting, code)):
            return Run(start, calls, "excess")
        starts_line = bool(calls) or leads or (text[at - 1] == "\n" if at else setting.is_at_line_start)
        as_unopened = text[at] == "{" and starts_line and setting.is_answer
        reading = read_at(text, at, setting, as_whole_answer=may_be_whole_answer, as_unopened=as_unopened)
        may_be_whole_answer = reading.is_whole_answer
        may_become_ender = bool(calls) and not ender and enders.begin_with(text[at : at + 256])
        if (reading.is_unfinished or may_become_ender) and not is_final:
            return Run(start, [])
        if not calls and code.has_odd_backticks and all(call.is_unreadable for call in reading.calls):
            reading = Reading([], False, False, at + 1)  # prose that shows how a call looks
        for call in reading.calls:
            calls.append(call)
            if (len(calls) > MOST_CALLS or _ends_in_a_loop(calls)) and not (code.has_odd_backticks or code.is_in_fence):
                return Run(start, calls, "excess")
        if reading.calls:
            at = skip_space(text, calls[-1].end)
            continue
        is_in_answer = calls and setting.is_answer and not code.has_odd_backticks
        if is_in_answer and not _is_quoted(text, start, calls, setting, code):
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
    if not is_final or is_cut_thought or _is_quoted(text, start, calls, setting, code):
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
    later = setting._replace(is_at_answer_start=False, follows_calls=False, may_be_whole_answer=False, code=Code())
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


def _is_quoted(text: str, start: int, calls: list[WrittenCall], setting: Setting, code: Code) -> bool:
    if code.is_in_fence:
        return True
    starts = [start, *(call.end for call in calls)]
    doubtful = [text[begin : call.end] for begin, call in zip(starts, calls, strict=False) if call.is_doubtful]
    written = filter(None, map(_WITHOUT_FENCE.search, doubtful[:_MOST_LOOKUPS]))
    return bool(doubtful) and (code.has_odd_backticks or any(setting.is_in_a_result(one[0]) for one in written))


def ends_in_fenced_call(answer: str, tools: DeclaredTools) -> bool:
    """It is taken for a quotation, but the model may only have forgotten to close the fence."""
    if not (any(fence in answer for fence in FENCES) and Code().after(answer).is_in_fence):
        return False
    setting, enders = Setting(tools, Steps(), allows_doubtful=False), Markers(())
    with contextlib.suppress(OutOfSteps):
        return bool(find_run(answer.replace("`", "'").replace("~", "-"), setting, enders, is_final=True).calls)
    return False


def json_calls_in(answer: str, tools: DeclaredTools, *, anywhere: bool) -> Iterator[tuple[WrittenCall, str]]:
    """Each with its text, even if it lacks arguments. If not `anywhere`, they must end the answer, outside code."""
    if not (anywhere or answer.rstrip().endswith(("}", "]", ">"))):
        return
    steps = Steps()
    for found in deque(_JSON_CALL_START.finditer(answer), _MOST_LOOKUPS):
        cursor = Cursor(answer, found.start(), tools, steps)
        with contextlib.suppress(Mismatch, OutOfSteps):
            calls = json_calls(cursor, UNOPENED_JSON, "")
            written = answer[found.start() : cursor.at]
            cursor.follow(UNOPENED_JSON.tail)
            if anywhere or (cursor.at_end() and answer.count("`", 0, found.start()) % 2 == 0):
                yield from ((call, written) for call in calls)


def _ends_in_a_loop(calls: list[WrittenCall]) -> bool:
    last = calls[-LOOP_LENGTH:]
    return len(last) == LOOP_LENGTH and all(call[:2] == last[0][:2] for call in last)
