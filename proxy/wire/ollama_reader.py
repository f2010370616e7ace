"""Reads a response in Ollama's own API, as the same deltas that OpenAI's would give.

Ollama sends one JSON object on each line. The last has `done`, and the counts:

    {"message": {"role": "assistant", "content": "", "thinking": "Hm"}, "done": false}
    {"message": {"role": "assistant", "content": "Hi"}, "done": false}
    {"message": {"content": ""}, "done": true, "done_reason": "stop", "prompt_eval_count": 9, "eval_count": 2}
"""

from collections.abc import Iterator
from typing import Any

import msgspec
from msgspec import Raw

from proxy.jsonio import Json, dig, listed
from proxy.text.pieces import Piece
from proxy.wire.delta import NO_EXTRAS, Delta, Token
from proxy.wire.dialects import CHAT
from proxy.wire.reader import Reader

_DURATIONS = {"prompt_eval_duration": "prompt_ms", "eval_duration": "predicted_ms"}  # Ollama's, and llama-server's


class _Message(msgspec.Struct, forbid_unknown_fields=True, gc=False):
    role: Raw = Raw()
    content: str = ""
    thinking: str = ""


class _TokenLine(msgspec.Struct, forbid_unknown_fields=True, gc=False):
    """The commonest line by far: one token of a chat. Any other is read field by field."""

    done: bool
    message: _Message
    model: Raw = Raw()
    created_at: Raw = Raw()


_decode_token_line = msgspec.json.Decoder(_TokenLine).decode


class OllamaReader(Reader):
    """A `Reader` for Ollama's lines. It rewrites each as OpenAI's event, and leaves the rest to its base.

    `UpstreamRequest.new_reader` picks it for a request that was translated into Ollama's API.
    """

    _calls: int = 0  # how many calls have come so far, which numbers the next. Each comes whole

    def feed(self, data: bytes) -> Iterator[Token | Delta]:
        """Yields what the bytes complete. Once text has begun, a line with one plain token takes the typed decode."""
        framer = self.framer
        for line in framer.lines(data):
            may_be_token = self._choices_with_text and not framer.in_event and len(line) <= framer.limit
            piece = _token_in(line) if may_be_token else None
            if piece:
                yield Token(0, piece, NO_EXTRAS)
                continue
            yield from self._deltas(framer.read_line(line))
            if self.done:
                return

    def _read_event(self, event: Any, whole: bool) -> list[Delta]:
        """Rewrites one of Ollama's objects as OpenAI's event, and reads that."""
        if not isinstance(event, dict) or "done" not in event:  # an error
            return super()._read_event(event, whole)
        self.done = event["done"] is True
        is_whole = self.done and self.head is None
        choice = self._text_fields(event, is_whole=is_whole)
        if logprobs := event.get("logprobs"):
            choice["logprobs"] = {"content": logprobs}
        as_openai: Json = {"model": event.get("model"), "choices": [choice]}
        if self.done:
            choice["finish_reason"] = event.get("done_reason") or "stop"
            as_openai["usage"] = _usage(event)
            self.timings = {ours: event[own] / 1e6 for own, ours in _DURATIONS.items() if type(event.get(own)) is int}
        return super()._read_event(as_openai, is_whole)

    def _text_fields(self, event: Json, *, is_whole: bool) -> Json:
        """Returns the fields of OpenAI's choice that hold this object's thought, text and calls."""
        if self.dialect is not CHAT:
            thought = event.get("thinking")  # which a text completion has no field for
            parts = [{"type": "thinking", "text": thought}, {"type": "text", "text": event.get("response")}]
            return {"text": parts}
        message = event.get("message")
        fields = {"content": dig(message, "content"), "thinking": dig(message, "thinking"), "tool_calls": []}
        for call in listed(message, "tool_calls"):
            function = {"name": dig(call, "function", "name"), "arguments": dig(call, "function", "arguments") or {}}
            fields["tool_calls"].append({"index": self._calls, "id": dig(call, "id"), "function": function})
            self._calls += 1
        return {"message" if is_whole else "delta": fields}


def _token_in(line: bytes) -> Piece | None:
    """Returns the piece in a line that has either an answer's token or a thought's, and None for any other line."""
    try:
        event = _decode_token_line(line)
    except (msgspec.MsgspecError, UnicodeError, RecursionError):
        return None
    message = event.message
    if event.done or bool(message.content) == bool(message.thinking):
        return None
    return Piece("answer", message.content) if message.content else Piece("reasoning", message.thinking)


def _usage(last_line: Json) -> Json:
    """Returns the last line's counts as OpenAI's `usage`, or {} if it has none."""
    prompt = last_line.get("prompt_eval_count")
    output = last_line.get("eval_count")
    if prompt is None and output is None:
        return {}
    usage: Json = {"prompt_tokens": prompt or 0, "completion_tokens": output or 0}
    cached = last_line.get("prompt_eval_cached_count")
    if cached is not None:
        usage["prompt_tokens_details"] = {"cached_tokens": cached}
    return usage
