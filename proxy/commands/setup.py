"""`think-proxy setup CLIENT`: prints a client's settings. Only what is to be pasted goes to standard output."""

import contextlib
import json
import os
import sys
from collections.abc import Iterator
from pathlib import Path

from proxy.agents.base import KEY_VARIABLE, Agent, Served
from proxy.agents.codex import catalog
from proxy.agents.warnings import warning_about
from proxy.commands.offered_models import chat_models, named_model, offer_of_upstreams
from proxy.commands.running_proxy import NoProxy, RunningProxy
from proxy.commands.terminal import printable, say
from proxy.commands.vscode.write import write_settings
from proxy.config.load import UPSTREAM, Source
from proxy.failure import Failure
from proxy.server.listening import client_address
from proxy.wire.models import Offer


async def _offer_of_named_proxy(proxy: RunningProxy, chosen: str | None, small: str | None) -> Offer:
    """Asks the proxy of --proxy. It can do without a key, which VS Code's users type into the editor."""
    await proxy.identify()
    if proxy.key:
        await proxy.check_key()
    offer = await proxy.loaded_offer(chosen, small)
    if offer.needs_key and not proxy.key:
        print(f"# {KEY_VARIABLE} is not set, so these may not be the models that your key allows.", file=sys.stderr)
    return Offer(offer.models, needs_key=offer.needs_key or bool(proxy.key))  # a key may only select a profile


async def _address_and_offer(source: Source | RunningProxy, chosen: str | None, small: str | None) -> tuple[str, Offer]:
    if isinstance(source, RunningProxy):
        return source.address, await _offer_of_named_proxy(source, chosen, small)
    config = source.load()
    address = client_address(config.listen)
    if not (source.file or UPSTREAM in source.overrides):
        proxy = RunningProxy(address)
        with contextlib.suppress(NoProxy):
            await proxy.identify()
            return address, await proxy.loaded_offer(chosen, small)
        print(f"# No proxy answers at {address} (see --port), so the default ports are asked.", file=sys.stderr)
    return address, await offer_of_upstreams(config, chosen, small)


async def setup(
    source: Source | RunningProxy,
    agent: Agent,
    chosen: str | None,
    chosen_small: str | None,
    *,
    as_catalog: bool,
    write_into: Path | None,
) -> int:
    """With `write_into`, which is VS Code's folder, the settings go into its files."""
    try:
        address, offer = await _address_and_offer(source, chosen, chosen_small)
        small = named_model(offer, chosen_small)
        models = chat_models(offer, chosen, chosen_small)
    except Failure as failure:
        say(failure.message)
        return 1
    if as_catalog:
        print(catalog(models))
        return 0
    served = Served(f"{address}/v1", models, small, offer.needs_key, os.environ)
    if write_into:
        for warning in _warnings(agent, served, ""):
            print(printable(f"Warning: {warning}"))
        return write_settings(served, write_into, has_chosen_default=bool(chosen))
    text, notes = agent.setup(served)
    if KEY_VARIABLE in text:
        notes.append(f"It takes the proxy's key from {KEY_VARIABLE}.")
    if models[1:] and not agent.setup_lists_all_models:
        notes.append(f"--model chooses another: {json.dumps([model.name for model in models[1:]])}.")
    if models[0].may_be_uninstalled and not chosen:
        notes.append("The upstream lists models that are not installed, and downloads one on use. Choose with --model.")
    notes += [f"Warning: {warning}" for warning in _warnings(agent, served, text)]
    print(*(f"# {printable(note)}" for note in notes), sep="\n", file=sys.stderr)
    print(text)
    return 0


def _warnings(agent: Agent, served: Served, text: str) -> Iterator[str]:
    for model in served.models if agent.setup_lists_all_models else served.models[:1]:
        is_only_for_titles = model is served.small and model is not served.models[0]
        if warning := warning_about(model, [] if is_only_for_titles else [agent]):
            yield warning
    proxies = [name for name, value in os.environ.items() if value and name.upper() in ("HTTP_PROXY", "ALL_PROXY")]
    is_exempt = all(os.environ.get(name) == hosts for name, hosts in served.no_proxy.items())
    if proxies and not is_exempt and "NO_PROXY" not in text:
        hosts = served.no_proxy["NO_PROXY"]
        yield f"{proxies[0]} would send {agent.title}'s prompts elsewhere. Set both NO_PROXY and no_proxy to {hosts}."
