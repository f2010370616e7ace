"""Writes tools, earlier calls and their results into the messages, for a model that would not see them.

Some chat templates leave tools out, and some servers refuse them. The request then becomes a plain chat:

what           | goes to                       | as
---------------+-------------------------------+-----------------------------------------------------------
the tools      | the end of the system message | <tools>...</tools>, with words on how to call one
a call         | its assistant message's text  | <tool_call>{"name": "read", "arguments": {...}}</tool_call>
a tool's reply | a user's message              | <tool_response>...</tool_response>

The text for a message depends on no later one, so a conversation's request begins with its previous request, which the
server has cached.
"""

import json
import re
from itertools import groupby, takewhile
from typing import Any

from proxy.jsonio import Json, dig, has_many_values, json_object, listed
from proxy.request.mends.messages import as_content, joined_content, parts_of
from proxy.request.shown_tools import allowed_tools
from proxy.wire.body import Body, is_system

_json = json.JSONEncoder(ensure_ascii=False).encode  # with spaces, as chat templates write it
_RESULT_END = re.compile(r"</(?=\s*tool_response)", re.IGNORECASE)

# Small models are sensitive to these words. Before changing them, run the task benchmark.
HOW_TO_CALL = """To call a function, reply with a JSON object that has its name and arguments, inside \
<tool_call></tool_call> XML tags:
<tool_call>
{"name": <function-name>, "arguments": <arguments-as-json-object>}
</tool_call>"""
_BEFORE_TOOLS = """### Tools

You can call functions to do what the user asks. Their signatures are inside the <tools></tools> XML tags:"""
_AFTER_TOOLS = f"""{HOW_TO_CALL}

You cannot see or change anything except through these functions. When one is needed, start your reply with \
<tool_call>, with no words before it. Its result then comes in <tool_response> tags."""
# Without it, a model that thinks takes a result for the user's words, and makes the same call again.
_AFTER_RESULTS = """That is the result of your call, which has been run. If my request needs another step, call the \
function for that. If not, answer me in plain words."""


def with_tools_as_text(body: Body) -> Body:
    """Returns a body with no `tools`, whose tools, calls and results are all in the text of its messages."""
    messages = body.fully_decoded("messages")
    if not (isinstance(messages, list) and all(type(message) is dict for message in messages)):
        return body  # it is left to be refused
    may_call = body.has_items("tools") and body.get("tool_choice") != "none"
    messages = _with_calls_as_text(messages, _AFTER_RESULTS if may_call else "")
    if may_call:
        messages = _with_instruction(messages, allowed_tools(body, body.fully_decoded("tools")))
    body = body.with_field("messages", messages)
    body.remove("tools", "tool_choice", "parallel_tool_calls")
    return body


def call_as_text(name: Any, arguments: Any) -> str:
    """Writes one call in <tool_call> tags. Arguments that are no JSON object stay as the model wrote them."""
    value = arguments or {}
    if isinstance(value, str):
        value = None if has_many_values(value) else json_object(value)
    written = arguments if value is None else _json(value)
    return f'<tool_call>\n{{"name": {_json(name)}, "arguments": {written}}}\n</tool_call>'


def _with_instruction(messages: list[Json], tools: list[Any]) -> list[Json]:
    """Adds the tools and how to call them to the last leading system message, or to a new one."""
    lines = "\n".join([_json(dig(tool, "function") or tool) for tool in tools])
    instruction = f"{_BEFORE_TOOLS}\n\n<tools>\n{lines}\n</tools>\n\n{_AFTER_TOOLS}"
    leading = list(takewhile(is_system, messages))
    *earlier, last = leading or [{"role": "system"}]
    instructed = last | {"content": joined_content([last.get("content"), instruction])}
    return [*earlier, instructed, *messages[len(leading) :]]


def _with_calls_as_text(messages: list[Json], after_results: str) -> list[Json]:
    """Rewrites all calls and results as text, with `after_results` behind each run of results.

    Results become one user turn, together with what the user says straight after them.
    """
    written: list[Json] = []
    calls: list[Any] = []  # those that the next results answer
    follows_results = False
    for role, group in groupby(messages, lambda message: message.get("role")):
        run = list(group)
        if role == "tool":
            written.append({"role": "user", "content": joined_content([_results(run, calls), after_results])})
        else:
            if role == "user" and follows_results:
                written[-1]["content"] = joined_content([written[-1]["content"], run.pop(0).get("content")])
            calls = [call for message in run for call in listed(message, "tool_calls")]
            written += map(_with_own_calls_as_text, run)
        follows_results = role == "tool"
    return written


def _with_own_calls_as_text(message: Json) -> Json:
    """Returns the message with its `tool_calls` written at the end of its content."""
    if "tool_calls" not in message:
        return message
    functions = [dig(call, "function") for call in listed(message, "tool_calls")]
    calls = "\n".join([call_as_text(dig(function, "name"), dig(function, "arguments")) for function in functions])
    others = {key: value for key, value in message.items() if key != "tool_calls"}
    return others | {"content": joined_content([message.get("content"), calls])}


def _without_end_tag(part: Any) -> Any:
    """Escapes `</tool_response` in a part of a result, since text after that tag would pass for the user's."""
    text = dig(part, "text")
    return part | {"text": _RESULT_END.sub(r"<\\/", text)} if isinstance(text, str) else part


def _results(results: list[Json], calls: list[Any]) -> str | list[Any]:
    """Returns the content for a run of results, each in <tool_response> tags.

    The text has no ids, so a result that is not in its call's place says which call it answers.
    """
    places = {str(dig(call, "id")): place for place, call in enumerate(calls)}
    parts: list[Any] = []
    for place, result in enumerate(results):
        own_id = str(result.get("tool_call_id"))
        is_in_place = own_id not in places or (place < len(calls) and str(dig(calls[place], "id")) == own_id)
        opening = "<tool_response>"
        if not is_in_place:
            opening += f"\n(The result of call number {places[own_id] + 1})"
        content = as_content(list(map(_without_end_tag, parts_of(result.get("content")))))
        if isinstance(content, str):
            parts += parts_of(f"{opening}\n{content}\n</tool_response>")
        else:
            parts += [*parts_of(opening), *content, *parts_of("</tool_response>")]
    return as_content(parts)
