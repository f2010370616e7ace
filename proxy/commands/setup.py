"""`think-proxy setup CLIENT`: prints a client's settings. Only what is to be pasted goes to standard output."""

import asyncio
import json
import shlex
import sys
from collections.abc import Callable

import aiohttp

from proxy.config.load import UPSTREAM, Source
from proxy.config.schema import Config
from proxy.failure import Failure
from proxy.jsonio import Json
from proxy.plan import Planner
from proxy.server.catalog import Catalog
from proxy.server.run import client_address
from proxy.server.transport import Transport
from proxy.wire.models import ASSUMED_CONTEXT, Facts, facts_shown

KEY_VARIABLE = "THINK_PROXY_KEY"


def _limits(model: Facts) -> tuple[int, int]:
    """Input and output tokens. The output is generous, since reasoning counts against it."""
    context = model.context or ASSUMED_CONTEXT
    output = min(context // 4, 32768)
    return context - output, output


def _vscode(url: str, models: list[Facts], keyed: bool) -> tuple[str, str]:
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
    key = " Then give this provider the proxy's key in the model manager." if keyed else ""
    return f"Paste this into VS Code's chatLanguageModels.json.{key}", json.dumps([provider], indent=2)


def _copilot_cli(url: str, models: list[Facts], keyed: bool) -> tuple[str, str]:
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
    return f"Paste this into your shell, then run `copilot`.{others}", "\n".join(lines + [key] * keyed)


def _opencode(url: str, models: list[Facts], keyed: bool) -> tuple[str, str]:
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
    options: Json = {"baseURL": url} | ({"apiKey": f"{{env:{KEY_VARIABLE}}}"} if keyed else {})
    provider = {"npm": "@ai-sdk/openai-compatible", "name": "think-proxy", "options": options, "models": entries}
    settings = {"model": f"think-proxy/{models[0].name}", "provider": {"think-proxy": provider}}
    return "Save this as opencode.json, or merge it into yours.", json.dumps(settings, indent=2)


CLIENTS: dict[str, Callable[[str, list[Facts], bool], tuple[str, str]]] = {
    "vscode": _vscode,
    "copilot-cli": _copilot_cli,
    "opencode": _opencode,
}


async def _from_running_proxy(address: str) -> tuple[list[Facts], bool] | None:
    """Its models, and whether it wants a key. None if no proxy runs there."""
    try:
        async with aiohttp.ClientSession(address, timeout=aiohttp.ClientTimeout(total=10)) as session:

            async def ask(path: str, body: Json | None = None) -> Json:
                async with session.request("POST" if body else "GET", path, json=body) as response:
                    data: Json = await response.json()
                    if response.status != 200:
                        raise Failure.reported(data, response.status)
                    return data

            async with session.get("/_proxy/metrics") as response:
                keyed = response.status == 401
                if not (keyed or "think_proxy_" in await response.text()):
                    return None
            names = [tag["name"] for tag in (await ask("/api/tags"))["models"]]
            return [facts_shown(name, await ask("/api/show", {"model": name})) for name in names], keyed
    except (aiohttp.ClientError, TimeoutError, ValueError, KeyError):
        return None


async def _from_upstreams(config: Config) -> tuple[list[Facts], bool]:
    transport, planner = Transport(), Planner(config)
    try:
        catalog = Catalog(transport)
        models = (await catalog.models(planner)).values()
        return await asyncio.gather(*(catalog.facts(planner, model) for model in models)), bool(config.auth.api_keys)
    finally:
        await transport.close()


async def setup(source: Source, client: str) -> int:
    config = source.load()
    address = client_address(config.listen)
    try:
        running = None
        if not (source.file or UPSTREAM in source.overrides or (running := await _from_running_proxy(address))):
            print(f"# No proxy answers at {address} (see --port), so llama-server's ports are asked.", file=sys.stderr)
        models, keyed = running or await _from_upstreams(config)
        if not models:
            raise Failure(404, "The upstream lists no models. Load one, or state them under `upstreams.NAME.models`")
    except Failure as failure:
        print(f"think-proxy: {failure.message}", file=sys.stderr)
        return 1
    models.sort(key=lambda model: "embed" in model.name.lower() or "rerank" in model.name.lower())  # these cannot chat
    advice, settings = CLIENTS[client](f"{address}/v1", models, keyed)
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
