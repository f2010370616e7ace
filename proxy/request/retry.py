"""Writes the request that asks a model again, after a reply that the client cannot use.

`reply/retry_rules.py` decides when. The failed reply and a note are appended to the conversation, so all before them is
still in the server's prompt cache. They take one of four shapes:

when                                             | what is appended
-------------------------------------------------+----------------------------------------------------------
usually                                          | assistant: what it wrote; user: the note
in a tool loop with thoughts, after proper calls | assistant: its thought and calls; tool: the note, for each
in a tool loop with thoughts, otherwise          | as usual, but the note is in <tool_response> tags
a thought is continued, and the server can       | assistant: the thought and a closing sentence; no note
"""

from collections.abc import Sequence
from itertools import takewhile
from typing import Literal

from msgspec import Struct

from proxy.jsonio import Json, decoded
from proxy.request.text_tools import HOW_TO_CALL
from proxy.wire.body import Body, role_of

Reason = Literal["invalid_call", "repeated_call", "call_demanded", "no_answer", "call_as_text", "colon"]
EMPTY_TURN = "…"  # some templates refuse a turn with no text
CLOSING_SENTENCE = "\n\nI have thought enough, and will now reply.\n"
_SHORTENED_THOUGHT_CHARACTERS = 1000


class Retry(Struct, frozen=True):
    """One decision to ask again: why, what the model is told, and how its next reply is treated.

    A rule in `reply/retry_rules.py` makes it. Every later request for the same reply is built with all retries so far.
    """

    reason: Reason
    note: str  # what the model is told
    wrote: str = ""  # the failed reply's answer and calls, as text
    thought: str = ""
    problem: str = ""  # what was wrong with a call
    calls: Sequence[Json] = ()  # as a chat message has them, if all are well formed
    force_tools: Sequence[str] = ()  # the reply is constrained to a call to one of these
    hides_tools: bool = False  # for a server that ignores `tool_choice: none`
    is_asked_once: bool = False  # the model may insist. Otherwise it is asked up to `ask_again` times
    accepts_prose: bool = False  # prose is added after any that the client has had. Otherwise only calls are used
    switches_thinking_off: bool = False  # under many templates, that makes the server read the prompt again
    continues_thought: bool = False  # the server closes the thought, and the model goes on from there, with no note
    follows_cut: bool = False  # the proxy cut the previous thought. Such a retry does not count against `ask_again`
    streams: bool = False  # its answer goes to the client as it comes; otherwise the reply is held, and judged first


def with_retries(
    body: Body, retries: Sequence[Retry], tools_are_text: bool, may_continue: bool, *, shortens_thought: bool
) -> Body:
    """Returns a copy of the body in which each failed reply, with its note, follows the conversation."""
    messages = list(body.objects("messages"))
    body = body.copy()
    body.remove("continue_final_message", "add_generation_prompt")  # the client's are about its own last message
    if any(retry.hides_tools for retry in retries):
        body.remove("tools", "tool_choice", "parallel_tool_calls")
    loop = takewhile(lambda message: role_of(message) != "user", reversed(messages))
    loop_has_thoughts = any("tool_calls" in message and decoded(message.get("reasoning_content")) for message in loop)
    keeps_loop_open = loop_has_thoughts and not tools_are_text
    for retry in retries:
        thought = retry.thought[-_SHORTENED_THOUGHT_CHARACTERS:] if shortens_thought else retry.thought
        if not (retry.continues_thought and may_continue):
            messages += _reply_and_note(retry, thought, tools_are_text, keeps_loop_open)
        elif retry is retries[-1]:
            messages.append({"role": "assistant", "content": "", "reasoning_content": thought + CLOSING_SENTENCE})
            body.replace("continue_final_message", "content")
            body.replace("add_generation_prompt", False)
    body.replace("messages", messages)
    return body


def _reply_and_note(retry: Retry, thought: str, tools_are_text: bool, keeps_loop_open: bool) -> list[Json]:
    """Returns the messages for one failed reply and its note.

    Templates like Qwen3.5's drop a tool loop's thoughts at the next user's message, but not at a tool's result. So with
    `keeps_loop_open`, the note is given as a result.
    """
    note = retry.note
    if tools_are_text and not retry.accepts_prose:
        note += f"\n{HOW_TO_CALL}"
    if keeps_loop_open and retry.calls:
        results = [{"role": "tool", "tool_call_id": call["id"], "content": note} for call in retry.calls]
        return [{"role": "assistant", "content": "", "reasoning_content": thought, "tool_calls": retry.calls}, *results]
    return [
        {"role": "assistant", "content": retry.wrote or thought or EMPTY_TURN},
        {"role": "user", "content": f"<tool_response>\n{note}\n</tool_response>" if keeps_loop_open else note},
    ]
