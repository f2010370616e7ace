"""Holds what an upstream says about its models: the entries of its list, and what each model can do.

A `Model` is an entry of /v1/models. Its `Capabilities` come from that entry, the config and llama-server's /props, and
`model_reports.py` adds what other servers' own APIs say. `upstream/capabilities.py` does the asking.
"""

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
    """One model on one upstream, as that lists it or the config states it. `upstream/catalog.py` keeps them."""

    name: str  # as clients know it
    upstream: str
    served_as: str  # as the upstream knows it
    entry: Json  # from the upstream's /v1/models
    stated: StatedModel  # what the config says about it
    is_stated: bool = False  # the config names it
    list_labels_chat: bool = False  # some model in its upstream's list has the label `chat`

    @property
    def router_status(self) -> Any:
        """The model's state at llama-server's router, such as "loaded" or "sleeping". Any other upstream gives None."""
        return dig(self.entry, "status", "value")

    @property
    def loaded(self) -> bool:
        """Whether the model is loaded, as far as the list says. Only a router's list ever says that it is not."""
        return self.router_status in (None, "loaded")

    @property
    def labels(self) -> list[Any] | None:
        """Lemonade's labels for the model, such as "vision" and "tool-calling", or None if the entry has none."""
        labels = self.entry.get("labels")
        return labels if isinstance(labels, list) else None

    @property
    def purpose(self) -> Purpose:
        """What the model is for, by its labels. One without labels is taken to chat."""
        labels = self.labels
        if labels is None:
            return "chat"
        if "embeddings" in labels:
            return "embedding"
        can_chat = "chat" in labels if self.list_labels_chat else not any(label in labels for label in _NO_CHAT)
        return "chat" if can_chat else "other"

    @property
    def may_be_uninstalled(self) -> bool:
        """Whether the model is only in a server's catalogue, so that asking for it might start a download."""
        return is_from_a_catalogue(self.entry) and not self.is_stated


def is_from_a_catalogue(entry: Json) -> bool:
    """Whether the entry is FastFlowLM's, which lists its whole catalogue, and downloads what it is asked for."""
    return entry.get("owned_by") == "FastFlowLM"


def aliases_of(entry: Json) -> list[str]:
    """Returns a model's further names: llama-server's `aliases`, and Ollama's "qwen3" for "qwen3:latest"."""
    name = str(entry.get("id"))
    aliases = [alias for alias in listed(entry, "aliases") if isinstance(alias, str)]
    return [name.removesuffix(":latest"), *aliases] if name.endswith(":latest") else aliases


def with_aliases(models: dict[str, Model]) -> dict[str, Model]:
    """Returns the models by name, and under their servers' own aliases too. Of several with one, the first counts."""
    return {alias: model for model in reversed(models.values()) for alias in aliases_of(model.entry)} | models


def find_model(models: dict[str, Model], name: str) -> Model | None:
    """Finds a model by its name, or else by an alias, or else, as Ollama does, by either in another case."""
    if name in models:
        return models[name]
    models = with_aliases(models)
    if name in models:
        return models[name]
    return next((model for known, model in models.items() if known.lower() == name.lower()), None)


class Capabilities(Struct, frozen=True):
    """What one model on one upstream can do. The defaults are for one of which nothing is known.

    `upstream/capabilities.py` finds them out and keeps them. The rules read them, and the server's own under `server`.
    """

    name: str
    context: int | None = None  # in tokens, as are the other sizes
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
        """What this kind of server can do: its row in `servers.py`."""
        return SERVERS[self.server_name]

    @property
    def context_or_assumed(self) -> int:
        return self.context or self.server.usual_context

    @property
    def context_awaits_loading(self) -> bool:
        """Whether the context is unknown or a guess, which only loading the model would settle."""
        return not self.is_loaded and (not self.context or self.context_source in ("earlier", "flags"))

    @property
    def context_to_ask_for(self) -> int | None:
        """The config's context, if the server loads a model with the one that a request names; otherwise None."""
        return self.context if self.server.loads_as_asked and self.context_source == "config" else None

    @property
    def hides_tools(self) -> bool:
        """Whether the model would not see its tools or its earlier calls, unless they are written as text."""
        return self.refuses_tools or self.template_keeps_tools is False or self.template_keeps_calls is False


@dataclass(frozen=True)
class Offer:
    """The models on offer, and whether a key is needed: what a client has to know in order to be set up."""

    models: list[Capabilities]
    needs_key: bool


def capabilities_of(model: Model, props: Any) -> Capabilities:
    """Works out what a model can do. `props` is llama-server's /props, or None.

    The config beats /props, which beats the list's entry. Tools are assumed unless something denies them.
    """
    entry = model.entry
    stated = model.stated
    trained = first_size(dig(entry, "meta", "n_ctx_train"), entry.get("max_context_window"))
    reported = first_size(
        dig(props, "default_generation_settings", "n_ctx"),
        dig(entry, "meta", "n_ctx"),
        dig(entry, "recipe_options", "ctx_size"),
        entry.get("context_length") != trained and entry.get("context_length"),  # Lemonade's default is the trained one
        entry.get("max_model_len"),
    )
    by_flags = None if reported else _context_of_a_slot(list(map(str, listed(entry.get("status"), "args"))))
    tool_signs = [dig(props, "chat_template_caps", key) for key in ("supports_tools", "supports_tool_calls")]
    inputs = dig(entry, "architecture", "input_modalities")
    vision_signs = [dig(props, "modalities", "vision"), "image" in inputs if isinstance(inputs, list) else None]
    if model.labels is not None:
        has_tool_label = "tool-calling" in model.labels
        tool_signs = [has_tool_label, has_tool_label]
        vision_signs = ["vision" in model.labels]
    keeps_tools, keeps_calls = (sign if isinstance(sign, bool) else None for sign in tool_signs)
    template = str(dig(props, "chat_template") or "").lower()
    thinks = not template or "think" in template or "reasoning" in template
    source: ContextSource = "server"
    if stated.context:
        source = "config"
    elif by_flags:
        source = "flags"
    is_behind_a_router = bool(model.router_status) and dig(props, "default_generation_settings") is not None
    return Capabilities(
        name=model.served_as,
        context=stated.context or reported or by_flags,
        context_source=source,
        trained_context=trained,
        is_loaded=model.loaded and dig(props, "is_sleeping") is not True,
        server_name="llama-server" if is_behind_a_router else server_that_lists(entry),
        tools=_verdict(tool_signs) is not False if stated.tools is None else stated.tools,
        vision=_verdict(vision_signs) if stated.vision is None else stated.vision,
        thinking=thinks,
        purpose=model.purpose,
        may_be_uninstalled=model.may_be_uninstalled,
        template_keeps_tools=keeps_tools,
        template_keeps_calls=keeps_calls,
        template_mentions_thinking="think" in template,
    )


def _verdict(signs: list[Any]) -> bool | None:
    """Returns True if any sign says yes, else False if any says no, and None if none says anything."""
    if True in signs:
        return True
    return False if False in signs else None


def server_that_lists(entry: Json) -> ServerName:
    """Recognises a kind of server by an entry of its /v1/models, for kinds that no header gives away."""
    if entry.get("owned_by") == "me" and entry.get("permissions") == []:
        return "llama-cpp-python"
    return "other"


def first_size(*sizes: Any) -> int | None:
    """Returns the first value that is a positive integer, or None. A server may report anything in a size's place."""
    return next((size for size in sizes if type(size) is int and size > 0), None)


def _context_of_a_slot(words: list[str]) -> int | None:
    """Returns the context that one request will get, from the command line that a router lists for a model.

    The slots divide the context, or share it:

        --ctx-size 8192 --parallel 2               ->  4096
        --ctx-size 8192 --parallel 2 --kv-unified  ->  8192
    """
    numbers = {flag: int(value) for flag, value in pairwise(words) if value.isdecimal() and len(value) < 12}
    size = numbers.get("--ctx-size") or numbers.get("-c")
    slots = numbers.get("--parallel") or numbers.get("-np")
    most_for_a_slot = numbers.get("--kv-unified-per-slot")
    if size and slots and {"--kv-unified", "-kvu"}.isdisjoint(words):
        size //= slots
    return min(filter(None, [size, most_for_a_slot]), default=None)
