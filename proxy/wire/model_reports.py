"""What Ollama, Lemonade and LM Studio say about a model in APIs of their own. What they leave out stays unknown."""

import re
from typing import Any

from msgspec.structs import replace

from proxy.config.schema import StatedModel, spellings
from proxy.jsonio import dig, listed
from proxy.wire.models import Capabilities, first_size


def ollamas_entries_for(name: str, entries: list[Any]) -> list[Any]:
    return [entry for entry in entries if str(dig(entry, "model")).lower() in spellings(name.lower())]


def weights_and_context(shown: Any) -> list[str]:
    """Models that agree in these lines of their Modelfiles share one entry in /api/ps."""
    return re.findall(r"^(?:FROM .*sha256|PARAMETER num_ctx ).*", str(dig(shown, "modelfile")), re.MULTILINE)


def with_ollamas_report(capabilities: Capabilities, stated: StatedModel, shown: Any, loaded: Any) -> Capabilities:
    """From /api/show, and the model's entry in /api/ps if it has one."""
    info = dig(shown, "model_info")
    trained = first_size(dig(info, f"{dig(info, 'general.architecture')}.context_length"))
    own = re.search(r"^num_ctx +(\d{1,9})$", str(dig(shown, "parameters")), re.MULTILINE)
    is_remote = bool(dig(shown, "remote_host"))  # a cloud model, which is never loaded, and has all its context
    in_use = first_size(dig(loaded, "context_length"), own and min(int(own[1]), trained or int(own[1])))
    loaded_context = first_size(dig(loaded, "context_length"))
    # A server that imitates these routes gives no context for a loaded model. Another think-proxy says what it is.
    is_imitation = bool(loaded and not in_use) or dig(info, "think-proxy.context_reported") is not None
    capabilities = replace(
        capabilities,
        server_name="ollama-cloud" if is_remote else "other" if is_imitation else "ollama",
        is_loaded=bool(loaded) or is_remote,
        loaded_context=loaded_context,
        trained_context=trained,
    )
    if stated.context:  # which Ollama is then asked for. It gives no more than the model was trained for
        capabilities = replace(capabilities, context=min(stated.context, trained or stated.context))
    elif in_use:
        capabilities = replace(capabilities, context=in_use, context_source="model" if own else "server")
    capabilities = _with_context(capabilities, trained if is_remote else None)
    if not isinstance(able := dig(shown, "capabilities"), list):
        return capabilities
    return replace(
        capabilities,
        tools="tools" in able if stated.tools is None else stated.tools,
        template_keeps_tools="tools" in able,
        template_keeps_calls="tools" in able,
        vision="vision" in able if stated.vision is None else stated.vision,
        thinking="thinking" in able,
        splits_reasoning="thinking" in able,
        purpose="chat" if "completion" in able else "embedding" if "embedding" in able else "other",
    )


def with_lemonades_report(capabilities: Capabilities, health: Any) -> Capabilities:
    if not isinstance(running := dig(health, "all_models_loaded"), list):
        return capabilities
    loaded = next((one for one in running if dig(one, "model_name") == capabilities.name), None)
    return _with_context(replace(capabilities, is_loaded=bool(loaded)), dig(loaded, "recipe_options", "ctx_size"))


def with_lm_studios_report(capabilities: Capabilities, models: list[Any]) -> Capabilities:
    """From /api/v1/models. Clients may name a model by its key, or by a loaded instance."""
    for model in models:
        instances = listed(model, "loaded_instances")
        named = [one for one in instances if dig(one, "id") == capabilities.name]
        if named or dig(model, "key") == capabilities.name:
            capabilities = replace(
                capabilities,
                is_loaded=bool(instances),
                trained_context=first_size(dig(model, "max_context_length")),
                purpose="embedding" if dig(model, "type") == "embedding" else "chat",
            )
            return _with_context(capabilities, *(dig(one, "config", "context_length") for one in named or instances))
    return capabilities


def _with_context(capabilities: Capabilities, *reported: Any) -> Capabilities:
    """Unless the config states one."""
    size = first_size(*reported)
    return replace(capabilities, context=size) if size and capabilities.context_source != "config" else capabilities
