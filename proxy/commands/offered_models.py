"""The models that a command may choose from."""

import json

from proxy.config.routing import Router
from proxy.config.schema import Config, spellings
from proxy.failure import Failure
from proxy.upstream.catalog import Catalog
from proxy.upstream.headers import OWN_CREDENTIALS
from proxy.upstream.traits import TraitsCache
from proxy.upstream.transport import Transport
from proxy.wire.models import Offer, Traits


async def offer_of_upstreams(
    config: Config, chosen: str | None, small: str | None = None, *, load: bool = True
) -> Offer:
    """If the model that will be used is Ollama's, it is loaded, since only then is its context known."""
    router, transport = Router(config), Transport()
    try:
        traits = TraitsCache(catalog := Catalog(transport))
        offer = await traits.offer(router)
        if load and must_be_loaded(first := chat_models(offer, chosen, small)[0]):
            model = (await catalog.models(router, None, OWN_CREDENTIALS))[first.name]
            upstream = config.servers[model.upstream]
            await traits.after_loading(upstream, model.served_as, OWN_CREDENTIALS, config.timeouts.idle)
            offer = await traits.offer(router)
        return offer
    finally:
        await transport.close()


def must_be_loaded(model: Traits) -> bool:
    return model.is_ollama and model.context is None


def named_model(offer: Offer, name: str) -> Traits:
    by_name = {model.name: model for model in offer.models}
    if found := next((by_name[one] for one in spellings(name) if one in by_name), None):
        return found
    raise Failure(404, f"There is no model {json.dumps(name)}. These are served: {json.dumps(list(by_name))}")


def chat_models(offer: Offer, chosen: str | None, small: str | None = None) -> list[Traits]:
    """The chosen one comes first, or else the best default but the small one. Raises Failure if there is none."""
    first = named_model(offer, chosen) if chosen else None
    last = named_model(offer, small) if small else None
    models = [model for model in offer.models if model.purpose == "chat" or model is first]
    if not models:
        raise Failure(404, "The upstream lists no chat models. Load one, or state them under `upstreams.NAME.models`")
    return sorted(models, key=lambda model: (model is not first, model is last, _is_poor_default(model)))


def _is_poor_default(model: Traits) -> tuple[bool, ...]:
    """The gravest reason first."""
    is_no_chat_model = "embed" in model.name.lower() or "rerank" in model.name.lower()
    return is_no_chat_model, model.may_be_uninstalled, not model.tools, model.hides_tools
