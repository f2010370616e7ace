"""Answers an admitted request: with a client API's document, with a generation, or by relaying it."""

from aiohttp import ClientResponse, web

from proxy.agents.codex import model_for_a_title
from proxy.apis.base import Answer, Endpoint, GenerationJob
from proxy.config.routing import Routing
from proxy.config.schema import Upstream
from proxy.failure import Failure
from proxy.recording.recorder import recorded_request
from proxy.server.client_request import ClientRequest
from proxy.server.client_stream import json_response
from proxy.server.generation import Generation
from proxy.server.relay import NO_SUCH_ROUTE, Declined, Relay
from proxy.server.services import RequestServices
from proxy.upstream.attempt import Attempt
from proxy.upstream.transport import server_name_of
from proxy.wire.dialects import CHAT_PATH


class Dispatch:
    def __init__(self, request: ClientRequest, endpoint: Endpoint) -> None:
        self._request = request
        self._endpoint = endpoint
        self._routing: Routing
        self._generation: Generation | None = None  # one for all attempts, since its stream may have begun

    async def answer(self) -> web.StreamResponse:
        request, endpoint = self._request, self._endpoint
        request.record.api = endpoint.label or request.record.api
        if not endpoint.upstream_may_have_it:
            if not isinstance(answer := await self._ask_endpoint(), GenerationJob):
                return await Relay(request).run() if answer is None else json_response(answer)
            upstream_paths = answer.target.partition("?")[0], answer.dialect.path or request.path
            self._routing = request.routing(answer.body.model, *upstream_paths)
            self._plan_generation(answer)
        elif all(upstream.translate == "never" for upstream in request.config.servers.values()):
            return await Relay(request).run()
        else:  # it is translated only once an upstream needs that
            body = await request.body.json()
            if small_model := model_for_a_title(request.http.headers):
                body.replace("model", small_model)
            self._routing = request.routing(body.model, CHAT_PATH)
        try:
            return await request.serve(self._routing, self._attempt)
        except Failure as failure:
            if not self._generation:
                raise
            return await self._generation.after_failure(failure)
        finally:
            if self._generation:
                self._generation.stop_pinging()

    async def _attempt(self, attempt: Attempt) -> web.StreamResponse:
        """Relays the request to this upstream, or has it generate."""
        if self._endpoint.upstream_may_have_it:
            if await self._is_relayed_to(attempt.upstream) and (response := await self._relay(attempt)) is not None:
                return response
            self._request.record.api = self._endpoint.label or ""
            self._request.record.route = self._routing.route
        if self._generation:
            return await self._generation.attempt(attempt)
        answer = await self._ask_endpoint()
        if isinstance(answer, GenerationJob):
            return await self._plan_generation(answer).attempt(attempt)
        return json_response(answer)

    async def _ask_endpoint(self) -> Answer:
        request = self._request
        answer = await self._endpoint.answer(RequestServices(request))
        if request.config.record and isinstance(answer, GenerationJob):
            body = (await request.body.json()).encode()
            request.as_recorded = recorded_request(request.record, request.path, request.http.headers, body, answer)
        return answer

    def _plan_generation(self, job: GenerationJob) -> Generation:
        self._request.record.api = self._endpoint.label or job.dialect.name
        self._generation = Generation(self._request, job, self._routing.rules)
        return self._generation

    async def _is_relayed_to(self, upstream: Upstream) -> bool:
        """llama-server has the route for Responses, but stores nothing."""
        request, cache = self._request, self._request.upstreams.capabilities
        if upstream.translate == "auto" and self._endpoint.relay_first(await request.body.json()):
            return await cache.server_name(upstream, self._routing.model, request.credentials) != "llama-server"
        return upstream.translate == "never"

    async def _relay(self, attempt: Attempt) -> web.StreamResponse | None:
        """None if the request has to be translated after all."""
        request, upstream = self._request, attempt.upstream
        if request.stream.response is not None:
            raise Failure(503, f"The request cannot be relayed to `{attempt.name}`, since its stream has begun")
        if self._generation:
            self._generation.stop_pinging()

        def lacks_the_api(answer: ClientResponse) -> bool:
            is_of_no_use = answer.status in NO_SUCH_ROUTE or server_name_of(answer) == "llama-server"
            return upstream.translate == "auto" and is_of_no_use

        relay = Relay(request, lacks_the_api)
        await relay.find_route()
        try:
            return await relay.attempt(attempt)
        except Declined as declined:
            stored_id = self._endpoint.stored_id(await request.body.json())
            if stored_id and declined.refusal and stored_id in declined.refusal.message:
                raise declined.refusal from None  # it has the route, but not that response
        return None
