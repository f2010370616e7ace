"""Puts the reasoning of a request's earlier assistant messages where chat templates read it, or removes it.

Clients send an earlier thought back in one of four fields, or in tags at the start of the content. Templates read only
`reasoning_content`. The config's `history_reasoning` says what happens:

the message has               | keep                     | restore                  | drop
------------------------------+--------------------------+--------------------------+-----------
reasoning_text: "a"           | also `reasoning_content` | only `reasoning_content` | no thought
content: "<think>a</think>b"  | stays as it is           | thought "a", content "b" | content "b"
"""

from collections.abc import Callable

from proxy.failure import Failure
from proxy.jsonio import Json, decoded, dig
from proxy.text.pieces import Piece, text_of
from proxy.text.tags import Tags
from proxy.text.think import ReasoningParser
from proxy.wire.body import Body, role_of

_MOST_MESSAGES = 20_000
_FIELDS = ("reasoning_content", "cot_summary", "reasoning_text", "reasoning")  # the first with text wins


def edit_history(body: Body, tags: Tags, *, restore: bool) -> None:
    """Removes the thoughts of earlier assistant messages, or with `restore` moves them to `reasoning_content`."""
    if len(body.objects("messages")) > _MOST_MESSAGES:
        raise Failure.bad_field("messages", f"has more than {_MOST_MESSAGES:,}, too many for `history_reasoning`")
    _edit_earlier(body, lambda message: _edited(message, tags, restore) if role_of(message) == "assistant" else message)


def fill_reasoning_content(body: Body) -> None:
    """Copies earlier thoughts from other fields to `reasoning_content`, the only one that templates read."""
    if body.has_in_a_message(*_FIELDS[1:]):
        _edit_earlier(body, _filled)


def _edit_earlier(body: Body, edit: Callable[[Json], Json]) -> None:
    """Applies `edit` to every message but the last, since an assistant's message is a prefill there."""
    messages = body.objects("messages")
    edited = [*map(edit, messages[:-1]), *messages[-1:]]
    if edited != messages:
        body.replace("messages", edited)


def _filled(message: Json) -> Json:
    """Returns the message with its thought in `reasoning_content` too.

    VS Code's own field, `cot_summary`, counts only beside a call, where a tool loop needs it.
    """
    for field in _FIELDS:
        if field == "cot_summary" and "tool_calls" not in message:
            continue
        text = decoded(message.get(field))
        if text and isinstance(text, str):
            return message | {"reasoning_content": message[field]}
    return message


def copy_reasoning_to(body: Body, field: str) -> None:
    """Copies each message's `reasoning_content` to `field`, unless it has that already.

    It is for a server that reads earlier reasoning from the field in which it sends it, such as `reasoning`.
    """

    def with_copy(message: Json) -> Json:
        return {field: message["reasoning_content"]} | message if "reasoning_content" in message else message

    if body.has_in_a_message("reasoning_content"):
        body.replace("messages", list(map(with_copy, body.objects("messages"))))


def without_thought(message: Json) -> Json:
    """Returns the message without any field that holds a thought, or VS Code's id for one."""
    return {key: value for key, value in message.items() if key not in (*_FIELDS, "cot_id")}


def _edited(message: Json, tags: Tags, restore: bool) -> Json:
    """Returns an assistant's message with no thought in its fields or its content, but for a restored one."""
    edited = without_thought(message)
    candidates = [decoded(message.get(key)) for key in _FIELDS]
    content = decoded(message.get("content"))
    in_parts = isinstance(content, list) and bool(content)
    text = dig(content[0], "text") if in_parts else content
    if isinstance(text, str) and text.lstrip().startswith(tuple([opener for opener, _ in tags])):
        parser = ReasoningParser(tags, limit=len(text))
        pieces = parser.feed(Piece("answer", text)) + parser.flush()
        answer = text_of(pieces, "answer")
        if answer != text:
            candidates.append(text_of(pieces, "reasoning"))
            edited["content"] = [content[0] | {"text": answer}, *content[1:]] if in_parts else answer
    found = next((thought for thought in candidates if thought and isinstance(thought, str)), None)
    if restore and found:
        edited["reasoning_content"] = message["reasoning_content"] if found is candidates[0] else found
        if decoded(message.get("reasoning")) == found:  # the only one that Ollama reads
            edited["reasoning"] = message["reasoning"]
    return edited
