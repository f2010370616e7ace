"""`think-proxy setup CLIENT`: prints a client's settings. Only what is to be pasted goes to standard output."""

import sys

import aiohttp
import msgspec

from proxy.commands.client_settings import CLIENTS, KEY_VARIABLE
from proxy.commands.offered_models import chat_models, offer_of_upstreams
from proxy.config.load import UPSTREAM, Source
from proxy.failure import Failure
from proxy.jsonio import loads
from proxy.server.pages.own_pages import MODELS_PAGE
from proxy.server.run import client_address
from proxy.wire.models import ASSUMED_CONTEXT, Offer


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


async def setup(source: Source, client: str, chosen: str | None) -> int:
    config = source.load()
    address = client_address(config.listen)
    try:
        running = None
        if not (source.file or UPSTREAM in source.overrides or (running := await _from_running_proxy(address))):
            print(f"# No proxy answers at {address} (see --port), so llama-server's ports are asked.", file=sys.stderr)
        offer = running or await offer_of_upstreams(config)
        models = chat_models(offer, chosen)
    except Failure as failure:
        print(f"think-proxy: {failure.message}", file=sys.stderr)
        return 1
    advice, settings = CLIENTS[client](f"{address}/v1", models, offer.needs_key)
    notes = [advice, *([f"It takes the proxy's key from {KEY_VARIABLE}."] if KEY_VARIABLE in settings else [])]
    if models[0].may_be_uninstalled and not chosen:
        notes.append("The upstream lists models that are not installed, and downloads one on use. Choose with --model.")
    for model in models:
        if model.context is None:
            notes.append(
                f"{model.name!r} reports no context size, so {ASSUMED_CONTEXT} is assumed; state it in the config."
            )
        if not model.tools:
            notes.append(f"{model.name!r} has no tool support, which agents need. `tools_as_text` can give it.")
    print(*(f"# {note}" for note in notes), sep="\n", file=sys.stderr)
    print(settings)
    return 0
