"""What to tell a user whose model falls short of what a coding agent needs."""

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from msgspec.structs import replace

from proxy.agents import CLIENTS
from proxy.agents.base import Agent, context_in_words
from proxy.wire.models import Capabilities

_ENOUGH_FOR_ALL = max(agent.context for agent in CLIENTS)


class Caution(NamedTuple):
    """One warning, as `upstream/health.py` hands it to `check` and the status page."""

    text: str
    models: tuple[str, ...] = ()  # those that it is about, if there are several; else the text has the name


def cautions(models: Iterable[Capabilities], about: Callable[[Capabilities], list[str]]) -> Iterator[Caution]:
    """Yields what `about` says of the models, once for all those of which it says the same."""
    alike: dict[tuple[str, ...], dict[str, Capabilities]] = {}
    for model in models:
        if sentences := tuple(about(replace(model, name="each of these models"))):
            alike.setdefault(sentences, {})[model.name] = model
    for sentences, by_name in alike.items():
        if len(by_name) == 1:
            yield Caution(" ".join(about(*by_name.values())))
        else:
            yield Caution(" ".join(sentence[0].upper() + sentence[1:] for sentence in sentences), tuple(by_name))


def how_to_raise_context(model: Capabilities) -> str:
    """It names the setting that holds, and a size that the model can have."""
    size = model.context_or_assumed
    trained = model.trained_context
    if model.context and trained and size >= trained:
        return "That is all that the model was trained for, so choose one with a longer context."
    wanted = _ENOUGH_FOR_ALL if size < _ENOUGH_FOR_ALL else 2 * size
    wanted, cap = (trained, ", which is all that it was trained for") if trained and trained < wanted else (wanted, "")
    if model.context_to_ask_for:
        step = f"set this model's `context` to {wanted} in the proxy's config"
    elif model.context_source == "config":
        step = f"give the server that much, and in the proxy's config set this model's `context` to {wanted}"
    elif model.context_source == "model":
        step = f"create the model again with `PARAMETER num_ctx {wanted}` in its Modelfile"
    else:
        step = model.server.how_to_raise_context.format(tokens=wanted)
    return f"To raise it, {step}{cap}."


def warning_about(model: Capabilities, agents: Iterable[Agent]) -> str:
    """All that is wrong with the model, as one paragraph. Empty if nothing is."""
    return " ".join(about_the_context(model, agents) + about_tools(model))


def about_the_context(model: Capabilities, agents: Iterable[Agent]) -> list[str]:
    sentences = []
    size = model.context_or_assumed
    unmet = ", ".join(f"{agent.title} (it needs {agent.context:,})" for agent in agents if size < agent.context)
    if model.context_awaits_loading:
        sentences.append(f"{model.name} is not loaded, so its context is not known yet, and {size} is assumed.")
    elif not model.context:
        sentences.append(f"{model.name} reports no context size, so {size} is assumed; state it in the config.")
    if unmet and not model.context_awaits_loading:
        sentences.append(f"{model.name} has {context_in_words(model)}, too small for {unmet}.")
        sentences.append(how_to_raise_context(model))
    return sentences


def about_tools(model: Capabilities) -> list[str]:
    if not model.tools:
        return [f"{model.name} has no tool support, which agents need. `tools_as_text` can give it."]
    if model.hides_tools:
        return [f"The template of {model.name} lacks tools, so it gets them as text. Try `check --agent`."]
    return []
