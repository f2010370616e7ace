"""Mends of single messages (rule M2)."""

import hashlib
import json
from itertools import takewhile
from typing import Any

from proxy.jsonio import Json, dig, is_strict_json, json_object
from proxy.request.mends.content import as_content, joined_content
from proxy.text.calls.recovery import MISTRAL_ID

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


def images_as_notes(messages: list[Json]) -> list[Json]:
    return [
        message | {"content": _noted(message["content"])} if _has_image(message) else message for message in messages
    ]


def _is_image(part: Any) -> bool:
    return dig(part, "type") in ("image_url", "image", "input_image")


def _has_image(message: Json) -> bool:
    return isinstance(message.get("content"), list) and any(map(_is_image, message["content"]))


def _noted(parts: list[Any]) -> str | list[Any]:
    return as_content([{"type": "text", "text": _IMAGE_NOTE} if _is_image(part) else part for part in parts])
