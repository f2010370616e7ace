"""The models that a command may choose from."""

import json

from proxy.config.routing import Router
from proxy.config.schema import Config
from proxy.failure import Failure
from proxy.upstream.catalog import Catalog
from proxy.upstream.traits import TraitsCache
from proxy.upstream.transport import Transport
from proxy.wire.models import Offer, Traits


async def offer_of_upstreams(config: Config) -> Offer:
    transport = Transport()
    try:
        return await TraitsCache(Catalog(transport)).offer(Router(config))
    finally:
        await transport.close()


def chat_models(offer: Offer, chosen: str | None) -> list[Traits]:
    """The chosen one comes first, or else the best default. Raises Failure if there is none."""
    models = [model for model in offer.models if model.purpose == "chat" or model.name == chosen]
    if not models:
        raise Failure(404, "The upstream lists no chat models. Load one, or state them under `upstreams.NAME.models`")
    if chosen and chosen not in (names := [model.name for model in offer.models]):
        raise Failure(404, f"There is no model {json.dumps(chosen)}. These are served: {json.dumps(names)}")
    return sorted(models, key=lambda model: (model.name != chosen, _is_poor_default(model)))


def _is_poor_default(model: Traits) -> tuple[bool, ...]:
    """The gravest reason first."""
    is_no_chat_model = "embed" in model.name.lower() or "rerank" in model.name.lower()
    return is_no_chat_model, model.may_be_uninstalled, not model.tools, model.hides_tools
