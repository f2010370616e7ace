"""Mends of single messages. Each gives the message as it is, if there is nothing to mend."""

import hashlib
import json
from typing import Any

from proxy.jsonio import Json, dig, is_strict_json, json_object, listed
from proxy.text.calls.recovery import MISTRAL_ID

IMAGES = ("image_url", "image", "input_image")  # this and the next are types of a content's parts
_THINKING = ("thinking", "reasoning", "redacted_thinking")
_IMAGE_NOTE = "[An image was left out here, because this model cannot see images.]"


def parts_of(content: Any) -> list[Any]:
    if isinstance(content, list):
        return content
    return [{"type": "text", "text": content}] if isinstance(content, str) else [] if content is None else [content]


def as_content(parts: list[Any]) -> str | list[Any]:
    """A plain string where there is only text, since some servers take nothing else."""
    texts = [dig(part, "text") for part in parts]
    return "\n\n".join(filter(None, texts)) if all(isinstance(text, str) for text in texts) else parts


def joined_content(contents: list[Any]) -> str | list[Any]:
    return as_content([part for content in contents if content for part in parts_of(content)])


def object_arguments(message: Json) -> Json:
    calls = message.get("tool_calls")
    return message | {"tool_calls": list(map(_with_object_arguments, calls))} if isinstance(calls, list) else message


def _with_object_arguments(call: Any) -> Any:
    function = dig(call, "function")
    if not isinstance(function, dict) or isinstance(arguments := function.get("arguments"), dict):
        return call
    value = json_object(arguments) if isinstance(arguments, str) else None
    if value is not None and is_strict_json(str(arguments)):
        return call
    strict = json.dumps(value or {}, ensure_ascii=False).encode(errors="replace").decode()  # half an emoji is refused
    return call | {"function": function | {"arguments": strict}}


def plain_assistant_content(message: Json) -> Json:
    if message.get("role") not in ("assistant", "tool"):
        return message
    if not (thinking := parts_of_type(message, _THINKING)):
        return message | {"content": ""} if message.get("content") is None else message
    thoughts, known = [part.get("thinking") or part.get("text") for part in thinking], message.get("reasoning_content")
    return message | {
        "content": as_content([part for part in message["content"] if dig(part, "type") not in _THINKING]),
        "reasoning_content": joined_content(thoughts if known in thoughts else [known, *thoughts]),
    }


def text_parts_as_strings(message: Json) -> Json:
    content = message.get("content")
    return message | {"content": as_content(content)} if isinstance(content, list) else message


def text_beside_calls_as_thought(message: Json) -> Json:
    thought, text, calls = map(message.get, ("reasoning_content", "content", "tool_calls"))
    if not (thought and text and calls):
        return message
    return message | {"content": "", "reasoning_content": joined_content([thought, text])}


def nine_character_ids(message: Json) -> Json:
    """A call and its result get the same one, on every turn."""

    def with_id(holder: Json, key: str) -> Json:
        old = dig(holder, key)
        if not isinstance(old, str) or MISTRAL_ID.fullmatch(old):
            return holder
        return holder | {key: hashlib.sha256(old.encode(errors="replace")).hexdigest()[:9]}

    if isinstance(calls := message.get("tool_calls"), list):
        return message | {"tool_calls": [with_id(call, "id") for call in calls]}
    return with_id(message, "tool_call_id")


def space_if_blank(message: Json) -> Json:
    is_blank = not (message.get("content") or message.get("tool_calls"))
    return message | {"content": " "} if is_blank and message.get("role") in ("user", "assistant") else message


def images_as_notes(message: Json, note: str = _IMAGE_NOTE) -> Json:
    if not parts_of_type(message, IMAGES):
        return message
    parts = [{"type": "text", "text": note} if dig(part, "type") in IMAGES else part for part in message["content"]]
    return message | {"content": as_content(parts)}


def parts_of_type(message: Json, types: tuple[str, ...]) -> list[Json]:
    return [part for part in listed(message, "content") if dig(part, "type") in types]
