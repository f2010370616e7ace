"""Why a model was asked again, and why a client got no call, a faulty one, or no answer. No decision reads these."""

import re
from collections.abc import Iterator, Sequence

from proxy.observe.transcripts import ERROR_CHARACTERS, BothEnds, Transcripts
from proxy.reply.call_check import CheckedCall
from proxy.request.further_try import Fault, Reason
from proxy.request.plan import Plan
from proxy.text.calls.reading import BEGINNINGS

_FAULTS: dict[Reason, str] = {
    "invalid_call": "a call was not valid",
    "no_answer": "it gave neither an answer nor a call",
    "call_demanded": "the client demanded a call, and it made none",
    "call_as_text": "it wrote a call where that could also be an example",
    "colon": "it stopped after a colon",
}
_TAGS = [re.escape(marker) for marker in BEGINNINGS.strings if marker.startswith(("<", "[T"))]
_SIGN_OF_A_CALL = re.compile("|".join([*_TAGS, r"""\{\s*["']name["'][^{}]{1,200}["'](?:arguments|parameters)["']"""]))
_END_OF_A_CALL = re.compile(r"</[\w:]*(?:call|function|invoke)", re.IGNORECASE)
_MOST_PROBLEMS = 5


def why_asked_again(fault: Fault) -> str:
    problem = f" {fault.problem}" if fault.reason == "invalid_call" else ""
    return f"The model was asked again, since {_FAULTS[fault.reason]}.{problem}"[:ERROR_CHARACTERS]


def about_the_reply(plan: Plan, texts: Transcripts, calls: Sequence[CheckedCall], finish: str | None) -> Iterator[str]:
    """`calls` are those that were held and checked, of the reply that the client got."""
    faulty = [one for one in calls if one.problem][:_MOST_PROBLEMS]
    for one in faulty:
        fate = "was left as text" if one.call.is_unreadable else "was sent with a fault, for the client to refuse"
        yield f"A call {fate}: {one.problem}"[:ERROR_CHARACTERS]
    answer, thought = _text_of(texts.sent, "answer"), _text_of(texts.received, "reasoning")
    if finish == "stop" and plan.may_call and _SIGN_OF_A_CALL.search(thought):
        yield "What looks like a call stayed in the thought, where a model may only be rehearsing it."
    if finish == "stop" and not answer.strip():
        yield "The model gave no answer." + " `promote_reasoning: true` sends its thought as one." * bool(thought)
    if not any(one.call.is_unreadable for one in faulty) and (sign := _SIGN_OF_A_CALL.search(answer)):
        cause = _why_left_as_text(plan, answer[: sign.start()], answer[sign.start() :], finish)
        yield f"What looks like a call was left as text, since {cause}."


def _text_of(side: BothEnds, wanted: str) -> str:
    return "".join([text for kind, text in side.labelled() if kind == wanted])


def _why_left_as_text(plan: Plan, before: str, text: str, finish: str | None) -> str:
    if not plan.may_call:
        return "the request declares no tools, or its `tool_choice` is `none`"
    if not plan.rules.recover_tool_calls:
        return "`recover_tool_calls` is off"
    if finish in ("length", "error") and not _END_OF_A_CALL.search(text):
        return "the reply was cut before the call was complete"
    if not any(name in text for name in plan.tools.schemas):
        return "it names no tool that the request declares"
    if before.count("`") % 2:
        return "it stands in code, where it is taken for an example"
    if plan.text.stops and not _END_OF_A_CALL.search(text):
        return "it lacks its closing tag, and a stop string may have cut it"
    return "it stands amid prose, where it is taken for an example, or its form is not one that is known"
