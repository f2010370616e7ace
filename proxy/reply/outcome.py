"""Decides from the list of tries what the client gets last: the calls, a retry's answer, and the finish."""

from msgspec import Struct
from msgspec.structs import replace

from proxy.reply.call_check import CheckedCall
from proxy.reply.completion import NOTHING_WRITTEN, Completion, Ending
from proxy.reply.corrections import corrected
from proxy.reply.tries import Try
from proxy.request.plan import Plan
from proxy.request.text_tools import call_as_text
from proxy.text.calls.runs import MOST_CALLS
from proxy.text.pieces import End, Piece

# Where a retry has no answer either, the finish says why.
_FINISHES: dict[Ending | None, str] = {"length": "length", "loop": "length", "filtered": "content_filter"}


class Outcome(Struct, frozen=True):
    """What is still to be sent of one choice, after the text that has streamed."""

    used_try: Try  # its usage is the reply's
    shown: Completion  # the one whose text the client has had
    pieces: list[Piece]  # more of the answer, and calls
    calls: list[CheckedCall]  # those from which the pieces were made
    finish: str
    text_end: End
    stop_string: str | None
    fault: str | None  # the one that is left


def outcome_of(plan: Plan, tries: list[Try], choice: int = 0, *, has_failed: bool = False) -> Outcome:
    """`has_failed`: the client is about to be told of a failure, and gets only what came before it."""
    shown_try = _shown_try(tries)
    shown = _as_it_ends(shown_try, tries, choice)
    correction = _correction(tries)
    last = correction.completion if correction else shown
    calls, pieces = shown.calls, []
    if correction and correction.accepts_prose:
        calls = last.calls
        if not calls:
            pieces.append(Piece("answer", ("\n\n" if shown.has_sent_answer else "") + last.answer))
    elif correction:
        is_one_only = shown_try.tools_as_text and plan.body.get("parallel_tool_calls") is False
        calls = corrected(calls, last.calls)[: 1 if is_one_only else MOST_CALLS]
    pieces += _as_pieces(calls)
    has_calls = shown.has_sent_calls or any(piece.call for piece in pieces)
    if not (has_failed or pieces or has_calls) and last.finish == "stop" and shown.thought_as_answer:
        pieces.append(Piece("answer", shown.thought_as_answer))
    has_recovered_call = any(piece.call and piece.text for piece in pieces)
    ends_in_calls = has_calls and (last.finish == "stop" or has_recovered_call) and not last.has_cut_call
    used_try = correction or shown_try
    return Outcome(
        used_try,
        shown,
        pieces,
        calls,
        finish="error" if has_failed else "tool_calls" if ends_in_calls else last.finish,
        text_end="broken_off" if has_failed else last.text_end,
        stop_string=last.stop_string,
        fault=used_try.fault,
    )


def is_mended_by_a_retry(tries: list[Try]) -> bool:
    """Whether a later try has brought something, so that a failure of the first need not be reported."""
    return _shown_try(tries) is not tries[0] or _correction(tries) is not None


def _shown_try(tries: list[Try]) -> Try:
    """The try whose answer the client has seen, or else the first."""
    streamed = [retry for retry in tries[1:] if not retry.is_held and _has_output(retry)]
    return streamed[-1] if streamed else tries[0]


def _has_output(this_try: Try) -> bool:
    return this_try.completion.has_sent_answer if this_try.failure else not this_try.completion.is_empty


def _as_it_ends(shown_try: Try, tries: list[Try], choice: int) -> Completion:
    """The shown try's completion, with the finish `length` if a retry broke off, or was cut before its answer."""
    completion = shown_try.completions.get(choice, NOTHING_WRITTEN)
    if shown_try is not tries[0] and shown_try.failure:
        return replace(completion, finish="length", text_end="cut_short")
    has_something = _has_output(shown_try) or completion.thought_as_answer
    if tries[1:] and not has_something and tries[-1].end in _FINISHES:
        return replace(completion, finish=_FINISHES[tries[-1].end], text_end="cut_short")
    return completion


def _correction(tries: list[Try]) -> Try | None:
    """The last try, if it was held and has valid calls, or an answer that is whole."""
    last = tries[-1]
    if not last.is_held or last.fault or last.failure:
        return None
    has_whole_answer = last.end == "stop" and last.completion.answer.strip()
    return last if last.completion.calls or has_whole_answer else None


def _as_pieces(calls: list[CheckedCall]) -> list[Piece]:
    """A call that is not valid is sent all the same, for the client to refuse.

    One that cannot be read stays text, and so do all after it, which may depend on it.
    """
    pieces: list[Piece] = []
    for checked in calls:
        if checked.call.is_unreadable or (pieces and not pieces[-1].call):
            pieces.append(Piece("answer", checked.written or call_as_text(checked.call.name, checked.call.arguments)))
        else:
            pieces.append(Piece("call", checked.written, checked.call))
    return pieces
