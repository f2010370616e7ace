"""The requests that one upstream gets for one reply.

`flow` yields a request, and is sent what came of it: the upstream's refusal, a `Retry`, or None once the reply stands.
"""

from collections.abc import Generator

from proxy.failure import Failure
from proxy.request.build import UpstreamRequest, Workarounds, build_request
from proxy.request.plan import Plan
from proxy.request.refusals import is_about_the_request, next_workarounds
from proxy.request.retry import Retry
from proxy.wire.models import Capabilities

MOST_REQUESTS = 24  # whatever the reasons
_NO_WORKAROUNDS = Workarounds()

Outcome = Failure | Retry | None


def flow(plan: Plan, capabilities: Capabilities) -> Generator[UpstreamRequest, Outcome, None]:
    """Raises the refusal that the client gets. If a retry is refused, the flow ends and the earlier reply stands."""
    workarounds, retries = _NO_WORKAROUNDS, tuple[Retry, ...]()
    first_mended: Failure | None = None  # it is about the request as the client sent it, so it says the most
    for _ in range(MOST_REQUESTS):
        outcome = yield (request := build_request(plan, capabilities, workarounds, retries))
        if outcome is None:
            return
        if isinstance(outcome, Retry):
            retries += (outcome,)
        elif more := next_workarounds(plan, capabilities, request, outcome):
            first_mended, workarounds = first_mended or (outcome if more.mends else None), more
        elif retries:
            return
        else:
            is_one_more_of_a_kind = is_about_the_request(outcome) and not outcome.output_room
            raise first_mended if first_mended and is_one_more_of_a_kind else outcome
    if not retries:
        raise Failure(502, f"The upstream gave no reply in {MOST_REQUESTS} requests")
