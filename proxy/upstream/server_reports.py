"""Asks a server's own API what a model can do, which the OpenAI API has no route for.

The first row that fits counts. `wire/model_reports.py` and `wire/models.py` read the answers.

    Sign                               Server                 What is read
    ---------------------------------  ---------------------  --------------------------------
    It answers /props                  llama-server           /props
    The model's entry has `labels`     Lemonade               /v1/health
    The model's `owned_by` names it    FastFlowLM, rkllama    Only the list
    /api/ps has a list of `models`     Ollama                 /api/show and /api/ps
    None of these                      Perhaps LM Studio      /api/v1/models
"""

from collections.abc import Awaitable, Callable
from typing import Any
from urllib.parse import quote

from msgspec.structs import replace

from proxy.failure import Failure
from proxy.jsonio import dig, listed
from proxy.wire import model_reports as reports
from proxy.wire.models import Capabilities, Model, capabilities_of

_HAS_ONLY_A_LIST = ("FastFlowLM", "rkllama")  # by `owned_by`. They imitate Ollama's routes, but not what those do

Get = Callable[..., Awaitable[Any]]  # `Inquirer.get`, with the upstream and the headers filled in


def props_of(name: str) -> str:
    """Gives the path of one model's /props at a llama-server router. Asking for it loads the model."""
    return f"/props?model={quote(name, safe='', errors='replace')}"


async def reported_capabilities(model: Model, from_list: Capabilities, get: Get) -> Capabilities:
    """Gives the model's capabilities, by the first of the servers' own APIs that this upstream has. Raises Failure.

    `from_list` is what the list of models and the config have already told.
    """
    name = from_list.name
    props_path = f"{props_of(model.served_as)}&autoload=false" if model.router_status else "/props"
    if props := await _page(get, props_path):
        return replace(capabilities_of(model, props), name=name)
    if model.labels is not None:
        return reports.with_lemonades_report(from_list, await _page(get, "/v1/health"))
    if model.entry.get("owned_by") in _HAS_ONLY_A_LIST:
        return from_list
    running = dig(await _page(get, "/api/ps"), "models")
    if not isinstance(running, list):
        return reports.with_lm_studios_report(from_list, listed(await _page(get, "/api/v1/models"), "models"))
    shown = await get("/api/show", body={"model": name})
    loaded = await _running_at_ollama(name, shown, running, get)
    return reports.with_ollamas_report(from_list, model.stated, shown, loaded)


async def _running_at_ollama(name: str, shown: Any, running: list[Any], get: Get) -> Any:
    """Finds the entry of /api/ps under which a model runs, which may have another name. None if it is not loaded."""
    loaded = reports.ollamas_entries_for(name, running)
    if running and not loaded:  # it may run as its copy
        installed = listed(await _page(get, "/api/tags"), "models")
        digests = [dig(entry, "digest") for entry in reports.ollamas_entries_for(name, installed)]
        loaded = [entry for entry in running if dig(entry, "digest") in filter(None, digests)]
    if not loaded and (weights := reports.weights_and_context(shown)):  # or as another that was made from the same file
        others = [(entry, await get("/api/show", body={"model": dig(entry, "model")})) for entry in running]
        loaded = [entry for entry, its_own in others if reports.weights_and_context(its_own) == weights]
    return loaded[0] if loaded else None


async def _page(get: Get, target: str) -> Any:
    """Gives the JSON at a path, or None if this server has no such path."""
    try:
        found = await get(target)
    except Failure as failure:
        if failure.status != 404:
            raise
        return None
    return None if dig(found, "error") else found  # LM Studio answers an unknown path with status 200
