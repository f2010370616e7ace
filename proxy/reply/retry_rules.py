"""What can be wrong with a reply, and whether the model is asked again about it.

Each rule looks at a try that has ended, and the first in `_RULES` that objects names its fault, as the `Retry` that
would mend it. `is_retry_allowed` then says whether that is sent. `tries.py` calls both.

    The model                                      Reason          It is asked for
    ---------------------------------------------  --------------  ---------------------
    Made an invalid or unreadable call             invalid_call    a call
    Left a call as text                            call_as_text    a call, once
    Made only calls whose results it has had       repeated_call   a call or words, once
    Made no call, though `tool_choice` demands it  call_demanded   a call
    Made a call, though `tool_choice` is `none`    no_answer       words, once
    Wrote nothing, or only a thought               no_answer       a call or words, once
    Stopped after a colon                          colon           a call, once
"""

from typing import Any, NamedTuple

from proxy.jsonio import is_strict_object
from proxy.reply.call_check import CheckedCall
from proxy.reply.completion import Completion
from proxy.request.build import UpstreamRequest
from proxy.request.plan import OUTPUT_LIMITS, Plan
from proxy.request.repeats import calls_in_circles
from proxy.request.retry import Reason, Retry
from proxy.text.runaway import without_loop
from proxy.wire.dialects import tool_call

_UNPARSED = "The server could not read your reply, probably because a tool call in it is not well formed."
_MOST_PROBLEMS = 5
_HEALTH_CHECK_TOKENS = 8  # whoever sets a limit up to this wants no answer


class Case(NamedTuple):
    """What a rule looks at: one try that has ended, and the reply's calls after it."""

    plan: Plan
    request: UpstreamRequest
    completion: Completion
    calls: list[CheckedCall]  # those of all tries so far, with the corrections in their places
    has_corrected: bool  # this try has put a valid call in the place of a faulty one

    @property
    def retries_left(self) -> int:
        """How many more retries `ask_again` allows. One after a thought that the proxy cut does not count."""
        return self.plan.rules.ask_again - sum(not retry.follows_cut for retry in self.request.retries)

    @property
    def has_declined(self) -> bool:
        """Whether the model was asked for a call, and answered in words."""
        held = self.request.first_held_retry
        return held is not None and not held.accepts_prose and self.completion.is_prose

    def retry(self, reason: Reason, note: str, **more: Any) -> Retry:
        """Makes a retry that shows the model what it wrote in this try, and then the note."""
        completion = self.completion
        calls = [checked.call for checked in completion.calls]
        are_well_formed = all(call.id and call.name and is_strict_object(call.arguments) for call in calls)
        entries = [tool_call(call.id, call.name, call.arguments) for call in calls] if are_well_formed else []
        thought = without_loop(completion.thought) if completion.ending == "loop" else completion.thought
        return Retry(reason, note, completion.as_text(), thought, calls=entries, **more)


def _faulty_call(case: Case) -> Retry | None:
    """Objects if a call is invalid, cannot be read, or was left as text, or if the server could not parse one."""
    request = case.request
    completion = case.completion
    faulty = [checked for checked in case.calls if checked.problem]
    is_unparsed = completion.ending == "unparsed"
    would_be_cut_again = completion.is_cut and not request.first_held_retry
    has_fault = is_unparsed or (faulty and completion.calls)
    if not has_fault or would_be_cut_again or case.has_declined:
        return None
    problem = _problems(completion.calls, faulty) or _UNPARSED
    others = " Your other calls are fine, so do not repeat them." if len(faulty) < len(case.calls) else ""
    if not is_unparsed and all(checked.is_in_the_answer for checked in faulty):
        note = f"That call was only text, so it was not run. Unless it was just an example, make it now.{others}"
        if others:
            note = f"{problem} Nothing was run. Unless it was just an example, make that call now, alone.{others}"
        return case.retry("call_as_text", note, problem=problem, is_asked_once=True)
    note = f"{problem} Nothing of that was run. Write the corrected call now.{others}"
    return case.retry("invalid_call", note, problem=problem, force_tools=_tools_to_force(case, faulty))


def _problems(own_calls: list[CheckedCall], faulty: list[CheckedCall]) -> str:
    """Says what is wrong with the calls that the model has just written, and with earlier ones that it has left out."""
    problems = [checked.problem for checked in own_calls if checked.problem]
    if len(problems) < len(faulty):
        problems += [checked.problem for checked in faulty if checked.problem]
    return " ".join(list(dict.fromkeys(problems))[:_MOST_PROBLEMS])


def _tools_to_force(case: Case, faulty: list[CheckedCall]) -> list[str]:
    """Returns the tools to which the retry is held: those demanded, or on the last try the faulty call's own.

    A model that wanted to delete a file must not be forced to overwrite it. Nor is it forced to make a call that it
    has dropped, or that may only have been an example.
    """
    held = case.request.first_held_retry
    if held and held.reason == "call_demanded":
        return case.plan.demanded_tools()
    tool = faulty[0].tool if faulty and not faulty[0].is_in_the_answer else None
    still_tries = any(checked.problem and checked.tool == tool for checked in case.completion.calls)
    return [tool] if tool and still_tries and case.retries_left == 1 else []


def _repeated_call(case: Case) -> Retry | None:
    """Objects if each call is one whose result the model has had. With a new call among them, it still gets ahead.

    A model that has its tools as text easily misses that a call was run, and would file the same ticket twice.
    """
    plan = case.plan
    request = case.request
    completion = case.completion
    has_calls_to_ask_about = plan.tools.may_retry and completion.calls
    if request.first_held_retry or not has_calls_to_ask_about or plan.demanded_tools():
        return None
    circling = calls_in_circles(plan.body, once_is_enough=request.tools_are_text)
    if not (circling and all(checked.key in circling for checked in completion.calls)):
        return None
    note = "You have made this call already, and its result is above. If my request needs another step, take it now."
    note += " If not, answer me in plain words."
    return case.retry("repeated_call", note, is_asked_once=True, accepts_prose=True, switches_thinking_off=True)


def _demanded_call(case: Case) -> Retry | None:
    """Objects if `tool_choice` demands a call, and the model has made none that can be read."""
    completion = case.completion
    has_call = any(not checked.call.is_unreadable for checked in completion.calls)
    if has_call or completion.is_runaway or not case.plan.tools.callable:
        return None
    demanded = case.plan.demanded_tools()
    if not demanded:
        return None
    names = f"`{demanded[0]}`" if len(demanded) == 1 else "one of your tools"
    note = f"A tool call is required now. Call {names}."
    is_only_thought = completion.has_thought and not completion.has_answer
    return case.retry("call_demanded", note, force_tools=demanded, switches_thinking_off=is_only_thought)


def _forbidden_call(case: Case) -> Retry | None:
    """Objects if the server has ignored `tool_choice: none`, and sent a call. FastFlowLM ignores `tool_choice`.

    Words before the call only announce it, and are no answer.
    """
    if not case.completion.has_forbidden_call:
        return None
    return case.retry(
        "no_answer",
        "No tool can be called now. Give your answer in plain words.",
        hides_tools=True,
        is_asked_once=True,
        accepts_prose=True,
        streams=case.request.streams and not case.completion.has_answer,
    )


def _empty_answer(case: Case) -> Retry | None:
    """Objects if there is neither an answer nor a call, unless the client may have wanted none."""
    plan = case.plan
    request = case.request
    completion = case.completion
    if not (plan.thinking.may_retry and completion.is_empty) or completion.ending in ("filtered", "unparsed"):
        return None
    has_prefill = plan.body.last_role == "assistant"
    limits = map(plan.body.get, OUTPUT_LIMITS)
    is_health_check = any(type(limit) is int and 0 <= limit <= _HEALTH_CHECK_TOKENS for limit in limits)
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


def _colon(case: Case) -> Retry | None:
    """Objects, under `ask_after_colon`, if the answer ends in a colon, as if a call were to follow."""
    plan = case.plan
    completion = case.completion
    is_plain_answer = not (completion.calls or completion.is_cut or case.request.first_held_retry)
    if not (plan.rules.ask_after_colon and plan.tools.may_retry and is_plain_answer):
        return None
    if not completion.answer.rstrip().endswith((":", "\N{FULLWIDTH COLON}")):
        return None
    note = "You stopped after a colon. Unless you are waiting for me, make your call now."
    return case.retry("colon", note, is_asked_once=True)


_RULES = (_faulty_call, _repeated_call, _demanded_call, _forbidden_call, _empty_answer, _colon)


def find_fault(case: Case) -> Retry | None:
    """Returns the first thing that is wrong with the reply, as the retry that would mend it. None if nothing is."""
    if case.completion.has_sent_calls:  # they cannot be taken back
        return None
    tools = case.plan.tools
    if case.completion.has_answer and not (tools.callable or tools.forbidden):
        return None
    for rule in _RULES:
        if retry := rule(case):
            return retry
    return None


def is_retry_allowed(case: Case, retry: Retry) -> bool:
    """Whether that retry is sent: the rules allow one more, and there is hope that it helps."""
    completion = case.completion
    held = case.request.first_held_retry
    if retry.is_asked_once and any(earlier.reason == retry.reason for earlier in case.request.retries):
        return False
    if completion.is_runaway:  # the retry after a cut thought is not limited by `ask_again`
        return retry.reason == "no_answer"
    if case.retries_left <= 0 or case.plan.choices > 1:
        return False
    if retry.reason == "no_answer":
        return True
    if not case.plan.tools.may_retry:
        return False
    if held is None:
        return True
    if retry.reason == "call_demanded":
        return True
    if held.is_asked_once or completion.is_cut:  # the model may have meant what it wrote at first, or is cut again
        return False
    # A retry that leaves the faulty call out, and corrects no other, has dropped it.
    return case.has_corrected or completion.ending == "unparsed" or any(checked.problem for checked in completion.calls)
