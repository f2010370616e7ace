"""Reads what Ollama, Lemonade and LM Studio say about a model in APIs of their own.

Each `with_..._report` adds one server's answers to the capabilities that its list gave. What a server leaves out stays
unknown. `_reported` in upstream/capabilities.py fetches the pages, and picks the function.
"""

import re
from typing import Any

from msgspec.structs import replace

from proxy.config.schema import StatedModel, spellings
from proxy.jsonio import dig, listed
from proxy.wire.models import Capabilities, Purpose, first_size
from proxy.wire.servers import ServerName


def ollamas_entries_for(name: str, entries: list[Any]) -> list[Any]:
    """Returns the entries of /api/ps or /api/tags that are this model, under any spelling of its name."""
    return [entry for entry in entries if str(dig(entry, "model")).lower() in spellings(name.lower())]


def weights_and_context(shown: Any) -> list[str]:
    """Returns the lines of a Modelfile, from /api/show, that name its weights and set its context.

    Models that agree in these lines share one entry in /api/ps.
    """
    return re.findall(r"^(?:FROM .*sha256|PARAMETER num_ctx ).*", str(dig(shown, "modelfile")), re.MULTILINE)


def with_ollamas_report(capabilities: Capabilities, stated: StatedModel, shown: Any, loaded: Any) -> Capabilities:
    """Adds what Ollama says: `shown` is from /api/show, and `loaded` is the model's entry in /api/ps, or None."""
    info = dig(shown, "model_info")
    trained = first_size(dig(info, f"{dig(info, 'general.architecture')}.context_length"))
    num_ctx = re.search(r"^num_ctx +(\d{1,9})$", str(dig(shown, "parameters")), re.MULTILINE)
    is_remote = bool(dig(shown, "remote_host"))  # a cloud model, which is never loaded, and has all its context
    own_context = min(int(num_ctx[1]), trained or int(num_ctx[1])) if num_ctx else None
    loaded_context = first_size(dig(loaded, "context_length"))
    in_use = first_size(loaded_context, own_context)
    # A server that imitates these routes gives no context for a loaded model. Another think-proxy says what it is.
    is_imitation = bool(loaded and not in_use) or dig(info, "think-proxy.context_reported") is not None
    server_name: ServerName = "ollama"
    if is_remote:
        server_name = "ollama-cloud"
    elif is_imitation:
        server_name = "other"
    capabilities = replace(
        capabilities,
        server_name=server_name,
        is_loaded=bool(loaded) or is_remote,
        loaded_context=loaded_context,
        trained_context=trained,
    )
    if stated.context:  # which Ollama is then asked for. It gives no more than the model was trained for
        capabilities = replace(capabilities, context=min(stated.context, trained or stated.context))
    elif in_use:
        capabilities = replace(capabilities, context=in_use, context_source="model" if num_ctx else "server")
    capabilities = _with_context(capabilities, trained if is_remote else None)
    able = dig(shown, "capabilities")
    if not isinstance(able, list):
        return capabilities
    purpose: Purpose = "other"
    if "completion" in able:
        purpose = "chat"
    elif "embedding" in able:
        purpose = "embedding"
    return replace(
        capabilities,
        tools="tools" in able if stated.tools is None else stated.tools,
        template_keeps_tools="tools" in able,
        template_keeps_calls="tools" in able,
        vision="vision" in able if stated.vision is None else stated.vision,
        thinking="thinking" in able,
        splits_reasoning="thinking" in able,
        purpose=purpose,
    )


def with_lemonades_report(capabilities: Capabilities, health: Any) -> Capabilities:
    """Adds whether Lemonade has loaded the model, and with what context, from its /v1/health."""
    running = dig(health, "all_models_loaded")
    if not isinstance(running, list):
        return capabilities
    loaded = next((entry for entry in running if dig(entry, "model_name") == capabilities.name), None)
    return _with_context(replace(capabilities, is_loaded=bool(loaded)), dig(loaded, "recipe_options", "ctx_size"))


def with_lm_studios_report(capabilities: Capabilities, models: list[Any]) -> Capabilities:
    """Adds what LM Studio's /api/v1/models says. Clients may name a model by its key, or by a loaded instance."""
    for model in models:
        instances = listed(model, "loaded_instances")
        named = [instance for instance in instances if dig(instance, "id") == capabilities.name]
        if named or dig(model, "key") == capabilities.name:
            capabilities = replace(
                capabilities,
                is_loaded=bool(instances),
                trained_context=first_size(dig(model, "max_context_length")),
                purpose="embedding" if dig(model, "type") == "embedding" else "chat",
            )
            sizes = [dig(instance, "config", "context_length") for instance in named or instances]
            return _with_context(capabilities, *sizes)
    return capabilities


def _with_context(capabilities: Capabilities, *reported: Any) -> Capabilities:
    """Sets the context to the first proper size that was reported, unless the config states one."""
    size = first_size(*reported)
    return replace(capabilities, context=size) if size and capabilities.context_source != "config" else capabilities
