"""Ollama's /api/chat, as a translation to and from chat completions."""

from typing import Any

from proxy.failure import Failure
from proxy.jsonio import Json, dig, dumps, loads
from proxy.plan import Plan
from proxy.wire.body import Body
from proxy.wire.delta import Delta
from proxy.wire.models import timestamp
from proxy.wire.writers import Joined, WholeWriter

_OPTIONS = (
    *("temperature", "top_k", "top_p", "min_p", "typical_p", "seed", "stop", "repeat_last_n", "repeat_penalty"),
    *("presence_penalty", "frequency_penalty", "mirostat", "mirostat_tau", "mirostat_eta"),
)
_IMAGE_TYPES = {"/9j/": "jpeg", "R0lG": "gif", "UklG": "webp"}  # by how their base64 begins
_WORDS = {str: "a string", list: "a list", dict: "an object", int: "a whole number"}


def chat_request(body: Body) -> Json:
    if not body.model:
        raise Failure.bad_field("model", "is required; /api/tags lists the models")
    stream = body.get("stream") is None or body.flag("stream")
    messages = _messages(_expect(body.get("messages"), list, "messages"))
    chat: Json = {"model": body.model, "messages": messages, "stream": stream}
    if stream:
        chat["stream_options"] = {"include_usage": True}

    options = _expect(body.get("options"), dict, "options")
    chat |= {key: options[key] for key in _OPTIONS if options.get(key) is not None}
    if _expect(options.get("num_predict"), int, "options.num_predict") > 0:
        chat["max_tokens"] = options["num_predict"]
    if tools := _expect(body.get("tools"), list, "tools"):
        chat["tools"] = [{"type": "function"} | _expect(tool, dict, "tools[]") for tool in tools]
    chat |= {key: value for key in ("start_strings", "reasoning_format") if (value := body.get(key)) is not None}

    match body.get("think"):
        case None:
            pass
        case True:
            chat["chat_template_kwargs"] = {"enable_thinking": True}
        case False:
            chat |= {"chat_template_kwargs": {"enable_thinking": False}, "reasoning_format": "drop"}
        case "low" | "medium" | "high" | "max" as effort:
            chat["reasoning_effort"] = effort
            chat["chat_template_kwargs"] = {"enable_thinking": True, "reasoning_effort": effort}
        case _:
            raise Failure.bad_field("think", 'must be true, false, "low", "medium", "high" or "max"')
    match body.get("format"):
        case None | "":
            pass
        case "json":
            chat["response_format"] = {"type": "json_object"}
        case dict() as schema:
            chat["response_format"] = {"type": "json_schema", "json_schema": {"name": "reply", "schema": schema}}
        case _:
            raise Failure.bad_field("format", 'must be "json" or a JSON schema')
    return chat


def _expect(value: Any, kind: type, name: str) -> Any:
    """The value, or its kind's empty one if it is absent."""
    if value is not None and not isinstance(value, kind):
        raise Failure.bad_field(name, f"must be {_WORDS[kind]}")
    return kind() if value is None else value


def _messages(messages: list[Any]) -> list[Json]:
    translated = []
    unanswered: list[Json] = []  # Ollama's tool results need not name their call
    for position, message in enumerate(messages):
        name = f"messages[{position}]"
        if not isinstance(dig(message, "role"), str):
            raise Failure.bad_field(name, "must be an object with a `role`")
        out = {"role": message["role"], "content": _content(message, name)}
        if thinking := _expect(message.get("thinking"), str, f"{name}.thinking"):
            out["reasoning_content"] = thinking
        if calls := _expect(message.get("tool_calls"), list, f"{name}.tool_calls"):
            out["tool_calls"] = [_call(call, f"call_{position}_{n}", name) for n, call in enumerate(calls)]
            unanswered = list(out["tool_calls"])
        if message["role"] == "tool":
            given, tool = message.get("tool_call_id"), message.get("tool_name")
            call = next((c for c in unanswered if c["id"] == given or (not given and _name(c) == tool)), None)
            if call := call or (unanswered[0] if unanswered and not given else None):
                unanswered.remove(call)
            out["tool_call_id"] = given or (call["id"] if call else f"call_{position}")
        translated.append(out)
    return translated


def _name(call: Any) -> Any:
    return dig(call, "function", "name")


def _content(message: Json, name: str) -> str | list[Json]:
    text: str = _expect(message.get("content"), str, f"{name}.content")
    parts: list[Json] = []
    for image in _expect(message.get("images"), list, f"{name}.images"):
        url = _expect(image, str, f"{name}.images[]")
        if not url.startswith("data:"):
            url = f"data:image/{_IMAGE_TYPES.get(url[:4], 'png')};base64,{url}"
        parts.append({"type": "image_url", "image_url": {"url": url}})
    return [*parts, {"type": "text", "text": text}] if parts else text


def _call(call: Any, fallback_id: str, name: str) -> Json:
    if not isinstance(_name(call), str):
        raise Failure.bad_field(f"{name}.tool_calls", "must hold objects with a `function.name`")
    arguments = call["function"].get("arguments") or {}
    function = {
        "name": _name(call),
        "arguments": arguments if isinstance(arguments, str) else dumps(arguments).decode(),
    }
    return {"id": call.get("id") or fallback_id, "type": "function", "function": function}


def line(model: str, message: Json | None = None, **fields: Any) -> bytes:
    message = {"role": "assistant", "content": ""} | (message or {})
    return dumps({"model": model, "created_at": timestamp(), "message": message, "done": False} | fields) + b"\n"


class OllamaWriter:
    """Text streams as it comes. A tool call is sent whole, with its arguments as an object."""

    def __init__(self, plan: Plan) -> None:
        self._model = plan.asked_model
        self._stream = plan.stream
        self._kept = Joined(plan.limits.reply_bytes)
        self._top: Json = {}
        self.content_type = "application/x-ndjson" if plan.stream else WholeWriter.content_type
        self.ping = line(self._model)  # a comment is not valid here

    def write(self, head: Json, delta: Delta) -> bytes:
        self._top |= delta.top
        if self._stream and (delta.content or delta.reasoning):
            return line(self._model, _message(delta))
        if delta.index is not None:
            self._kept.add(delta)
        return b""

    def end(self, head: Json, failure: Failure | None) -> bytes:
        kept = self._kept.result()
        try:
            message = None if failure else _message(kept)
        except Failure as unreadable:
            if not self._stream:
                raise
            failure = unreadable
        if failure:
            return dumps({"error": failure.message}) + b"\n"
        totals = {"done": True, "done_reason": "length" if kept.finish == "length" else "stop", **_totals(self._top)}
        if self._stream and kept.calls:
            return line(self._model, message) + line(self._model, **totals)
        return line(self._model, message, **totals)


def _message(delta: Delta) -> Json:
    calls = []
    for index, call in enumerate(delta.calls):
        try:
            arguments = loads(call["function"]["arguments"] or "{}")
        except ValueError:
            arguments = None
        if not isinstance(arguments, dict):
            problem = "the output limit cut off a tool call" if delta.finish == "length" else "a tool call is malformed"
            raise Failure.unreadable(f"{problem}: its arguments are not a JSON object")
        calls.append({"id": call["id"], "function": {"index": index, "name": _name(call), "arguments": arguments}})
    fields = {"content": delta.content, "thinking": delta.reasoning, "tool_calls": calls}
    return {key: value for key, value in fields.items() if value}


def _totals(top: Json) -> Json:
    counts = {"prompt_eval_count": "prompt_tokens", "eval_count": "completion_tokens"}
    spans = {"prompt_eval_duration": "prompt_ms", "eval_duration": "predicted_ms"}
    totals = {key: n for key, source in counts.items() if isinstance(n := dig(top, "usage", source), int)}
    times = {
        key: int(ms * 1e6) for key, source in spans.items() if isinstance(ms := dig(top, "timings", source), float)
    }
    return totals | times | ({"total_duration": sum(times.values())} if times else {})
