"""Stops a model that does not stop calling: one that repeats a call in a loop, or makes more than a reply may have."""

from itertools import groupby

from msgspec.structs import replace

from proxy.failure import Failure
from proxy.reply.call_check import CheckedCall
from proxy.reply.growing_call import GrowingCall
from proxy.text.calls.runs import LOOP_LENGTH, MOST_CALLS


def too_many_calls() -> Failure:
    return Failure(502, f"The reply has more than {MOST_CALLS:,} tool calls, which is the most that one may have")


def ends_in_a_loop(calls: list[GrowingCall]) -> bool:
    """Whether the latest `LOOP_LENGTH` calls are all the same. It goes by checksums, as sent arguments are not kept."""
    latest = calls[-LOOP_LENGTH:]
    return len(latest) == LOOP_LENGTH and len({(call.name, call.checksum) for call in latest}) == 1


def up_to_a_loop(calls: list[CheckedCall]) -> list[CheckedCall]:
    """Returns the calls with only the first of a loop, and none after it. Without a loop, it returns them all."""
    kept: list[CheckedCall] = []
    for _, same_calls in groupby(calls, lambda checked: (checked.call.name, checked.call.arguments)):
        first, *repeats = same_calls
        if len(repeats) >= LOOP_LENGTH - 1:
            return [*kept, replace(first, repairs=[*first.repairs, "repeated_call"])]
        kept += [first, *repeats]
    return kept
