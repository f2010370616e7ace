"""All that the proxy keeps about its upstreams between requests, and which of them a request may go to."""

import asyncio

from proxy.config.routing import NO_PROFILES, Profiles, Router, Routing
from proxy.config.schema import Config, Upstream
from proxy.observe.log import log
from proxy.observe.metrics import Metrics
from proxy.upstream.allowed_models import is_allowed, not_allowed
from proxy.upstream.capabilities import CapabilityCache
from proxy.upstream.catalog import Catalog
from proxy.upstream.findings import Findings
from proxy.upstream.headers import OWN_CREDENTIALS, Credentials
from proxy.upstream.inquirer import Inquirer
from proxy.upstream.listing import Listing
from proxy.upstream.overflows import Overflows
from proxy.upstream.pool import Pool, combined
from proxy.upstream.read_prompts import ReadPrompts
from proxy.upstream.shared_context import Share, SharedContexts
from proxy.upstream.transport import Transport
from proxy.wire.dialects import CHAT_PATH
from proxy.wire.models import Model, Offer

_FRESH_SECONDS = 5.0  # for which a list is good enough to route by
MOST_UNLISTED_NAMES = 1000  # that are warned of, so that a client cannot flood the log


class Upstreams:
    """The way into this folder for the server and the commands. It makes the parts, and joins them up.

    It holds no config, so that it outlives a reload: a method that needs one takes the request's `Router`.
    """

    def __init__(self) -> None:
        self.transport = Transport(self.forget_models)
        self.inquirer = Inquirer(self.transport)
        self.catalog = Catalog(self.inquirer)
        self.capabilities = CapabilityCache(self.catalog, self.inquirer)
        self.findings = Findings()
        self.metrics = Metrics()
        self.pool = Pool(self.metrics)
        self._unlisted_names: set[str] = set()  # those that have been warned of
        self.overflows = Overflows()
        self.read_prompts = ReadPrompts()
        self._shared_contexts = SharedContexts()

    def forget_models(self, upstream: Upstream) -> None:
        """Drops what is known of an upstream that was seen down, since it may come back with another model."""
        self.findings.forget(upstream.url)
        self.overflows.forget(upstream.url)
        self.read_prompts.forget_rivalry(upstream.url)
        self.pool.read_ahead(upstream).drop()
        self.capabilities.forget(upstream.url)
        self.catalog.forget(upstream)

    def configure(self, config: Config) -> None:
        """Takes on a config, at the start or at a reload."""
        self.pool.configure(config)
        for upstream in config.upstreams.values():
            if upstream.max_concurrent:  # later it may be too busy to list its models
                self.catalog.refresh(upstream)

    def share_of_context(self, upstream: Upstream, model: str) -> Share:
        """Gives a request its share in a model's context. A server that lists one model runs it under any name."""
        has_several = len(self.catalog.known(upstream).entries) > 1
        return self._shared_contexts.new_share(upstream.url, model if has_several else "")

    async def aclose(self) -> None:
        self.pool.stop_reading_ahead()
        self.inquirer.close()
        await self.transport.aclose()

    async def models(
        self, router: Router, profiles: Profiles, credentials: Credentials, patience: float | None = None
    ) -> dict[str, Model]:
        """Gives the models and aliases that a request with these profiles is shown, by name."""
        models = await self.catalog.models(router, profiles.top, credentials, patience)
        globs = router.allowed_models(profiles)
        if globs is None:
            return models

        def is_listed(model: Model) -> bool:
            upstream = router.config.servers[model.upstream]
            routings = [router.resolve_without_rules(model.name, profiles, CHAT_PATH)]
            if model.purpose == "chat":  # for which a rule may set another model
                routings.append(router.resolve(model.name, profiles, CHAT_PATH))
            return all(is_allowed(globs, routing, upstream, self.catalog.known(upstream)) for routing in routings)

        return {name: model for name, model in models.items() if is_listed(model)}

    async def offer(
        self, router: Router, profiles: Profiles = NO_PROFILES, credentials: Credentials = OWN_CREDENTIALS
    ) -> Offer:
        """Gives the same models as `models`, with their capabilities, for setting a client up."""
        models = await self.models(router, profiles, credentials)
        capabilities = await self.capabilities.for_clients(router, profiles, list(models.values()), credentials)
        return Offer(capabilities, needs_key=bool(router.config.auth.api_keys))

    async def allowed_names_for(
        self, router: Router, routing: Routing, profiles: Profiles, credentials: Credentials
    ) -> list[str]:
        """Gives those of `names_for` at which the client's key may use the model. Raises Failure if there is none.

        A client's request reaches an upstream in no other way, so this is where a profile's `models` is enforced.
        """
        names = await self.names_for(router, routing, credentials)
        globs = router.allowed_models(profiles)
        if globs is None:
            return names
        upstreams = [router.config.servers[name] for name in names]
        listings = await asyncio.gather(*(self._fresh_listing(upstream, credentials) for upstream in upstreams))
        allowed = [
            name
            for name, upstream, listing in zip(names, upstreams, listings, strict=True)
            if is_allowed(globs, routing, upstream, listing)
        ]
        if allowed:
            return allowed
        if all(listing.failure and not listing.up for listing in listings):  # so a client tries again later
            raise combined([listing.failure for listing in listings if listing.failure])
        raise not_allowed("" if routing.is_name_removed else routing.model)

    async def _fresh_listing(self, upstream: Upstream, credentials: Credentials) -> Listing:
        """Gives a list that is at most seconds old. A server that was down may be back with another model."""
        listing = self.catalog.known(upstream)
        was_down = listing.failure is not None and not listing.up
        if was_down or listing.is_older_than(_FRESH_SECONDS):
            return await self.catalog.refresh(upstream, credentials)
        return listing

    async def names_for(self, router: Router, routing: Routing, credentials: Credentials) -> list[str]:
        """Names the upstreams to try, in order: the route's; else those that list the model; else the first.

        Stale lists are renewed on the way, but it waits for them only if no known list has the model.
        """
        servers = router.config.servers
        model = routing.model
        if routed := router.upstreams(routing.route):
            return routed
        if len(servers) == 1:
            return list(servers)
        if model or router.config.uses_default_ports:
            stale = [server for server in servers.values() if self.catalog.known(server).is_older_than(_FRESH_SECONDS)]
            if self.catalog.listers(servers, model):
                for upstream in stale:
                    self.catalog.refresh_in_background(upstream, credentials)
            else:
                await asyncio.gather(*(self.catalog.refresh(upstream, credentials) for upstream in stale))
        if listers := self.catalog.listers(servers, model):
            return listers
        if router.config.uses_default_ports:
            return self._in_use_first(servers)
        first = next(iter(servers))
        shown = model[:200]
        if model and shown not in self._unlisted_names and len(self._unlisted_names) < MOST_UNLISTED_NAMES:
            self._unlisted_names.add(shown)
            log.warning("no upstream lists this model; the first may answer as another", model=shown, upstream=first)
        return [first]

    def _in_use_first(self, default_ports: dict[str, Upstream]) -> list[str]:
        """Orders the default ports: the first that has a model server, and then those where one may have started.

        A second model server is left out, since it has other models.
        """
        failures = {name: self.catalog.known(upstream).failure for name, upstream in default_ports.items()}
        in_use = [name for name, failure in failures.items() if not failure or failure.status in (401, 403, 503, 504)]
        return in_use[:1] + [name for name in failures if name not in in_use]
