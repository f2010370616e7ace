"""Keeps each upstream's list of models, and so knows which upstream has which model.

Asking for a list never queues, and never waits long for an upstream that is busy. If it fails, the last list stays,
with the failure beside it, so requests for a model keep going to the upstream that had it.
"""

import asyncio
import time
from collections.abc import Mapping
from dataclasses import replace
from functools import partial

from proxy.config.routing import Router
from proxy.config.schema import Config, Upstream
from proxy.failure import Failure
from proxy.jsonio import dig
from proxy.upstream.headers import OWN_CREDENTIALS, Credentials
from proxy.upstream.inquirer import LIST_PATH, Inquirer
from proxy.upstream.listing import Listing, offered
from proxy.upstream.pool import combined
from proxy.wire.dialects import CHAT_PATH
from proxy.wire.models import Model, is_from_a_catalogue, server_that_lists, with_aliases
from proxy.wire.servers import SERVERS, ServerName

_OLD_SECONDS = 30.0  # after which `refresh_if_old` renews a list


class Catalog:
    """The last `Listing` of every upstream. `Upstreams` routes by it, and the clients' lists of models come from it."""

    def __init__(self, inquirer: Inquirer) -> None:
        self._inquirer = inquirer
        self._listings: dict[str, Listing] = {}  # by URL

    def forget(self, upstream: Upstream) -> None:
        """Marks the list of an upstream that was seen down as old. It stays, to route by."""
        self._inquirer.server_names.pop(upstream.url, None)
        self.known(upstream).asked = float("-inf")

    def refresh(self, upstream: Upstream, credentials: Credentials = OWN_CREDENTIALS) -> "asyncio.Future[Listing]":
        """Starts to fetch an upstream's list, whether or not the result is awaited. A failure is part of the result."""
        headers = credentials.headers_for(upstream)
        return self._inquirer.shared((upstream.url, *headers.values()), partial(self._list, upstream, headers))

    def refresh_if_old(self, upstream: Upstream, credentials: Credentials) -> None:
        """Renews a list in the background, since a server may have been restarted unseen, with another model."""
        listing = self.known(upstream)
        if listing.entries and listing.is_older_than(_OLD_SECONDS):
            self.refresh_in_background(upstream, credentials)

    def refresh_in_background(self, upstream: Upstream, credentials: Credentials) -> None:
        """Renews a list that nobody waits for, unless the server would end a running reply to answer."""
        entries = self.known(upstream).entries.values()
        if not any(SERVERS[server_that_lists(entry)].how_to_stop_interruptions for entry in entries):
            self.refresh(upstream, credentials)

    async def listings(
        self, config: Config, credentials: Credentials = OWN_CREDENTIALS, patience: float | None = None
    ) -> dict[str, Listing]:
        """Asks every upstream for its list. One that takes more than `patience` seconds counts as busy."""

        async def in_time(upstream: Upstream) -> Listing:
            try:
                return await asyncio.wait_for(self.refresh(upstream, credentials), patience)
            except TimeoutError:
                return Listing(self.known(upstream).entries, Failure(504, "An upstream is too busy to list its models"))

        listings = await asyncio.gather(*map(in_time, config.servers.values()))
        return dict(zip(config.servers, listings, strict=True))

    async def models(
        self, router: Router, profile: str | None, credentials: Credentials, patience: float | None = None
    ) -> dict[str, Model]:
        """Gives the models of every upstream that is up or busy, and the routes' aliases, by name.

        Where several upstreams have a model, the route's comes first. It raises Failure if there are no models because
        of a failure.
        """
        listings = await self.listings(router.config, credentials, patience)
        offers = {
            name: offered(name, router.config.servers[name], listing) if listing.up or listing.busy else {}
            for name, listing in listings.items()
        }
        names = {name: name for models in offers.values() for name in models} | router.aliases(profile)
        by_any_name = {upstream: with_aliases(models) for upstream, models in offers.items()}
        found = {}
        for name, real in names.items():
            routed = router.upstreams(router.route(name, profile, CHAT_PATH))
            candidates = [
                by_any_name[upstream][real] for upstream in [*routed, *offers] if real in by_any_name[upstream]
            ]
            for upstream in routed or list(offers)[:1]:
                if len(offers[upstream]) == 1:  # llama-server takes any name for its one model
                    candidates += [model for model in offers[upstream].values() if not model.router_status]
            if candidates:
                found[name] = replace(candidates[0], name=name)
        failures = [listing.failure for listing in listings.values() if listing.failure]
        # It is normal for some of the default ports to be closed.
        failures_matter = len(failures) == len(listings) or not router.config.uses_default_ports
        if failures and failures_matter and not found:
            raise combined(failures)
        return found

    async def any_up(self, config: Config, credentials: Credentials) -> bool:
        """Tells whether some upstream is up, as soon as the first one is found to be."""
        asking = [self.refresh(upstream, credentials) for upstream in config.servers.values()]
        for listing in asyncio.as_completed(asking):
            if (await listing).up:
                return True
        return False

    async def known_name(
        self, router: Router, profile: str | None, spellings: list[str], paths: list[str], credentials: Credentials
    ) -> str | None:
        """Chooses the spelling of a model's name that an upstream or a route knows.

        In doubt, as when an upstream gave no list, it gives the first spelling. So None means that the model is surely
        unknown.
        """
        name = spellings[0]
        config = router.config
        route = router.route(name, profile, *paths)
        if self.listers(config.servers, name) or (route is not None and config.routes[route].match.model):
            return name
        try:
            models = await self.models(router, profile, credentials)
        except Failure:
            return name
        failed = [self.known(upstream).failure for upstream in config.servers.values()]
        is_unsure = all(failed) if config.uses_default_ports else any(failed)  # of the default ports, one is unused
        return next((spelling for spelling in spellings if spelling in models), name if is_unsure else None)

    async def server_name(self, upstream: Upstream, credentials: Credentials) -> ServerName:
        """Tells which server an upstream is, and fetches its list if no header has told that yet."""
        if upstream.url not in self._inquirer.server_names:
            await self.refresh(upstream, credentials)
        return self._inquirer.server_names.get(upstream.url, "other")

    def listers(self, servers: dict[str, Upstream], model: str) -> list[str]:
        """Names the upstreams that list a model, or for which the config states it.

        Those that may lack it come last. One that is down still counts: an error from it is better than another model's
        answer.
        """
        listers = [
            name
            for name, upstream in servers.items()
            if model in upstream.models or model in self.known(upstream).by_any_name
        ]
        return sorted(listers, key=lambda name: self._may_lack(servers[name], model))

    def _may_lack(self, upstream: Upstream, model: str) -> bool:
        """Tells whether an upstream lists the model only in a catalogue, so that it may not be installed."""
        return model not in upstream.models and is_from_a_catalogue(self.known(upstream).by_any_name[model])

    def known(self, upstream: Upstream) -> Listing:
        """Gives an upstream's last listing without asking it. It is empty and old if there is none."""
        return self._listings.get(upstream.url) or Listing({})

    async def _list(self, upstream: Upstream, headers: Mapping[str, str]) -> Listing:
        """Fetches an upstream's list and keeps it. After a failure, the listing has the earlier entries."""
        try:
            page = await self._inquirer.get(upstream, LIST_PATH, headers)
            data = (page["data"] or []) if isinstance(page, dict) and "data" in page else None  # Ollama's may be null
            if not isinstance(data, list):
                raise Failure(404, f"The upstream at {upstream.url} lists no models; check its URL, or state them")
            listing = Listing({entry["id"]: entry for entry in data if isinstance(dig(entry, "id"), str)})
        except Failure as failure:
            listing = Listing(self.known(upstream).entries, failure.with_traceback(None))
        if listing.failure and listing.failure.status in (401, 403) and "Origin" in headers:
            return listing  # that another site is refused says nothing about the upstream
        listing.asked = time.monotonic()
        self._listings[upstream.url] = listing
        return listing
