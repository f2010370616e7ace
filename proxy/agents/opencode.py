"""opencode's settings."""

import json
import re
from collections.abc import Mapping
from pathlib import Path

import json5

from proxy.agents.base import KEY_VARIABLE, Agent, Launch, Program, Served, Setup, merged, output_limit
from proxy.failure import Failure
from proxy.jsonio import Json

_INLINE_CONFIG = "OPENCODE_CONFIG_CONTENT"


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
    config = merged(_users_inline_config(served.environment), settings)
    # Unescaped, since opencode looks up a {file:PATH} before it parses the JSON.
    return Launch(arguments, {_INLINE_CONFIG: json.dumps(config, ensure_ascii=False)})


def _users_inline_config(environment: Mapping[str, str]) -> Json:
    """Reads the user's own value of the variable that we must set. Raises Failure rather than drop a restriction.

    opencode 1.19 first replaces each {env:NAME} in the text, even outside a string, and then parses it as JSON with
    comments and trailing commas. A name that is not set here is left for opencode.
    """
    text = environment.get(_INLINE_CONFIG, "")
    if not text.strip():
        return {}
    text = re.sub(r"\{env:([^}]+)\}", lambda found: environment.get(found[1], found[0]), text)
    try:
        config = json5.loads(text)
    except ValueError as error:
        cause = str(error).replace("<string>:", "line ")
        raise Failure(400, f"{_INLINE_CONFIG} cannot be read: {cause}. Correct it, or unset it.") from None
    if not isinstance(config, dict):
        raise Failure(400, f"{_INLINE_CONFIG} must be a JSON object. Correct it, or unset it.")
    return config


_PROGRAM = Program("opencode", "opencode-ai", _launch)
OPENCODE = Agent("opencode", "opencode", 7_100, 16_384, _setup, _PROGRAM, setup_lists_all_models=True)
