"""Answers an upstream's refusal with a changed request, until one is taken or nothing is left to change.

Each refusal adds to the `Workarounds`, from which the request is built anew. The first row that applies counts. What
the words of an error mean is in `error_patterns.py`.

the refusal                                    | the next request
-----------------------------------------------+-----------------------------------------------------
a full context, where a retry has a thought    | carries only the end of that thought
no room for the prompt and `max_tokens`        | has a lower limit
"... does not support tools"                   | has its tools as text
"reasoning_effort must be low or high"         | has an effort that the refusal names
names a field that the proxy added             | goes without that field
any, of a reply that a schema holds to a call  | goes without the schema
any, of a continued thought                    | has a note in its place
any other                                      | has the next step of mends (mends/table.py)
"""

import contextlib
import re

from msgspec.structs import replace

from proxy.error_patterns import NO_EFFORT, NO_TOOLS, NOT_FOUND
from proxy.failure import Failure
from proxy.jsonio import dumps
from proxy.request.build import UpstreamRequest, Workarounds, build_request
from proxy.request.mends.table import LAST_STEP, REFUSED_FIELDS, mends_for_step
from proxy.request.plan import OUTPUT_LIMITS, USAGE, Plan
from proxy.request.retry import Retry
from proxy.request.thinking import nearest_named_effort
from proxy.wire.body import FieldPath
from proxy.wire.dialects import CHAT
from proxy.wire.models import Capabilities

MOST_REQUESTS = 24  # to one upstream for one reply, whatever the reasons
_NO_WORKAROUNDS = Workarounds()

_REFUSALS = (400, 422, 500)  # the statuses with which servers refuse what a request says


class Mender:
    """Builds the requests that one upstream gets for one reply, each with all that its refusals have taught so far.

    `reply/tries.py` has one for each upstream that is tried. It calls `build` for each try, and `mend` after a refusal.
    """

    def __init__(self, plan: Plan, capabilities: Capabilities) -> None:
        self._plan = plan
        self._capabilities = capabilities
        self._workarounds = _NO_WORKAROUNDS
        self._requests_built = 0
        self._first_mended: Failure | None = None  # the first refusal that a mend answered

    def build(self, retries: tuple[Retry, ...] = ()) -> UpstreamRequest:
        """Builds the next request. Raises Failure once there have been too many."""
        if self._requests_built == MOST_REQUESTS:
            raise Failure(502, f"The upstream gave no reply in {MOST_REQUESTS} requests")
        self._requests_built += 1
        return build_request(self._plan, self._capabilities, self._workarounds, retries)

    def mend(self, refused: UpstreamRequest, refusal: Failure) -> UpstreamRequest:
        """Returns the request to send in place of a refused one. If there is none, it raises the refusal to report.

        That is the first one that a mend answered: it is about the request as the client sent it, so it says the most.
        """
        if refusal.is_crowded_out:  # nothing is wrong with it, and it will run alone
            return self.build(refused.retries)
        workarounds = _next_workarounds(self._plan, self._capabilities, refused, refusal)
        if workarounds is None:
            is_one_more_of_a_kind = _is_about_the_request(refusal) and not refusal.output_room
            if self._first_mended and is_one_more_of_a_kind:
                raise self._first_mended
            raise refusal
        if workarounds.mends and not self._first_mended:
            self._first_mended = refusal
        self._workarounds = workarounds
        return self.build(refused.retries)


def _is_about_the_request(refusal: Failure) -> bool:
    """Whether an error may be about the request's fields or shape, so that a changed one could be taken.

    A 404 counts unless it says that something was not found, since mlx-lm reports a template's refusal that way.
    """
    is_refusal = not NOT_FOUND.is_in(refusal.message) if refusal.status == 404 else refusal.status in _REFUSALS
    return is_refusal and not (refusal.is_full_context or refusal.is_about_output)


def _next_workarounds(
    plan: Plan, capabilities: Capabilities, request: UpstreamRequest, refusal: Failure
) -> Workarounds | None:
    """Returns the request's workarounds with the change for this refusal, or None if there is nothing else to try."""
    so_far = request.workarounds
    words = refusal.message + dumps(refusal.fields).decode()
    if refusal.is_full_context and not so_far.shortens_thought and any(retry.thought for retry in request.retries):
        return replace(so_far, shortens_thought=True)
    if not _is_about_the_request(refusal):
        return None
    if refusal.output_room:
        lowered = _lowered_output_limits(plan, so_far, refusal.output_room)
        return replace(so_far, output_limits=so_far.output_limits | lowered) if lowered else None
    if plan.tools.may_be_text and not request.tools_are_text and NO_TOOLS.is_in(refusal.message):
        return replace(so_far, tools_as_text=True)
    is_about_effort = plan.rules.mend_requests and request.thinking_enabled is not False and NO_EFFORT.is_in(words)
    if is_about_effort and (effort := nearest_named_effort(plan.body, so_far.efforts, refusal.message)):
        return replace(so_far, efforts=(*so_far.efforts, effort))
    droppable = request.added_fields + request.optional_fields
    if is_about_effort and "chat_template_kwargs" not in words:  # one mend removes the client's effort with its copy
        droppable = [path for path in droppable if path[-1] != "reasoning_effort"]
    if named := _named_fields(droppable, words):
        return replace(so_far, refused_fields=(*so_far.refused_fields, *named))
    if request.is_constrained:
        return replace(so_far, no_schema=True)
    if request.continues_thought:
        return replace(so_far, no_continuation=True)
    return _with_more_mends(plan, capabilities, request, so_far.refusal_words + words)


def _named_fields(added: list[FieldPath], words: str) -> list[FieldPath]:
    """Returns those of the `added` fields that a refusal names, by their key or by its meaning.

    Fields at the top level go first. A nested one, such as `chat_template_kwargs.enable_thinking`, is returned only if
    none of those is named, since it may be the one that works.
    """
    meant = {path[-1] for meaning, paths in REFUSED_FIELDS.items() if meaning.is_in(words) for path in paths}
    named = [path for path in added if any(key in meant or re.search(rf"\b{key}\b", words) for key in path)]
    at_top_level: list[FieldPath] = [path for path in named if len(path) == 1]
    named = at_top_level or named
    return [*named, USAGE] if ("stream",) in named else named  # its options are valid only in a stream


def _lowered_output_limits(plan: Plan, so_far: Workarounds, counts: dict[str, int]) -> dict[str, int | None]:
    """Returns the output limits, lowered to what the prompt leaves of the context. `counts` are the refusal's.

    If the prompt's size is not known, a chat goes without a limit, which comes to the same.
    """
    if not plan.rules.mend_requests:
        return {}
    lowered: dict[str, int | None] = {}
    for field in OUTPUT_LIMITS:
        limit = so_far.output_limits.get(field, plan.body.get(field))
        if type(limit) is not int or limit <= 1:
            continue
        if "prompt" in counts:
            lowered[field] = min(limit - 1, counts["context"] - counts["prompt"])
        elif plan.dialect is CHAT:
            lowered[field] = None
        else:  # a text completion without a limit gets only a few tokens
            lowered[field] = min(limit, counts["context"]) // 2
    return lowered


def _with_more_mends(
    plan: Plan, capabilities: Capabilities, request: UpstreamRequest, words: str
) -> Workarounds | None:
    """Returns the workarounds with the next step of mends that changes the request, or None if no step does.

    The last step is repeated only if a refusal has named something new.
    """
    if plan.dialect is not CHAT or not plan.rules.mend_requests:
        return None
    for step in range(min(request.workarounds.mend_step + 1, LAST_STEP), LAST_STEP + 1):
        mends = mends_for_step(step, words)
        # The schema is tried again, since it may not have been the cause.
        more = replace(request.workarounds, mend_step=step, mends=mends, refusal_words=words, no_schema=False)
        with contextlib.suppress(RecursionError, ValueError, Failure):
            candidate = build_request(plan, capabilities, more, request.retries)
            if set(candidate.mends).difference(request.mends):
                return more
    return None
