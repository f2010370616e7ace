"""One upstream's list of models, joined with what the config states about them."""

from dataclasses import dataclass, replace
from functools import cached_property

from proxy.config.schema import StatedModel, Upstream, spellings
from proxy.failure import Failure
from proxy.jsonio import Json
from proxy.wire.models import Model, aliases_of


@dataclass
class Listing:
    """The last list that an upstream gave, and how the last attempt to get one went."""

    entries: dict[str, Json]
    failure: Failure | None = None
    asked: float = float("-inf")

    @property
    def busy(self) -> bool:
        return self.failure is not None and self.failure.status == 504

    @property
    def up(self) -> bool:
        """It answered, with or without a list; or it did before, and is now too busy to."""
        return self.failure is None or self.failure.status < 500 or (self.busy and bool(self.entries))

    def problem(self, upstream: Upstream) -> Failure | None:
        """That it has no list is none, if the config states its models."""
        return None if self.failure and self.failure.status == 404 and upstream.models else self.failure

    @cached_property
    def by_any_name(self) -> dict[str, Json]:
        return {alias: entry for entry in self.entries.values() for alias in aliases_of(entry)} | self.entries


def offered(name: str, upstream: Upstream, listing: Listing) -> dict[str, Model]:
    """The models that the config states for an upstream, then the others that it lists, unless that is a catalogue."""
    stated = {
        known: Model(known, name, one.name or known, listing.by_any_name.get(one.name or known, {}), one, True)
        for known, one in upstream.models.items()
    }
    taken = {*stated, *(spelling for model in stated.values() for spelling in spellings(model.served_as))}
    listed = [Model(n, name, n, entry, StatedModel()) for n, entry in listing.entries.items() if n not in taken]
    if any("chat" in (model.labels or ()) for model in [*stated.values(), *listed]):
        listed = [replace(model, list_labels_chat=True) for model in listed]
    return stated | {model.name: model for model in listed if not (stated and model.may_be_uninstalled)}
