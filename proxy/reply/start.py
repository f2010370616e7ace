"""Decides a reply's start: whether its first token is read as a thought, as the answer, or has to wait.

Some chat templates end the prompt with `<think>`, so the model writes `plan</think>Paris`. Until that tag comes,
nothing in the text shows that it is a thought. So there are two steps. The *finding* says how the model's replies
begin: `stated_finding` gives it if the config or the request settles that, and otherwise a probe does. `start_of` then
allows for what this request may change:

    Finding               The request                                         Start
    --------------------  --------------------------------------------------  ------
    none, inline, split   any                                                 plain
    opened, unclear       an ordinary one                                     opened
    opened, unclear       has a prefill, `/no_think`, or a template's field   unsure
    failed                any                                                 unsure
"""

from functools import partial

from proxy.config.schema import Upstream
from proxy.request.build import UpstreamRequest
from proxy.request.instructions import no_think_role, role_that_writes
from proxy.request.plan import Plan
from proxy.text.think import Opening
from proxy.wire.dialects import CHAT
from proxy.wire.models import NOT_KNOWN, UNTAGGED_IS_ANSWER, Finding

_TEMPLATE_FIELDS = frozenset({"chat_template", "add_generation_prompt"})


def stated_finding(plan: Plan, request: UpstreamRequest, upstream: Upstream) -> Finding | None:
    """Returns the finding that holds without asking the upstream, or None if it has to be found out."""
    text = plan.text
    opened = _stated_opened(plan)
    if plan.dialect is not CHAT or opened is False or request.continues_thought:
        return "none"
    is_off = is_switched_off(plan, request)
    if upstream.splits_reasoning and not is_off:  # with it off, a server may take a thought for the answer
        return "none"
    if request.must_split:
        return "split"
    if opened == "always" or (opened is True and not is_off):
        return "opened"
    must_tell_the_answer = text.starts or text.stops or text.tools
    is_all_sent_as_content = plan.wants_raw_reasoning and not must_tell_the_answer
    return "none" if is_all_sent_as_content else None


def start_of(plan: Plan, request: UpstreamRequest, finding: Finding, choice: int) -> Opening:
    """Returns the start of one choice, in the form that the parser takes. On a text route, the prompt shows it."""
    if plan.dialect is not CHAT:
        return Opening("opened" if plan.prompt_opens_block(choice) else "plain")
    is_off = partial(_thinking_is_off, plan, request)
    if finding in UNTAGGED_IS_ANSWER:
        return Opening("plain", False, is_off, partial(_hides_leading_tag, plan))
    if finding == "failed" or has_prefill(plan, request) or no_think_role(plan.body):  # these two may close the block
        return Opening("unsure", False, is_off)
    return Opening("unsure" if plan.body.has_any(_TEMPLATE_FIELDS) else "opened", True, is_off)


def is_worth_a_late_probe(plan: Plan, finding: Finding) -> bool:
    """Whether a probe may yet show that a reply which was cut before any tag began with its answer."""
    return may_be_wrongly_opened(plan) and (finding in NOT_KNOWN or bool(no_think_role(plan.body)))


def may_be_wrongly_opened(plan: Plan) -> bool:
    """Whether a thought that never closes may turn out to be the answer."""
    return plan.dialect is CHAT and _stated_opened(plan) != "always"


def _stated_opened(plan: Plan) -> bool | str:
    """Returns the rule `think.opened`, which is False where `think` is off altogether."""
    return plan.rules.think.opened if plan.rules.think else False


def _hides_leading_tag(plan: Plan, tag: str) -> bool:
    """Whether a closing tag that begins a `plain` reply is removed, as in `</think>Paris`.

    It stays where the client has shaped the reply's beginning, or has written that tag, since it may need it.
    """
    if _stated_opened(plan) is False or plan.body.has_any(_TEMPLATE_FIELDS) or plan.body.last_role == "assistant":
        return False
    return not role_that_writes(plan.body, tag)


def has_prefill(plan: Plan, request: UpstreamRequest) -> bool:
    """Whether the model goes on from the client's own unfinished turn. A retry ends with another message."""
    return not request.retries and plan.body.last_role == "assistant"


def _thinking_is_off(plan: Plan, request: UpstreamRequest) -> bool:
    """Whether thinking is off by a field, or by `/no_think` in a message."""
    return is_switched_off(plan, request) or bool(no_think_role(plan.body))


def is_switched_off(plan: Plan, request: UpstreamRequest) -> bool:
    """Whether a field of the request turns thinking off."""
    has_no_budget = plan.body.at(("chat_template_kwargs", "thinking_budget")) == 0  # Seed-OSS's switch
    return request.thinking_enabled is False or has_no_budget
