"""Why a client got no call, a faulty one, or no answer. They are for people; no decision reads them."""

import re
from collections.abc import Iterator

from proxy.jsonio import listed
from proxy.reply.completion import Completion
from proxy.reply.outcome import Outcome
from proxy.reply.transcripts import ERROR_CHARACTERS, BothEnds
from proxy.request.plan import Plan
from proxy.text.calls.cursor import OutOfSteps, Steps
from proxy.text.calls.reading import BEGINNINGS, Setting, read_at
from proxy.text.calls.tools import DeclaredTools

_TAGS = [re.escape(marker) for marker in BEGINNINGS.strings if marker.startswith(("<", "[T"))]
_JSON_CALL = r"""\{\s*["']name["'][^{}]{1,200}["'](?:arguments|parameters)["']"""
_PYTHON_CALL = r"\[\s*[\w.-]{1,200}\((?:\w+=|\))"
_SIGN_OF_A_CALL = re.compile("|".join([*_TAGS, _JSON_CALL, _PYTHON_CALL]))
_END_OF_A_CALL = re.compile(r"</[\w:]*(?:call|function|invoke)", re.IGNORECASE)
_MOST_PROBLEMS = 5
_CUT = "the reply was cut before the call was complete"


def about_the_reply(plan: Plan, outcome: Outcome, sent: BothEnds) -> Iterator[str]:
    used, finish = outcome.used_try.completion, outcome.finish
    faulty = [one for one in outcome.calls if one.problem][:_MOST_PROBLEMS]
    for one in faulty:
        fate = "was left as text" if one.call.is_unreadable else "was sent with a fault, for the client to refuse"
        problem = f"{_CUT}." if used.has_cut_call and one is outcome.calls[-1] else one.problem
        yield f"A call {fate}: {problem}"[:ERROR_CHARACTERS]
    answer, thought = _text_of(sent, "answer"), _text_of(outcome.used_try.text or BothEnds(), "reasoning")
    if finish == "stop" and plan.tools.callable and _SIGN_OF_A_CALL.search(thought):
        yield "What looks like a call stayed in the thought, where a model may only be rehearsing it."
    if finish == "stop" and not answer.strip():
        yield _why_no_answer(used, has_thought=bool(thought))
    if not any(one.call.is_unreadable for one in faulty) and (sign := _SIGN_OF_A_CALL.search(answer)):
        yield f"What looks like a call was left as text, since {_why_left_as_text(plan, answer, sign.start(), finish)}."


def _text_of(side: BothEnds, wanted: str) -> str:
    return "".join([text for kind, text in side.labelled() if kind == wanted])


def _why_no_answer(used: Completion, *, has_thought: bool) -> str:
    if used.stop_string:
        return f"The stop string {used.stop_string!r} came first, and removed the whole answer."
    if start := used.start_string:
        return f"The start string {start!r} came last, and removed the whole answer."
    return "The model gave no answer." + (" `promote_reasoning: true` sends its thought as one." if has_thought else "")


def _why_left_as_text(plan: Plan, answer: str, start: int, finish: str | None) -> str:
    text, declared = answer[start:], plan.tools.declared
    if not plan.tools.callable:
        return "the request declares no tools, or its `tool_choice` is `none`"
    if not plan.rules.recover_tool_calls:
        return "`recover_tool_calls` is off"
    if finish in ("length", "error") and not _END_OF_A_CALL.search(text):
        return _CUT
    without_schemas = DeclaredTools(lambda: dict.fromkeys(declared.schemas))
    try:
        calls = read_at(text, 0, Setting(without_schemas, Steps()), as_whole_answer=True, as_unopened=True).calls
    except OutOfSteps:
        return "reading it would take too long"
    calls = [call for call in calls if not call.is_unreadable]
    if not calls and not any(re.search(rf"(?<![\w-]){re.escape(name)}\b", text[:300]) for name in declared.schemas):
        return "it names no tool that the request declares"
    is_json_or_python = text.startswith(("{", "[")) and not text.startswith("[TOOL")
    if plan.text.json_answer and is_json_or_python:
        return "the request sets a `response_format`, so JSON is taken for the answer"
    for call in calls:
        required = listed(declared.schemas[declared.find(call.name) or ""], "required")
        missing = [key for key in required if str(key) not in call.keys]
        if missing and (call.is_doubtful or is_json_or_python):
            return f"it lacks a tag, and also the required argument `{missing[0]}`"
    if calls and plan.text.is_in_a_result(text[: calls[-1].end]):
        return "a tool's result holds it word for word, so it is taken for a quotation"
    if answer.count("`", 0, start) % 2:
        return "it stands in code, where it is taken for an example"
    if plan.text.stops and not _END_OF_A_CALL.search(text):
        return "it lacks its closing tag, and a stop string may have cut it"
    if is_json_or_python and text.startswith("["):
        return "it is a Python list, which counts only as the whole answer, and with plain values"
    return "it stands amid prose, where it is taken for an example, or its form is not one that is known"
