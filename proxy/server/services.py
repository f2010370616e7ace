"""What the server does for a client API. `apis.base.Services` says what each method is for."""

import asyncio
import contextlib
from collections.abc import Awaitable, Mapping
from functools import partial
from typing import Any

from msgspec.structs import replace

from proxy.apis.base import GenerationJob
from proxy.apis.token_counts import estimate_prompt_tokens
from proxy.config.schema import Upstream
from proxy.failure import Failure
from proxy.jsonio import Json, dig, loads
from proxy.request.plan import make_plan
from proxy.request.refusals import Mender
from proxy.server.client_request import ClientRequest
from proxy.server.probe_exchange import rendered_prompt
from proxy.upstream.allowed_models import not_allowed
from proxy.upstream.attempt import Attempt
from proxy.wire.body import Body
from proxy.wire.dialects import CHAT_PATH, OllamaSettings
from proxy.wire.models import Capabilities, Model


class RequestServices:
    """Gives an endpoint of a client API what it needs from the network, for one request.

    `Dispatch` makes one when it asks the endpoint, so that `apis/` need know nothing of aiohttp or the upstreams.
    """

    def __init__(self, request: ClientRequest) -> None:
        self._request = request
        self._catalog = request.upstreams.catalog
        self._cache = request.upstreams.capabilities
        self.path = request.path
        self.target = request.target.plain
        self.headers: Mapping[str, str] = request.http.headers

    @property
    def has_limited_key(self) -> bool:
        return self._request.has_limited_key

    def refuse_if_limited(self, model: str) -> None:
        if self.has_limited_key:
            raise not_allowed(model)

    @property
    def merges_models(self) -> bool:
        if self.has_limited_key:
            return True
        upstreams = self._request.config.upstreams.values()
        has_aliases = bool(self._request.router.aliases(self._request.profiles.top))
        adds_names = has_aliases or any(upstream.models for upstream in upstreams)
        limits_concurrency = any(upstream.max_concurrent for upstream in upstreams)
        return len(upstreams) > 1 or adds_names or limits_concurrency

    def body(self, limit: int | None = None) -> Awaitable[Body]:
        return self._request.body.json(limit)

    async def models(self) -> dict[str, Model]:
        request = self._request
        return await request.upstreams.models(request.router, request.profiles, request.credentials)

    async def capabilities(self, models: list[Model]) -> list[Capabilities]:
        request = self._request
        return await self._cache.for_clients(request.router, request.profiles, models, request.credentials)

    async def known_name(self, spellings: list[str], upstream_path: str) -> str | None:
        request = self._request
        paths = [self.path, upstream_path]
        return await self._catalog.known_name(
            request.router, request.profiles.top, spellings, paths, request.credentials
        )

    async def has_infill(self, model: str) -> bool:
        return any(capabilities.server.has_infill for _, capabilities in await self._servers_of(model))

    async def load_model(self, model: str, settings: OllamaSettings) -> str:
        request = self._request
        upstream, capabilities = (await self._servers_of(model))[0]
        if not capabilities.server.loads_as_asked:
            return "load"
        patience = request.config.timeouts.idle
        answer = await self._cache.load(upstream, capabilities, settings, request.credentials, patience)
        return str(dig(answer, "done_reason") or "load")

    async def _servers_of(self, model: str) -> list[tuple[Upstream, Capabilities]]:
        """Returns the upstreams that a chat with this model may go to, each with what is known of its server."""
        request = self._request
        routing = request.routing(model, CHAT_PATH)
        names = await request.upstream_names(routing)
        upstreams = [request.config.servers[name] for name in names]
        return [
            (upstream, await self._cache.of_server(upstream, routing.model, request.credentials))
            for upstream in upstreams
        ]

    async def run_model(self, path: str, body: Body) -> Any:
        routing = self._request.routing(body.model, path, with_rules=False)
        return await self._request.serve(routing, partial(self._post, path, body, routing.model, takes_slot=True))

    async def count_prompt(self, job: GenerationJob, patience: float) -> tuple[Json, int | None]:
        request = self._request
        routing = request.routing(job.body.model, CHAT_PATH)
        plan = make_plan(job.dialect, job.body, job.needs, routing.rules, request.config.limits)
        name, *_ = await request.upstream_names(routing)
        upstream = request.config.servers[name]
        capabilities = await self._cache.for_request(upstream, plan.model, request.credentials, anew=True)
        capabilities = self._cache.with_observed(upstream, capabilities)
        in_openais_api = capabilities  # `sent` must be in that form, even for a server with an API of its own
        if capabilities.server.chat_api != "openai":
            in_openais_api = replace(capabilities, server_name="other")
        sent = loads(Mender(plan, in_openais_api).build().take_body())
        post = partial(request.json_answer, upstream)
        if not capabilities.is_loaded:  # an exact count is not worth loading it, and perhaps unloading another
            return sent, estimate_prompt_tokens(sent)
        if capabilities.server.shows_prompts and not job.needs.has_images:  # whose tokens it does not count this way
            with contextlib.suppress(Failure, TimeoutError):
                async with asyncio.timeout(patience):
                    prompt = await rendered_prompt(plan, capabilities, post)
                    text = Body({"model": capabilities.name, "content": prompt, "add_special": True})
                    tokens = dig(await post("/tokenize", text), "tokens")
                    if isinstance(tokens, list):
                        return sent, len(tokens)
        return sent, None

    async def ask_about_chat(self, path: str, body: Body, patience: float) -> Any:
        routing = self._request.routing(body.model, path, CHAT_PATH)
        work = partial(self._post, path, body, routing.model, takes_slot=False)
        try:
            async with asyncio.timeout(patience):
                return await self._request.serve(routing, work)
        except TimeoutError:
            raise Failure(504, f"The upstream did not answer within {patience} s") from None

    async def _post(self, path: str, body: Body, model: str, attempt: Attempt, *, takes_slot: bool) -> Any:
        """Makes one attempt: it sends the body under that upstream's name for the model, and returns the answer."""
        await attempt.begin(takes_slot=takes_slot)
        if model:
            body.set("model", attempt.upstream.name_for(model))
        try:
            return await self._request.json_answer(attempt.upstream, path, body)
        except Failure as failure:
            self._request.record.stats.note_upstream_error(failure.upstream_words)
            raise
