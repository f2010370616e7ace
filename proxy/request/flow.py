"""Decides what one upstream is asked for a reply, and whether it is asked again (rules M1, R3, B2, X1 and N2).

`flow` yields an `Ask`, and is sent its `Outcome`. It returns once the reply is whole, or raises what the client gets.
A new reason to ask again is one more outcome, which `reply/turn.py` gives, and one more branch in `flow`.
"""

from collections.abc import Generator

from msgspec import Struct

from proxy.failure import Failure
from proxy.request.asker import Ask, Asker
from proxy.request.further_try import Fault, has_tries_left
from proxy.request.plan import Plan
from proxy.wire.models import Traits

MOST_REQUESTS = 24  # to one upstream for one reply, whatever the reasons


class Done(Struct):
    """The reply is complete."""


class Refused(Struct):
    """The upstream gave an error in place of a reply."""

    failure: Failure


class ThoughtCut(Struct):
    """The proxy hung up on a thought that looped, or passed its budget."""


class Unusable(Struct):
    """The agent could not act on the turn."""

    fault: Fault


class TryFailed(Struct):
    """A further try broke off, or was cut short. The first reply stands."""


Outcome = Done | Refused | ThoughtCut | Unusable | TryFailed


def flow(plan: Plan, traits: Traits) -> Generator[Ask, Outcome, None]:
    asker, follows_cut, faults = Asker(plan, traits), False, tuple[Fault, ...]()
    for _ in range(MOST_REQUESTS):
        match (yield asker.ask(follows_cut=follows_cut, faults=faults)):
            case Done() | TryFailed():
                return
            case Refused(failure):
                if not asker.gives_in_to(failure):
                    if faults:  # the first reply stands
                        return
                    raise asker.refusal_for_client(failure)
            case ThoughtCut():
                follows_cut = True
            case Unusable(fault):
                faults += (fault,)
                if not has_tries_left(plan, faults):
                    return
    if not faults:
        raise Failure(502, f"The upstream gave no reply in {MOST_REQUESTS} requests")
