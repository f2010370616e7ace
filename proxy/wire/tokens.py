"""Decodes the commonest event by far, one token in its API's regular shape, straight into typed structs.

    {"id": "a", "choices": [{"index": 0, "delta": {"content": "Hi"}, "finish_reason": null}]}

The structs below spell that shape out. Anything else (a finish, an unknown field, an odd type, a lone surrogate, a raw
tab) fails to decode, and is then read field by field, in `dialects.py`. So this file is only a shortcut, and it runs
for every token: keep calls and allocations out of it.
"""

import msgspec
from msgspec import UNSET, Raw, UnsetType

from proxy.jsonio import Json
from proxy.text.pieces import Call, Piece
from proxy.wire.delta import NOTHING, Extras, Token

_NULL_LOGPROBS: Json = {"logprobs": None}
_ABSENT = Raw()


class _Exact(msgspec.Struct, forbid_unknown_fields=True, gc=False):
    """A part of an event that has only the fields named. With any other, the event is no plain token."""


class _Function(_Exact):
    arguments: str


class _MoreArguments(_Exact):
    """A later fragment of a call. The first has a name too, so it does not fit."""

    index: int
    function: _Function


class _Message(_Exact):
    role: str | None = None
    content: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: tuple[_MoreArguments] | None = None


class _Choice(_Exact):
    index: int = 0
    delta: _Message | None = None  # chat has this, and text completions the next
    text: str | None = None
    finish_reason: None = None
    logprobs: UnsetType | None = UNSET
    token_ids: None = None


class _Event(_Exact):
    """An event with exactly one choice, which has not finished."""

    choices: tuple[_Choice]
    id: Raw = _ABSENT  # the client gets these four as the reply's first event had them
    created: Raw = _ABSENT
    model: Raw = _ABSENT
    object: Raw = _ABSENT
    system_fingerprint: str | UnsetType | None = UNSET
    timings: Raw = _ABSENT
    usage: None = None


_decode = msgspec.json.Decoder(_Event).decode


def read_token(data: bytes, is_chat: bool) -> Token | None:
    """Returns the token in an event's JSON, or None unless it has just one of reasoning, answer and arguments."""
    try:
        event = _decode(data)
    except (msgspec.MsgspecError, UnicodeError, RecursionError):
        return None
    (choice,) = event.choices
    message = choice.delta
    if message is None or not is_chat:
        if is_chat or message or not choice.text:
            return None
        piece = Piece("answer", choice.text)
    elif reasoning := message.reasoning_content or message.reasoning:
        if message.content or message.tool_calls:
            return None
        piece = Piece("reasoning", reasoning)
    elif message.tool_calls:
        if message.content:
            return None
        (more,) = message.tool_calls
        piece = Piece("call", "", Call("", more.function.arguments, more.index, None, NOTHING, NOTHING))
    elif message.content:
        piece = Piece("answer", message.content)
    else:
        return None
    fields: Json = {} if event.system_fingerprint is UNSET else {"system_fingerprint": event.system_fingerprint}
    if event.timings:
        fields["timings"] = event.timings
    return Token(choice.index, piece, Extras(fields, NOTHING if choice.logprobs is UNSET else _NULL_LOGPROBS, NOTHING))
