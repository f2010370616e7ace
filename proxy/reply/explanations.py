"""Puts into words why a client got no call, a faulty one, or no answer. No decision reads them."""

from collections.abc import Iterator

from proxy.jsonio import listed
from proxy.reply.completion import Completion
from proxy.reply.outcome import Outcome
from proxy.reply.transcripts import ERROR_CHARACTERS, BothEnds
from proxy.request.plan import Plan
from proxy.text.calls.left_as_text import Flaw, LeftCall, Quotation, find_left_calls

_MOST_EXPLAINED = 5
_CUT = "the reply was cut before the call was complete"
_STOPPED = "it lacks a closing tag, and a stop string may have cut it"
_QUOTATIONS: dict[Quotation, str] = {
    "code_fence": "it stands in code, in a fence, where it is taken for an example",
    "inline_code": "it stands in code, between backticks, where it is taken for an example",
    "set_off": "it stands in a block quote or in indented code, where it is taken for a quotation",
    "result": "a tool's result holds it word for word, so it is taken for a quotation",
}
_FLAWS: dict[Flaw, str] = {
    "unknown_tool": "it names no tool that the request declares",
    "unreadable": "it cannot be read: it is not complete, or not well formed, as with a quote that is not escaped",
    "unknown_form": "its form is not one that is known",
    "too_long": "reading it would take too long",
}


def about_the_reply(plan: Plan, outcome: Outcome, sent: BothEnds) -> Iterator[str]:
    """Yields a sentence for each thing that became of the reply's calls or answer. `sent` is what the client got."""
    used = outcome.used_try.completion
    faulty = outcome.calls[-1] if outcome.calls and outcome.calls[-1].problem else None
    is_sent_as_text = faulty is not None and faulty.call.is_unreadable and not faulty.is_in_the_answer
    if faulty and not faulty.is_in_the_answer:
        if faulty.is_from_a_retry:
            fate = "from a retry was not sent"
        elif is_sent_as_text:
            fate = "was left as text"
        else:
            fate = "was sent with a fault, for the client to refuse"
        is_cut = used.has_cut_call and not outcome.withheld_calls
        problem = f"{_CUT}." if is_cut else faulty.problem
        yield f"A call {fate}: {problem}"[:ERROR_CHARACTERS]
    if outcome.withheld_calls:
        yield f"Later calls were held back, since they may depend on the faulty one: {outcome.withheld_calls}."
    if outcome.shown.has_forbidden_call:
        yield "The server sent a call though `tool_choice` is `none`, so it was withheld."
    thought = _text_of(outcome.used_try.text or BothEnds(), "reasoning")
    if outcome.finish == "stop" and plan.tools.callable and _left_calls(plan, thought):
        yield "What looks like a call stayed in the thought, where a model may only be rehearsing it."
    answer = _text_of(sent, "answer")
    if outcome.finish == "stop" and not answer.strip():
        yield _why_no_answer(used, has_thought=bool(thought))
    if not is_sent_as_text:
        left_calls = _left_calls(plan, answer)
        if faulty:  # what follows it has been explained
            left_calls = left_calls[: max(1, len(left_calls) - outcome.withheld_calls)]
        causes = dict.fromkeys(_why_left_as_text(plan, left, answer, outcome) for left in left_calls[:_MOST_EXPLAINED])
        yield from (f"What looks like a call was left as text, since {cause}." for cause in causes)


def _text_of(side: BothEnds, wanted: str) -> str:
    return "".join([text for kind, text in side.labelled() if kind == wanted])


def _left_calls(plan: Plan, text: str) -> list[LeftCall]:
    return find_left_calls(text, plan.tools.declared, plan.text.results)


def _why_no_answer(used: Completion, *, has_thought: bool) -> str:
    """Returns a sentence on why a reply that ended normally has no answer."""
    if used.stop_string:
        return f"The stop string {used.stop_string!r} came first, and removed the whole answer."
    if used.start_string:
        return f"The start string {used.start_string!r} came last, and removed the whole answer."
    return "The model gave no answer." + (" `promote_reasoning: true` sends its thought as one." if has_thought else "")


def _why_left_as_text(plan: Plan, left: LeftCall, answer: str, outcome: Outcome) -> str:
    """Returns the first cause that fits for a call's staying text, as a clause to follow "since"."""
    if not plan.tools.callable:
        return "the request declares no tools, or its `tool_choice` is `none`"
    if plan.text.tools is None:
        return "`recover_tool_calls` is off"
    if left.quotation:
        return _QUOTATIONS[left.quotation]
    is_cut = outcome.text_end in ("cut_short", "broken_off")
    if left.flaw:
        is_unfinished = left.flaw == "unreadable" and left.end == len(answer)
        if is_unfinished and (is_cut or plan.text.stops):
            return _CUT if is_cut else _STOPPED
        return _FLAWS[left.flaw]
    if plan.text.json_answer and not left.is_tagged:
        return "the request sets a `response_format`, so JSON is taken for the answer"
    required = listed(plan.tools.declared.schemas[left.tool or ""], "required")
    missing = [key for key in required if left.call and str(key) not in left.call.keys]
    if missing and not left.is_tagged:
        return f"it lacks a tag, and also the required argument `{missing[0]}`"
    if not left.ends_answer or len(outcome.calls) > 1:
        return "it stands amid prose, where it may be an example"
    if not left.is_tagged and answer[: left.start].strip():
        return "it has no tags, and JSON or a Python list counts only as the whole answer"
    if is_cut:
        return "it lacks a closing tag, and the reply was cut, so it may not be complete"
    if plan.text.stops:
        return _STOPPED
    return "it stands amid prose, where it may be an example"
