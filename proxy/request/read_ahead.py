"""The requests with which a server reads ahead: a conversation's next turn, and an agent's instructions and tools.

Many templates drop a tool loop's thoughts once the user writes again. From the first of them on, the next turn's prompt
then differs from the cached one, and the whole loop would be read again while the user waits.
"""

from itertools import takewhile

from msgspec.structs import replace

from proxy.jsonio import Json, decoded
from proxy.request.build import UpstreamRequest, Workarounds, build_request
from proxy.request.history import without_thought
from proxy.request.plan import OUTPUT_LIMITS, Plan, ThinkingPlan
from proxy.wire.body import Body, is_system, role_of
from proxy.wire.models import Capabilities

READ_AHEAD_HEADER = "X-Think-Proxy-Read-Ahead"
_PLACEHOLDER = {"role": "user", "content": "."}  # for the user's words
# The fields besides the messages that a chat template may read. None of them holds words of the user's.
_TEMPLATE_INPUTS = (
    *("tools", "tool_choice", "parallel_tool_calls", "reasoning_effort", "chat_template_kwargs"),
    *("enable_thinking", "think"),
)


def may_end_a_tool_loop(plan: Plan) -> bool:
    """Whether the next turn should be read ahead, if the reply to this request is an answer."""
    if not (plan.rules.read_ahead and plan.tools.in_use and plan.choices == 1):
        return False
    earlier_replies = (
        message for message in reversed(plan.body.objects("messages")) if role_of(message) == "assistant"
    )
    return bool(decoded(next(earlier_replies, {}).get("tool_calls"))) and plan.body.get("cache_prompt") is not False


def next_turn(sent: Body, thought: str, answer: str, *, client_drops_thoughts: bool) -> Body:
    """The request that a client will send next, with a placeholder for the user's words. No rule has edited it yet.

    In doubt, the client is taken to return the thought. The server has that cached, so nothing is lost if it does not.
    """
    reply: Json = {"role": "assistant", "content": answer} | ({"reasoning_content": thought} if thought else {})
    messages = [*sent.objects("messages"), reply]
    if client_drops_thoughts:
        messages = list(map(without_thought, messages))
    body = sent.copy()
    body.replace("messages", [*messages, _PLACEHOLDER])
    return body


def opening_of(sent: Body) -> Json:
    """The instructions and the tools of a chat, and nothing that the user or the model has said."""
    fields = sent.without()
    instructions = list(takewhile(is_system, sent.objects("messages")))
    return {key: fields[key] for key in _TEMPLATE_INPUTS if key in fields} | {"messages": instructions}


def first_turn(opening: Json, model: str) -> Body:
    """A new conversation with that opening, and a placeholder for the user's words."""
    return Body(opening | {"model": model, "messages": [*opening["messages"], _PLACEHOLDER]})


def one_token_request(plan: Plan, capabilities: Capabilities, workarounds: Workarounds) -> UpstreamRequest:
    """Has the plan's prompt read, and next to nothing written.

    It streams its progress where the server can, since a server notices a hang-up when it next writes.
    """
    body = plan.body.copy()
    body.remove(*OUTPUT_LIMITS, "stream_options", "logprobs", "top_logprobs")
    body.replace("max_tokens", 1)
    body.replace("stream", True)
    body.replace("stream_options", {"include_usage": True})
    if capabilities.server.shows_progress:
        body.replace("return_progress", True)
    unbudgeted = replace(plan, body=body, thinking=ThinkingPlan(plan.thinking.enabled))
    return build_request(unbudgeted, capabilities, replace(workarounds, output_limits={}), ())
