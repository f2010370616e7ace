"""What the server does for a client API. `apis.base.Services` says what each method is for."""

import asyncio
from collections.abc import Awaitable
from functools import partial
from typing import Any

from proxy.config.schema import Upstream
from proxy.failure import Failure
from proxy.jsonio import loads
from proxy.server.bodies import json_body
from proxy.server.visit import Visit
from proxy.upstream.masking import mask_of_request
from proxy.upstream.transport import read_up_to, refusal
from proxy.wire.body import Body
from proxy.wire.dialects import CHAT_PATH
from proxy.wire.models import Facts, Model


class VisitServices:
    def __init__(self, visit: Visit) -> None:
        self._visit = visit
        self._catalog = visit.upstreams.catalog
        self.path, self.target = visit.path, visit.target.plain

    @property
    def merges_models(self) -> bool:
        upstreams = self._visit.config.upstreams.values()
        adds_names = self._visit.router.aliases(self._visit.profile) or any(upstream.models for upstream in upstreams)
        return len(upstreams) > 1 or bool(adds_names) or any(upstream.max_concurrent for upstream in upstreams)

    def body(self, limit: int | None = None) -> Awaitable[Body]:
        return json_body(self._visit, limit)

    async def models(self) -> dict[str, Model]:
        return await self._catalog.models(self._visit.router, self._visit.profile, self._visit.credentials)

    async def facts(self, models: list[Model]) -> list[Facts]:
        return await self._catalog.facts(self._visit.config, models, self._visit.credentials)

    async def known_name(self, spellings: list[str], upstream_path: str) -> str | None:
        visit = self._visit
        return await self._catalog.known_name(
            visit.router, visit.profile, spellings, [self.path, upstream_path], visit.credentials
        )

    async def is_llama_server(self, model: str) -> bool:
        _, names = await self._visit.route(model)
        return await self._visit.any_is_llama_server(names)

    async def run_model(self, path: str, body: Body) -> Any:
        model, names = await self._visit.route_without_rules(body.model, path)
        return await self._visit.serve(names, partial(self._post, path, body, model), takes_slot=True)

    async def ask_about_chat(self, path: str, body: Body, patience: float) -> Any:
        routing, names = await self._visit.route(body.model, path, CHAT_PATH)
        try:
            async with asyncio.timeout(patience):
                return await self._visit.serve(names, partial(self._post, path, body, routing.model), takes_slot=False)
        except TimeoutError:
            raise Failure(504, f"The upstream did not answer within {patience} s") from None

    async def _post(self, path: str, body: Body, model: str, upstream: Upstream, is_last: bool) -> Any:
        if model:
            body.set("model", upstream.name_for(model))
        try:
            return await self._json_answer(upstream, path, body)
        except Failure as failure:
            self._visit.record.note_upstream_error(failure.upstream_words)
            raise

    async def _json_answer(self, upstream: Upstream, path: str, body: Body) -> Any:
        limit = self._visit.config.limits.reply_bytes
        async with await self._visit.post_json(upstream, path, body.encode(), is_translated=True) as response:
            if response.status != 200:
                raise await refusal(response)
            data = await read_up_to(response, limit + 1)
        if len(data) > limit:
            raise Failure.reply_too_large(limit)
        try:
            document = loads(data)
        except ValueError as error:
            raise Failure.unreadable(f"it is not valid JSON: {error}") from None
        if isinstance(document, dict) and document.get("error"):
            raise mask_of_request(response).in_failure(Failure.reported(document))
        return document
