"""What the server does for a client API: it reads the body, and asks the catalog. See `apis.base.Services`."""

from proxy.server.bodies import unpacked_body
from proxy.server.visit import Visit
from proxy.upstream.catalog import Catalog
from proxy.wire.body import Body
from proxy.wire.models import Facts, Model


class VisitServices:
    def __init__(self, visit: Visit, catalog: Catalog) -> None:
        self._visit = visit
        self._catalog = catalog
        self.path = visit.path
        self.query = "".join(visit.target.partition("?")[1:])

    @property
    def merges_models(self) -> bool:
        upstreams = self._visit.config.upstreams.values()
        adds_names = self._visit.router.aliases() or any(upstream.models for upstream in upstreams)
        return len(upstreams) > 1 or bool(adds_names) or any(upstream.max_concurrent for upstream in upstreams)

    async def body(self, limit: int | None = None) -> Body:
        return Body(await unpacked_body(self._visit, limit))

    async def models(self) -> dict[str, Model]:
        return await self._catalog.models(self._visit.router, self._visit.credentials)

    async def facts(self, models: list[Model]) -> list[Facts]:
        return await self._catalog.facts(self._visit.config, models, self._visit.credentials)

    async def known_name(self, spellings: list[str], upstream_path: str) -> str | None:
        visit = self._visit
        return await self._catalog.known_name(visit.router, spellings, [self.path, upstream_path], visit.credentials)
