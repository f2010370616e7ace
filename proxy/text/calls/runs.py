"""Finds the run of tool calls that counts in a text: one that begins the answer, or one that ends the reply.

A model may mean a call that it writes, or only show it. Where the call stands tells the two apart.

- A *run* is one or more calls with only whitespace between them. It *leads* if it begins the answer.
- A call is *doubtful* if it lacks a tag, as `<tool_call>{"name": "get", "arguments": {}}`, or if its form has none, as
  bare JSON.
- *Excess* is what must not be sent after a run: a result that the model made up, or the rest of a loop.

The search repeats three steps until it has a result:

1. Find the next place where a call may begin.
2. Read what stands there (reading.py). Calls join the run.
3. Decide whether the run counts, once something else follows it or the text ends. If it does not, go on behind it.

    The answer                          What counts
    ----------------------------------  --------------------------------------------------------------
    CALL CALL                           Both
    CALL I will report back.            The call, since it leads, unless it is doubtful
    I will look. CALL                   The call, since it ends the reply, unless it is a quotation
    I will look. CALL (more may come)   Nothing yet. "I will look. " stays text, and the call is held
    Write `CALL`                        Nothing
    It has CALL in its third line.      Nothing. If a later call counts, left_as_text.py finds this one
    CALL Then the next. CALL So. CALL   All three, since calls begin and end the answer
    CALL <tool_response>made up         The call. The rest is excess, and there the reply ends
    CALL {"temperature": 3}             The same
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
STARTS = Markers((*BEGINNINGS.strings, "{"))  # all that a call after prose can begin with
_MOST_LOOKUPS = 32  # of calls in one run that are sought in the tools' results
_LONGEST_ENDER = 256

# A call without the code fence around it: the `{"name": …}` of ```json {"name": …} ```
_WITHOUT_FENCE = re.compile(r"[<{\[].*[>}\]]", re.DOTALL)
# A key with which a call in JSON can begin: `"name"`, `'arguments'`
_CALL_KEY = r"""["'](?:name|tool_name|type|function|arguments|parameters|args|id|tool_call_id)["']"""
# `{"name"` or `[{"name"`
JSON_CALL_START = re.compile(rf"(?:\[\s*)?\{{\s*{_CALL_KEY}")
# A form's first tag, as `<tool_call>`; the brace of `{"name"`; or a brace too near the text's end to tell, as `{"na`
_NEXT_START = re.compile(rf"{BEGINNINGS.pattern.pattern}|\{{(?=\s*+(?:{_CALL_KEY}|.{{0,14}}\Z))")
# The start of an object that is no call: `{"temperature": 3}`
_OTHER_JSON = re.compile(rf'\s*\{{\s*(?!{_CALL_KEY})"')


class Run(NamedTuple):
    """The result of a search. All before `start` stays text. With no calls, what follows `start` is undecided."""

    start: int
    calls: list[WrittenCall]
    followed_by: Literal["nothing", "prose", "excess"] = "nothing"


def find_run(text: str, setting: Setting, enders: Markers, *, is_final: bool) -> Run:
    """Returns the first run that counts in the text, or else the place up to which the text is sure to have none.

    `enders`, such as `<tool_response>`, end the reply if they come straight after a call. `is_final` says that no more
    text will come. Raises OutOfSteps if the search takes too long.
    """
    return _Search(text, setting, enders, is_final).result()


class _Search:
    """One pass over a text. It holds the place that has been reached, and the run that ends there."""

    __slots__ = (
        "at", "calls", "enders", "is_final", "leads", "markdown", "may_be_whole_answer", "setting", "start", "text",
    )  # fmt: skip

    def __init__(self, text: str, setting: Setting, enders: Markers, is_final: bool) -> None:
        self.text = text
        self.setting = setting
        self.enders = enders
        self.is_final = is_final
        self.calls: list[WrittenCall] = []  # of the run so far
        self.start = 0  # where that run begins
        self.markdown = setting.markdown  # the state at `start`
        self.leads = setting.is_at_answer_start
        self.may_be_whole_answer = setting.may_be_whole_answer
        self.at = skip_space(text) if self.leads else 0  # what is read next

    def result(self) -> Run:
        """Finds, reads and decides, until a run counts or the text is used up."""
        while self.at < len(self.text):
            self.setting.steps.spend(5)
            is_in_prose = not (self.leads or self.calls)
            if is_in_prose and not self._find_next_start():
                return Run(max(self.at, STARTS.tail(self.text)), [])

            ender = self._ender_after_calls() if self.calls else None
            if ender and self._is_meant():
                return Run(self.start, self.calls, "excess")
            reading = self._read(is_at_ender=ender is not None)
            if reading is None:
                return Run(self.start, [])

            run = self._add_calls(reading.calls) if reading.calls else self._decide_at_other_text(reading)
            if run:
                return run
        return self._decide_at_end()

    # Find

    def _find_next_start(self) -> bool:
        """Moves to the next place where a call may begin, and says whether there is one."""
        found = _NEXT_START.search(self.text, self.at)
        if found is None:
            return False
        self.setting.steps.spend(sum(self.text.count(fence, self.start, found.start()) for fence in FENCES))
        self.markdown = self.markdown.after(self.text[self.start : found.start()])
        self.start = self.at = found.start()
        return True

    # Read

    def _ender_after_calls(self) -> str | None:
        """Returns the ender that stands here, if the run before it is one that can end the reply."""
        may_end_reply = self.setting.is_answer and (self.leads or not self.calls[-1].is_unreadable)
        return self.enders.at(self.text, self.at) if may_end_reply else None

    def _read(self, *, is_at_ender: bool) -> Reading | None:
        """Returns what stands here, or None if the text that is still to come could change that."""
        text = self.text
        at = self.at
        setting = self.setting
        follows_line_break = text[at - 1] == "\n" if at else setting.is_at_line_start
        starts_line = bool(self.calls) or self.leads or follows_line_break
        as_unopened = text[at] == "{" and starts_line and setting.is_answer
        reading = read_at(text, at, setting, as_whole_answer=self.may_be_whole_answer, as_unopened=as_unopened)
        self.may_be_whole_answer = reading.is_whole_answer
        may_become_ender = self.calls and not is_at_ender and self.enders.begin_with(text[at : at + _LONGEST_ENDER])
        if (reading.is_unfinished or may_become_ender) and not self.is_final:
            return None
        if not self.calls and self.markdown.has_odd_backticks and all(call.is_unreadable for call in reading.calls):
            return Reading([], False, False, at + 1)  # prose that shows how a call looks: `<tool_call>{"name": …}`
        return reading

    def _add_calls(self, calls: list[WrittenCall]) -> Run | None:
        """Adds calls to the run, and moves past them. Returns the run if it has grown so long that it must end."""
        for call in calls:
            self.calls.append(call)
            has_too_many = len(self.calls) > MOST_CALLS or _ends_in_a_loop(self.calls)
            if has_too_many and self._is_meant():
                return Run(self.start, self.calls, "excess")
        self.at = skip_space(self.text, self.calls[-1].end)
        return None

    # Decide

    def _decide_at_other_text(self, reading: Reading) -> Run | None:
        """Decides where no call stands. Returns the search's result, or else drops the run and moves on."""
        if self.calls and self.setting.is_answer and self._is_meant():
            is_cut = self.setting.is_cut_short and not reading.is_unfinished
            if run := self._decide_before_prose(is_cut=is_cut):
                return run
        if reading.is_unfinished:  # what looks like a later call is only quoted in this one
            return Run(len(self.text), [])
        self.at = reading.text_until
        self.calls = []
        self.leads = False
        return None

    def _decide_before_prose(self, *, is_cut: bool) -> Run | None:
        """Decides on a run that prose follows, and returns None if it is only text.

        Such calls count if they begin the answer, or if calls begin and end it.
        """
        certain = list(takewhile(lambda call: not call.is_doubtful, self.calls))
        begins_answer = self.leads and bool(certain)
        is_settled = begins_answer and not any(call.loose_end for call in certain)  # no later text can undo them
        if is_settled and certain == self.calls and _OTHER_JSON.match(self.text, certain[-1].end):
            return Run(self.start, certain, "excess")  # a result that the model has made up
        may_count = self.leads or self.setting.follows_calls
        if not (may_count or self.calls[0].loose_end):
            return None
        if not self.is_final:
            return Run(self.start, certain if is_settled else [], "prose")
        if unreadable := self._unreadable_if_tag_is_left_over(is_cut=is_cut):
            return unreadable
        if begins_answer:
            return Run(self.start, certain, "prose")
        if not (may_count and self._later_run_counts()):
            return None
        # One that is doubtful must not run, but neither may it vanish while a later one does.
        return Run(self.start, [call._replace(is_unreadable=call.is_doubtful) for call in self.calls], "prose")

    def _decide_at_end(self) -> Run:
        """Decides on the run that reaches to the end of the text. It counts if the reply ends there too."""
        if not (self.calls or self.leads):
            return Run(len(self.text), [])
        is_cut_thought = not self.setting.is_answer and (self.setting.is_cut_short or bool(self.setting.stops))
        if not self.is_final or is_cut_thought or self._is_quoted():
            return Run(self.start, [])
        return self._unreadable_if_tag_is_left_over(is_cut=False) or Run(self.start, self.calls)

    def _later_run_counts(self) -> bool:
        """Whether the text after this run has calls that count by themselves."""
        later = self.setting._replace(
            is_at_answer_start=False, follows_calls=False, may_be_whole_answer=False, markdown=Markdown()
        )
        return bool(find_run(self.text[self.calls[-1].end :], later, self.enders, is_final=True).calls)

    def _unreadable_if_tag_is_left_over(self, *, is_cut: bool) -> Run | None:
        """Returns all from the run's start as one unreadable call, if a closing tag is left over after the run.

        Such a tag shows that part of a value has passed for the call's end. With `is_cut`, the tag may have been lost.

            <function=get><parameter=city>a</parameter></function></tool_call>    read as the whole call
            and so on</parameter></function></tool_call>                          but it went on
        """
        readable = list(takewhile(lambda call: not call.is_unreadable, self.calls))
        if not readable or not readable[-1].loose_end:
            return None
        if not (is_cut or self._has_stray(readable[-1].loose_end, readable[-1].end)):
            return None
        return Run(self.start, [unreadable_call(readable[0].name, self.text, self.start, len(self.text))])

    def _has_stray(self, closing_tag: str, at: int) -> bool:
        """Whether this tag comes after `at`, other than as part of a later call that can be read."""
        while (place := self.text.find(closing_tag, at)) >= 0:
            begun = BEGINNINGS.pattern.search(self.text, at, place + 1)
            calls = read_at(self.text, begun.start(), self.setting).calls if begun else []
            if not calls or calls[-1].is_unreadable:
                return True
            at = calls[-1].end
        return False

    def _is_meant(self) -> bool:
        """Whether the run is neither a quotation, nor after a backtick that the text to come may close."""
        return not (self.markdown.has_odd_backticks or self._is_quoted())

    def _is_quoted(self) -> bool:
        """Whether the run is a quotation: by its place in the Markdown, or since a tool's result holds it.

        Calls that lead and have all their tags are never one: a result may well hold a call that the model must make.
        """
        if self.markdown.is_in_fence or (self.markdown.is_set_off and not self.leads):
            return True
        start = self.start
        for call in self.calls[:_MOST_LOOKUPS]:
            self.setting.steps.spend(2)
            if call.is_doubtful and self.markdown.has_odd_backticks:
                return True
            if call.is_doubtful or not self.leads:
                written = _WITHOUT_FENCE.search(self.text, start, call.end)
                if written and self.setting.results.hold(written[0], self.setting.steps):
                    return True
            start = call.end
        return False


def _ends_in_a_loop(calls: list[WrittenCall]) -> bool:
    """Whether the last `LOOP_LENGTH` calls have the same name and the same arguments."""
    latest = calls[-LOOP_LENGTH:]
    if len(latest) < LOOP_LENGTH:
        return False
    return all(call.name == latest[0].name and call.arguments == latest[0].arguments for call in latest)
