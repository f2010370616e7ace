"""Finds the run of tool calls that counts in a text: one that begins the answer, or one that ends the reply."""

import contextlib
import re
from collections.abc import Callable, Iterator
from itertools import takewhile
from typing import Literal, NamedTuple

from proxy.text.calls.cursor import Cursor, Mismatch, WrittenCall
from proxy.text.calls.forms import UNOPENED_JSON
from proxy.text.calls.json_syntax import json_calls
from proxy.text.calls.reading import BEGINNINGS, Setting, read_at
from proxy.text.calls.tools import DeclaredTools
from proxy.text.scanner import Markers, skip_space

MOST_CALLS = 1024  # in one reply
LOOP_LENGTH = 8  # identical calls in a row
RESULT_TAG = "<tool_response>"
STARTS = Markers((*BEGINNINGS.strings, "{"))
_MOST_READINGS = 32  # of one text by attempts that fail; past that it stays text, which keeps the work linear
_JSON_CALL_START = re.compile(r"""(?:\[\s*)?\{\s*["'](?:name|tool_name|type|function|arguments|parameters)["']""")


class Run(NamedTuple):
    """All before `start` stays text. With no calls, what follows it is undecided."""

    start: int
    calls: list[WrittenCall]
    followed_by: Literal["nothing", "prose", "excess"] = "nothing"  # excess is made up, or goes round in a loop


class Enders(NamedTuple):
    """What ends the reply if it comes straight after a call (rule C6)."""

    tags: Markers
    counts: Callable[[str], bool]


def find_run(text: str, setting: Setting, enders: Enders, *, is_final: bool) -> Run:
    """`is_final`: no more text will come."""
    start, wasted, code = 0, 0, _CodeWatch(text, setting.is_in_code)
    calls: list[WrittenCall] = []
    leads, may_be_whole_answer = setting.is_at_answer_start, setting.may_be_whole_answer
    at = skip_space(text) if leads else 0
    while at < len(text) and wasted <= _MOST_READINGS * len(text):
        if not (leads or calls):
            if (found := STARTS.pattern.search(text, at)) is None:
                return Run(max(at, STARTS.tail(text)), [])
            start = at = found.start()
        ender = (
            enders.tags.at(text, at) if setting.is_answer and calls and (leads or not calls[-1].is_unreadable) else None
        )
        if ender and enders.counts(ender) and not code.is_open_at(start):
            return Run(start, calls, "excess")
        starts_line = bool(calls) or leads or (text[at - 1] == "\n" if at else setting.is_at_line_start)
        as_unopened = text[at] == "{" and starts_line and setting.is_answer
        reading = read_at(text, at, setting, leads=leads, as_whole_answer=may_be_whole_answer, as_unopened=as_unopened)
        may_be_whole_answer = reading.is_whole_answer
        is_unfinished = reading.is_unfinished or (
            bool(calls) and not ender and enders.tags.begin_with(text[at : at + 256])
        )
        if is_unfinished and not is_final:
            return Run(start, [])
        for call in reading.calls:
            calls.append(call)
            if (len(calls) > MOST_CALLS or _ends_in_a_loop(calls)) and not code.is_open_at(start):
                return Run(start, calls, "excess")
        if reading.calls:
            at = skip_space(text, calls[-1].end)
        elif leads and (certain := list(takewhile(lambda call: not call.is_doubtful, calls))):
            is_made_up_result = text[at] == "{" and certain == calls
            return Run(start, certain, "excess" if is_made_up_result else "prose")
        elif is_unfinished:  # what looks like a later call is only quoted in this one
            return Run(len(text), [])
        else:
            start = at = at + 1
            calls, leads, wasted = [], False, wasted + reading.characters_read
    if at < len(text):
        return Run(len(text), [])
    is_quoted_as_code = any(call.is_doubtful for call in calls) and code.is_open_at(start)
    return Run(start, calls if is_final and not is_quoted_as_code else [])


def json_calls_in(answer: str, tools: DeclaredTools, *, anywhere: bool) -> Iterator[WrittenCall]:
    """With or without their required arguments. If not `anywhere`, they must end the answer, outside code."""
    if not (anywhere or answer.rstrip().endswith(("}", "]", ">"))):
        return
    for found in list(_JSON_CALL_START.finditer(answer))[-_MOST_READINGS:]:
        cursor = Cursor(answer, found.start(), tools)
        with contextlib.suppress(Mismatch):
            calls = json_calls(cursor, UNOPENED_JSON, "")
            cursor.follow(UNOPENED_JSON.tail)
            if anywhere or (cursor.at_end() and not _CodeWatch(answer, False).is_open_at(found.start())):
                yield from calls


def _ends_in_a_loop(calls: list[WrittenCall]) -> bool:
    last = calls[-LOOP_LENGTH:]
    return len(last) == LOOP_LENGTH and all(call[:2] == last[0][:2] for call in last)


class _CodeWatch:
    """Code follows an odd number of backticks. It is asked about ever later places, and counts each only once."""

    def __init__(self, text: str, starts_in_code: bool) -> None:
        self._text = text
        self._backticks, self._counted_to = int(starts_in_code), 0

    def is_open_at(self, place: int) -> bool:
        self._backticks += self._text.count("`", self._counted_to, place)
        self._counted_to = place
        return self._backticks % 2 == 1
