"""What each coding agent needs of a model. docs/models.md says where the figures come from."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from proxy.wire.models import RAISE_OLLAMAS_CONTEXT, Traits


class AgentNeed(NamedTuple):
    title: str
    first_prompt: int  # tokens, for a request of a few words
    context: int  # tokens


AGENT_NEEDS = {
    "copilot-cli": AgentNeed("Copilot", 12_300, 24_576),
    "claude-code": AgentNeed("Claude Code", 12_700, 65_536),
    "codex": AgentNeed("Codex", 9_300, 18_432),
}
ENOUGH_FOR_ALL = max(need.context for need in AGENT_NEEDS.values())
CLIENT_NEEDS = AGENT_NEEDS | {"vscode": AGENT_NEEDS["copilot-cli"], "opencode": AgentNeed("opencode", 7_000, 16_384)}


def how_to_raise_context(model: Traits) -> str:
    on_llama = f"start llama-server with --ctx-size {ENOUGH_FOR_ALL}, and with --kv-unified if it has --parallel"
    if model.is_ollama or model.is_llama_server:
        return f"To raise it, {RAISE_OLLAMAS_CONTEXT if model.is_ollama else on_llama}."
    return f"Raise it in the server's settings: on llama-server that is --ctx-size {ENOUGH_FOR_ALL}."


def context_warnings(model: Traits, needs: Iterable[AgentNeed]) -> Iterator[str]:
    size = model.context_or_assumed
    if model.context is None:
        cause = "is not loaded, and has no context size yet" if model.is_ollama else "reports no context size"
        remedy = "" if model.is_ollama else "; state it in the config"
        yield f"{model.name!r} {cause}, so {size} is assumed{remedy}."
    if unmet := [f"{need.title} (it needs {need.context:,})" for need in needs if size < need.context]:
        context = f"{'a' if model.context else 'an assumed'} context of {size:,} tokens"
        yield f"{model.name!r} has {context}, too small for {', '.join(unmet)}. {how_to_raise_context(model)}"


def tool_warnings(model: Traits) -> Iterator[str]:
    if not model.tools:
        yield f"{model.name!r} has no tool support, which agents need. `tools_as_text` can give it."
    elif model.hides_tools:
        yield f"{model.name!r} has a template that lacks tools or calls, so it gets them as text. Try `check --agent`."
