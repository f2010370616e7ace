"""Which upstream has which model. It never queues, and never waits long for an upstream that is busy."""

import asyncio
import time
from dataclasses import dataclass, replace
from typing import Any
from urllib.parse import quote

from proxy.config.schema import StatedModel, Upstream
from proxy.failure import Failure
from proxy.jsonio import Json, dig, loads
from proxy.plan import Planner
from proxy.server.bodies import response_start
from proxy.server.headers import credentials
from proxy.server.pool import combined
from proxy.server.transport import Transport, refusal
from proxy.server.visit import Visit
from proxy.wire.apis import CHAT_PATH
from proxy.wire.models import Facts, Model, facts

PATIENCE = 2.0  # seconds
_FRESH = 5.0  # seconds for which a list is good enough to route by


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


class Catalog:
    def __init__(self, transport: Transport) -> None:
        self._transport = transport
        self._listings: dict[str, Listing] = {}
        self._props: dict[tuple[str, str], Any] = {}
        self._asking: dict[tuple[str, ...], asyncio.Task[Listing]] = {}

    def close(self) -> None:
        for task in self._asking.values():
            task.cancel()

    def refresh(self, upstream: Upstream, visit: Visit | None = None) -> "asyncio.Future[Listing]":
        """Starts asking. Those who ask at the same time, with the same key, share one request."""
        headers = credentials(visit, upstream)
        key = (upstream.url, *headers.values())
        if key not in self._asking:
            self._asking[key] = asyncio.create_task(self._list(upstream, headers))
            self._asking[key].add_done_callback(lambda _: self._asking.pop(key))
        return asyncio.shield(self._asking[key])

    async def listings(self, planner: Planner, visit: Visit | None = None) -> dict[str, Listing]:
        servers = planner.config.servers
        return dict(
            zip(servers, await asyncio.gather(*(self.refresh(u, visit) for u in servers.values())), strict=True)
        )

    async def models(self, planner: Planner, visit: Visit | None = None) -> dict[str, Model]:
        """Those of every upstream that is up, and the aliases. Raises if there are none because of a failure."""
        listings = await self.listings(planner, visit)
        offers = {
            name: offered(name, planner.config.servers[name], listing) if listing.up or listing.busy else {}
            for name, listing in listings.items()
        }
        names = {name: name for models in offers.values() for name in models} | planner.aliases()
        found = {}
        for name, real in names.items():
            routed = planner.upstreams(planner.route(name, CHAT_PATH))
            candidates = [offers[upstream][real] for upstream in [*routed, *offers] if real in offers[upstream]]
            for upstream in routed or list(offers)[:1]:
                if len(offers[upstream]) == 1:  # llama-server takes any name for its one model
                    candidates += [model for model in offers[upstream].values() if not model.in_router]
            if candidates:
                found[name] = replace(candidates[0], name=name)
        if not found and (failures := [listing.failure for listing in listings.values() if listing.failure]):
            raise combined(failures)
        return found

    async def any_up(self, planner: Planner) -> bool:
        for listing in asyncio.as_completed([self.refresh(upstream) for upstream in planner.config.servers.values()]):
            if (await listing).up:
                return True
        return False

    async def known_name(self, visit: Visit, name: str) -> str:
        """Raises 404 if every upstream gave its list, and neither they nor a route knows the name."""
        planner, servers = visit.planner, visit.config.servers
        route = planner.route(name, visit.path, CHAT_PATH)
        if self._listers(servers, name) or (route is not None and visit.config.routes[route].match.model):
            return name
        try:
            return find(await self.models(planner, visit), name).name
        except Failure as failure:
            failed = [self._known(upstream).failure for upstream in servers.values()]
            unsure = any(failed) if visit.config.upstreams else all(failed)  # of the default ports, one is unused
            if failure.status == 404 and not unsure:
                raise
        return name

    async def facts(self, planner: Planner, model: Model, visit: Visit | None = None) -> Facts:
        upstream = planner.config.servers[model.upstream]
        key = (upstream.url, model.served_as)
        if model.loaded and not self._listings[upstream.url].failure:
            query = f"?model={quote(model.served_as, safe='', errors='replace')}&autoload=false"
            try:
                target = "/props" + (query if model.in_router else "")
                self._props[key] = await self._get(upstream, target, credentials(visit, upstream))
            except Failure as failure:
                if failure.status == 503:
                    raise
        return facts(model, self._props.get(key))

    async def key_refusal(self, upstream: Upstream) -> Failure | None:
        """llama-server lists its models for anyone, but wants its key for /props."""
        try:
            await self._get(upstream, "/props", credentials(None, upstream))
        except Failure as failure:
            return failure if failure.status == 401 else None
        return None

    async def upstreams_for(self, visit: Visit, route: int | None, model: str) -> list[str]:
        """The route's; else those that list the model; else the first."""
        servers = visit.config.servers
        if routed := visit.planner.upstreams(route):
            return routed
        if len(servers) == 1 or not visit.config.upstreams:
            return list(servers)
        if model:
            stale = [u for u in servers.values() if time.monotonic() - self._known(u).asked > _FRESH]
            asking = [self.refresh(upstream, visit) for upstream in stale]
            if not self._listers(servers, model):
                await asyncio.gather(*asking)
        return self._listers(servers, model) or [next(iter(servers))]

    def _listers(self, servers: dict[str, Upstream], model: str) -> list[str]:
        """One that is down still counts: an error from it is better than another model's answer."""
        return [name for name, u in servers.items() if model in u.models or u.name_for(model) in self._known(u).entries]

    def _known(self, upstream: Upstream) -> Listing:
        return self._listings.get(upstream.url) or Listing({})

    async def _list(self, upstream: Upstream, headers: dict[str, str]) -> Listing:
        try:
            data = dig(await self._get(upstream, "/v1/models", headers), "data")
            if not isinstance(data, list):
                raise Failure(404, f"The upstream at {upstream.url} lists no models; check its URL, or state them")
            listing = Listing({entry["id"]: entry for entry in data if isinstance(dig(entry, "id"), str)})
        except Failure as failure:
            listing = Listing(self._known(upstream).entries, failure.with_traceback(None))
        listing.asked = time.monotonic()
        self._listings[upstream.url] = listing
        return listing

    async def _get(self, upstream: Upstream, target: str, headers: dict[str, str]) -> Any:
        try:
            async with (
                asyncio.timeout(PATIENCE),
                await self._transport.send(upstream, "GET", target, headers, connect=PATIENCE * 0.9) as response,
            ):
                if response.status != 200:
                    failure = await refusal(response)
                    advice = _ADVICE.get(response.status, "Check its URL, or state its models in the config")
                    message = (
                        f"{upstream.address(target)} answered {response.status}: {failure.message[:200]}. {advice}"
                    )
                    raise Failure(response.status if response.status >= 400 else 502, message, cause=failure.cause)
                return loads(await response_start(response, 2**24))
        except TimeoutError:
            message = f"The upstream at {upstream.url} is too busy to list its models. Try again, or state them"
            raise Failure(504, f"{message} in the config") from None
        except ValueError:
            return None


_ADVICE = {
    401: "Set or check its `api_key`",
    403: "Check its `api_key`",
    503: "If it is still loading, try again in a moment",
}


def offered(name: str, upstream: Upstream, listing: Listing) -> dict[str, Model]:
    """The models that the config states for an upstream, then the others that it lists."""
    stated = {
        known: Model(known, name, one.name or known, listing.entries.get(one.name or known, {}), one)
        for known, one in upstream.models.items()
    }
    renamed = {model.served_as for model in stated.values()}
    listed = {n: Model(n, name, n, entry, StatedModel()) for n, entry in listing.entries.items() if n not in renamed}
    return stated | {known: model for known, model in listed.items() if known not in stated}


def find(models: dict[str, Model], name: str) -> Model:
    if model := models.get(name) or models.get(name.removesuffix(":latest")):
        return model
    known = ", ".join(list(models)[:20]) or "none"
    raise Failure(404, f"model '{name[:200]}' not found. Use one of those that /api/tags lists: {known}")
