"""Mends of single messages."""

import hashlib
import json
from itertools import groupby, takewhile
from typing import Any

from proxy.jsonio import Json, dig, is_strict_json, json_object
from proxy.request.mends.content import as_content, joined_content
from proxy.text.calls.recovery import MISTRAL_ID

_MOVED_IMAGE_NOTE = "[An image; see the next user message.]"
_IMAGE_NOTE = "[An image was left out here, because this model cannot see images.]"


def one_leading_system_message(messages: list[Json]) -> list[Json]:
    """The leading ones are joined, and later ones become user text where they stand."""
    leading = list(takewhile(is_system, messages))
    first = [message | {"role": "system"} for message in leading[:1]]
    if len(leading) > 1:
        first[0]["content"] = joined_content([message.get("content") for message in leading])
    return first + [one | {"role": "user"} if is_system(one) else one for one in messages[len(leading) :]]


def object_arguments(messages: list[Json]) -> list[Json]:
    return [
        message | {"tool_calls": list(map(_with_object_arguments, message["tool_calls"]))}
        if isinstance(message.get("tool_calls"), list)
        else message
        for message in messages
    ]


def plain_assistant_content(messages: list[Json]) -> list[Json]:
    return [
        _with_plain_content(message) if message.get("role") in ("assistant", "tool") else message
        for message in messages
    ]


def text_parts_as_strings(messages: list[Json]) -> list[Json]:
    return [
        one | {"content": as_content(one["content"])} if isinstance(one.get("content"), list) else one
        for one in messages
    ]


def text_beside_calls_as_thought(messages: list[Json]) -> list[Json]:
    return [
        one | {"content": "", "reasoning_content": joined_content([one["reasoning_content"], one["content"]])}
        if all(map(one.get, ("tool_calls", "content", "reasoning_content")))
        else one
        for one in messages
    ]


def tool_images_as_user_turns(messages: list[Json]) -> list[Json]:
    """They follow all results of that turn, which must stay together."""
    mended: list[Json] = []
    for is_result, group in groupby(messages, lambda message: message.get("role") == "tool"):
        run = list(group)
        images = [part for one in run if is_result and _has_image(one) for part in one["content"] if _is_image(part)]
        mended += [*images_as_notes(run, _MOVED_IMAGE_NOTE), {"role": "user", "content": images}] if images else run
    return mended


def nine_character_ids(messages: list[Json]) -> list[Json]:
    """A call and its result get the same one, on every turn."""

    def with_id(holder: Any, key: str) -> Any:
        old = dig(holder, key)
        if not isinstance(old, str) or MISTRAL_ID.fullmatch(old):
            return holder
        return holder | {key: hashlib.sha256(old.encode(errors="replace")).hexdigest()[:9]}

    return [
        message | {"tool_calls": [with_id(call, "id") for call in message["tool_calls"]]}
        if isinstance(message.get("tool_calls"), list)
        else with_id(message, "tool_call_id")
        for message in messages
    ]


def is_system(message: Json) -> bool:
    return message.get("role") in ("system", "developer")


def _with_object_arguments(call: Any) -> Any:
    function = dig(call, "function")
    if not isinstance(function, dict) or isinstance(arguments := function.get("arguments"), dict):
        return call
    value = json_object(arguments) if isinstance(arguments, str) else None
    if value is not None and is_strict_json(str(arguments)):
        return call
    strict = json.dumps(value or {}, ensure_ascii=False).encode(errors="replace").decode()  # half an emoji is refused
    return call | {"function": function | {"arguments": strict}}


def _with_plain_content(message: Json) -> Json:
    content = message.get("content")
    if not (isinstance(content, list) and any(map(_is_thinking, content))):
        return message | {"content": ""} if content is None else message
    thoughts = [part.get("thinking") or part.get("text") for part in content if _is_thinking(part)]
    known = message.get("reasoning_content")
    reasoning = joined_content(thoughts if known in thoughts else [known, *thoughts])
    return message | {
        "content": as_content([part for part in content if not _is_thinking(part)]),
        "reasoning_content": reasoning,
    }


def _is_thinking(part: Any) -> bool:
    return dig(part, "type") in ("thinking", "reasoning", "redacted_thinking")


def images_as_notes(messages: list[Json], note: str = _IMAGE_NOTE) -> list[Json]:
    return [
        message | {"content": _noted(message["content"], note)} if _has_image(message) else message
        for message in messages
    ]


def _is_image(part: Any) -> bool:
    return dig(part, "type") in ("image_url", "image", "input_image")


def _has_image(message: Json) -> bool:
    return isinstance(message.get("content"), list) and any(map(_is_image, message["content"]))


def _noted(parts: list[Any], note: str) -> str | list[Any]:
    return as_content([{"type": "text", "text": note} if _is_image(part) else part for part in parts])
