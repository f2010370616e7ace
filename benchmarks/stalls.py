"""How long one reply's tool calls keep the proxy from serving anyone else."""

import time
from collections.abc import Callable

from proxy.apis.openai.whole import WholeChat
from proxy.config.schema import Limits, Rules
from proxy.jsonio import Json, dumps
from proxy.reply.reply import Reply
from proxy.reply.stats import Stats
from proxy.request.plan import make_plan
from proxy.wire.body import Body
from proxy.wire.dialects import CHAT, UNTRANSLATED
from proxy.wire.models import Capabilities

_NODE = {"anyOf": [{"type": "array", "items": {"$ref": "#/$defs/node"}}] * 3}
_RECURSIVE = {"properties": {"path": {"$ref": "#/$defs/node"}}, "$defs": {"node": _NODE}}
INTEGERS = {"properties": {"path": {"type": "array", "items": {"type": "integer"}}}}


def _call(value: str) -> str:
    return f'<tool_call>{{"name": "read", "arguments": {{"path": {value}}}}}</tool_call>'


# A tool's schema, and a reply of about so many characters.
HEAVY_REPLIES: dict[str, tuple[Json, Callable[[int], str]]] = {
    "alternatives": (_RECURSIVE, lambda size: _call("[" + ("[" * 12 + "1" + "]" * 12 + ",") * (size // 300) + "1]")),
    "integers": (INTEGERS, lambda size: _call("[" + "1," * (size // 2) + "1]")),
    "brackets": ({}, lambda size: _call("[" + "[]," * (size // 3) + "1]")),
    "nearly JSON": ({}, lambda size: _call("[" + "'a'," * (size // 4) + "]")),
    "escapes": ({}, lambda size: _call("'" + "\\n" * (size // 2) + "'")),
    "beginnings": ({}, lambda size: "x" + "<tool_call>x{" * (size // 13)),
    "fences": ({}, lambda size: "``` " * (size // 4)),
    "end tags": ({}, lambda size: "<tool_call><function=read><parameter=path>" + "</parameter>x" * (size // 13)),
}


def _seconds(schema: Json, text: str) -> float:
    """The reply comes in one piece, which is the worst."""
    request = {"messages": [], "tools": [{"type": "function", "function": {"name": "read", "parameters": schema}}]}
    plan = make_plan(CHAT, Body(request), UNTRANSLATED, Rules(), Limits())
    reply = Reply(plan, WholeChat(plan.writing), Stats())
    data = dumps({"choices": [{"message": {"content": text}, "finish_reason": "stop"}]})
    began = time.process_time()
    reply.begin_at(Capabilities("model"))
    if request_to_send := reply.next_request():
        response = reply.begin_try(request_to_send, "none")
        reply.feed(response, data)
        reply.end_body(response, body_complete=True)
        reply.end_try()
    if not reply.next_request():
        reply.complete()
    return time.process_time() - began


def report_stalls() -> None:
    sizes = (10**4, 10**5, 10**6, 8 * 10**6)
    prose = _seconds({}, "word " * (sizes[-1] // 5))
    print(f"The longest stall for one reply of up to 8 MB; 8 MB of prose take {prose:.3f} s")
    for kind, (schema, text) in HEAVY_REPLIES.items():
        worst = max(_seconds(schema, text(size)) for size in sizes)
        print(f"  {kind:24}{worst:10.2f} s{worst / prose:9.1f}x prose", flush=True)
