"""Translates a finished request for a server that is spoken to in an API of its own, which is Ollama.

It is the last step of `build.py`, so no other step needs to know that API.
"""

from proxy.jsonio import Json
from proxy.request.plan import Plan
from proxy.request.thinking import read_effort, read_thinking_enabled
from proxy.wire.body import Body
from proxy.wire.dialects import CHAT, COMPLETIONS
from proxy.wire.models import Capabilities
from proxy.wire.ollama_request import OLLAMA_CHAT_PATH, OLLAMA_GENERATE_PATH, ollama_chat, ollama_generate


def in_own_api(body: Body, plan: Plan, capabilities: Capabilities, *, is_retry: bool) -> tuple[str | None, Json]:
    """Returns the path and the body in the server's own API, or (None, {}) if the request goes as it is."""
    if capabilities.server.chat_api != "ollama":
        return None, {}
    settings = plan.client.for_ollama
    if plan.dialect is CHAT:
        chat = ollama_chat(body, settings, capabilities, is_retry=is_retry)
        return OLLAMA_CHAT_PATH, chat | _think(body, capabilities)
    if plan.dialect is COMPLETIONS and isinstance(body.get("prompt"), str):
        return OLLAMA_GENERATE_PATH, ollama_generate(body, settings, capabilities) | _think(body, capabilities)
    return None, {}


def _think(body: Body, capabilities: Capabilities) -> Json:
    """Returns Ollama's one field for the switch and the effort: `think` is true, false, or a level such as "low".

    It is left out for a model that cannot think, for which Ollama refuses it with "does not support thinking".
    """
    is_enabled = read_thinking_enabled(body)
    think = False if is_enabled is False else read_effort(body) or is_enabled
    if think is None or not capabilities.thinking:
        return {}
    return {"think": think}
