"""The calls with which Ollama's clients find models."""

import hashlib
from typing import Any

from proxy.apis.base import Answer, Services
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


def required_model(name: Any) -> str:
    if not (name and isinstance(name, str)):
        raise Failure.bad_field("model", "is required; /api/tags lists the models")
    return name


async def known_name(services: Services, name: str, upstream_path: str) -> str:
    """Returns the name by which the model is known. Raises Ollama's 404 where it is certain that there is none."""
    return await services.known_name(_spellings(name), upstream_path) or (await _find(services, name)).name


async def version(services: Services) -> Answer:
    return {"version": _VERSION}


async def tags(services: Services) -> Answer:
    return {"models": [_tag(model) for model in (await services.models()).values()]}


async def show(services: Services) -> Answer:
    """Answers /api/show: what a model can do, and the size of its context."""
    body = await services.body(_KEYLESS_BODY_BYTES)
    name = required_model(body.model or body.get("name"))
    (model,) = await services.capabilities([await _find(services, name)])
    able = {"completion": True, "tools": model.tools, "vision": model.vision, "thinking": model.thinking}
    if model.purpose != "chat":
        able = {"embedding": model.purpose == "embedding"}
    return {
        "capabilities": [capability for capability, has in able.items() if has],
        "details": _DETAILS,
        "model_info": {
            "general.architecture": _ARCHITECTURE,
            "general.basename": model.name,
            f"{_ARCHITECTURE}.context_length": model.context_or_assumed,
            "think-proxy.context_reported": model.context is not None,
        },
        "modified_at": timestamp(),
        "template": "",
    }


async def running(services: Services) -> Answer:
    """Answers /api/ps: the models that are loaded."""
    loaded = [model for model in (await services.models()).values() if model.loaded]
    never_unloads = {"expires_at": "2100-01-01T00:00:00Z", "size_vram": 0}
    models = []
    for model, able in zip(loaded, await services.capabilities(loaded), strict=True):
        models.append(_tag(model) | never_unloads | {"context_length": able.context_or_assumed})
    return {"models": models}


def _spellings(name: str) -> list[str]:
    return [name, name.removesuffix(":latest")]


async def _find(services: Services, name: str) -> Model:
    models = await services.models()
    for spelling in _spellings(name):
        if model := find_model(models, spelling):
            return model
    services.refuse_if_limited(name)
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
