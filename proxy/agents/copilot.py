"""The settings of GitHub Copilot, in a terminal and in VS Code."""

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

_KEY = "COPILOT_PROVIDER_API_KEY"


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


def _launch(served: Served, _folder: Path, arguments: list[str]) -> Launch:
    key = {_KEY: served.environment[KEY_VARIABLE]}
    return Launch(arguments, dict.fromkeys(_stale_variables(served)) | _variables(served) | key)


def _setup_vs_code(served: Served) -> Setup:
    entries = [
        {
            "id": model.name,
            "name": model.name,
            "url": f"{served.url}/chat/completions",
            "toolCalling": model.tools,
            "vision": bool(model.vision),
            "thinking": model.thinking,
            "maxInputTokens": input_limit(model),
            "maxOutputTokens": output_limit(model),
        }
        for model in served.models
    ]
    provider = {"name": "think-proxy", "vendor": "customendpoint", "apiType": "chat-completions", "models": entries}
    notes = ["Paste this into VS Code's chatLanguageModels.json."]
    if served.needs_key:
        notes.append("Then give this provider the proxy's key in the model manager.")
    if served.small:
        notes.append(f"In the settings, choose {served.small.name!r} as chat.utilityModel and chat.utilitySmallModel.")
    return Setup(json.dumps([provider], indent=2), notes)


COPILOT_CLI = Agent("copilot-cli", "Copilot", 11_000, 24_576, _setup, Program("copilot", "@github/copilot", _launch))
VS_CODE = Agent("vscode", "Copilot in VS Code", 11_000, 24_576, _setup_vs_code, setup_lists_all_models=True)
