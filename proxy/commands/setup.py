"""`think-proxy setup CLIENT`: prints a client's settings. Only what is to be pasted goes to standard output."""

import json
import shlex
import sys
from collections.abc import Callable

import aiohttp
import msgspec

from proxy.config.load import UPSTREAM, Source
from proxy.config.routing import Router
from proxy.config.schema import Config
from proxy.failure import Failure
from proxy.jsonio import Json, loads
from proxy.server.pages import MODELS_PAGE
from proxy.server.run import client_address
from proxy.upstream.catalog import Catalog
from proxy.upstream.transport import Transport
from proxy.wire.models import ASSUMED_CONTEXT, Facts, Offer

KEY_VARIABLE = "THINK_PROXY_KEY"


def _limits(model: Facts) -> tuple[int, int]:
    """Input and output tokens. The output is generous, since reasoning counts against it."""
    context = model.context or ASSUMED_CONTEXT
    output = min(context // 4, 32768)
    return context - output, output


def _vscode(url: str, models: list[Facts], needs_key: bool) -> tuple[str, str]:
    entries = [
        {
            "id": model.name,
            "name": model.name,
            "url": f"{url}/chat/completions",
            "toolCalling": model.tools,
            "vision": model.vision,
            "thinking": model.thinking,
            **dict(zip(("maxInputTokens", "maxOutputTokens"), _limits(model), strict=True)),
        }
        for model in models
    ]
    provider = {"name": "think-proxy", "vendor": "customendpoint", "apiType": "chat-completions", "models": entries}
    key = " Then give this provider the proxy's key in the model manager." if needs_key else ""
    return f"Paste this into VS Code's chatLanguageModels.json.{key}", json.dumps([provider], indent=2)


def _copilot_cli(url: str, models: list[Facts], needs_key: bool) -> tuple[str, str]:
    prompt, output = _limits(models[0])
    values = {
        "COPILOT_PROVIDER_BASE_URL": url,
        "COPILOT_MODEL": models[0].name,
        "COPILOT_PROVIDER_MAX_PROMPT_TOKENS": str(prompt),
        "COPILOT_PROVIDER_MAX_OUTPUT_TOKENS": str(output),
    }
    if sys.platform == "win32":
        lines = ["$env:{} = '{}'".format(name, value.replace("'", "''")) for name, value in values.items()]
        key = f"$env:COPILOT_PROVIDER_API_KEY = $env:{KEY_VARIABLE}"
    else:
        lines = [f"export {name}={shlex.quote(value)}" for name, value in values.items()]
        key = f'export COPILOT_PROVIDER_API_KEY="${KEY_VARIABLE}"'
    others = f" Other models: {json.dumps([model.name for model in models[1:]])}." if models[1:] else ""
    return f"Paste this into your shell, then run `copilot`.{others}", "\n".join(lines + [key] * needs_key)


def _opencode(url: str, models: list[Facts], needs_key: bool) -> tuple[str, str]:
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
    return "Save this as opencode.json, or merge it into yours.", json.dumps(settings, indent=2)


CLIENTS: dict[str, Callable[[str, list[Facts], bool], tuple[str, str]]] = {
    "vscode": _vscode,
    "copilot-cli": _copilot_cli,
    "opencode": _opencode,
}


async def _from_running_proxy(address: str) -> Offer | None:
    """None if no proxy runs there."""
    timeout = aiohttp.ClientTimeout(total=10)
    try:
        async with aiohttp.request("GET", address + MODELS_PAGE, timeout=timeout) as response:
            if response.status >= 500:
                raise Failure.reported(await response.read(), response.status)
            return msgspec.convert(loads(await response.read()), Offer)
    except (aiohttp.ClientError, TimeoutError, ValueError):
        return None


async def _from_upstreams(config: Config) -> Offer:
    transport = Transport()
    try:
        return await Catalog(transport).offer(Router(config))
    finally:
        await transport.close()


async def setup(source: Source, client: str) -> int:
    config = source.load()
    address = client_address(config.listen)
    try:
        running = None
        if not (source.file or UPSTREAM in source.overrides or (running := await _from_running_proxy(address))):
            print(f"# No proxy answers at {address} (see --port), so llama-server's ports are asked.", file=sys.stderr)
        offer = running or await _from_upstreams(config)
        if not offer.models:
            raise Failure(404, "The upstream lists no models. Load one, or state them under `upstreams.NAME.models`")
    except Failure as failure:
        print(f"think-proxy: {failure.message}", file=sys.stderr)
        return 1
    # Those that cannot chat come last.
    models = sorted(offer.models, key=lambda model: "embed" in model.name.lower() or "rerank" in model.name.lower())
    advice, settings = CLIENTS[client](f"{address}/v1", models, offer.needs_key)
    notes = [advice, *([f"It takes the proxy's key from {KEY_VARIABLE}."] if KEY_VARIABLE in settings else [])]
    for model in models:
        if model.context is None:
            notes.append(
                f"{model.name!r} reports no context size, so {ASSUMED_CONTEXT} is assumed; state it in the config."
            )
        if not model.tools:
            notes.append(f"The chat template of {model.name!r} has no tool support, which agents need.")
    print(*(f"# {note}" for note in notes), sep="\n", file=sys.stderr)
    print(settings)
    return 0
