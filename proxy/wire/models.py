"""What an upstream says about its models."""

from dataclasses import dataclass
from typing import Any

from proxy.config.schema import StatedModel
from proxy.jsonio import Json, dig

ASSUMED_CONTEXT = 32768  # tokens, where a server reports none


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
    vision: bool | None  # None where nothing says
    thinking: bool = True


@dataclass(frozen=True)
class Offer:
    """What a client has to know in order to be set up."""

    models: list[Facts]
    needs_key: bool


def facts(model: Model, props: Any) -> Facts:
    """The config beats llama-server's /props, which beats the list's entry. Tools are assumed."""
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
    signs = [dig(props, "modalities", "vision"), "image" in inputs if isinstance(inputs, list) else None]
    sees = True if True in signs else False if False in signs else None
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
