"""Answers an admitted request: with a client API's document, with a generation, or by relaying it."""

from collections.abc import Awaitable, Callable
from functools import partial

from aiohttp import web

from proxy.agents.codex import model_for_a_title
from proxy.agents.habits import with_habits
from proxy.agents.vscode import model_behind
from proxy.apis.base import Answer, Endpoint, GenerationJob
from proxy.config.routing import Routing
from proxy.failure import Failure
from proxy.recording.recorder import recorded_request
from proxy.request.plan import Plan
from proxy.server.client_request import ClientRequest
from proxy.server.client_stream import json_response
from proxy.server.generation import Generation
from proxy.server.relay import Relay
from proxy.server.services import RequestServices
from proxy.upstream.attempt import Attempt
from proxy.wire.body import Body
from proxy.wire.dialects import CHAT_PATH

OnGeneration = Callable[[ClientRequest, Body, Plan], None]  # the body is as it was before any rule


class Dispatch:
    """Takes one request for one endpoint to its response. `app.py` makes one for each."""

    def __init__(self, request: ClientRequest, endpoint: Endpoint, on_generation: OnGeneration | None) -> None:
        self._on_generation = on_generation
        self._request = request
        self._endpoint = endpoint
        self._generation: Generation | None = None  # one for all attempts, since its stream may have begun

    async def answer(self) -> web.StreamResponse:
        """Asks the endpoint, and acts on what it gives: a document is sent, a job is generated, and None is relayed.

        An upstream with `translate: never` speaks the client's API itself. If all are such, the request is relayed
        without asking. If only some are, each attempt decides for its own upstream.
        """
        request = self._request
        endpoint = self._endpoint
        request.record.api = endpoint.label or request.record.api
        if endpoint.upstream_may_have_it:
            are_relayed = [upstream.translate == "never" for upstream in request.config.servers.values()]
            if all(are_relayed):
                return await Relay(request).run()
            body = await request.body.json()
            if small_model := model_for_a_title(request.http.headers):
                body.replace("model", small_model)
            if any(are_relayed):
                routing = request.routing(body.model, CHAT_PATH)
                return await self._serve(routing, partial(self._relay_or_translate, routing))
        answer = await self._ask_endpoint()
        if answer is None:
            return await Relay(request).run()
        if not isinstance(answer, GenerationJob):
            return json_response(answer)
        return await self._generate(answer)

    async def _generate(self, job: GenerationJob) -> web.StreamResponse:
        """Routes a job by its model and path, and runs it as a `Generation`."""
        request = self._request
        model = model_behind(job.body.model, request.profiles)
        if model != job.body.model:
            job.body.replace("model", model)
        target_path = job.target.partition("?")[0]
        routing = request.routing(model, target_path, job.dialect.path or request.path)
        return await self._serve(routing, self._new_generation(job, routing).attempt)

    async def _serve(
        self, routing: Routing, work: Callable[[Attempt], Awaitable[web.StreamResponse]]
    ) -> web.StreamResponse:
        """Tries the route's upstreams in turn. A generation that has begun ends its own stream, even if it fails."""
        try:
            return await self._request.serve(routing, work)
        except Failure as failure:
            if not self._generation:
                raise
            return await self._generation.after_failure(failure)
        finally:
            if self._generation:
                self._generation.stop_pinging()

    async def _relay_or_translate(self, routing: Routing, attempt: Attempt) -> web.StreamResponse:
        """Makes one attempt, for a config in which only some upstreams have `translate: never`.

        The request is translated only once an upstream needs that.
        """
        if attempt.upstream.translate == "never":
            return await self._relay(attempt)
        self._request.record.api = self._endpoint.label or ""
        self._request.record.route = routing.route
        if self._generation:
            return await self._generation.attempt(attempt)
        answer = await self._ask_endpoint()
        if isinstance(answer, GenerationJob):
            return await self._new_generation(answer, routing).attempt(attempt)
        return json_response(answer)

    async def _ask_endpoint(self) -> Answer:
        """Returns the endpoint's answer. With recording on, it keeps the request that a job was made from."""
        request = self._request
        answer = await self._endpoint.answer(RequestServices(request))
        if request.config.record and isinstance(answer, GenerationJob):
            body = (await request.body.json()).encode()
            request.as_recorded = recorded_request(request.record, request.path, request.http.headers, body, answer)
        return answer

    def _new_generation(self, job: GenerationJob, routing: Routing) -> Generation:
        """Makes the request's one `Generation`, with what is known of its client's habits."""
        self._request.record.api = self._endpoint.label or job.dialect.name
        job.needs = with_habits(job.needs, self._request.http.headers)
        self._generation = Generation(self._request, job, routing.rules)
        if self._on_generation:
            self._on_generation(self._request, job.body, self._generation.plan)
        return self._generation

    async def _relay(self, attempt: Attempt) -> web.StreamResponse:
        """Relays one attempt, unless an earlier attempt's generation has already begun the stream."""
        if self._request.stream.response is not None:
            raise Failure(503, f"The request cannot be relayed to `{attempt.name}`, since its stream has begun")
        if self._generation:
            self._generation.stop_pinging()
        return await Relay(self._request).take_over(attempt)
