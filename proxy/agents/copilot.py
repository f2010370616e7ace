"""The settings of GitHub Copilot CLI."""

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


COPILOT_CLI = Agent("copilot-cli", "Copilot", 11_000, 24_576, _setup, Program("copilot", "@github/copilot", _launch))
