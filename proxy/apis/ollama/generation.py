"""/api/chat and /api/generate, as OpenAI's requests."""

from collections import defaultdict, deque
from functools import partial
from typing import Any, Literal

from msgspec import Struct

from proxy.apis.base import Answer, GenerationJob, Services
from proxy.apis.chat_request import image_part, schema_format, stream_fields
from proxy.apis.ollama.discovery import known_name, required_model
from proxy.apis.ollama.writer import LineWriter, chat_line, generate_line
from proxy.failure import Failure
from proxy.jsonio import Json, dumps
from proxy.wire.body import Body
from proxy.wire.dialects import (
    CHAT,
    CHAT_PATH,
    COMPLETIONS,
    NATIVE,
    OLLAMA_SAMPLING,
    ClientNeeds,
    OllamaSettings,
    tool_call,
)
from proxy.wire.servers import Server

_ONLY_FOR_OLLAMA = ("keep_alive", "truncate", "shift", "raw")
# The API's own fields that mean nothing to another server. Those that are not known here at all go upstream.
_DROPPED = (*_ONLY_FOR_OLLAMA, "context", "logprobs", "top_logprobs", "width", "height", "steps")
_IMAGE_TYPES = {"/9j/": "jpeg", "R0lG": "gif", "UklG": "webp"}  # by how their base64 begins


class _Function(Struct, gc=False):
    name: str
    arguments: Any = None


class _Call(Struct, gc=False):
    function: _Function
    id: str | None = None


class _Message(Struct, gc=False):
    role: str
    content: str | None = None
    thinking: str | None = None
    images: list[str] | None = None
    tool_calls: list[_Call] | None = None
    tool_call_id: str | None = None
    tool_name: str | None = None


class _Request(Struct):
    """The fields that /api/chat and /api/generate share."""

    stream: bool | None = None
    options: Json | None = None
    think: bool | Literal["low", "medium", "high", "max"] | None = None
    format: Literal["", "json"] | Json | None = None


class _ChatRequest(_Request):
    messages: list[_Message] | None = None
    tools: list[Json] | None = None


class _GenerateRequest(_Request):
    prompt: str | None = None
    suffix: str | None = None
    system: str | None = None
    images: list[str] | None = None
    template: str | None = None
    raw: bool | None = None


def _needs(body: Body, request: _Request, *, has_tools: bool = False) -> ClientNeeds:
    """Returns what the client needs, with the settings that only an Ollama upstream understands."""
    fields = {key: value for key in _ONLY_FOR_OLLAMA if (value := body.get(key)) is not None}
    translated = (*OLLAMA_SAMPLING, "num_predict")
    if options := {key: value for key, value in (request.options or {}).items() if key not in translated}:
        fields["options"] = options
    return ClientNeeds(
        thinking_enabled=None if request.think is None else bool(request.think),
        for_ollama=OllamaSettings(fields, may_be_cut=not has_tools),
    )


async def _load(services: Services, model: str, needs: ClientNeeds) -> Json:
    """Answers a request with no prompt. That is how clients have a model loaded, or with `keep_alive: 0` unloaded."""
    return {"done": True, "done_reason": await services.load_model(model, needs.for_ollama)}


def _common_fields(body: Body, request: _Request) -> Json:
    fields = body.without(*_ChatRequest.__struct_fields__, *_GenerateRequest.__struct_fields__, *_DROPPED)
    fields |= stream_fields(request.stream is not False)
    return fields | _sampling(request.options or {}) | _thinking(request.think) | _format(request.format)


def _chat_fields(request: _ChatRequest) -> Json:
    tools = [{"type": "function"} | tool for tool in request.tools or []]
    return {"messages": _messages(request.messages or [])} | ({"tools": tools} if tools else {})


def _prompt_messages(request: _GenerateRequest) -> list[Json]:
    system = [_Message("system", request.system)] if request.system else []
    return _messages([*system, _Message("user", request.prompt, images=request.images)])


def _sampling(options: Json) -> Json:
    """Translates Ollama's `options` into a chat's sampling fields and output limit."""
    fields = {key: options[key] for key in OLLAMA_SAMPLING if options.get(key) is not None}
    if "repeat_penalty" in fields:  # as vLLM and most NPU servers spell it
        fields["repetition_penalty"] = fields["repeat_penalty"]
    if fields.get("repeat_last_n") == -1:  # the whole context, which newer llama-servers want as a number
        context = options.get("num_ctx")
        fields["repeat_last_n"] = context if isinstance(context, int) and context > 0 else Server().usual_context
    most_tokens = options.get("num_predict")
    if not isinstance(most_tokens, int | None):
        raise Failure.bad_field("options.num_predict", "must be a whole number")
    return fields | ({"max_tokens": most_tokens} if most_tokens and most_tokens > 0 else {})


def _thinking(think: bool | str | None) -> Json:
    if isinstance(think, str):
        return {"reasoning_effort": think}
    return {"reasoning_format": "drop"} if think is False else {}


def _format(format_: str | Json | None) -> Json:
    if isinstance(format_, dict):
        return {"response_format": schema_format(format_)}
    return {"response_format": {"type": "json_object"}} if format_ else {}


def _messages(messages: list[_Message]) -> list[Json]:
    """Translates the messages. A call without an id gets one from its place, so it is the same in every request."""
    translated = []
    unanswered = _UnansweredCalls([])
    for position, message in enumerate(messages):
        out: Json = {"role": message.role, "content": _content(message.content or "", message.images or [])}
        if message.thinking:
            out["reasoning_content"] = message.thinking
        if message.tool_calls:
            numbered = enumerate(message.tool_calls)
            out["tool_calls"] = [_call(call, f"call_{position}_{number}") for number, call in numbered]
            unanswered = _UnansweredCalls(out["tool_calls"])
        if message.role == "tool":
            out["tool_call_id"] = unanswered.take_id(message) or f"call_{position}"
        translated.append(out)
    return translated


class _UnansweredCalls:
    """The calls of the assistant's latest turn, which gives each result the id of its own.

    Ollama's tool results need not name their call: then it is the first of that tool, else the first of all.
    """

    def __init__(self, calls: list[Json]) -> None:
        self._ids = deque(call["id"] for call in calls)
        self._ids_by_tool: defaultdict[str | None, deque[str]] = defaultdict(deque)
        for call in calls:
            self._ids_by_tool[call["function"]["name"]].append(call["id"])
        self._answered: set[str | None] = set()

    def take_id(self, result: _Message) -> str | None:
        call_id = result.tool_call_id or self._first(self._ids_by_tool[result.tool_name]) or self._first(self._ids)
        self._answered.add(call_id)
        return call_id

    def _first(self, ids: deque[str]) -> str | None:
        while ids and ids[0] in self._answered:
            ids.popleft()
        return ids.popleft() if ids else None


def _content(text: str, images: list[str]) -> str | list[Json]:
    return [*map(_image, images), {"type": "text", "text": text}] if images else text


def _image(data: str) -> Json:
    is_url = data.startswith("data:")
    return image_part(data if is_url else f"data:image/{_IMAGE_TYPES.get(data[:4], 'png')};base64,{data}")


def _call(call: _Call, fallback_id: str) -> Json:
    arguments = call.function.arguments or {}
    text = arguments if isinstance(arguments, str) else dumps(arguments).decode()
    return tool_call(call.id or fallback_id, call.function.name, text)


async def chat(services: Services) -> Answer:
    """Answers /api/chat."""
    body = await services.body()
    name = required_model(body.model)
    request = body.read_as(_ChatRequest)
    fields = _common_fields(body, request) | _chat_fields(request)
    model = fields["model"] = await known_name(services, name, CHAT_PATH)
    needs = _needs(body, request, has_tools=bool(request.tools))
    if not request.messages:
        return chat_line(model, {}) | await _load(services, model, needs)
    needs = needs._replace(has_images=any(message.images for message in request.messages))
    return GenerationJob(CHAT, CHAT_PATH, Body(fields), partial(LineWriter, partial(chat_line, model)), needs)


async def generate(services: Services) -> Answer:
    """Answers /api/generate: as a chat, or with `raw` or `suffix` on one of the upstream's text routes."""
    body = await services.body()
    name = required_model(body.model)
    request = body.read_as(_GenerateRequest)
    if request.template and not request.raw:
        raise Failure.bad_field("template", "is not supported: the upstream applies its own. Use `raw` instead")
    fields = _common_fields(body, request)
    model = fields["model"] = await known_name(services, name, CHAT_PATH)
    writer = partial(LineWriter, partial(generate_line, model))
    needs = _needs(body, request)._replace(has_images=bool(request.images), fills_middle=bool(request.suffix))
    if not (request.prompt or request.suffix or request.images):
        return generate_line(model, {}) | await _load(services, model, needs)
    if not (request.raw or request.suffix):
        fields["messages"] = _prompt_messages(request)
        return GenerationJob(CHAT, CHAT_PATH, Body(fields), writer, needs)
    if request.images:
        raise Failure.bad_field("images", "cannot be sent with `raw` or `suffix`")
    if request.suffix and await services.has_infill(model):
        fields |= {"input_prefix": request.prompt or "", "input_suffix": request.suffix}
        return GenerationJob(NATIVE, "/infill", Body(fields), writer, needs)
    fields |= {"prompt": request.prompt or ""} | ({"suffix": request.suffix} if request.suffix else {})
    return GenerationJob(COMPLETIONS, COMPLETIONS.path, Body(fields), writer, needs)
