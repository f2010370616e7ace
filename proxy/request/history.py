"""Reasoning in a request's earlier assistant messages: put where chat templates read it, or removed."""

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
    if len(body.objects("messages")) > _MOST_MESSAGES:
        raise Failure.bad_field("messages", f"has more than {_MOST_MESSAGES:,}, too many for `history_reasoning`")
    _edit_earlier(body, lambda message: _edited(message, tags, restore) if role_of(message) == "assistant" else message)


def fill_reasoning_content(body: Body) -> None:
    """Templates read earlier thoughts only from that field. VS Code's own counts where a tool loop needs it."""
    if body.has_in_a_message(*_FIELDS[1:]):
        _edit_earlier(body, _filled)


def _edit_earlier(body: Body, edit: Callable[[Json], Json]) -> None:
    """The last message is left, since an assistant's is a prefill there."""
    messages = body.objects("messages")
    if (edited := [*map(edit, messages[:-1]), *messages[-1:]]) != messages:
        body.replace("messages", edited)


def _filled(message: Json) -> Json:
    fields = [field for field in _FIELDS if field != "cot_summary" or "tool_calls" in message]
    field = next((one for one in fields if (text := decoded(message.get(one))) and isinstance(text, str)), None)
    return message | {"reasoning_content": message[field]} if field else message


def copy_reasoning_to(body: Body, field: str) -> None:
    """For a server that reads earlier reasoning from the field in which it sends it."""
    if body.has_in_a_message("reasoning_content"):
        messages = body.objects("messages")
        body.replace(
            "messages", [{field: m["reasoning_content"]} | m if "reasoning_content" in m else m for m in messages]
        )


def without_thought(message: Json) -> Json:
    return {key: value for key, value in message.items() if key not in (*_FIELDS, "cot_id")}


def _edited(message: Json, tags: Tags, restore: bool) -> Json:
    edited = without_thought(message)
    candidates = [decoded(message.get(key)) for key in _FIELDS]
    content = decoded(message.get("content"))
    in_parts = isinstance(content, list) and bool(content)
    text = dig(content[0], "text") if in_parts else content
    if isinstance(text, str) and text.lstrip().startswith(tuple([opener for opener, _ in tags])):
        parser = ReasoningParser(tags, limit=len(text))
        pieces = parser.feed(Piece("answer", text)) + parser.flush()
        if (answer := text_of(pieces, "answer")) != text:
            candidates.append(text_of(pieces, "reasoning"))
            edited["content"] = [content[0] | {"text": answer}, *content[1:]] if in_parts else answer
    if restore and (found := next((one for one in candidates if one and isinstance(one, str)), None)):
        edited["reasoning_content"] = message["reasoning_content"] if found is candidates[0] else found
        if decoded(message.get("reasoning")) == found:  # the only one that Ollama reads
            edited["reasoning"] = message["reasoning"]
    return edited
