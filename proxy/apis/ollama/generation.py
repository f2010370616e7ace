"""/api/chat and /api/generate."""

from functools import partial

from proxy.apis.base import Answer, GenerationJob, Services
from proxy.apis.ollama.discovery import known_name
from proxy.apis.ollama.request import (
    ChatRequest,
    GenerateRequest,
    chat_fields,
    common_fields,
    prompt_messages,
    required_model,
)
from proxy.apis.ollama.writer import LineWriter, chat_line, generate_line
from proxy.failure import Failure
from proxy.wire.body import Body
from proxy.wire.dialects import CHAT, CHAT_PATH, COMPLETIONS, NATIVE, ClientNeeds

_LOADED = {"done": True, "done_reason": "load"}  # a request with no prompt is how Ollama's clients have a model loaded


async def chat(services: Services) -> Answer:
    body = await services.body()
    name, request = required_model(body.model), body.read_as(ChatRequest)
    fields = common_fields(body, request) | chat_fields(request)
    model = fields["model"] = await known_name(services, name, CHAT_PATH)
    if not request.messages:
        return chat_line(model, {}) | _LOADED
    needs = ClientNeeds(
        thinking_enabled=request.thinking_enabled, has_images=any(one.images for one in request.messages)
    )
    return GenerationJob(CHAT, CHAT_PATH, Body(fields), partial(LineWriter, partial(chat_line, model)), needs)


async def generate(services: Services) -> Answer:
    body = await services.body()
    name, request = required_model(body.model), body.read_as(GenerateRequest)
    if request.template and not request.raw:
        raise Failure.bad_field("template", "is not supported: the upstream applies its own. Use `raw` instead")
    fields = common_fields(body, request)
    model = fields["model"] = await known_name(services, name, CHAT_PATH)
    writer = partial(LineWriter, partial(generate_line, model))
    needs = ClientNeeds(
        thinking_enabled=request.thinking_enabled, has_images=bool(request.images), fills_middle=bool(request.suffix)
    )
    if not (request.prompt or request.suffix or request.images):
        return generate_line(model, {}) | _LOADED
    if not (request.raw or request.suffix):
        fields["messages"] = prompt_messages(request)
        return GenerationJob(CHAT, CHAT_PATH, Body(fields), writer, needs)
    if request.images:
        raise Failure.bad_field("images", "cannot be sent with `raw` or `suffix`")
    if request.suffix and await services.is_llama_server(model):  # its /v1/completions ignores a suffix
        fields |= {"input_prefix": request.prompt or "", "input_suffix": request.suffix}
        return GenerationJob(NATIVE, "/infill", Body(fields), writer, needs)
    fields |= {"prompt": request.prompt or ""} | ({"suffix": request.suffix} if request.suffix else {})
    return GenerationJob(COMPLETIONS, COMPLETIONS.path, Body(fields), writer, needs)
