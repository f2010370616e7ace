"""Each client's settings, as advice and the text to paste."""

import json
import shlex
import sys
from collections.abc import Callable
from typing import NamedTuple
from urllib.parse import quote

from proxy.jsonio import Json
from proxy.server.sessions import SMALL_MODEL_HEADER
from proxy.wire.models import Traits

KEY_VARIABLE = "THINK_PROXY_KEY"
LISTING_ALL_MODELS = ("vscode", "opencode")


class Served(NamedTuple):
    url: str
    models: list[Traits]  # the first is the one to use by default
    small: Traits | None  # for titles and other side requests
    needs_key: bool


def _limits(model: Traits) -> tuple[int, int]:
    """Input and output tokens. The output is generous, since reasoning counts against it."""
    context = model.context_or_assumed
    output = min(context // 4, 32768)
    return context - output, output


def _vscode(served: Served) -> tuple[str, str]:
    url, models, small, needs_key = served
    entries = [
        {
            "id": model.name,
            "name": model.name,
            "url": f"{url}/chat/completions",
            "toolCalling": model.tools,
            "vision": bool(model.vision),
            "thinking": model.thinking,
            **dict(zip(("maxInputTokens", "maxOutputTokens"), _limits(model), strict=True)),
        }
        for model in models
    ]
    provider = {"name": "think-proxy", "vendor": "customendpoint", "apiType": "chat-completions", "models": entries}
    key = " Then give this provider the proxy's key in the model manager." if needs_key else ""
    utility = (
        f" In the settings, choose {small.name!r} as chat.utilityModel and chat.utilitySmallModel." if small else ""
    )
    return f"Paste this into VS Code's chatLanguageModels.json.{key}{utility}", json.dumps([provider], indent=2)


def _copilot_cli(served: Served) -> tuple[str, str]:
    url, models, small, needs_key = served
    prompt, output = _limits(models[0])
    values = {
        "COPILOT_PROVIDER_BASE_URL": url,
        "COPILOT_MODEL": models[0].name,
        "COPILOT_PROVIDER_MAX_PROMPT_TOKENS": str(prompt),
        "COPILOT_PROVIDER_MAX_OUTPUT_TOKENS": str(output),
    }
    advice = f"Paste this into your shell, then run `copilot`.{_other_models(models)}"
    advice += " Copilot CLI has no setting for a small model, so --small-model does nothing." if small else ""
    return advice, _variables(values, "COPILOT_PROVIDER_API_KEY" if needs_key else None)


def _claude_code(served: Served) -> tuple[str, str]:
    url, models, small, needs_key = served
    prompt, output = _limits(models[0])
    tiers = [f"ANTHROPIC_DEFAULT_{tier}_MODEL" for tier in ("HAIKU", "SONNET", "OPUS", "FABLE")]
    values = {
        "ANTHROPIC_BASE_URL": url.removesuffix("/v1"),
        **dict.fromkeys(["ANTHROPIC_MODEL", *tiers], models[0].name),
        "ANTHROPIC_DEFAULT_HAIKU_MODEL": (small or models[0]).name,
        "CLAUDE_CODE_MAX_CONTEXT_TOKENS": str(prompt + output),
        "CLAUDE_CODE_MAX_OUTPUT_TOKENS": str(output),
        "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
        **({} if needs_key else {"ANTHROPIC_AUTH_TOKEN": "unused"}),  # without one, it asks for a login
    }
    advice = (
        "Paste this into your shell, then run `claude --permission-mode default`. Its auto mode needs Anthropic's "
        f"servers to vet each action.{_other_models(models)}"
    )
    return advice, _variables(values, "ANTHROPIC_AUTH_TOKEN" if needs_key else None)


def _codex(served: Served) -> tuple[str, str]:
    url, models, small, needs_key = served
    lines = [
        f"model = {_toml_string(models[0].name)}",
        'model_provider = "think-proxy"',
        f"model_context_window = {sum(_limits(models[0]))}",
        'web_search = "disabled"',
        "",
        "[model_providers.think-proxy]",
        'name = "think-proxy"',
        f"base_url = {_toml_string(url)}",
        *([f'env_key = "{KEY_VARIABLE}"'] if needs_key else []),
    ]
    if small:  # Codex has no setting for its titles' model, so it tells the proxy
        lines.append(f"http_headers = {{ {SMALL_MODEL_HEADER} = {_toml_string(quote(small.name, errors='replace'))} }}")
    advice = "Save this as ~/.codex/config.toml. If you have one, put the first lines above its first [section]."
    return advice + _other_models(models), "\n".join(lines)


def _toml_string(text: str) -> str:
    return '"{}"'.format("".join(c if c.isprintable() and c not in '"\\' else f"\\U{ord(c):08X}" for c in text))


def _variables(values: dict[str, str], key_variable: str | None) -> str:
    if sys.platform == "win32":
        lines = ["$env:{} = '{}'".format(name, value.replace("'", "''")) for name, value in values.items()]
        key = f"$env:{key_variable} = $env:{KEY_VARIABLE}"
    else:
        lines = [f"export {name}={shlex.quote(value)}" for name, value in values.items()]
        key = f'export {key_variable}="${KEY_VARIABLE}"'
    return "\n".join([*lines, key] if key_variable else lines)


def _other_models(models: list[Traits]) -> str:
    return f" --model chooses another: {json.dumps([model.name for model in models[1:]])}." if models[1:] else ""


def _opencode(served: Served) -> tuple[str, str]:
    url, models, small, needs_key = served
    entries = {
        model.name: {
            "name": model.name,
            "tool_call": model.tools,
            "reasoning": model.thinking,
            "modalities": {"input": ["text", "image"] if model.vision else ["text"], "output": ["text"]},
            "limit": {"context": sum(_limits(model)), "output": _limits(model)[1]},
        }
        for model in models
    }
    options: Json = {"baseURL": url} | ({"apiKey": f"{{env:{KEY_VARIABLE}}}"} if needs_key else {})
    provider = {"npm": "@ai-sdk/openai-compatible", "name": "think-proxy", "options": options, "models": entries}
    settings = {"model": f"think-proxy/{models[0].name}", "provider": {"think-proxy": provider}}
    settings |= {"small_model": f"think-proxy/{small.name}"} if small else {}
    return "Save this as opencode.json, or merge it into yours.", json.dumps(settings, indent=2)


CLIENTS: dict[str, Callable[[Served], tuple[str, str]]] = {
    "vscode": _vscode,
    "copilot-cli": _copilot_cli,
    "claude-code": _claude_code,
    "codex": _codex,
    "opencode": _opencode,
}
