"""Where text sits in each API: chat completions, text completions, and llama-server's own.

Reading is tolerant and knows no vendor. Writing gives the API's regular shape.
"""

from collections.abc import Sequence
from typing import Any

from proxy.failure import Failure
from proxy.jsonio import Json, dig
from proxy.wire.delta import Delta

_REASONING = ("reasoning_content", "reasoning", "reasoning_text", "thinking")


class Api:
    """OpenAI's text completions, and what the other two share with it."""

    name = "completions"
    chunk_object = whole_object = "text_completion"
    done = b"data: [DONE]\n\n"
    own_keys = frozenset({"choices", "usage"})  # an event has one of them, unless it is something else

    def read(self, event: Json, whole: bool) -> list[Delta]:
        """Takes `event` apart; what is left of it becomes each delta's `top`."""
        choices = event.pop("choices", None) or []
        if not isinstance(choices, list) or not all(isinstance(choice, dict) for choice in choices):
            raise Failure.unreadable("`choices` is not a list of objects")
        verbose = _taken(event, "__verbose")  # llama-server's copy of the raw text
        deltas = []
        for position, choice in enumerate(choices):
            if choice.get("error"):
                raise Failure.reported(choice)
            finish = str(choice.pop("finish_reason", None) or "").lower()
            delta = Delta(
                index=choice.pop("index", position),
                finish=None if finish in ("", "null", "none") else finish,
                top=event,
                choice=choice,
                aligned=_taken(choice, "logprobs", "token_ids") | verbose,
            )
            self._read_text(choice, delta, whole)
            deltas.append(delta)
        return deltas or [Delta(index=None, top=event)]

    def _read_text(self, choice: Json, delta: Delta, whole: bool) -> None:
        delta.content = _text(choice.pop("text", None))

    def chunk(self, head: Json, delta: Delta, reasoning_fields: Sequence[str]) -> Json:
        choices = [] if delta.index is None else [self._choice(delta, reasoning_fields, whole=False)]
        return {**delta.top, **head, "object": self.chunk_object, "choices": choices, **_verbose(delta)}

    def whole(self, head: Json, deltas: list[Delta], top: Json, reasoning_fields: Sequence[str]) -> Any:
        choices = [self._choice(delta, reasoning_fields, whole=True) for delta in deltas]
        return {**top, **head, "object": self.whole_object, "choices": choices, **_verbose(deltas[0])}

    def _choice(self, delta: Delta, reasoning_fields: Sequence[str], whole: bool) -> Json:
        choice = {**delta.choice, **delta.aligned, "index": delta.index, "finish_reason": delta.finish}
        choice.pop("__verbose", None)
        return choice | self._write_text(delta, reasoning_fields, whole)

    def _write_text(self, delta: Delta, reasoning_fields: Sequence[str], whole: bool) -> Json:
        return {"text": delta.content}


class Chat(Api):
    name = "chat"
    chunk_object, whole_object = "chat.completion.chunk", "chat.completion"

    def _read_text(self, choice: Json, delta: Delta, whole: bool) -> None:
        streamed, message = choice.pop("delta", None), choice.pop("message", None)
        if message and (streamed is None or whole):
            delta.finish = delta.finish or ("stop" if whole and not streamed else None)
        else:
            message = streamed or {}
        if not isinstance(message, dict):
            raise Failure.unreadable("a delta or message is not an object")
        message.pop("role", None)
        delta.content = _text(message.pop("content", None))
        for key in _REASONING:
            if key in message and isinstance(message[key], str | None):
                text = message.pop(key) or ""
                delta.reasoning = delta.reasoning or text
        delta.calls = message.pop("tool_calls", None) or []
        if not isinstance(delta.calls, list) or not all(isinstance(call, dict) for call in delta.calls):
            raise Failure.unreadable("`tool_calls` is not a list of objects")
        if message is not streamed:  # each entry is a call of its own, whatever its index says
            delta.calls = [call | {"index": position} for position, call in enumerate(delta.calls)]
        delta.message = message

    def _write_text(self, delta: Delta, reasoning_fields: Sequence[str], whole: bool) -> Json:
        message: Json = {"role": "assistant", "content": None} if delta.role else {}
        message |= delta.message
        if delta.content or (whole and not delta.calls):
            message["content"] = delta.content
        if delta.reasoning:
            message |= dict.fromkeys(reasoning_fields, delta.reasoning)
        if delta.calls:
            message["tool_calls"] = delta.calls
        return {"message" if whole else "delta": message}


class Native(Api):
    """llama-server's /completion and /infill: an event is one choice, and the last has `stop: true`."""

    name = "native"
    done = b""
    own_keys = frozenset({"content", "stop"})

    def read(self, event: Json, whole: bool) -> list[Delta]:
        ended = event.pop("stop", None) or whole
        return [
            Delta(
                index=event.pop("index", 0),
                content=_text(event.pop("content", None)),
                finish=("length" if event.get("stop_type") == "limit" else "stop") if ended else None,
                aligned=_taken(event, "tokens", "completion_probabilities"),
                top=event,
            )
        ]

    def chunk(self, head: Json, delta: Delta, reasoning_fields: Sequence[str]) -> Json:
        event = {"index": delta.index, "content": delta.content, "stop": bool(delta.finish), **delta.top}
        if "model" in event:
            event["model"] = head["model"]
        if delta.stop_string:
            event |= {"stop_type": "word", "stopping_word": delta.stop_string}
        return event | delta.aligned

    def whole(self, head: Json, deltas: list[Delta], top: Json, reasoning_fields: Sequence[str]) -> Any:
        results = [self.chunk(head, delta, ()) for delta in deltas]
        return results if len(results) > 1 else results[0]


def _taken(fields: Json, *keys: str) -> Json:
    return {key: fields.pop(key) for key in keys if fields.get(key)}


def _verbose(delta: Delta) -> Json:
    return {"__verbose": delta.aligned["__verbose"]} if "__verbose" in delta.aligned else {}


def _text(value: Any) -> str:
    if value is None or isinstance(value, str):
        return value or ""
    if isinstance(value, list) and all(isinstance(dig(part, "text"), str) for part in value):
        return "".join(part["text"] for part in value)
    raise Failure.unreadable("its text is not a string")


CHAT, COMPLETIONS, NATIVE = Chat(), Api(), Native()
CHAT_PATH = "/v1/chat/completions"
BY_PATH = {
    CHAT_PATH: CHAT,
    "/chat/completions": CHAT,
    "/v1/completions": COMPLETIONS,
    "/completion": NATIVE,
    "/completions": NATIVE,
    "/infill": NATIVE,
}
