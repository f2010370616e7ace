"""Builds the requests with which a server reads ahead: a conversation's next turn, or an agent's opening.

Many templates, such as Qwen3.5's and Gemma 4's, drop a tool loop's thoughts once the user writes again. From the first
of them on, the next turn's prompt then differs from the cached one, and the whole loop would be read again while the
user waits. So the server is sent that prompt early, with "." for the user's words, and asked for one token.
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
    last_reply = next(earlier_replies, {})
    return bool(decoded(last_reply.get("tool_calls"))) and plan.body.get("cache_prompt") is not False


def next_turn(sent: Body, thought: str, answer: str, *, client_drops_thoughts: bool) -> Body:
    """Predicts the client's next request, with a placeholder for the user's words. No rule has edited it yet.

    In doubt, the client is taken to return the thought. The server has that cached, so nothing is lost if it does not.
    """
    reply: Json = {"role": "assistant", "content": answer}
    if thought:
        reply["reasoning_content"] = thought
    messages = [*sent.objects("messages"), reply]
    if client_drops_thoughts:
        messages = list(map(without_thought, messages))
    body = sent.copy()
    body.replace("messages", [*messages, _PLACEHOLDER])
    return body


def opening_of(sent: Body) -> Json:
    """Returns a chat's opening: its instructions and tools, and nothing that the user or the model has said."""
    fields = sent.without()
    instructions = list(takewhile(is_system, sent.objects("messages")))
    return {key: fields[key] for key in _TEMPLATE_INPUTS if key in fields} | {"messages": instructions}


def first_turn(opening: Json, model: str) -> Body:
    """Returns a new conversation with that opening, and a placeholder for the user's words."""
    return Body(opening | {"model": model, "messages": [*opening["messages"], _PLACEHOLDER]})


def one_token_request(plan: Plan, capabilities: Capabilities, workarounds: Workarounds) -> UpstreamRequest:
    """Builds a request that has the plan's prompt read, and next to nothing written.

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
