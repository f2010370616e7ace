"""Decides what one upstream is asked for a reply, and whether it is asked again (rules M1, R3 and B2).

`flow` yields an `Ask`, and is sent its `Outcome`. It returns once the reply is whole, or raises what the client gets.
A new reason to ask again is one more outcome, which `reply/turn.py` gives, and one more branch in `flow`.
"""

import contextlib
import re
from collections.abc import Generator

from msgspec import Struct

from proxy.failure import Failure
from proxy.jsonio import dumps
from proxy.request.fit import TIMINGS, fit
from proxy.request.mends.table import LAST_STEP, Mend, mended, mends_for_step
from proxy.request.plan import Plan
from proxy.wire.body import Body, FieldPath
from proxy.wire.dialects import CHAT
from proxy.wire.models import Traits

MOST_REQUESTS = 24  # to one upstream for one reply, whatever the reasons
_REFUSALS = (400, 422, 500)


class Ask(Struct, frozen=True):
    """One request to the upstream."""

    body: Body
    mends: list[str]  # the names of those that changed it
    hides_timings: bool  # only the proxy asked for them
    follows_cut: bool  # a thought was cut, so thinking is off


class Done(Struct):
    """The reply is complete."""


class Refused(Struct):
    """The upstream gave an error in place of a reply."""

    failure: Failure


class ThoughtCut(Struct):
    """The proxy hung up on a thought that looped, or passed its budget."""


Outcome = Done | Refused | ThoughtCut


def flow(plan: Plan, traits: Traits) -> Generator[Ask, Outcome, None]:
    concessions, follows_cut = _Concessions(plan, traits), False
    for _ in range(MOST_REQUESTS):
        match (yield concessions.next_ask(follows_cut=follows_cut)):
            case Done():
                return
            case Refused(failure):
                concessions.give_in_to(failure, may_mend=not follows_cut)
            case ThoughtCut():
                follows_cut = True
    raise Failure(502, f"The upstream gave no reply in {MOST_REQUESTS} requests")


class _Concessions(Struct):
    """What the upstream's refusals have changed in the request so far."""

    plan: Plan
    traits: Traits
    refused_fields: list[FieldPath] = []
    added_fields: list[FieldPath] = []  # in the latest request
    first_refusal: Failure | None = None  # of those that named no added field
    refusal_words: str = ""
    step: int = 0
    mends: list[Mend] = []
    mends_made: list[str] = []  # in the latest request

    def next_ask(self, *, follows_cut: bool) -> Ask:
        switch = False if follows_cut else self.plan.switch
        body, self.added_fields = fit(self.plan, self.traits, switch, self.refused_fields)
        body, self.mends_made = mended(body, self.mends)
        return Ask(body, self.mends_made, TIMINGS in self.added_fields, follows_cut)

    def give_in_to(self, refusal: Failure, *, may_mend: bool) -> None:
        """Returns if there is something else to try, and raises what the client gets if there is not."""
        if refusal.status not in _REFUSALS or refusal.is_full_context or refusal.is_about_output:
            raise refusal
        words = refusal.message + dumps(refusal.fields).decode()
        if self._give_up_named_fields(words):
            return
        if not may_mend:
            raise refusal
        self.first_refusal = self.first_refusal or refusal
        self.refusal_words += words
        if not (self.plan.dialect is CHAT and self.plan.rules.mend_requests and self._find_more_mends()):
            raise self.first_refusal

    def _give_up_named_fields(self, words: str) -> bool:
        named = [path for path in self.added_fields if any(re.search(rf"\b{key}\b", words) for key in path)]
        self.refused_fields += [path for path in named if len(path) == 1] or named
        if ("stream",) in self.refused_fields:  # these are valid only in a stream
            self.refused_fields.append(("stream_options", "include_usage"))
        return bool(named)

    def _find_more_mends(self) -> bool:
        """A step that changes nothing is skipped. The last is repeated only if a refusal has named something new."""
        body, _ = fit(self.plan, self.traits, self.plan.switch, self.refused_fields)
        for step in range(min(self.step + 1, LAST_STEP), LAST_STEP + 1):
            mends = mends_for_step(step, self.refusal_words)
            with contextlib.suppress(RecursionError, ValueError, Failure):
                if set(mended(body, mends)[1]).difference(self.mends_made):
                    self.step, self.mends = step, mends
                    return True
        return False
