"""What an upstream says about its models, and the same in the shapes of Ollama's discovery calls."""

import hashlib
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

from proxy.config.schema import StatedModel
from proxy.jsonio import Json, dig

OLLAMA_VERSION = "0.13.0"  # the API that is imitated; VS Code asks for 0.6.4 or more
ASSUMED_CONTEXT = 32768
_ARCHITECTURE = "llama"  # clients use it only as the key under which to find the context size


@dataclass(frozen=True)
class Model:
    name: str  # as clients know it
    upstream: str
    served_as: str  # as the upstream knows it
    entry: Json  # from the upstream's /v1/models
    stated: StatedModel

    @property
    def in_router(self) -> bool:
        return dig(self.entry, "status", "value") is not None

    @property
    def loaded(self) -> bool:
        return dig(self.entry, "status", "value") in (None, "loaded")


@dataclass(frozen=True)
class Facts:
    name: str
    context: int | None
    tools: bool
    vision: bool
    thinking: bool = True


def facts(model: Model, props: Any) -> Facts:
    """The config beats llama-server's /props, which beats the list's entry. Tools are assumed; vision is not."""
    entry, stated = model.entry, model.stated
    sizes = [
        stated.context,
        dig(props, "default_generation_settings", "n_ctx"),
        dig(entry, "meta", "n_ctx"),
        _context_argument(dig(entry, "status", "args")),
        *(entry.get(key) for key in ("context_length", "max_model_len", "max_context_window")),
    ]
    caps = [dig(props, "chat_template_caps", key) for key in ("supports_tools", "supports_tool_calls")]
    inputs = dig(entry, "architecture", "input_modalities")
    sees = dig(props, "modalities", "vision") is True or (isinstance(inputs, list) and "image" in inputs)
    template = str(dig(props, "chat_template") or "think").lower()
    return Facts(
        name=model.name,
        context=next((size for size in sizes if isinstance(size, int) and size > 0), None),
        tools=(True in caps or False not in caps) if stated.tools is None else stated.tools,
        vision=sees if stated.vision is None else stated.vision,
        thinking="think" in template or "reasoning" in template,
    )


def _context_argument(arguments: Any) -> int | None:
    """A router lists the command line of a model that it has not loaded."""
    if isinstance(arguments, list) and "--ctx-size" in arguments[:-1]:
        size = str(arguments[arguments.index("--ctx-size") + 1])
        return int(size) if size.isdecimal() else None
    return None


def timestamp() -> str:
    return datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


def _details() -> Json:
    names = {"parent_model": "", "format": "gguf", "parameter_size": "", "quantization_level": ""}
    return names | {"family": _ARCHITECTURE, "families": [_ARCHITECTURE]}


def tag(model: Model) -> Json:
    size = dig(model.entry, "meta", "size")
    return {
        "name": model.name,
        "model": model.name,
        "modified_at": timestamp(),
        "size": size if isinstance(size, int) else 0,
        "digest": hashlib.sha256(model.name.encode(errors="replace")).hexdigest(),
        "details": _details(),
    }


def running(model: Model, known: Facts) -> Json:
    more = {"expires_at": "2100-01-01T00:00:00Z", "size_vram": 0, "context_length": known.context or ASSUMED_CONTEXT}
    return tag(model) | more


def shown(known: Facts) -> Json:
    able = {"completion": True, "tools": known.tools, "vision": known.vision, "thinking": known.thinking}
    return {
        "capabilities": [name for name, has in able.items() if has],
        "details": _details(),
        "model_info": {
            "general.architecture": _ARCHITECTURE,
            "general.basename": known.name,
            f"{_ARCHITECTURE}.context_length": known.context or ASSUMED_CONTEXT,
            "think-proxy.context_reported": known.context is not None,
        },
        "modified_at": timestamp(),
        "template": "",
    }


def facts_shown(name: str, show: Json) -> Facts:
    """The reverse of `shown`."""
    info, able = show["model_info"], show["capabilities"]
    context = info[f"{_ARCHITECTURE}.context_length"] if info["think-proxy.context_reported"] else None
    return Facts(name, context, "tools" in able, "vision" in able, "thinking" in able)
