"""One upstream's list of models, as /v1/models gave it. `catalog.py` fetches and keeps the lists."""

import time
from dataclasses import dataclass, replace
from functools import cached_property

from proxy.config.schema import StatedModel, Upstream, spellings
from proxy.failure import Failure
from proxy.jsonio import Json
from proxy.wire.models import Model, aliases_of


@dataclass
class Listing:
    """The last list that an upstream gave, and how the last attempt to get one went."""

    entries: dict[str, Json]  # by their `id`
    failure: Failure | None = None
    asked: float = float("-inf")  # when, by time.monotonic

    @property
    def busy(self) -> bool:
        """Whether the upstream did not answer in time."""
        return self.failure is not None and self.failure.status == 504

    @property
    def up(self) -> bool:
        """Whether it answered, with or without a list; or it did before, and is now too busy to."""
        return self.failure is None or self.failure.status < 500 or (self.busy and bool(self.entries))

    def problem(self, upstream: Upstream) -> Failure | None:
        """Gives the failure to tell the user of. A missing list is none if the config states the models."""
        has_no_list = self.failure is not None and self.failure.status == 404
        return None if has_no_list and upstream.models else self.failure

    def is_older_than(self, seconds: float) -> bool:
        return time.monotonic() - self.asked > seconds

    def own_name_of(self, model: str, upstream: Upstream) -> str | None:
        """Gives the name under which the upstream lists a model, behind the config's name and the server's aliases.

        None if it does not list it. Where a server has no list, the models that the config states stand in for one.
        """
        sent_name = upstream.name_for(model)
        if entry := self.by_any_name.get(sent_name):
            return str(entry["id"])
        is_stated = any(name in upstream.models for name in spellings(model))
        has_no_list = not self.entries and (self.failure is None or self.failure.status == 404)
        return sent_name if is_stated and has_no_list else None

    def model_that_runs(self, model: str, upstream: Upstream) -> str | None:
        """Like `own_name_of`, but a server that lists one model runs that under any name."""
        only_model = next(iter(self.entries)) if len(self.entries) == 1 else None
        return self.own_name_of(model, upstream) or only_model

    @cached_property
    def by_any_name(self) -> dict[str, Json]:
        """The entries by their ids and by the server's aliases for them. An id beats an alias."""
        return {alias: entry for entry in self.entries.values() for alias in aliases_of(entry)} | self.entries


def offered(name: str, upstream: Upstream, listing: Listing) -> dict[str, Model]:
    """Gives the models of the upstream called `name`, by the names that clients know.

    Those that the config states come first, and then the others in the list. If the config states any, listed models
    that may not be installed are left out.
    """
    stated = {}
    for clients_name, statement in upstream.models.items():
        served_as = statement.name or clients_name
        entry = listing.by_any_name.get(served_as, {})
        stated[clients_name] = Model(clients_name, name, served_as, entry, statement, is_stated=True)
    taken = {*stated, *(spelling for model in stated.values() for spelling in spellings(model.served_as))}
    listed = [
        Model(own_name, name, own_name, entry, StatedModel())
        for own_name, entry in listing.entries.items()
        if own_name not in taken
    ]
    if any("chat" in (model.labels or ()) for model in [*stated.values(), *listed]):
        listed = [replace(model, list_labels_chat=True) for model in listed]
    return stated | {model.name: model for model in listed if not (stated and model.may_be_uninstalled)}
