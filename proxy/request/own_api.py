"""The last step in building a request: for a server that is spoken to in an API of its own, the translation."""

from proxy.jsonio import Json
from proxy.request.plan import Plan
from proxy.request.thinking import read_effort, read_thinking_enabled
from proxy.wire.body import Body
from proxy.wire.dialects import CHAT, COMPLETIONS
from proxy.wire.models import Capabilities
from proxy.wire.ollama_request import OLLAMA_CHAT_PATH, OLLAMA_GENERATE_PATH, ollama_chat, ollama_generate


def in_own_api(body: Body, plan: Plan, capabilities: Capabilities, *, is_retry: bool) -> tuple[str | None, Json]:
    """The path and the body in that API. No path if the request goes as it is."""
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
    """Ollama's one field for the switch and the effort. It refuses that for a model which cannot think."""
    is_enabled = read_thinking_enabled(body)
    think = False if is_enabled is False else read_effort(body) or is_enabled
    return {"think": think} if think is not None and capabilities.thinking else {}
