"""All that the proxy keeps about its upstreams between requests, and which of them a request may go to."""

import asyncio
import time

from proxy.config.routing import Router, Routing
from proxy.config.schema import Config
from proxy.observe.log import log
from proxy.observe.metrics import Metrics
from proxy.upstream.catalog import Catalog
from proxy.upstream.headers import Credentials
from proxy.upstream.pool import Pool
from proxy.upstream.traits import TraitsCache
from proxy.upstream.transport import Transport

_FRESH_SECONDS = 5.0  # for which a list is good enough to route by
_MOST_UNLISTED_NAMES = 1000


class Upstreams:
    def __init__(self, metrics: Metrics) -> None:
        self.transport = Transport()
        self.catalog = Catalog(self.transport)
        self.traits = TraitsCache(self.catalog)
        self.pool = Pool(metrics)
        self._unlisted_names: set[str] = set()  # those that have been warned of

    def configure(self, config: Config) -> None:
        self.pool.configure(config)
        for upstream in config.upstreams.values():
            if upstream.max_concurrent:  # later it may be too busy to list its models
                self.catalog.refresh(upstream)

    async def close(self) -> None:
        self.catalog.close()
        await self.transport.close()

    async def names_for(self, router: Router, routing: Routing, credentials: Credentials) -> list[str]:
        """The route's; else those that list the model; else the first."""
        servers, model = router.config.servers, routing.model
        if routed := router.upstreams(routing.route):
            return routed
        if len(servers) == 1 or router.config.uses_default_ports:
            return list(servers)
        if model:
            stale = [u for u in servers.values() if time.monotonic() - self.catalog.known(u).asked > _FRESH_SECONDS]
            asking = [self.catalog.refresh(upstream, credentials) for upstream in stale]
            if not self.catalog.listers(servers, model):
                await asyncio.gather(*asking)
        if listers := self.catalog.listers(servers, model):
            return listers
        first, shown = next(iter(servers)), model[:200]
        if model and shown not in self._unlisted_names and len(self._unlisted_names) < _MOST_UNLISTED_NAMES:
            self._unlisted_names.add(shown)
            log.warning("no upstream lists this model; the first may answer as another", model=shown, upstream=first)
        return [first]
