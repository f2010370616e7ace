"""What an upstream says about its models."""

from dataclasses import dataclass
from itertools import pairwise
from typing import Any, Literal

from msgspec import Struct

from proxy.config.schema import StatedModel
from proxy.jsonio import Json, dig, listed
from proxy.wire.servers import SERVERS, Server, ServerName

Purpose = Literal["chat", "embedding", "other"]
# What says how large a model's context is. The last two are only guesses, for a model that is not loaded.
ContextSource = Literal[
    "server",
    "model",  # its own setting on the server
    "config",
    "earlier",  # the size that it had when it last was loaded
    "flags",  # those with which a router will load it. It gets less if it was trained for less
]
# How a model's replies begin, as far as a probe shows.
Finding = Literal[
    "split",  # the server sends reasoning in a field of its own
    "inline",  # with an opening tag
    "none",  # with the answer
    "opened",  # inside a thought, which the chat template has opened
    "unclear",  # only a guess: the probe reached its limit before any tag, as a long thought or a rambling answer would
    "failed",  # the probe got no reply
]
UNTAGGED_IS_ANSWER: tuple[Finding, ...] = ("split", "inline", "none")
NOT_KNOWN: tuple[Finding, ...] = ("unclear", "failed")
_NO_CHAT = ("image", "transcription", "tts", "reranking")


@dataclass(frozen=True)
class Model:
    name: str  # as clients know it
    upstream: str
    served_as: str  # as the upstream knows it
    entry: Json  # from the upstream's /v1/models
    stated: StatedModel
    is_stated: bool = False  # in the config
    list_labels_chat: bool = False  # some model in its upstream's list has the label `chat`

    @property
    def router_status(self) -> Any:
        """None unless the upstream is llama-server's router."""
        return dig(self.entry, "status", "value")

    @property
    def loaded(self) -> bool:
        return self.router_status in (None, "loaded")

    @property
    def labels(self) -> list[Any] | None:
        """Lemonade's."""
        return labels if isinstance(labels := self.entry.get("labels"), list) else None

    @property
    def purpose(self) -> Purpose:
        labels = self.labels or []
        can_chat = "chat" in labels if self.list_labels_chat else not any(one in labels for one in _NO_CHAT)
        return "embedding" if "embeddings" in labels else "chat" if can_chat or self.labels is None else "other"

    @property
    def may_be_uninstalled(self) -> bool:
        return is_from_a_catalogue(self.entry) and not self.is_stated


def is_from_a_catalogue(entry: Json) -> bool:
    """FastFlowLM lists its whole catalogue, and downloads what it is asked for."""
    return entry.get("owned_by") == "FastFlowLM"


def aliases_of(entry: Json) -> list[str]:
    """The further names that llama-server answers to, and Ollama's short one."""
    name, aliases = str(entry.get("id")), [alias for alias in listed(entry, "aliases") if isinstance(alias, str)]
    return [name.removesuffix(":latest"), *aliases] if name.endswith(":latest") else aliases


def with_aliases(models: dict[str, Model]) -> dict[str, Model]:
    """Also under their servers' own aliases. Of several with one alias, the first counts."""
    return {alias: model for model in reversed(models.values()) for alias in aliases_of(model.entry)} | models


def find_model(models: dict[str, Model], name: str) -> Model | None:
    """Like Ollama, it takes a name in another case too."""
    if model := models.get(name) or (models := with_aliases(models)).get(name):
        return model
    return next((model for known, model in models.items() if known.lower() == name.lower()), None)


class Capabilities(Struct, frozen=True):
    """What one model on one upstream can do. The defaults are for one of which nothing is known."""

    name: str
    context: int | None = None
    context_source: ContextSource = "server"
    trained_context: int | None = None
    is_loaded: bool = True
    loaded_context: int | None = None  # where each request may load it with another
    tools: bool = True
    vision: bool | None = None  # None where nothing says
    thinking: bool = True
    purpose: Purpose = "chat"
    may_be_uninstalled: bool = False
    template_keeps_tools: bool | None = None  # whether the prompt shows the model its tools
    template_keeps_calls: bool | None = None  # and its earlier calls
    template_mentions_thinking: bool = False
    server_name: ServerName = "other"
    splits_reasoning: bool = False  # without being asked to
    reasoning_field: str | None = None  # in which its replies have had their reasoning
    refuses_tools: bool = False
    thinks_now: bool = False  # before its answer to the request at hand; found out only where that matters

    @property
    def server(self) -> Server:
        return SERVERS[self.server_name]

    @property
    def context_or_assumed(self) -> int:
        return self.context or self.server.usual_context

    @property
    def context_awaits_loading(self) -> bool:
        return not self.is_loaded and (not self.context or self.context_source in ("earlier", "flags"))

    @property
    def context_to_ask_for(self) -> int | None:
        """The config's, if the server loads a model with the context that a request names."""
        return self.context if self.server.loads_as_asked and self.context_source == "config" else None

    @property
    def hides_tools(self) -> bool:
        return self.refuses_tools or self.template_keeps_tools is False or self.template_keeps_calls is False


@dataclass(frozen=True)
class Offer:
    """What a client has to know in order to be set up."""

    models: list[Capabilities]
    needs_key: bool


def capabilities_of(model: Model, props: Any) -> Capabilities:
    """The config beats llama-server's /props, which beats the list's entry. Tools are assumed."""
    entry, stated = model.entry, model.stated
    trained = first_size(dig(entry, "meta", "n_ctx_train"), entry.get("max_context_window"))
    reported = first_size(
        dig(props, "default_generation_settings", "n_ctx"),
        dig(entry, "meta", "n_ctx"),
        dig(entry, "recipe_options", "ctx_size"),
        entry.get("context_length") != trained and entry.get("context_length"),  # Lemonade's default is the trained one
        entry.get("max_model_len"),
    )
    by_flags = None if reported else _context_of_a_slot(list(map(str, listed(entry.get("status"), "args"))))
    caps = [dig(props, "chat_template_caps", key) for key in ("supports_tools", "supports_tool_calls")]
    inputs = dig(entry, "architecture", "input_modalities")
    signs = [dig(props, "modalities", "vision"), "image" in inputs if isinstance(inputs, list) else None]
    template = str(dig(props, "chat_template") or "").lower()
    thinks = not template or "think" in template or "reasoning" in template
    if (labels := model.labels) is not None:
        caps, signs = ["tool-calling" in labels] * 2, ["vision" in labels]
    keeps_tools, keeps_calls = (cap if isinstance(cap, bool) else None for cap in caps)
    sees = True if True in signs else False if False in signs else None
    is_behind_a_router = bool(model.router_status) and dig(props, "default_generation_settings") is not None
    return Capabilities(
        name=model.served_as,
        context=stated.context or reported or by_flags,
        context_source="config" if stated.context else "flags" if by_flags else "server",
        trained_context=trained,
        is_loaded=model.loaded and dig(props, "is_sleeping") is not True,
        server_name="llama-server" if is_behind_a_router else _server_that_lists(entry),
        tools=(True in caps or False not in caps) if stated.tools is None else stated.tools,
        vision=sees if stated.vision is None else stated.vision,
        thinking=thinks,
        purpose=model.purpose,
        may_be_uninstalled=model.may_be_uninstalled,
        template_keeps_tools=keeps_tools,
        template_keeps_calls=keeps_calls,
        template_mentions_thinking="think" in template,
    )


def _server_that_lists(entry: Json) -> ServerName:
    """For a kind that only the entries of its list give away."""
    return "llama-cpp-python" if entry.get("owned_by") == "me" and entry.get("permissions") == [] else "other"


def first_size(*sizes: Any) -> int | None:
    return next((size for size in sizes if type(size) is int and size > 0), None)


def _context_of_a_slot(words: list[str]) -> int | None:
    """A router lists the command line of a model that it has not loaded. The slots divide the context, or share it."""
    numbers = {flag: int(value) for flag, value in pairwise(words) if value.isdecimal() and len(value) < 12}
    size = numbers.get("--ctx-size") or numbers.get("-c")
    slots = numbers.get("--parallel") or numbers.get("-np")
    most_for_a_slot = numbers.get("--kv-unified-per-slot")
    if size and slots and {"--kv-unified", "-kvu"}.isdisjoint(words):
        size //= slots
    return min(filter(None, [size, most_for_a_slot]), default=None)
