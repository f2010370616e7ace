"""Ollama's API. Chat, generate and embeddings are translated, and the discovery calls are answered by the proxy."""

from proxy.apis.base import ClientApi, Endpoint, refusing
from proxy.apis.ollama import discovery, embeddings, generation
from proxy.apis.ollama.writer import error_body

_MANAGEMENT = ("pull", "push", "create", "copy", "delete", "blobs")
_NO_MANAGEMENT = "think-proxy does not manage models, so it has no /api/{}. Do that on the upstream"

API = ClientApi(
    name="ollama",
    endpoints={
        "/api/chat": Endpoint(generation.chat),
        "/api/generate": Endpoint(generation.generate),
        "/api/embed": Endpoint(embeddings.embed, label="embeddings"),
        "/api/embeddings": Endpoint(embeddings.embed_one, label="embeddings"),
        "/api/ps": Endpoint(discovery.running, label="discovery"),
        # VS Code sends no key with these three, nor does Ollama's command line when it looks for a server.
        "/api/version": Endpoint(discovery.version, keyless=True, label="discovery"),
        "/api/tags": Endpoint(discovery.tags, keyless=True, label="discovery"),
        "/api/show": Endpoint(discovery.show, keyless=True, label="discovery"),
        "/": Endpoint(discovery.version, "HEAD", keyless=True, label="discovery"),
        **{f"/api/{call}/*": refusing(501, _NO_MANAGEMENT.format(call)) for call in _MANAGEMENT},
    },
    error=error_body,
    error_paths=("/api/",),
)
