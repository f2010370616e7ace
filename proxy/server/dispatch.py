"""Answers an admitted request: with a client API's document, with a generation, or by relaying it."""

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
from proxy.server.visit import Visit
from proxy.wire.dialects import CHAT


class Dispatcher:
    def __init__(self) -> None:
        self._learning_log = LearningLog()

    async def answer(self, visit: Visit, endpoint: Endpoint | None) -> web.StreamResponse:
        if endpoint is None:
            return await Relay(visit).run()
        if endpoint.upstream_may_have_it:
            visit.record.api = endpoint.label or visit.record.api
            return await relay_or_translate(visit, endpoint, partial(self._by_endpoint, visit, endpoint))
        return await self._by_endpoint(visit, endpoint)

    async def _by_endpoint(
        self, visit: Visit, endpoint: Endpoint, names: list[str] | None = None
    ) -> web.StreamResponse:
        visit.record.api = endpoint.label or visit.record.api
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


async def _fit_to_upstreams(visit: Visit, job: GenerationJob, names: list[str], model: str) -> None:
    """The upstreams are asked about themselves only where the request depends on it."""
    if job.has_images and await visit.upstreams.catalog.lack_vision(visit.config, names, model, visit.credentials):
        job.body.replace("messages", images_as_notes(job.body.get("messages")))
    if (fields := respelled_fields(job.body, job.dialect)) and await visit.any_is_llama_server(names):
        for key, value in fields.items():
            job.body.replace(key, value)
