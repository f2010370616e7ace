"""Which upstreams a request for a model may go to."""

import asyncio
import time

from proxy.config.routing import Router
from proxy.observe.log import log
from proxy.upstream.catalog import Catalog
from proxy.upstream.credentials import Credentials

_FRESH_SECONDS = 5.0  # for which a list is good enough to route by
_MOST_UNLISTED_NAMES = 1000


class Chooser:
    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self._unlisted_names: set[str] = set()  # those that have been warned of

    async def upstreams_for(self, router: Router, route: int | None, model: str, credentials: Credentials) -> list[str]:
        """The route's; else those that list the model; else the first."""
        servers = router.config.servers
        if routed := router.upstreams(route):
            return routed
        if len(servers) == 1 or router.config.uses_default_ports:
            return list(servers)
        if model:
            stale = [u for u in servers.values() if time.monotonic() - self._catalog.known(u).asked > _FRESH_SECONDS]
            asking = [self._catalog.refresh(upstream, credentials) for upstream in stale]
            if not self._catalog.listers(servers, model):
                await asyncio.gather(*asking)
        if listers := self._catalog.listers(servers, model):
            return listers
        first, shown = next(iter(servers)), model[:200]
        if model and shown not in self._unlisted_names and len(self._unlisted_names) < _MOST_UNLISTED_NAMES:
            self._unlisted_names.add(shown)
            log.warning("no upstream lists this model; the first may answer as another", model=shown, upstream=first)
        return [first]
