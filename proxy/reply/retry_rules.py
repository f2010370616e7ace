"""When a model is asked again. Each rule looks at a finished response; the first in `_RULES` that objects counts.

Text that the client has had cannot be taken back. So once there is an answer, the rules run only where a call may
still be asked for.
"""

from typing import Any, NamedTuple

from msgspec.structs import replace

from proxy.jsonio import is_strict_object
from proxy.reply.completion import Completion
from proxy.request.build import UpstreamRequest
from proxy.request.plan import OUTPUT_LIMITS, Plan
from proxy.request.repeats import call_key, calls_in_circles, latest_calls
from proxy.request.retry import Reason, Retry
from proxy.text.calls.runs import ends_in_fenced_call, json_calls_in
from proxy.text.runaway import without_loop
from proxy.wire.dialects import tool_call

_UNPARSED = "The server could not read your reply, probably because a tool call in it is not well formed."
_MOST_PROBLEMS = 5
_MOST_SEARCHED = 2**20  # characters of an answer, for a call that was left as text
_HEALTH_CHECK_TOKENS = 8  # whoever sets a limit up to this wants no answer


class Case(NamedTuple):
    """What a rule looks at."""

    plan: Plan
    request: UpstreamRequest
    completion: Completion

    @property
    def retries_left(self) -> int:
        return self.plan.rules.ask_again - sum(not retry.follows_cut for retry in self.request.retries)

    def forced_on_the_last_try(self, tool: str | None) -> list[str]:
        """Only the call's own tool: a model that wanted to delete a file must not be forced to overwrite it."""
        return [tool] if tool and self.retries_left == 1 else []

    def retry(self, reason: Reason, note: str, **more: Any) -> Retry:
        completion = self.completion
        calls = [one.call for one in completion.calls]
        are_well_formed = all(call.id and call.name and is_strict_object(call.arguments) for call in calls)
        entries = [tool_call(call.id, call.name, call.arguments) for call in calls] if are_well_formed else []
        thought = without_loop(completion.thought) if completion.end == "loop" else completion.thought
        return Retry(reason, note, completion.as_text(), thought, calls=entries, **more)


def _invalid_call(case: Case) -> Retry | None:
    plan, request, completion = case
    invalid = [one for one in completion.calls if one.problem]
    would_be_cut_again = completion.is_cut and not request.first_held_retry
    if not (plan.tools.may_retry and (invalid or completion.end == "unparsed")) or would_be_cut_again:
        return None
    problem = " ".join(list(dict.fromkeys(one.problem or "" for one in invalid))[:_MOST_PROBLEMS]) or _UNPARSED
    note = f"{problem} Nothing of that was run. Write the corrected call now."
    if len(invalid) < len(completion.calls) and not request.first_held_retry:
        note += " Your other calls are fine, so do not repeat them."
    tool = invalid[0].tool if invalid else None
    is_demanded = request.first_held_retry and request.first_held_retry.reason == "call_demanded"
    forced = plan.demanded_tools() if is_demanded else case.forced_on_the_last_try(tool)
    return case.retry("invalid_call", note, problem=problem, tool=tool, force_tools=forced)


def _repeated_call(case: Case) -> Retry | None:
    """Not if it comes with a new call, since the model then still gets ahead.

    A model that has its tools as text easily misses that a call was run, and would file the same ticket twice.
    """
    plan, request, completion = case
    if request.first_held_retry or not (plan.tools.may_retry and completion.calls) or plan.demanded_tools():
        return None
    circling = calls_in_circles(plan.body, once_is_enough=request.tools_are_text)
    if not (circling and all(one.key in circling for one in completion.calls)):
        return None
    note = "You have made this call already, and its result is above. If my request needs another step, take it now."
    note += " If not, answer me in plain words."
    return case.retry("repeated_call", note, is_asked_once=True, accepts_prose=True, switches_thinking_off=True)


def _demanded_call(case: Case) -> Retry | None:
    plan, _, completion = case
    has_call = any(not one.call.is_unreadable for one in completion.calls)
    if has_call or completion.is_runaway or not (plan.tools.may_retry and (demanded := plan.demanded_tools())):
        return None
    names = f"`{demanded[0]}`" if len(demanded) == 1 else "one of your tools"
    note = f"A tool call is required now. Call {names}."
    is_only_thought = completion.has_thought and not completion.has_answer
    return case.retry("call_demanded", note, force_tools=demanded, switches_thinking_off=is_only_thought)


def _empty_answer(case: Case) -> Retry | None:
    plan, request, completion = case
    if not (plan.thinking.may_retry and completion.is_empty) or completion.end in ("filtered", "unparsed"):
        return None
    has_prefill = plan.body.last_role == "assistant"
    is_health_check = any(type(n) is int and 0 <= n <= _HEALTH_CHECK_TOKENS for n in map(plan.body.get, OUTPUT_LIMITS))
    may_be_meant = not completion.has_thought and (plan.text.stops or has_prefill or request.first_held_retry)
    if is_health_check or may_be_meant:
        return None
    wanted = "Call a tool now, or give your answer." if plan.tools.callable else "Give your answer now."
    return case.retry(
        "no_answer",
        f"You have not answered yet. {wanted}",
        force_tools=request.retries[-1].force_tools if request.retries else (),
        switches_thinking_off=True,
        continues_thought=completion.thought_was_split and bool(completion.thought) and not has_prefill,
        is_asked_once=True,
        accepts_prose=True,
        follows_cut=completion.is_runaway,
        streams=request.streams,
    )


def _still_no_call(case: Case) -> Retry | None:
    _, request, completion = case
    if completion.calls or not (held := request.first_held_retry) or held.accepts_prose:
        return None
    latest = next(retry for retry in reversed(request.retries) if retry.reason != "no_answer")
    forced = case.forced_on_the_last_try(latest.tool)
    return replace(latest, wrote=completion.as_text(), thought=completion.thought, calls=(), force_tools=forced)


def _call_as_text(case: Case) -> Retry | None:
    """A model may quote the call that it has just made, or one in a tool's result. If asked, it would make it."""
    plan, request, completion = case
    may_hold_a_call = plan.text.tools and not plan.text.json_answer and len(completion.answer) <= _MOST_SEARCHED
    if not (may_hold_a_call and _is_plain_answer(case)):
        return None
    found = json_calls_in(completion.answer, plan.tools.declared, anywhere=request.tools_are_text)
    own = {call_key(call.name, call.arguments) for call, text in found if not plan.text.is_in_a_result(text)}
    if not ((own and own - latest_calls(plan.body)) or ends_in_fenced_call(completion.answer, plan.tools.declared)):
        return None
    note = "That call was only text, so it was not run. Unless it was just an example, make it now."
    return case.retry("call_as_text", note, is_asked_once=True)


def _colon(case: Case) -> Retry | None:
    ends_in_colon = case.completion.answer.rstrip().endswith((":", "\N{FULLWIDTH COLON}"))
    if not (case.plan.rules.ask_after_colon and ends_in_colon and _is_plain_answer(case)):
        return None
    note = "You stopped after a colon. Unless you are waiting for me, make your call now."
    return case.retry("colon", note, is_asked_once=True)


def _is_plain_answer(case: Case) -> bool:
    plan, request, completion = case
    return plan.tools.may_retry and not (completion.calls or completion.is_cut or request.first_held_retry)


_RULES = (_invalid_call, _repeated_call, _demanded_call, _empty_answer, _still_no_call, _call_as_text, _colon)


def find_fault(case: Case) -> Retry | None:
    """The first thing that is wrong with the reply, as the retry that would mend it. A call cannot be taken back."""
    if case.completion.has_sent_calls or (case.completion.has_answer and not case.plan.tools.may_retry):
        return None
    for rule in _RULES:
        if retry := rule(case):
            return retry
    return None


def is_retry_allowed(case: Case, retry: Retry) -> bool:
    earlier, held = [one.reason for one in case.request.retries], case.request.first_held_retry
    if retry.is_asked_once and retry.reason in earlier:
        return False
    if case.completion.is_runaway:  # the retry after a cut thought is not limited by `ask_again`
        return retry.reason == "no_answer"
    if held and held.is_asked_once and retry.reason != "no_answer":
        return False  # the model may have meant what it wrote at first
    if held and case.completion.is_cut and retry.reason not in ("call_demanded", "no_answer"):
        return False
    return case.retries_left > 0
