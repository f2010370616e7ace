"""Whether a key that its profile limits to some `models` may use a model at an upstream.

The globs are matched against the upstream's own name for the model, since any other name may stand for anything:
a lone llama-server runs its one model under whatever name it is sent.
"""

from proxy.config.routing import Routing, matches_model
from proxy.config.schema import Upstream
from proxy.failure import Failure
from proxy.upstream.listing import Listing


def is_allowed(globs: list[str], routing: Routing, upstream: Upstream, listing: Listing) -> bool:
    """Tells whether the globs allow the model that this request would get at this upstream.

    A request that names no model may get any, so it is allowed only where all are.
    """
    if not routing.model or routing.is_name_removed:
        return bool(listing.entries) and all(matches_model(globs, name) for name in listing.entries)
    own_name = listing.own_name_of(routing.model, upstream)
    return own_name is not None and matches_model(globs, own_name)


def not_allowed(model: str) -> Failure:
    """Makes the 403 for a model that the key may not use. `model` is empty if the request names none."""
    what = f"the model `{model[:200]}`" if model else "a request that names no model"
    return Failure(403, f"This key is limited to some models, and is not for {what}. /v1/models lists its models")
