"""Which upstream has which model. It never queues, and never waits long for an upstream that is busy."""

import asyncio
import time
from collections.abc import Callable, Coroutine, Hashable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, TypeVar

from proxy.config.routing import Router
from proxy.config.schema import Config, StatedModel, Upstream, spellings
from proxy.failure import Failure
from proxy.jsonio import Json, dig, dumps, loads
from proxy.upstream.headers import OWN_CREDENTIALS, Credentials
from proxy.upstream.masking import mask_of_request
from proxy.upstream.pool import combined
from proxy.upstream.transport import Transport, read_up_to, refusal, server_name_of
from proxy.wire.dialects import CHAT_PATH
from proxy.wire.models import Model, aliases_of, is_from_a_catalogue, with_aliases
from proxy.wire.servers import ServerName

T = TypeVar("T")
_LIST = "/v1/models"
_OLD_SECONDS = 30.0
PATIENCE = 2.0  # seconds to wait for an upstream's answer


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

    def is_older_than(self, seconds: float) -> bool:
        return time.monotonic() - self.asked > seconds

    def own_name_of(self, model: str, upstream: Upstream) -> str | None:
        """The name under which the upstream lists a model, behind the config's name for it and the server's aliases.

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


class Catalog:
    def __init__(self, transport: Transport) -> None:
        self._transport = transport
        self._listings: dict[str, Listing] = {}
        self.server_names: dict[str, ServerName] = {}  # by URL, as the header of its list names it
        self._running_requests: dict[Hashable, asyncio.Task[Any]] = {}

    def close(self) -> None:
        for task in self._running_requests.values():
            task.cancel()

    def forget(self, upstream: Upstream) -> None:
        """For an upstream that was seen down. Its last list stays to route by, but counts as old."""
        self.server_names.pop(upstream.url, None)
        self.known(upstream).asked = float("-inf")

    def shared(self, key: Hashable, ask: Callable[[], Coroutine[Any, Any, T]]) -> "asyncio.Future[T]":
        """Those who ask at the same time share one request, which goes on if they leave."""
        if key not in self._running_requests:
            self._running_requests[key] = asyncio.create_task(ask())
            self._running_requests[key].add_done_callback(lambda _: self._running_requests.pop(key))
        return asyncio.shield(self._running_requests[key])

    def refresh(self, upstream: Upstream, credentials: Credentials = OWN_CREDENTIALS) -> "asyncio.Future[Listing]":
        headers = credentials.headers_for(upstream)
        return self.shared((upstream.url, *headers.values()), partial(self._list, upstream, headers))

    def refresh_if_old(self, upstream: Upstream, credentials: Credentials) -> None:
        """Renews a list in the background, since a server may have been restarted unseen, with another model."""
        listing = self.known(upstream)
        if listing.entries and listing.is_older_than(_OLD_SECONDS):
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
        """Those of every upstream that is up, and the aliases. Raises if there are none because of a failure."""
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
            candidates = [by_any_name[one][real] for one in [*routed, *offers] if real in by_any_name[one]]
            for upstream in routed or list(offers)[:1]:
                if len(offers[upstream]) == 1:  # llama-server takes any name for its one model
                    candidates += [model for model in offers[upstream].values() if not model.router_status]
            if candidates:
                found[name] = replace(candidates[0], name=name)
        failures = [listing.failure for listing in listings.values() if listing.failure]
        if failures and not found and (len(failures) == len(listings) or not router.config.uses_default_ports):
            raise combined(failures)
        return found

    async def any_up(self, config: Config, credentials: Credentials) -> bool:
        for listing in asyncio.as_completed([self.refresh(one, credentials) for one in config.servers.values()]):
            if (await listing).up:
                return True
        return False

    async def known_name(
        self, router: Router, profile: str | None, spellings: list[str], paths: list[str], credentials: Credentials
    ) -> str | None:
        """None only if every upstream gave its list, and neither they nor a route knows one of the spellings."""
        name, config = spellings[0], router.config
        route = router.route(name, profile, *paths)
        if self.listers(config.servers, name) or (route is not None and config.routes[route].match.model):
            return name
        try:
            models = await self.models(router, profile, credentials)
        except Failure:
            return name
        failed = [self.known(upstream).failure for upstream in config.servers.values()]
        is_unsure = all(failed) if config.uses_default_ports else any(failed)  # of the default ports, one is unused
        return next((one for one in spellings if one in models), name if is_unsure else None)

    async def server_name(self, upstream: Upstream, credentials: Credentials) -> ServerName:
        if upstream.url not in self.server_names:
            await self.refresh(upstream, credentials)
        return self.server_names.get(upstream.url, "other")

    def listers(self, servers: dict[str, Upstream], model: str) -> list[str]:
        """One that is down still counts: an error from it is better than another model's answer."""
        listers = [name for name, u in servers.items() if model in u.models or model in self.known(u).by_any_name]
        return sorted(listers, key=lambda name: self._may_lack(servers[name], model))

    def _may_lack(self, upstream: Upstream, model: str) -> bool:
        return model not in upstream.models and is_from_a_catalogue(self.known(upstream).by_any_name[model])

    def known(self, upstream: Upstream) -> Listing:
        return self._listings.get(upstream.url) or Listing({})

    async def _list(self, upstream: Upstream, headers: Mapping[str, str]) -> Listing:
        try:
            page = await self.get(upstream, _LIST, headers)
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

    async def get(
        self, upstream: Upstream, target: str, headers: Mapping[str, str], body: Any = None, patience: float = 0
    ) -> Any:
        """With a body, it is a POST."""
        method, data = ("GET", None) if body is None else ("POST", dumps(body))
        try:
            async with (
                asyncio.timeout(patience or PATIENCE),
                await self._transport.send(upstream, method, target, headers, data, PATIENCE * 0.9) as response,
            ):
                if target == _LIST or (target == "/props" and server_name_of(response) != "other"):
                    self.server_names[upstream.url] = server_name_of(response)
                if response.status != 200:
                    failure = await refusal(response)
                    advice = _ADVICE.get(response.status, "Check its URL, or state its models in the config")
                    problem = f"{upstream.address(target)} answered {response.status}: {failure.message[:200]}"
                    status = response.status if response.status >= 400 else 502
                    raise Failure(status, f"{problem}. {advice}", cause=failure.cause)
                return loads(mask_of_request(response).in_body(await read_up_to(response, 2**24)))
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
