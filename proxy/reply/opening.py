"""Whether a reply begins inside a thought, from the config, a probe's finding and the request itself."""

from functools import partial

from proxy.config.schema import Upstream
from proxy.jsonio import decoded, dumps
from proxy.request.build import UpstreamRequest
from proxy.request.plan import Plan
from proxy.text.think import Opening
from proxy.wire.body import is_system, role_of
from proxy.wire.dialects import CHAT
from proxy.wire.models import Finding

_TEMPLATE_FIELDS = frozenset({"chat_template", "add_generation_prompt"})
_CONSTRAINING_FIELDS = frozenset(
    {"grammar", "json_schema", "logit_bias", "structured_outputs", "stop_token_ids"}
    | {f"guided_{kind}" for kind in ("json", "regex", "choice", "grammar")}
)


def stated_finding(plan: Plan, request: UpstreamRequest, upstream: Upstream) -> Finding | None:
    """What holds without asking the upstream. None if it has to be found out."""
    text, opened = plan.text, _stated_opened(plan)
    if plan.dialect is not CHAT or opened is False or upstream.splits_reasoning or request.continues_thought:
        return "none"
    if request.must_split:
        return "split"
    if opened == "always" or (opened is True and not _is_switched_off(plan, request)):
        return "opened"
    is_all_sent_as_content = plan.wants_raw_reasoning and not (text.starts or text.stops or text.tools)
    return "none" if is_all_sent_as_content else None


def opening_of(plan: Plan, request: UpstreamRequest, finding: Finding, choice: int) -> Opening:
    if plan.dialect is not CHAT:
        return Opening("opened" if plan.prompt_opens_block(choice) else "plain")
    is_off = partial(_thinking_is_off, plan, request)
    if finding in ("failed", "likely"):
        is_off_only_by_a_retry = request.thinking_enabled != plan.thinking.enabled  # the model may be unable to stop
        may_think = is_off_only_by_a_retry or not is_off()
        return Opening("unsure", finding == "likely" and may_think and not _has_prefill(plan, request), is_off)
    if finding not in ("opened", "unclear"):
        return Opening("plain", False, is_off, partial(_hides_leading_tag, plan))
    if _has_prefill(plan, request) or _instructions_hold(plan, "/no_think"):  # some servers then close the block
        return Opening("unsure", False, is_off)
    return Opening("unsure" if plan.body.has_any(_TEMPLATE_FIELDS) else "opened", True, is_off)


def may_be_wrongly_opened(plan: Plan) -> bool:
    """Whether a thought that never closes may turn out to be the answer."""
    return plan.dialect is CHAT and _stated_opened(plan) != "always"


def may_forbid_a_thought(plan: Plan, request: UpstreamRequest) -> bool:
    """If so, a reply without a closing tag says little about the model."""
    text = plan.text
    return bool(text.json_answer or text.stops or request.is_constrained or plan.body.has_any(_CONSTRAINING_FIELDS))


def _stated_opened(plan: Plan) -> bool | str:
    return plan.rules.think.opened if plan.rules.think else False


def _hides_leading_tag(plan: Plan, tag: str) -> bool:
    """Not where the client has shaped the reply's beginning, or has written that tag, since it may need it."""
    if _stated_opened(plan) is False or plan.body.has_any(_TEMPLATE_FIELDS) or plan.body.last_role == "assistant":
        return False
    return not _instructions_hold(plan, tag)


def _has_prefill(plan: Plan, request: UpstreamRequest) -> bool:
    return not request.retries and plan.body.last_role == "assistant"


def _thinking_is_off(plan: Plan, request: UpstreamRequest) -> bool:
    return _is_switched_off(plan, request) or _instructions_hold(plan, "/no_think")


def _is_switched_off(plan: Plan, request: UpstreamRequest) -> bool:
    has_no_budget = plan.body.at(("chat_template_kwargs", "thinking_budget")) == 0  # Seed-OSS's switch
    return request.thinking_enabled is False or has_no_budget


def _instructions_hold(plan: Plan, text: str) -> bool:
    """The system messages, and the user's last. They are encoded anew, since any character may be an escape."""
    messages = plan.body.objects("messages")
    instructions = [*filter(is_system, messages), *[one for one in messages if role_of(one) == "user"][-1:]]
    spelled = dumps(text)[1:-1]
    return any(spelled in dumps(decoded(message.get("content"))) for message in instructions)
