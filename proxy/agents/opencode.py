"""opencode's settings."""

import json
from pathlib import Path

from proxy.agents.base import KEY_VARIABLE, Agent, Launch, Program, Served, Setup, output_limit
from proxy.jsonio import Json


def _settings(served: Served) -> Json:
    entries = {
        model.name: {
            "name": model.name,
            "tool_call": model.tools,
            "reasoning": model.thinking,
            "modalities": {"input": ["text", "image"] if model.vision else ["text"], "output": ["text"]},
            "limit": {"context": model.context_or_assumed, "output": output_limit(model)},
        }
        for model in served.models
    }
    options = {"baseURL": served.url} | ({"apiKey": f"{{env:{KEY_VARIABLE}}}"} if served.needs_key else {})
    provider = {"npm": "@ai-sdk/openai-compatible", "name": "think-proxy", "options": options, "models": entries}
    return {
        "model": f"think-proxy/{served.models[0].name}",
        "small_model": f"think-proxy/{(served.small or served.models[0]).name}",
        "provider": {"think-proxy": provider},
    }


def _setup(served: Served) -> Setup:
    return Setup(json.dumps(_settings(served), indent=2), ["Save this as opencode.json, or merge it into yours."])


def _launch(served: Served, _folder: Path, arguments: list[str]) -> Launch:
    settings = _settings(served._replace(needs_key=True)) | {"enabled_providers": ["think-proxy"], "share": "disabled"}
    names_model = any(word.partition("=")[0] in ("-m", "--model") for word in arguments)
    if arguments[:1] == ["run"] and not names_model:  # it would fail at the model of an agent or an earlier session
        arguments = ["run", "--model", str(settings["model"]), *arguments[1:]]
    return Launch(arguments, {"OPENCODE_CONFIG_CONTENT": json.dumps(settings)})


_PROGRAM = Program("opencode", "opencode-ai", _launch)
OPENCODE = Agent("opencode", "opencode", 7_100, 16_384, _setup, _PROGRAM, setup_lists_all_models=True)
