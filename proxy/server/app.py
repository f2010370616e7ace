"""Where every request comes in. It is admitted, handed to `dispatch.py` or the proxy's own pages, and accounted for."""

import asyncio

from aiohttp import web

from proxy.agents import vscode
from proxy.apis import registry
from proxy.apis.base import ClientApi, Endpoint
from proxy.config.routing import Router
from proxy.config.schema import Config
from proxy.failure import Failure
from proxy.observe.log import log, type_and_place
from proxy.observe.record import CLIENT_LEFT, Record
from proxy.recording.folder import RecordingWriter
from proxy.server.access import hide_upstreams_from_a_stranger
from proxy.server.client_request import ClientRequest
from proxy.server.client_stream import json_response
from proxy.server.config_state import ConfigState
from proxy.server.dispatch import Dispatch, OnGeneration
from proxy.server.origins import is_preflight
from proxy.server.pages import own_pages
from proxy.server.relay import Relay
from proxy.upstream.upstreams import Upstreams

_SENT_AT_ONCE_BYTES = 2**15  # the system takes that much at once, so a client cannot stall it


class Proxy:
    """Holds all that outlives a request: the config in force, the upstreams, the pages and the open requests.

    `run.py` or a command makes one inside the running event loop, and has aiohttp call `handle`.
    """

    def __init__(self, config: Config) -> None:
        self.open_requests: set[Record] = set()
        self.closing = False
        self.on_generation: OnGeneration | None = None  # for a command that runs this proxy
        self.upstreams = Upstreams()
        self.config_state = ConfigState()
        self._pages = own_pages.OwnPages(self.open_requests, self.config_state)
        self._recordings = RecordingWriter()
        self.configure(config)

    def configure(self, config: Config) -> None:
        """Puts a config in force for the requests that come from now on."""
        self.router = Router(config)
        self.upstreams.configure(config)
        if not config.inspector:
            self._pages.inspector.clear()

    async def aclose(self) -> None:
        await self.upstreams.aclose()
        self._recordings.close()

    async def handle(self, http: web.BaseRequest) -> web.StreamResponse:
        """Answers one request, and accounts for it however it ends. aiohttp cancels it if the client leaves.

        The proxy's own pages are neither logged nor counted.
        """
        request = ClientRequest(http, self.router, self.upstreams)
        record = request.record
        stream = request.stream
        is_own_page = f"{request.path}/".startswith(own_pages.PREFIX)
        inspector = self._pages.inspector if request.config.inspector else None
        if not is_own_page:
            self.open_requests.add(record)
            if inspector:
                inspector.watch(record, http.headers.get("X-Request-Id"))
        response = None
        body = b""
        try:
            response = await self._answer(request, is_own_page)
            if self.closing:
                response.force_close()
            body = getattr(response, "body", None) or b""
            if stream.response is None and len(body) > _SENT_AT_ONCE_BYTES:
                await stream.finish(response)
            record.status = response.status
            return response
        except (asyncio.CancelledError, ConnectionError):
            is_websocket = isinstance(stream.response, web.WebSocketResponse)  # leaving is how one ends
            record.status = 101 if is_websocket else stream.completed_status or CLIENT_LEFT
            raise asyncio.CancelledError from None
        finally:
            if not is_own_page:
                self._account_for(request)
                if inspector:
                    inspector.note_end(record, response if stream.response is None else stream.response)
                is_error = response is not None and response.status >= 400
                self._keep_recording(request, body if is_error else b"")
                record.stats.forget_texts()

    def _account_for(self, request: ClientRequest) -> None:
        """Closes a request's record, counts it, and writes its line in the log."""
        record = request.record
        self.open_requests.discard(record)
        if request.stream.client_stalled:
            record.error = f"The client stopped reading for {request.config.timeouts.idle:g} s (timeouts.idle)"
        record.duration = record.elapsed()
        self.upstreams.metrics.count(record)
        log.put("warning" if record.error else "info", "request", record.summary())

    def _keep_recording(self, request: ClientRequest, error_body: bytes) -> None:
        """Has the reply's recording written, if one was made.

        Another site's page could push the user's own recordings out with requests that are refused. So one of its
        requests is kept only if the reply has begun.
        """
        reply = request.recorded_reply
        if reply and (reply.started or request.credentials.may_use_upstream_key):
            self._recordings.keep(reply, error_body or None, request.config, request.keys())

    async def _answer(self, request: ClientRequest, is_own_page: bool) -> web.StreamResponse:
        """Returns the response. Any error becomes one in the form of the client's API."""
        api, endpoint = registry.find(request.http.method, request.path)
        request.record.client_api = api.name
        try:
            response = await self._hand_on(request, endpoint, is_own_page)
            # A stream is ended only now, so that a slow client keeps neither the upstream nor its slot.
            if response is request.stream.response and not isinstance(response, web.WebSocketResponse):
                await request.stream.finish(response)
            return response
        except ConnectionError:
            raise
        except Exception as error:
            # A variable for the failure would make a cycle with this frame, and keep the request's body in memory.
            return await _error_response(request, api, _as_failure(error, request.record.id))

    async def _hand_on(
        self, request: ClientRequest, endpoint: Endpoint | None, is_own_page: bool
    ) -> web.StreamResponse:
        """Admits a request, and gives it to whatever answers it: the pages, the relay or `Dispatch`."""
        http = request.http
        if self.closing:
            raise Failure(503, "The proxy is shutting down", headers=[("Retry-After", "1")])
        if not http.rel_url.raw_path.startswith("/"):  # CONNECT HOST, or OPTIONS *
            raise Failure(404, "The request names no path")
        if "Expect" in http.headers:
            await request.body.invite()
        if is_own_page:
            return await self._pages.answer(request)
        is_from_a_browser = http.method == "GET" and "text/html" in http.headers.get("Accept", "")
        if is_from_a_browser and request.path in ("/", "/v1"):
            return await own_pages.front_door(request, self._pages)
        asks_permission = is_preflight(http)
        request.admit(needs_key=not (asks_permission or (endpoint and endpoint.keyless)))
        request.body.check_length()
        if asks_permission or not endpoint:
            return await Relay(request).run()
        return await Dispatch(request, endpoint, self.on_generation).answer()


def _as_failure(error: Exception, request_id: str) -> Failure:
    """Returns what the client is told of an exception. One that is a fault in the proxy is logged."""
    if isinstance(error, Failure):
        return error
    if isinstance(error, RecursionError):
        return Failure(400, "The JSON is nested too deeply")
    log.error("fault in the proxy", id=request_id, error=type_and_place(error))
    return Failure(500, f"A fault in the proxy; its log has it under {request_id}")


async def _error_response(request: ClientRequest, api: ClientApi, failure: Failure) -> web.StreamResponse:
    """Makes the error response, or breaks off a response that has begun."""
    stream = request.stream
    record = request.record
    hide_upstreams_from_a_stranger(failure, request.http, request.config)
    record.note_failure(failure)
    if stream.response is not None:  # headers are out, so only a broken connection can say it
        await stream.break_off()
        return stream.response
    status = failure.status
    if failure.is_full_context and api.full_context_status:
        status = api.full_context_status
    if status in (502, 503, 504) and request.http.headers.get("User-Agent", "").startswith(vscode.USER_AGENT):
        # VS Code shows this status's body as it is. A 502 is only "Server error", and a 503 "Rate limit exceeded".
        response = web.Response(status=424, text=failure.message.encode(errors="replace").decode())
    else:
        response = json_response(api.error(failure), status)
    response.headers.extend(failure.headers)
    response.headers.setdefault("X-Request-Id", record.id)
    return response
