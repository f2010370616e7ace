"""How one choice of one response is to be read. It is decided once, so that `ChoiceStream` knows nothing of retries."""

from collections.abc import Callable
from functools import cache, partial

from msgspec import Struct
from msgspec.structs import replace

from proxy.reply.blocks import Destinations, destinations
from proxy.reply.call_check import CallCheck
from proxy.reply.left_calls import LeftCallCheck
from proxy.reply.start import has_prefill, may_be_wrongly_opened, start_of
from proxy.request.build import UpstreamRequest
from proxy.request.mends.schemas import may_break_a_grammar
from proxy.request.plan import Plan
from proxy.request.repeats import calls_in_circles, latest_calls
from proxy.request.retry import EMPTY_TURN
from proxy.text.chain import TextRules
from proxy.text.pieces import End
from proxy.text.think import Opening, ReplyStart
from proxy.wire.dialects import CHAT
from proxy.wire.models import Finding
from proxy.wire.servers import Server

_ONLY_THE_ANSWER: Destinations = {"answer": ("answer",)}


class ChoicePolicy(Struct, frozen=True):
    """All that `ChoiceStream` and `ChoiceState` need to know of the request, the rules and the server."""

    # Text
    is_chat: bool
    destinations: Destinations  # the blocks that each kind of text goes into; none at all in a retry that is held
    text: TextRules
    start: ReplyStart
    parser_start: Opening  # the same start, with what else the parser must know before the first token

    # Thoughts
    budget: int | None  # in tokens
    cuts_loops: bool
    keeps_thought: bool  # for a retry, or to stand in for the answer
    promotes_thought: bool  # a finished one stands in for a missing answer
    may_be_wrongly_opened: bool  # a thought that no tag closes may turn out to be the answer
    has_prefill: bool  # so text that is cut before any tag goes on from it, and is the answer
    server_has_stops: bool  # so a reply that ends in `stop` may have been cut

    # Calls
    left_calls: LeftCallCheck | None  # None where the model may call no tool
    withholds_calls: bool  # the client has forbidden them, which some servers ignore
    holds_parsed_calls: Callable[[], bool]  # finding out may mean decoding the tools
    new_call_check: Callable[[End], CallCheck]
    sends_one_call_only: bool
    held_call_bytes: int


def choice_policy(plan: Plan, request: UpstreamRequest, finding: Finding, choice: int, server: Server) -> ChoicePolicy:
    """Decides how that choice of the response to `request` is read. `UpstreamResponse` calls it once for each."""
    parser_start = start_of(plan, request, finding, choice)
    may_think = plan.thinking.enabled is not False
    return ChoicePolicy(
        is_chat=plan.dialect is CHAT,
        destinations=_destinations(plan, request),
        text=_text_rules(plan, request),
        start=parser_start.start,
        parser_start=parser_start,
        # A model that cannot stop thinking must be left to finish when it is asked for its answer.
        budget=plan.thinking.budget if may_think and not request.follows_empty_answer else None,
        cuts_loops=may_think and plan.thinking.cuts_loops,
        keeps_thought=plan.dialect is CHAT or plan.rules.promote_reasoning,
        promotes_thought=plan.rules.promote_reasoning,
        may_be_wrongly_opened=may_be_wrongly_opened(plan),
        has_prefill=parser_start.start == "unsure" and has_prefill(plan, request),
        server_has_stops=request.has_stops,
        left_calls=_left_call_check(plan, request) if plan.tools.callable else None,
        withholds_calls=plan.tools.forbidden,
        holds_parsed_calls=partial(_holds_parsed_calls, plan, request, server),
        new_call_check=partial(CallCheck, plan.tools.declared, plan.tools.named, shown=plan.shown_tools),
        sends_one_call_only=request.tools_are_text and plan.body.get("parallel_tool_calls") is False,
        held_call_bytes=plan.limits.reply_bytes,
    )


def _destinations(plan: Plan, request: UpstreamRequest) -> Destinations:
    """Returns the blocks for each kind of text. A retry sends at most its answer, and a held one nothing."""
    if not request.retries:
        return destinations(plan.reasoning_format, plan.rules.reasoning_fields)
    return _ONLY_THE_ANSWER if request.streams else {}  # the client has had one thought already


def _text_rules(plan: Plan, request: UpstreamRequest) -> TextRules:
    """Returns the filters' rules for this try. They remove the proxy's own words, should the model repeat them."""
    rules = plan.text_for_a_call if request.is_constrained else plan.text
    if request.retries:
        rules = replace(rules, own_words=(EMPTY_TURN, *(retry.note for retry in request.retries)))
    if request.echoed_prefill:
        rules = replace(rules, prefill=request.echoed_prefill)
    return rules


def _left_call_check(plan: Plan, request: UpstreamRequest) -> LeftCallCheck:
    reads_calls_in_text = plan.text.tools is not None and not plan.text.json_answer
    return LeftCallCheck(
        plan.tools.declared,
        plan.text.results,
        cache(partial(latest_calls, plan.body)),
        asks_about_the_end=reads_calls_in_text,
        asks_about_any_json=reads_calls_in_text and request.tools_are_text,
    )


def _holds_parsed_calls(plan: Plan, request: UpstreamRequest, server: Server) -> bool:
    """Whether the calls that the server has parsed wait to be checked, as those that were written as text always do.

    A server's grammar may have held its calls to names and types already. And a held call would lose its logprobs.
    """
    if request.retries or plan.tools.forbidden:
        return True
    if not plan.tools.callable:
        return False
    if plan.rules.check_calls != "auto" or plan.body.get("logprobs"):
        return plan.rules.check_calls == "always"
    has_grammar = server.holds_calls_to_a_grammar and not may_break_a_grammar(plan.body.fully_decoded("tools"))
    return not has_grammar or (plan.tools.may_retry and bool(calls_in_circles(plan.body)))
