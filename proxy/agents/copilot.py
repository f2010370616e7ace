"""The settings of GitHub Copilot CLI."""

import json
from pathlib import Path

from proxy.agents.base import (
    KEY_VARIABLE,
    Agent,
    Launch,
    Program,
    Served,
    Setup,
    input_limit,
    output_limit,
    shell_lines,
)
from proxy.jsonio import Json

_KEY = "COPILOT_PROVIDER_API_KEY"
_PROVIDER = "think-proxy"


def _variables(served: Served) -> dict[str, str]:
    model = served.models[0]
    return {
        "COPILOT_PROVIDER_BASE_URL": served.url,
        "COPILOT_MODEL": model.name,
        "COPILOT_PROVIDER_MAX_PROMPT_TOKENS": str(input_limit(model)),
        "COPILOT_PROVIDER_MAX_OUTPUT_TOKENS": str(output_limit(model)),
        "COPILOT_OFFLINE": "true",
        **served.no_proxy,
    }


def _stale_variables(served: Served) -> list[str]:
    """Left from another provider, they would change the model or pass its key on."""
    return [name for name in served.environment if name.startswith("COPILOT_PROVIDER")]


def _setup(served: Served) -> Setup:
    notes = ["Paste this into your shell, then run `copilot`."]
    if served.small:
        notes.append("Copilot CLI has no setting for a small model, so --small-model does nothing.")
    return Setup(shell_lines(_variables(served), _KEY if served.needs_key else None, _stale_variables(served)), notes)


def _launch(served: Served, folder: Path, arguments: list[str]) -> Launch:
    """Offers every model, in a file of providers that takes the place of the user's own.

    Copilot CLI 1.0.102 prefers that file to the variables. A release that has no such file gets the first model.
    """
    file = folder / "providers.json"
    first = served.models[0].name
    variables = {
        **dict.fromkeys(_stale_variables(served)),
        **_variables(served),
        _KEY: served.environment[KEY_VARIABLE],
        "COPILOT_PROVIDERS_CONFIG": str(file),
        "COPILOT_MODEL": f"{_PROVIDER}/{first}",
        "COPILOT_PROVIDER_WIRE_MODEL": first,
    }
    return Launch(_with_provider_in_model_flag(arguments, served), variables, {file: json.dumps(_providers(served))})


def _providers(served: Served) -> Json:
    provider = {"name": _PROVIDER, "baseUrl": served.url, "apiKey": served.environment[KEY_VARIABLE]}
    models = [
        {
            "id": model.name,
            "name": model.name,
            "provider": _PROVIDER,
            "maxPromptTokens": input_limit(model),
            "maxOutputTokens": output_limit(model),
        }
        for model in served.models
    ]
    return {"providers": [provider], "models": models}


def _with_provider_in_model_flag(arguments: list[str], served: Served) -> list[str]:
    """Turns the user's `--model NAME` into `--model think-proxy/NAME`. Copilot CLI ignores a bare name in silence."""
    names = {model.name for model in served.models}
    result: list[str] = []
    for word in arguments:
        flag, _, value = word.partition("=")
        if result[-1:] == ["--model"] and word in names:
            result.append(f"{_PROVIDER}/{word}")
        elif flag == "--model" and value in names:
            result.append(f"--model={_PROVIDER}/{value}")
        else:
            result.append(word)
    return result


COPILOT_CLI = Agent("copilot-cli", "Copilot", 11_000, 24_576, _setup, Program("copilot", "@github/copilot", _launch))
