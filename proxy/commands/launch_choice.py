"""Chooses the models for a launch, from the upstreams or from a running proxy. It may ask the user."""

import asyncio
import sys
from typing import NamedTuple

from proxy.agents.base import KEY_VARIABLE
from proxy.commands.offered_models import chat_models, named_model, offer_of_upstreams
from proxy.commands.running_proxy import NoProxy, RunningProxy, proxy_address
from proxy.commands.terminal import printable
from proxy.config.schema import Config
from proxy.failure import Failure
from proxy.wire.models import Capabilities, Offer


class Choice(NamedTuple):
    models: list[Capabilities]  # the first is the one to use
    small: Capabilities | None


def choose_from_upstreams(config: Config, chosen: str | None, small: str | None) -> Choice:
    try:
        chosen = chosen or _pick(asyncio.run(offer_of_upstreams(config, None, small, load=False)), small).name
        offer = asyncio.run(offer_of_upstreams(config, chosen, small))
    except Failure as failure:
        if failure.status == 502:
            advice = "Start one, as with `llama-server -m MODEL.gguf --ctx-size 65536`, or give --upstream URL"
            addresses = ", ".join(upstream.url for upstream in config.servers.values())
            failure.message = f"No model server answers at {addresses}. {advice}."
        elif failure.status == 401 and (address := _proxy_among_upstreams(config)):
            failure.message = (
                f"{address} is a think-proxy, and needs a key. "
                f"Put yours in {KEY_VARIABLE}, and give --proxy {address} in place of the upstream."
            )
        raise
    return Choice(chat_models(offer, chosen, small), named_model(offer, small))


def choose_from_proxy(proxy: RunningProxy, chosen: str | None, small: str | None) -> Choice:
    asyncio.run(proxy.identify())
    asyncio.run(proxy.check_key())
    chosen = chosen or _pick(asyncio.run(proxy.offer()), small).name
    offer = asyncio.run(proxy.loaded_offer(chosen, small))
    return Choice(chat_models(offer, chosen, small), named_model(offer, small))


def _proxy_among_upstreams(config: Config) -> str | None:
    """Gives the address of the first upstream that is itself a think-proxy."""
    for upstream in config.servers.values():
        address = proxy_address(upstream.url)
        try:
            asyncio.run(RunningProxy(address).identify())
        except NoProxy:
            continue
        return address
    return None


def _pick(offer: Offer, small: str | None) -> Capabilities:
    models = chat_models(offer, None, small)
    if small and models[1:] and models[-1].name == small:
        models.pop()
    if len(models) == 1 and not models[0].may_be_uninstalled:
        return models[0]
    if not (sys.stdin and sys.stdin.isatty()):
        raise Failure(400, f"Choose a model with --model NAME: {', '.join(model.name for model in models)}")
    choices = {str(number): model for number, model in enumerate(models, 1)}
    for number, model in choices.items():
        print(f"{number:>3}  {printable(model.name)}", file=sys.stderr)
    choices |= {model.name: model for model in models if model.name not in choices}
    while True:
        print("Which model? [1] ", end="", file=sys.stderr, flush=True)
        if not (line := sys.stdin.readline()):
            raise Failure(400, "No model was chosen")
        if picked := choices.get(line.strip() or "1"):
            return picked
