"""The models that a command may choose from."""

import contextlib
import json

from proxy.config.routing import Router
from proxy.config.schema import Config, spellings
from proxy.failure import Failure
from proxy.upstream.headers import OWN_CREDENTIALS
from proxy.upstream.health import NO_MODELS
from proxy.upstream.upstreams import Upstreams
from proxy.wire.models import Capabilities, Offer


async def offer_of_upstreams(
    config: Config, chosen: str | None, small: str | None = None, *, load: bool = True
) -> Offer:
    """The model that will be used is loaded, if only then its context is known."""
    async with contextlib.aclosing(Upstreams()) as upstreams:
        offer = await upstreams.offer(router := Router(config))
        if not (load and (first := chat_models(offer, chosen, small)[0]).context_awaits_loading):
            return offer
        model = (await upstreams.catalog.models(router, None, OWN_CREDENTIALS))[first.name]
        upstream = config.servers[model.upstream]
        name = model.name if model.is_stated else model.served_as
        await upstreams.capabilities.after_loading(upstream, name, OWN_CREDENTIALS, config.timeouts.idle)
        return await upstreams.offer(router)


def named_model(offer: Offer, name: str | None) -> Capabilities | None:
    """None without a name. Raises Failure for an unknown one."""
    if not name:
        return None
    by_name = {model.name: model for model in offer.models}
    by_any_case = {known.lower(): model for known, model in by_name.items()} | by_name
    if found := next(filter(None, map(by_any_case.get, (*spellings(name), *spellings(name.lower())))), None):
        return found
    raise Failure(404, f"There is no model {json.dumps(name)}. These are served: {json.dumps(list(by_name))}")


def chat_models(offer: Offer, chosen: str | None, small: str | None = None) -> list[Capabilities]:
    """The chosen one comes first, or else the best default but the small one. Raises Failure if there is none."""
    first = named_model(offer, chosen)
    last = named_model(offer, small)
    models = [model for model in offer.models if model.purpose == "chat" or model is first]
    if not models:
        raise Failure(404, NO_MODELS)
    return sorted(models, key=lambda model: (model is not first, model is last, _is_poor_default(model)))


def _is_poor_default(model: Capabilities) -> tuple[bool, ...]:
    """The gravest reason first."""
    is_no_chat_model = "embed" in model.name.lower() or "rerank" in model.name.lower()
    return is_no_chat_model, model.may_be_uninstalled, not model.tools, model.hides_tools
