"""What to tell a user whose model falls short of what a coding agent needs."""

from collections.abc import Iterable, Iterator

from proxy.agents import CLIENTS
from proxy.agents.base import Agent
from proxy.wire.models import RAISE_OLLAMAS_CONTEXT, Traits

ENOUGH_FOR_ALL = max(agent.context for agent in CLIENTS)


def how_to_raise_context(model: Traits) -> str:
    on_llama = f"start llama-server with --ctx-size {ENOUGH_FOR_ALL}, and with --kv-unified if it has --parallel"
    if model.is_ollama or model.is_llama_server:
        return f"To raise it, {RAISE_OLLAMAS_CONTEXT if model.is_ollama else on_llama}."
    return f"Raise it in the server's settings: on llama-server that is --ctx-size {ENOUGH_FOR_ALL}."


def context_warnings(model: Traits, agents: Iterable[Agent]) -> Iterator[str]:
    size = model.context_or_assumed
    if model.context is None:
        cause = "is not loaded, and has no context size yet" if model.is_ollama else "reports no context size"
        remedy = "" if model.is_ollama else "; state it in the config"
        yield f"{model.name!r} {cause}, so {size} is assumed{remedy}."
    if unmet := [f"{agent.title} (it needs {agent.context:,})" for agent in agents if size < agent.context]:
        context = f"{'a' if model.context else 'an assumed'} context of {size:,} tokens"
        yield f"{model.name!r} has {context}, too small for {', '.join(unmet)}. {how_to_raise_context(model)}"


def tool_warnings(model: Traits) -> Iterator[str]:
    if not model.tools:
        yield f"{model.name!r} has no tool support, which agents need. `tools_as_text` can give it."
    elif model.hides_tools:
        yield f"{model.name!r} has a template that lacks tools or calls, so it gets them as text. Try `check --agent`."
