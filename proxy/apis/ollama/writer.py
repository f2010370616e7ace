"""Writes a reply as Ollama does: one JSON object on each line."""

import time
from collections.abc import Callable
from functools import lru_cache

from proxy.apis.joined import JSON_TYPE, JoinedChoice, JoinedReply
from proxy.failure import Failure
from proxy.jsonio import Json, dig, dumps, exact_object
from proxy.wire.events import Event, Text, Usage, WriterOptions, usage_from_timings

_COUNTS = {"prompt_eval_count": "prompt_tokens", "eval_count": "completion_tokens"}  # Ollama's name, and OpenAI's
_DURATIONS = {"prompt_eval_duration": "prompt_ms", "eval_duration": "predicted_ms"}  # Ollama's, and llama-server's


def error_body(failure: Failure) -> Json:
    return {"error": failure.message}


def timestamp() -> str:
    return _spelled_time(int(time.time()))


@lru_cache(maxsize=1)
def _spelled_time(second: int) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(second))


def chat_line(model: str, message: Json) -> Json:
    message = {"role": "assistant", "content": ""} | message
    return {"model": model, "created_at": timestamp(), "message": message, "done": False}


def generate_line(model: str, message: Json) -> Json:
    thought = {"thinking": message["thinking"]} if "thinking" in message else {}
    return {"model": model, "created_at": timestamp(), "response": message.get("content", ""), **thought, "done": False}


class LineWriter:
    """Writes a reply for /api/chat or /api/generate, whose lines `line_for` shapes.

    Text streams as it comes. Tool calls are sent whole at the end, with their arguments as objects.
    """

    def __init__(self, line_for: Callable[[Json], Json], options: WriterOptions) -> None:
        self._line_for = line_for
        self._stream = options.stream
        self._kept = JoinedReply(options.reply_bytes)
        self.content_type = "application/x-ndjson" if options.stream else JSON_TYPE

    def write(self, event: Event) -> bytes:
        if self._stream and type(event) is Text and event.kind != "call":
            return self._line({"content" if event.kind == "answer" else "thinking": event.text})
        self._kept.add(event)
        return b""

    def ping(self) -> bytes:
        return self._line({})  # a comment is not valid here

    def end(self, failure: Failure | None) -> bytes:
        choice = self._kept.choices[0]
        if failure:
            return dumps(error_body(failure)) + b"\n"
        message = _message(choice)
        reason = "length" if choice.finish.reason == "length" else "stop"
        ending = {"done": True, "done_reason": reason, **_totals(self._kept.usage)}
        if self._stream and message:
            return self._line(message) + self._line({}, ending)
        return self._line(message, ending)

    def _line(self, message: Json, ending: Json | None = None) -> bytes:
        return dumps(self._line_for(message) | (ending or {})) + b"\n"


def _message(choice: JoinedChoice) -> Json:
    """Returns what was kept of the reply. It fails on arguments that are no object, which this API cannot carry."""
    calls = []
    for call in choice.calls:
        if (arguments := exact_object(call.arguments or "{}")) is None:
            is_cut = choice.finish.reason == "length"
            problem = "the output limit cut off a tool call" if is_cut else "a tool call is malformed"
            raise Failure.unreadable(f"{problem}: its arguments are not a JSON object")
        calls.append({"id": call.id, "function": {"index": call.index, "name": call.name, "arguments": arguments}})
    fields = {"content": choice.answer.text(), "thinking": choice.reasoning.text(), "tool_calls": calls}
    return {key: value for key, value in fields.items() if value}


def _totals(usage: Usage) -> Json:
    """Returns the counts and the durations, as far as the upstream gave them, under Ollama's names."""
    tokens = usage.tokens or usage_from_timings(usage.timings)
    counts = {key: count for key, source in _COUNTS.items() if isinstance(count := dig(tokens, source), int)}
    nanoseconds = {
        key: int(milliseconds * 1e6)
        for key, source in _DURATIONS.items()
        if isinstance(milliseconds := dig(usage.timings, source), int | float)
    }
    return counts | nanoseconds | ({"total_duration": sum(nanoseconds.values())} if nanoseconds else {})
