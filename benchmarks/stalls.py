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
    "lookalikes": ({}, lambda size: '<a b="read" path="' * (size // 18) + ">"),
    "quoted calls": ({}, lambda size: f"So {_call('1')} " * (size // 66) + _call("2")),
    "end tags": ({}, lambda size: "<tool_call><function=read><parameter=path>" + "</parameter>x" * (size // 13)),
}


def _seconds(schema: Json, text: str, results: int = 0, token_characters: int | None = None) -> float:
    """The reply follows so many bytes of tool results. It comes in one piece, which is the worst, or in one read."""
    messages = [{"role": "tool", "tool_call_id": "c", "content": "some words\n" * 400}] * (results // 4400)
    tools = [{"type": "function", "function": {"name": "read", "parameters": schema}}]
    plan = make_plan(CHAT, Body(dumps({"messages": messages, "tools": tools})), UNTRANSLATED, Rules(), Limits())
    reply = Reply(plan, WholeChat(plan.writing), Stats())
    data = dumps({"choices": [{"message": {"content": text}, "finish_reason": "stop"}]})
    if token_characters:
        tokens = [text[at : at + token_characters] for at in range(0, len(text), token_characters)]
        events = [dumps({"choices": [{"delta": {"content": token}}]}) for token in tokens]
        data = b"".join([b"data: %b\n\n" % event for event in [*events, b"[DONE]"]])
    began = time.process_time()
    reply.begin_at(Capabilities("model"))
    if request_to_send := reply.next_request():
        response = reply.begin_try(request_to_send, "none")
        reply.feed(response, data)
        if not response.is_over:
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
    unclosed = "So:" + "".join(f"\n{_call(str(number)).removesuffix('</tool_call>')}" for number in range(15))
    for megabytes in (0.4, 4, 40):
        seconds = _seconds({}, unclosed, int(megabytes * 10**6), token_characters=4)
        print(f"  15 unclosed calls, after {megabytes} MB of tool results: {seconds:.2f} s", flush=True)
