"""When a model is asked again. A new reason is one more function in `_RULES`, and a `Reason` with its words."""

from collections.abc import Callable
from itertools import takewhile
from typing import Any, NamedTuple

from msgspec.structs import replace

from proxy.jsonio import is_strict_object
from proxy.reply.completion import Completion
from proxy.request.build import UpstreamRequest
from proxy.request.plan import OUTPUT_LIMITS, Plan
from proxy.request.probe import last_role
from proxy.request.repeats import call_key, calls_in_circles, latest_calls
from proxy.request.retry import Reason, Retry
from proxy.text.calls.runs import ends_in_fenced_call, json_calls_in
from proxy.text.runaway import without_loop

_UNPARSED = "The server could not read your reply, probably because a tool call in it is not well formed."
_MOST_PROBLEMS = 5
_MOST_SEARCHED = 2**20  # characters of an answer, for a call that was left as text
_HEALTH_CHECK_TOKENS = 8  # whoever sets a limit up to this wants no answer
_ASKED_ONCE: tuple[Reason, ...] = ("no_answer", "repeated_call", "call_as_text", "colon")


class Case(NamedTuple):
    """What a rule looks at."""

    plan: Plan
    request: UpstreamRequest
    reply: Completion

    @property
    def purpose(self) -> Retry | None:
        """The retry since which replies are held, if they are."""
        held = list(takewhile(lambda retry: not retry.streams, reversed(self.request.retries)))
        return held[-1] if held else None

    @property
    def retries_left(self) -> int:
        return self.plan.rules.ask_again - sum(not retry.follows_cut for retry in self.request.retries)

    def retry(self, reason: Reason, note: str, **more: Any) -> Retry:
        reply = self.reply
        calls = [
            {
                "id": one.call.id,
                "type": "function",
                "function": {"name": one.call.name, "arguments": one.call.arguments},
            }
            for one in reply.calls
            if one.call.id and one.call.name and is_strict_object(one.call.arguments)
        ]
        thought = without_loop(reply.thought) if reply.end == "loop" else reply.thought
        return Retry(
            reason, note, reply.as_text(), thought, calls=calls if len(calls) == len(reply.calls) else [], **more
        )


def _invalid_call(case: Case) -> Retry | None:
    plan, _, reply = case
    invalid = [one for one in reply.calls if one.problem]
    if not (plan.tools.may_retry and (invalid or reply.end == "unparsed")) or (reply.is_cut and not case.purpose):
        return None
    problem = " ".join(list(dict.fromkeys(one.problem or "" for one in invalid))[:_MOST_PROBLEMS]) or _UNPARSED
    note = f"{problem} Nothing of that was run. Write the corrected call now."
    if len(invalid) < len(reply.calls) and not case.purpose:
        note += " Your other calls are fine, so do not repeat them."
    # Only the last try is forced, and only to the call's own tool: one that would delete a file must not overwrite it.
    is_last_try = case.retries_left == 1
    tool = invalid[0].tool if invalid else None
    forced = [tool] if tool and is_last_try else []
    is_demanded = case.purpose and case.purpose.reason == "call_demanded"
    return case.retry(
        "invalid_call", note, problem=problem, tool=tool, force_tools=plan.demanded_tools() if is_demanded else forced
    )


def _repeated_call(case: Case) -> Retry | None:
    """Not if it comes with a new call, since the model then still gets ahead.

    A model that has its tools as text easily misses that a call was run, and would file the same ticket twice.
    """
    plan, request, reply = case
    if case.purpose or not (plan.tools.may_retry and reply.calls) or plan.demanded_tools():
        return None
    circling = calls_in_circles(plan.body, once_is_enough=request.tools_are_text)
    if not (circling and all(one.key in circling for one in reply.calls)):
        return None
    note = "You have made this call already, and its result is above. If my request needs another step, take it now."
    return case.retry("repeated_call", f"{note} If not, answer me in plain words.", switches_thinking_off=True)


def _demanded_call(case: Case) -> Retry | None:
    plan, _, reply = case
    has_call = any(not one.call.is_unreadable for one in reply.calls)
    if has_call or reply.is_runaway or not (plan.tools.may_retry and (demanded := plan.demanded_tools())):
        return None
    names = f"`{demanded[0]}`" if len(demanded) == 1 else "one of your tools"
    note, is_only_thought = f"A tool call is required now. Call {names}.", reply.has_thought and not reply.has_answer
    return case.retry("call_demanded", note, force_tools=demanded, switches_thinking_off=is_only_thought)


def _empty_answer(case: Case) -> Retry | None:
    plan, request, reply = case
    if not (plan.thinking.may_retry and reply.is_empty) or reply.end in ("filtered", "unparsed"):
        return None
    has_prefill = last_role(plan.body) == "assistant"
    is_health_check = any(type(n) is int and 0 <= n <= _HEALTH_CHECK_TOKENS for n in map(plan.body.get, OUTPUT_LIMITS))
    may_be_meant = not reply.has_thought and (plan.text.stops or has_prefill or case.purpose)
    if is_health_check or may_be_meant:
        return None
    wanted = "Call a tool now, or give your answer." if plan.tools.callable else "Give your answer now."
    return case.retry(
        "no_answer",
        f"You have not answered yet. {wanted}",
        force_tools=request.retries[-1].force_tools if request.retries else (),
        switches_thinking_off=True,
        continues_thought=reply.thought_was_split and bool(reply.thought) and not has_prefill,
        follows_cut=reply.is_runaway,
        streams=request.streams,
    )


def _still_no_call(case: Case) -> Retry | None:
    _, request, reply = case
    if reply.calls or not (purpose := case.purpose) or purpose.reason == "repeated_call":
        return None
    latest = next(retry for retry in reversed(request.retries) if retry.reason != "no_answer")
    is_last_try = case.retries_left == 1
    forced = [latest.tool] if latest.tool and is_last_try else []
    return replace(latest, wrote=reply.as_text(), thought=reply.thought, calls=(), force_tools=forced)


def _call_as_text(case: Case) -> Retry | None:
    """A model may quote the call that it has just made, or one in a tool's result. If asked, it would make it."""
    plan, request, reply = case
    if not (_is_plain_answer(case) and plan.text.tools) or plan.text.json_answer or len(reply.answer) > _MOST_SEARCHED:
        return None
    found = json_calls_in(reply.answer, plan.tools.declared, anywhere=request.tools_are_text)
    own = {call_key(call.name, call.arguments) for call, text in found if not plan.text.is_in_a_result(text)}
    if not ((own and own - latest_calls(plan.body)) or ends_in_fenced_call(reply.answer, plan.tools.declared)):
        return None
    note = "That call was only text, so it was not run. Unless it was just an example, make it now."
    return case.retry("call_as_text", note)


def _colon(case: Case) -> Retry | None:
    if not (
        case.plan.rules.ask_after_colon
        and _is_plain_answer(case)
        and case.reply.answer.rstrip().endswith((":", "\uff1a"))
    ):
        return None
    return case.retry("colon", "You stopped after a colon. Unless you are waiting for me, make your call now.")


def _is_plain_answer(case: Case) -> bool:
    return case.plan.tools.may_retry and not (case.reply.calls or case.reply.is_cut or case.purpose)


_RULES: tuple[Callable[[Case], Retry | None], ...] = (
    _invalid_call,
    _repeated_call,
    _demanded_call,
    _empty_answer,
    _still_no_call,
    _call_as_text,
    _colon,
)


def find_fault(case: Case) -> Retry | None:
    """The first thing that is wrong with the reply, as the retry that would mend it. A call cannot be taken back."""
    if case.reply.has_sent_calls or (case.reply.has_answer and not case.plan.tools.may_retry):
        return None
    return next(filter(None, (rule(case) for rule in _RULES)), None)


def may_retry(case: Case, retry: Retry) -> bool:
    earlier = [one.reason for one in case.request.retries]
    if retry.reason in _ASKED_ONCE and retry.reason in earlier:
        return False
    if case.reply.is_runaway:  # a budget and `cut_loops` have their own keys
        return retry.reason == "no_answer"
    if case.purpose and case.purpose.reason in _ASKED_ONCE and retry.reason != "no_answer":
        return False  # the model may have meant what it wrote at first
    if case.purpose and case.reply.is_cut and retry.reason not in ("call_demanded", "no_answer"):
        return False
    return case.retries_left > 0
