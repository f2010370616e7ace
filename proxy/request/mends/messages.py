"""Mends single messages, and has the helpers for a content that is a string or a list of parts.

Each mend returns the message as it is, if there is nothing to mend.
"""

import hashlib
import json
from typing import Any

from proxy.jsonio import Json, dig, is_strict_json, json_object, listed
from proxy.text.calls.recovery import MISTRAL_ID

IMAGES = ("image_url", "image", "input_image")  # this and the next are types of a content's parts
_THINKING = ("thinking", "reasoning", "redacted_thinking")
_IMAGE_NOTE = "[An image was left out here, because this model cannot see images.]"


def parts_of(content: Any) -> list[Any]:
    """Returns any content as a list of parts."""
    if isinstance(content, list):
        return content
    if isinstance(content, str):
        return [{"type": "text", "text": content}]
    return [] if content is None else [content]


def as_content(parts: list[Any]) -> str | list[Any]:
    """Returns parts as a content: a plain string where there is only text, since some servers take nothing else."""
    texts = [dig(part, "text") for part in parts]
    return "\n\n".join(filter(None, texts)) if all(isinstance(text, str) for text in texts) else parts


def joined_content(contents: list[Any]) -> str | list[Any]:
    """Joins several contents into one, with a blank line between texts. Empty ones are skipped."""
    return as_content([part for content in contents if content for part in parts_of(content)])


def object_arguments(message: Json) -> Json:
    """Makes the arguments of each call a JSON object, in strict JSON. Broken ones, such as `{"a`, become `{}`."""
    calls = message.get("tool_calls")
    return message | {"tool_calls": list(map(_with_object_arguments, calls))} if isinstance(calls, list) else message


def _with_object_arguments(call: Any) -> Any:
    """Returns the call as it is if its arguments are a strict JSON object, and otherwise with them rewritten."""
    function = dig(call, "function")
    arguments = dig(function, "arguments")
    if not isinstance(function, dict) or isinstance(arguments, dict):
        return call
    value = json_object(arguments) if isinstance(arguments, str) else None
    if value is not None and is_strict_json(str(arguments)):
        return call
    strict = json.dumps(value or {}, ensure_ascii=False).encode(errors="replace").decode()  # half an emoji is refused
    return call | {"function": function | {"arguments": strict}}


def plain_assistant_content(message: Json) -> Json:
    """Moves the thinking parts of an assistant's or a tool's message to `reasoning_content`.

    A content that is null or missing becomes "".
    """
    if message.get("role") not in ("assistant", "tool"):
        return message
    thinking = parts_of_type(message, _THINKING)
    if not thinking:
        return message | {"content": ""} if message.get("content") is None else message
    thoughts = [part.get("thinking") or part.get("text") for part in thinking]
    known = message.get("reasoning_content")
    return message | {
        "content": as_content([part for part in message["content"] if dig(part, "type") not in _THINKING]),
        "reasoning_content": joined_content(thoughts if known in thoughts else [known, *thoughts]),
    }


def text_parts_as_strings(message: Json) -> Json:
    """Turns a content that is a list of text parts into one string."""
    content = message.get("content")
    return message | {"content": as_content(content)} if isinstance(content, list) else message


def text_beside_calls_as_thought(message: Json) -> Json:
    """Moves the text of a message that also has a thought and calls to the end of that thought.

    gpt-oss's template refuses "both content and thinking" beside a call.
    """
    thought, text, calls = map(message.get, ("reasoning_content", "content", "tool_calls"))
    if not (thought and text and calls):
        return message
    return message | {"content": "", "reasoning_content": joined_content([thought, text])}


def nine_character_ids(message: Json) -> Json:
    """Replaces each call id with nine letters and digits, which is all that Mistral's templates take.

    The new id is a hash of the old, so a call and its result get the same one, on every turn.
    """

    def with_id(holder: Json, key: str) -> Json:
        old = dig(holder, key)
        if not isinstance(old, str) or MISTRAL_ID.fullmatch(old):
            return holder
        return holder | {key: hashlib.sha256(old.encode(errors="replace")).hexdigest()[:9]}

    calls = message.get("tool_calls")
    if isinstance(calls, list):
        return message | {"tool_calls": [with_id(call, "id") for call in calls]}
    return with_id(message, "tool_call_id")


def space_if_blank(message: Json) -> Json:
    """Gives a turn with neither text nor calls one space, since Mistral's templates refuse an empty one."""
    is_blank = not (message.get("content") or message.get("tool_calls"))
    return message | {"content": " "} if is_blank and message.get("role") in ("user", "assistant") else message


def images_as_notes(message: Json, note: str = _IMAGE_NOTE) -> Json:
    """Replaces each image with a note, so that the model knows that there was one."""
    if not parts_of_type(message, IMAGES):
        return message
    parts = [{"type": "text", "text": note} if dig(part, "type") in IMAGES else part for part in message["content"]]
    return message | {"content": as_content(parts)}


def parts_of_type(message: Json, types: tuple[str, ...]) -> list[Json]:
    """Returns the parts of a message's content that have one of these types. A string has none."""
    return [part for part in listed(message, "content") if dig(part, "type") in types]
