"""The calls with which Ollama's clients find models."""

import hashlib

from proxy.apis.base import Answer, Services
from proxy.apis.ollama.request import required_model
from proxy.apis.ollama.writer import timestamp
from proxy.failure import Failure
from proxy.jsonio import Json, dig
from proxy.wire.models import Model, find_model

_VERSION = "0.13.0"  # the API that is imitated; VS Code asks for 0.6.4 or more
_ARCHITECTURE = "llama"  # clients use it only as the key under which to find the context size
_DETAILS = {
    "parent_model": "",
    "format": "gguf",
    "parameter_size": "",
    "quantization_level": "",
    "family": _ARCHITECTURE,
    "families": [_ARCHITECTURE],
}
_KEYLESS_BODY_BYTES = 2**16


async def known_name(services: Services, name: str, upstream_path: str) -> str:
    """Raises Ollama's 404 where it is certain that no such model exists."""
    return await services.known_name(_spellings(name), upstream_path) or _find(await services.models(), name).name


async def version(services: Services) -> Answer:
    return {"version": _VERSION}


async def tags(services: Services) -> Answer:
    return {"models": [_tag(model) for model in (await services.models()).values()]}


async def show(services: Services) -> Answer:
    body = await services.body(_KEYLESS_BODY_BYTES)
    name = required_model(body.model or body.get("name"))
    (capabilities,) = await services.capabilities([_find(await services.models(), name)])
    able = {
        "completion": True,
        "tools": capabilities.tools,
        "vision": capabilities.vision,
        "thinking": capabilities.thinking,
    }
    if capabilities.purpose != "chat":
        able = {"embedding": capabilities.purpose == "embedding"}
    return {
        "capabilities": [capability for capability, has in able.items() if has],
        "details": _DETAILS,
        "model_info": {
            "general.architecture": _ARCHITECTURE,
            "general.basename": capabilities.name,
            f"{_ARCHITECTURE}.context_length": capabilities.context_or_assumed,
            "think-proxy.context_reported": capabilities.context is not None,
        },
        "modified_at": timestamp(),
        "template": "",
    }


async def running(services: Services) -> Answer:
    loaded = [model for model in (await services.models()).values() if model.loaded]
    never_unloads = {"expires_at": "2100-01-01T00:00:00Z", "size_vram": 0}
    return {
        "models": [
            _tag(model) | never_unloads | {"context_length": capabilities.context_or_assumed}
            for model, capabilities in zip(loaded, await services.capabilities(loaded), strict=True)
        ]
    }


def _spellings(name: str) -> list[str]:
    return [name, name.removesuffix(":latest")]


def _find(models: dict[str, Model], name: str) -> Model:
    if model := next(filter(None, (find_model(models, one) for one in _spellings(name))), None):
        return model
    known = ", ".join(list(models)[:20]) or "none"
    raise Failure(404, f"model '{name[:200]}' not found. Use one of those that /api/tags lists: {known}")


def _tag(model: Model) -> Json:
    size = dig(model.entry, "meta", "size")
    return {
        "name": model.name,
        "model": model.name,
        "modified_at": timestamp(),
        "size": size if isinstance(size, int) else 0,
        "digest": hashlib.sha256(model.name.encode(errors="replace")).hexdigest(),
        "details": _DETAILS,
    }
