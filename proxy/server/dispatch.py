"""Answers an admitted request: with a client API's document, with a generation, or by relaying it."""

from functools import partial
from itertools import groupby

from aiohttp import ClientResponse, web

from proxy.apis.base import Endpoint, GenerationJob
from proxy.config.schema import Upstream
from proxy.failure import Failure
from proxy.observe.learning import LearningLog
from proxy.rewrite.advice import advice_for_opened_block
from proxy.rewrite.llama_spelling import respelled_fields
from proxy.rewrite.mends.images import images_as_notes
from proxy.rewrite.plan import make_plan
from proxy.server.bodies import json_body, json_response
from proxy.server.generation import Generation
from proxy.server.relay import NO_SUCH_ROUTE, Declined, Relay
from proxy.server.services import VisitServices
from proxy.server.visit import Visit
from proxy.upstream.pool import FAILOVER_STATUSES
from proxy.wire.dialects import CHAT, CHAT_PATH


class Dispatcher:
    def __init__(self) -> None:
        self._learning_log = LearningLog()

    async def answer(self, visit: Visit, endpoint: Endpoint | None) -> web.StreamResponse:
        if endpoint is None:
            return await Relay(visit).run()
        visit.record.api = endpoint.label or visit.record.api
        if endpoint.upstream_may_have_it:
            return await self._relay_or_translate(visit, endpoint)
        return await self._by_endpoint(visit, endpoint)

    async def _by_endpoint(
        self, visit: Visit, endpoint: Endpoint, names: list[str] | None = None
    ) -> web.StreamResponse:
        answer = await endpoint.answer(VisitServices(visit))
        if isinstance(answer, GenerationJob):
            visit.record.api = endpoint.label or answer.dialect.name
            return await self._generate(visit, answer, names)
        return await Relay(visit).run() if answer is None else json_response(answer)

    async def _generate(self, visit: Visit, job: GenerationJob, only: list[str] | None) -> web.StreamResponse:
        record, config = visit.record, visit.config
        routing, names = await visit.route(job.body.model, job.target.partition("?")[0], job.dialect.path or visit.path)
        names, rules = only or names, routing.rules
        if job.is_translated:
            await _fit_to_upstreams(visit, job, names, routing.model)
        if job.reports_stop_string and "stop" in job.body and await visit.any_is_llama_server(names):
            rules = rules.model_copy(update={"stop_scope": "answer"})  # on chat, it does not say which one matched
        plan = make_plan(
            job.dialect, job.body, rules, config.limits, is_translated=job.is_translated, switch=job.switch
        )
        try:
            return await Generation(visit, job, plan).run(names)
        finally:
            if plan.dialect is CHAT and (record.tally.unopened_tag or record.tally.belief_changes):
                where = (visit.router, record.upstream or "", plan.model)
                advice = advice_for_opened_block(
                    *where, profile=visit.profile, alias_route=routing.alias_route, path=visit.path
                )
                self._learning_log.report(record, plan.model, advice)

    async def _relay_or_translate(self, visit: Visit, endpoint: Endpoint) -> web.StreamResponse:
        """For an API that an upstream may speak itself (rule A2). Each upstream's `translate` decides."""
        servers = visit.config.servers
        if all(upstream.translate == "never" for upstream in servers.values()):
            return await Relay(visit).run()
        body = await json_body(visit)
        _, names = await visit.route(body.model, CHAT_PATH)
        relay_first = endpoint.relay_first(body)
        is_relayed = {name: await self._is_relayed(visit, servers[name], relay_first) for name in names}
        groups = [(relayed, list(group)) for relayed, group in groupby(names, is_relayed.get)]
        for relayed, group in groups[:-1]:
            try:
                return await self._in_group(visit, endpoint, group, relayed=bool(relayed))
            except Failure as failure:
                if failure.status not in FAILOVER_STATUSES or not visit.trip.may_fail_over or visit.outlet.response:
                    raise
        return await self._in_group(visit, endpoint, groups[-1][1], relayed=bool(groups[-1][0]))

    async def _is_relayed(self, visit: Visit, upstream: Upstream, relay_first: bool) -> bool:
        if upstream.translate == "auto" and relay_first:  # llama-server has the route, but stores nothing
            return not await visit.upstreams.catalog.is_llama_server(upstream, visit.credentials)
        return upstream.translate == "never"

    async def _in_group(
        self, visit: Visit, endpoint: Endpoint, names: list[str], *, relayed: bool
    ) -> web.StreamResponse:
        if relayed:
            try:
                return await Relay(visit, partial(_lacks_the_api, visit)).run(names)
            except Declined as missing:
                stored_id = endpoint.stored_id(await json_body(visit))
                if stored_id and stored_id in missing.refusal.message:  # it has the route, but not that response
                    raise missing.refusal from None
                visit.record.api = endpoint.label or visit.record.api
        return await self._by_endpoint(visit, endpoint, names)


def _lacks_the_api(visit: Visit, upstream: Upstream, answer: ClientResponse) -> bool:
    is_of_no_use = answer.status in NO_SUCH_ROUTE or visit.upstreams.transport.is_llama_server[upstream.url]
    return upstream.translate == "auto" and is_of_no_use


async def _fit_to_upstreams(visit: Visit, job: GenerationJob, names: list[str], model: str) -> None:
    """The upstreams are asked about themselves only where the request depends on it."""
    if job.has_images and await visit.upstreams.catalog.lack_vision(visit.config, names, model, visit.credentials):
        job.body.replace("messages", images_as_notes(job.body.get("messages")))
    if (fields := respelled_fields(job.body, job.dialect)) and await visit.any_is_llama_server(names):
        for key, value in fields.items():
            job.body.replace(key, value)
