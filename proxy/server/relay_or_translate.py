"""For an API that an upstream may speak itself (rule A2). Each upstream's `translate` decides."""

from collections.abc import Awaitable, Callable
from itertools import groupby

from aiohttp import ClientResponse, web

from proxy.apis.base import Endpoint
from proxy.config.schema import Upstream
from proxy.failure import Failure
from proxy.server.bodies import json_body
from proxy.server.relay import NO_SUCH_ROUTE, Declined, Relay
from proxy.server.visit import Routed, Visit
from proxy.upstream.pool import calls_for_failover
from proxy.wire.dialects import CHAT_PATH

Translate = Callable[[Routed], Awaitable[web.StreamResponse]]


async def relay_or_translate(visit: Visit, endpoint: Endpoint, translate: Translate) -> web.StreamResponse:
    """The pool fails over among upstreams that are treated alike, and this from one such group to the next."""
    servers = visit.config.servers
    if all(upstream.translate == "never" for upstream in servers.values()):
        return await Relay(visit).run()
    body = await json_body(visit)
    routing, names = await visit.route(body.model, CHAT_PATH)
    relay_first = endpoint.relay_first(body)
    is_relayed = {name: await _is_relayed(visit, servers[name], relay_first) for name in names}

    async def ask(group: list[str]) -> web.StreamResponse:
        relayed = await _relay(visit, group, endpoint.stored_id(body)) if is_relayed[group[0]] else None
        return await translate((routing, group)) if relayed is None else relayed

    *earlier, last = (list(group) for _, group in groupby(names, is_relayed.get))
    for group in earlier:
        try:
            return await ask(group)
        except Failure as failure:
            if not (calls_for_failover(failure) and visit.trip.may_fail_over and visit.outlet.response is None):
                raise
            visit.upstreams.pool.report_failover(visit.record, failure)
    return await ask(last)


async def _is_relayed(visit: Visit, upstream: Upstream, relay_first: bool) -> bool:
    if upstream.translate == "auto" and relay_first:  # llama-server has the route, but stores nothing
        return not await visit.upstreams.catalog.is_llama_server(upstream, visit.credentials)
    return upstream.translate == "never"


async def _relay(visit: Visit, names: list[str], stored_id: str | None) -> web.StreamResponse | None:
    """None if the request has to be translated after all."""

    def lacks_the_api(upstream: Upstream, answer: ClientResponse) -> bool:
        is_of_no_use = answer.status in NO_SUCH_ROUTE or visit.upstreams.transport.is_llama_server[upstream.url]
        return upstream.translate == "auto" and is_of_no_use

    try:
        return await Relay(visit, lacks_the_api).run(names)
    except Declined as declined:
        if stored_id and declined.refusal and stored_id in declined.refusal.message:
            raise declined.refusal from None  # it has the route, but not that response
    return None
