"""Decides from the list of tries what the client gets last: the calls, a retry's answer, and the finish.

The calls are those that the last try has handed on, with every retry's merged in (corrections.py). They are sent in
order, up to the first that is still faulty. Here `?` marks an invalid call, `??` an unreadable one, and `*` a retry's:

    The calls     The client gets
    ------------  ------------------------------------------------------------------------------
    ls cp* rm     ls cp rm
    ls cp? rm     ls cp?, for it to refuse. rm is withheld
    ls cp?? rm    ls, and the other two as text
    ls cp?* rm    ls: a faulty call that only a retry has written is not sent
    cp?* rm*      The calls of the try whose text it has had, as if there had been no held retry
"""

from msgspec import Struct
from msgspec.structs import replace

from proxy.reply.call_check import CheckedCall
from proxy.reply.completion import NOTHING_WRITTEN, Completion, Ending
from proxy.reply.tries import Try
from proxy.request.plan import Plan
from proxy.text.calls.runs import MOST_CALLS
from proxy.text.pieces import End, Piece

# Where a retry has no answer either, the finish says why.
_FINISHES: dict[Ending | None, str] = {"length": "length", "loop": "length", "filtered": "content_filter"}


class Outcome(Struct, frozen=True):
    """What is still to be sent of one choice, after the text that has streamed."""

    used_try: Try  # its usage is the reply's
    shown: Completion  # the one whose text the client has had
    pieces: list[Piece]  # more of the answer, and calls
    calls: list[CheckedCall]  # those that are sent, as calls or as text, up to and with the first faulty one
    withheld_calls: int  # after that one
    finish: str
    text_end: End
    stop_string: str | None
    fault: str | None  # the one that is left


def outcome_of(plan: Plan, tries: list[Try], choice: int = 0, *, has_failed: bool = False) -> Outcome:
    """Returns what is left to send of one choice. With `has_failed`, the client gets an error after that.

    Two tries matter. The *shown* one has streamed its text to the client. The *used* one is the latest that has brought
    the client anything, and gives the reply its finish. They differ only after a held retry.
    """
    shown_try = _shown_try(tries)
    shown = _shown_completion(shown_try, tries, choice)
    used_try = _used_try(tries)
    last = shown if used_try is shown_try else used_try.completion
    all_calls = _calls(plan, tries, shown_try) if choice == 0 else shown.calls
    calls = _up_to_the_first_fault(all_calls)
    later_calls = all_calls[len(calls) :]
    pieces = _as_pieces(calls, later_calls)
    if used_try.is_held and not used_try.calls:  # a held retry has brought an answer
        pieces.append(Piece("answer", ("\n\n" if shown.has_sent_answer else "") + last.answer))
    has_calls = shown.has_sent_calls or any(piece.call for piece in pieces)
    has_nothing_else = not (has_failed or pieces or has_calls)
    if has_nothing_else and shown.thought_as_answer:
        pieces.append(Piece("answer", shown.thought_as_answer))
    return Outcome(
        used_try,
        shown,
        pieces,
        calls,
        withheld_calls=sum(not (checked.problem or checked.is_from_a_retry) for checked in later_calls),
        finish="error" if has_failed else _finish(last, pieces, has_calls=has_calls),
        text_end="broken_off" if has_failed else last.text_end,
        stop_string=last.stop_string,
        fault=_fault_in(all_calls) or used_try.fault,
    )


def is_made_good_by_a_retry(tries: list[Try]) -> bool:
    """Whether a later try has brought something, so that a failure of the first need not be reported."""
    return _used_try(tries) is not tries[0]


def _used_try(tries: list[Try]) -> Try:
    """Returns the latest try that has brought the client something."""
    if _begins_with_a_retrys_fault(tries):
        return _shown_try(tries)
    improving = [this_try for this_try in tries if this_try.has_improved_reply]
    return improving[-1] if improving else _shown_try(tries)


def _shown_try(tries: list[Try]) -> Try:
    """Returns the try whose answer the client has seen, or else the first."""
    streamed = [retry for retry in tries[1:] if not retry.is_held and _has_output(retry)]
    return streamed[-1] if streamed else tries[0]


def _has_output(this_try: Try) -> bool:
    """Whether a try that streamed has an answer or a call. Of one that failed, only what was sent counts."""
    return this_try.completion.has_sent_answer if this_try.failure else not this_try.completion.is_empty


def _shown_completion(shown_try: Try, tries: list[Try], choice: int) -> Completion:
    """Returns the shown try's completion, with another finish if a retry broke off or was cut before its answer."""
    completion = shown_try.completions.get(choice, NOTHING_WRITTEN)
    if shown_try is not tries[0] and shown_try.failure:
        return replace(completion, finish="length", text_end="cut_short")
    has_something = _has_output(shown_try) or completion.thought_as_answer
    if len(tries) > 1 and not has_something and tries[-1].ending in _FINISHES:
        return replace(completion, finish=_FINISHES[tries[-1].ending], text_end="cut_short")
    return completion


def _calls(plan: Plan, tries: list[Try], shown_try: Try) -> list[CheckedCall]:
    """Returns the reply's calls, with all corrections, and no more of them than it may have."""
    calls = shown_try.calls if _begins_with_a_retrys_fault(tries) else tries[-1].calls
    is_one_only = shown_try.tools_as_text and plan.body.get("parallel_tool_calls") is False
    return calls[: 1 if is_one_only else MOST_CALLS]


def _begins_with_a_retrys_fault(tries: list[Try]) -> bool:
    """Whether a retry's own faulty call holds back all others. The client then gets what it would have got without."""
    calls = tries[-1].calls
    return bool(calls and calls[0].problem and calls[0].is_from_a_retry)


def _up_to_the_first_fault(calls: list[CheckedCall]) -> list[CheckedCall]:
    """Returns the calls up to and with the first faulty one.

    No call is sent after that, since it may depend on it: `cp a a.bak`, and then `rm a`.
    """
    place = next((place for place, checked in enumerate(calls) if checked.problem), len(calls))
    return calls[: place + 1]


def _as_pieces(calls: list[CheckedCall], later: list[CheckedCall]) -> list[Piece]:
    """Returns the calls as pieces to send. Only the last of them can be faulty.

    An invalid call is sent all the same, for the client to refuse, unless only a retry has written it. One that cannot
    be read stays text, and so do the `later` ones.
    """
    pieces: list[Piece] = []
    for checked in calls:
        if checked.problem and checked.is_from_a_retry:
            break
        if checked.call.is_unreadable:
            unsent = [other for other in [checked, *later] if not (other.is_in_the_answer or other.is_from_a_retry)]
            return pieces + [Piece("answer", other.as_text()) for other in unsent]
        pieces.append(Piece("call", checked.written, checked.call))
    return pieces


def _finish(last: Completion, pieces: list[Piece], *, has_calls: bool) -> str:
    """Returns the client's finish, which is `tool_calls` only if it gets calls, and none of them was cut."""
    if not has_calls:
        return "stop" if last.finish == "tool_calls" else last.finish
    has_recovered_call = any(piece.call and piece.text for piece in pieces)
    is_whole = (last.finish == "stop" or has_recovered_call) and not last.has_cut_call
    return "tool_calls" if is_whole else last.finish


def _fault_in(calls: list[CheckedCall]) -> str | None:
    """Names the fault of the first faulty call, as the log does. None if all are valid."""
    faulty = next((checked for checked in calls if checked.problem), None)
    if faulty is None:
        return None
    return "call_as_text" if faulty.is_in_the_answer else "invalid_call"
