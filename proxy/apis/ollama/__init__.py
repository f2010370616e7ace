"""Ollama's API: chat is translated to chat completions, and the discovery calls are answered by the proxy."""

from functools import partial

from proxy.apis.base import Answer, ClientApi, Endpoint, GenerationJob, Services, refusing
from proxy.apis.ollama import discovery
from proxy.apis.ollama.request import chat_request
from proxy.apis.ollama.writer import ChatWriter, chat_line, error_body
from proxy.wire.body import Body
from proxy.wire.dialects import CHAT, CHAT_PATH

_MANAGEMENT = ("pull", "push", "create", "copy", "delete", "blobs")
_INSTEAD = {"generate": "/api/chat or /v1/completions", "embed": "/v1/embeddings", "embeddings": "/v1/embeddings"}


async def _chat(services: Services) -> Answer:
    request = chat_request(await services.body())
    model = request["model"] = await discovery.known_name(services, request["model"], CHAT_PATH)
    if not request["messages"]:  # how Ollama's clients have a model loaded
        return chat_line(model, {}) | {"done": True, "done_reason": "load"}
    return GenerationJob(CHAT, CHAT_PATH, Body(request), partial(ChatWriter, model))


API = ClientApi(
    endpoints={
        "/api/chat": Endpoint(_chat),
        # VS Code sends no key with these three.
        "/api/version": Endpoint(discovery.version, keyless=True, label="discovery"),
        "/api/tags": Endpoint(discovery.tags, keyless=True, label="discovery"),
        "/api/show": Endpoint(discovery.show, keyless=True, label="discovery"),
        "/api/ps": Endpoint(discovery.running, label="discovery"),
        **{
            f"/api/{call}/": refusing(
                501, f"think-proxy does not manage models, so it has no /api/{call}. Do that on the upstream"
            )
            for call in _MANAGEMENT
        },
        **{
            f"/api/{call}/": refusing(501, f"think-proxy has no /api/{call}. Use {to}") for call, to in _INSTEAD.items()
        },
    },
    error=error_body,
    error_paths=("/api/",),
)
