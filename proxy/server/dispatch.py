"""Answers an admitted request: with a client API's document, with a generation, or by relaying it."""

from collections.abc import Awaitable
from functools import partial

from aiohttp import web

from proxy.apis.base import Endpoint, GenerationJob
from proxy.observe.learning import LearningLog
from proxy.rewrite.advice import advice_for_opened_block
from proxy.rewrite.llama_spelling import respelled_fields
from proxy.rewrite.mends.images import images_as_notes
from proxy.rewrite.plan import make_plan
from proxy.server.bodies import json_response
from proxy.server.generation import Generation
from proxy.server.relay import Relay
from proxy.server.relay_or_translate import relay_or_translate
from proxy.server.services import VisitServices
from proxy.server.visit import Routed, Visit
from proxy.wire.dialects import CHAT


class Dispatcher:
    def __init__(self) -> None:
        self._learning_log = LearningLog()

    def answer(self, visit: Visit, endpoint: Endpoint | None) -> Awaitable[web.StreamResponse]:
        if endpoint is None:
            return Relay(visit).run()
        visit.record.api = endpoint.label or visit.record.api
        if endpoint.upstream_may_have_it:
            return relay_or_translate(visit, endpoint, partial(self._by_endpoint, visit, endpoint))
        return self._by_endpoint(visit, endpoint)

    async def _by_endpoint(self, visit: Visit, endpoint: Endpoint, routed: Routed | None = None) -> web.StreamResponse:
        visit.record.api = endpoint.label or visit.record.api  # a declined relay has overwritten it
        answer = await endpoint.answer(VisitServices(visit))
        if not isinstance(answer, GenerationJob):
            return await Relay(visit).run() if answer is None else json_response(answer)
        job, record = answer, visit.record
        record.api = endpoint.label or job.dialect.name
        routing, names = routed or await visit.route(
            job.body.model, job.target.partition("?")[0], job.dialect.path or visit.path
        )
        record.model, record.route = job.body.model, routing.route  # a declined relay has overwritten these too
        rules = routing.rules
        if job.is_translated:
            await _fit_to_upstreams(visit, job, names, routing.model)
        if job.reports_stop_string and "stop" in job.body and await visit.any_is_llama_server(names):
            rules = rules.model_copy(update={"stop_scope": "answer"})  # on chat, it does not say which one matched
        plan = make_plan(
            job.dialect, job.body, rules, visit.config.limits, is_translated=job.is_translated, switch=job.switch
        )
        try:
            return await Generation(visit, job, plan).run(names)
        finally:
            if plan.dialect is CHAT and (record.tally.unopened_tag or record.tally.belief_changes):
                self._report_what_was_learned(visit, plan.model, routing.alias_route)

    def _report_what_was_learned(self, visit: Visit, model: str, alias_route: int | None) -> None:
        upstream = visit.record.upstream or ""
        advice = advice_for_opened_block(
            visit.router, upstream, model, profile=visit.profile, alias_route=alias_route, path=visit.path
        )
        self._learning_log.report(visit.record, model, advice)


async def _fit_to_upstreams(visit: Visit, job: GenerationJob, names: list[str], model: str) -> None:
    """The upstreams are asked about themselves only where the request depends on it."""
    if job.has_images and await visit.upstreams.catalog.lack_vision(visit.config, names, model, visit.credentials):
        job.body.replace("messages", images_as_notes(job.body.get("messages")))
    if (fields := respelled_fields(job.body, job.dialect)) and await visit.any_is_llama_server(names):
        for key, value in fields.items():
            job.body.replace(key, value)
