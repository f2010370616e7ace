"""`think-proxy setup CLIENT`: prints a client's settings. Only what is to be pasted goes to standard output."""

import contextlib
import os
import sys

import aiohttp
import msgspec

from proxy.commands.client_settings import CLIENTS, KEY_VARIABLE, LISTING_ALL_MODELS, Served
from proxy.commands.offered_models import chat_models, must_be_loaded, named_model, offer_of_upstreams
from proxy.config.load import UPSTREAM, Source
from proxy.config.schema import Config
from proxy.failure import Failure
from proxy.jsonio import loads
from proxy.observe.context_needs import CLIENT_NEEDS, context_warnings, tool_warnings
from proxy.server.pages.own_pages import MODELS_PAGE
from proxy.server.run import client_address
from proxy.wire.dialects import CHAT_PATH
from proxy.wire.models import Offer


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


async def _after_loading(address: str, model: str) -> Offer | None:
    """A chat of one token makes the running proxy's Ollama load the model."""
    chat = {"model": model, "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1}
    headers = {"Authorization": f"Bearer {os.environ[KEY_VARIABLE]}"} if os.environ.get(KEY_VARIABLE) else {}
    with contextlib.suppress(aiohttp.ClientError, TimeoutError, ValueError):
        async with aiohttp.request("POST", address + CHAT_PATH, json=chat, headers=headers) as response:
            await response.read()
    return await _from_running_proxy(address)


async def _offer(source: Source, config: Config, chosen: str | None, small: str | None) -> Offer:
    address = client_address(config.listen)
    if not (source.file or UPSTREAM in source.overrides):
        if offer := await _from_running_proxy(address):
            first = chat_models(offer, chosen, small)[0]
            return (must_be_loaded(first) and await _after_loading(address, first.name)) or offer
        print(f"# No proxy answers at {address} (see --port), so the default ports are asked.", file=sys.stderr)
    return await offer_of_upstreams(config, chosen, small)


async def setup(source: Source, client: str, chosen: str | None, chosen_small: str | None) -> int:
    config = source.load()
    try:
        offer = await _offer(source, config, chosen, chosen_small)
        small = named_model(offer, chosen_small) if chosen_small else None
        models = chat_models(offer, chosen, chosen_small)
    except Failure as failure:
        print(f"think-proxy: {failure.message}", file=sys.stderr)
        return 1
    advice, settings = CLIENTS[client](Served(f"{client_address(config.listen)}/v1", models, small, offer.needs_key))
    notes = [advice, *([f"It takes the proxy's key from {KEY_VARIABLE}."] if KEY_VARIABLE in settings else [])]
    if models[0].may_be_uninstalled and not chosen:
        notes.append("The upstream lists models that are not installed, and downloads one on use. Choose with --model.")
    for model in models if client in LISTING_ALL_MODELS else models[:1]:
        needs = [] if model is small and model is not models[0] else [CLIENT_NEEDS[client]]
        notes += [f"Warning: {warning}" for warning in (*context_warnings(model, needs), *tool_warnings(model))]
    print(*(f"# {note}" for note in notes), sep="\n", file=sys.stderr)
    print(settings)
    return 0
