"""One client request, and the way from it to the upstreams."""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import TypeVar

from aiohttp import web
from multidict import CIMultiDict

from proxy.agents import session_id
from proxy.config.routing import NO_PROFILES, Router, Routing
from proxy.config.schema import Config, Upstream
from proxy.observe.record import Record
from proxy.recording.format import Request
from proxy.recording.recorder import RecordedReply
from proxy.reply.reply import Reply
from proxy.reply.transcripts import Transcripts
from proxy.request.plan import Plan
from proxy.server import access, limited_keys
from proxy.server.caller import Caller
from proxy.server.client_stream import ClientStream
from proxy.server.origins import is_same_origin
from proxy.server.paths import resolve
from proxy.server.request_body import RequestBody
from proxy.upstream.allowed_models import not_allowed
from proxy.upstream.attempt import Attempt
from proxy.upstream.headers import ABOUT_THE_BODY, KEY_HEADERS, Credentials, end_to_end
from proxy.upstream.upstreams import Upstreams
from proxy.wire.events import Writer

_NOT_FOR_UPSTREAM = frozenset(
    {"host", "expect", "x-proxy-profile", "x-proxy-small-model", *map(str.lower, KEY_HEADERS)}
)
# With X-Conversation-Id, llama-server goes on generating after the client left, and keeps the raw text for replay.
_NOT_WITH_A_NEW_BODY = ABOUT_THE_BODY | {"x-conversation-id"}
_NOT_ADMITTED = Credentials({}, may_use_upstream_key=False)

T = TypeVar("T")


class ClientRequest(Caller):
    """Holds all about one request: its path, body, response stream and record, and who has sent it.

    `app.py` makes one for each request and hands it on. It keeps the config that it began with, whatever is loaded
    meanwhile.
    """

    def __init__(self, http: web.BaseRequest, router: Router, upstreams: Upstreams) -> None:
        self.http = http
        self.router = router
        self.upstreams = upstreams
        self.config: Config = router.config
        target = http.raw_path if http.raw_path.startswith("/") else http.rel_url.raw_path_qs
        self.target = resolve(target, self.config.upstream_bases)
        self.path = self.target.path
        self.profiles = NO_PROFILES
        self.credentials = _NOT_ADMITTED
        self.body = RequestBody(http, self.config.limits.request_bytes, self.config.timeouts.idle)
        self.stream = ClientStream(http, self.config.timeouts.idle)
        self.record = Record(http.method, self.target.client_path, session_id(http.headers))
        self.as_recorded: Request | None = None  # this and the next only for a generation, with recording on
        self.recorded_reply: RecordedReply | None = None

    @property
    def origin(self) -> str | None:
        return self.http.headers.get("Origin")

    def admit(self, *, needs_key: bool) -> None:
        """Checks who is asking, and sets the credentials and the profiles. Raises 401 or 403."""
        self.credentials, profiles_of_key = access.admit(self.http, self.config, needs_key=needs_key)
        named = self.target.profile or self.http.headers.get("X-Proxy-Profile") or None
        self.profiles = self.router.profiles(named, profiles_of_key, self.http.headers)
        self.record.profiles = self.profiles
        if self.has_limited_key:
            self.target = limited_keys.checked_target(self.http, self.target)
            self.body.must_name_one_model = True

    @property
    def has_limited_key(self) -> bool:
        """Whether the key is limited to some models, since its profile has `models`."""
        return self.router.allowed_models(self.profiles) is not None

    def routing(self, model: str, *upstream_paths: str, with_rules: bool = True) -> Routing:
        """Returns where a request for this model goes and under which rules, and notes that for the log.

        A route's `match.path` sees the client's path, and also `upstream_paths`, to which the request is translated.
        """
        resolve_route = self.router.resolve if with_rules else self.router.resolve_without_rules
        routing = resolve_route(model, self.profiles, self.target.client_path, self.path, *upstream_paths)
        self.record.model = model
        self.record.route = routing.route
        return routing

    def new_reply(self, plan: Plan, writer: Writer) -> Reply:
        """Makes the reply for a generation. With recording on, it is one that also keeps what passes through it."""
        if self.as_recorded is None:
            return Reply(plan, writer, self.record.stats)
        self.record.stats.transcripts = self.record.stats.transcripts or Transcripts()
        self.recorded_reply = RecordedReply(plan, writer, self.record, self.as_recorded)
        return self.recorded_reply

    def keys(self) -> set[str]:
        """Returns every key that a recording or a page must not show: the config's, and any that the client sent."""
        config = self.config
        headers = self.http.headers
        sent = [value.strip().rpartition(" ")[2] for name in KEY_HEADERS for value in headers.getall(name, ())]
        of_profiles = [key for profile in config.profiles.values() for key in profile.api_keys]
        of_upstreams = [upstream.api_key for upstream in config.servers.values()]
        return set(filter(None, [*sent, *config.auth.api_keys, *of_profiles, *of_upstreams]))

    async def upstream_names(self, routing: Routing) -> list[str]:
        """Returns the upstreams that may serve the request, in order. Raises 403 if the key is not for this model."""
        if self.path in limited_keys.ABOUT_NO_MODEL:
            return await self.upstreams.names_for(self.router, routing, self.credentials)
        return await self.upstreams.allowed_names_for(self.router, routing, self.profiles, self.credentials)

    async def require_allowed_model(self, routing: Routing, upstream_name: str) -> None:
        """Raises 403 if the key is limited, and is not for this model at this upstream."""
        if self.has_limited_key and upstream_name not in await self.upstream_names(routing):
            raise not_allowed(routing.model)

    async def serve(self, routing: Routing, work: Callable[[Attempt], Awaitable[T]]) -> T:
        """Calls `work` for one upstream after another until one serves, and notes which model that one runs."""

        def note_served_model(upstream: Upstream) -> None:
            self.record.served_model = self.upstreams.catalog.known(upstream).model_that_runs(routing.model, upstream)

        async def noted_work(attempt: Attempt) -> T:
            note_served_model(attempt.upstream)
            if self.has_limited_key:  # the server may get another model while the request waits
                attempt.after_queue = partial(self.require_allowed_model, routing, attempt.name)
            try:
                return await work(attempt)
            finally:
                self.record.served_model = None
                if attempt.has_slot:
                    note_served_model(attempt.upstream)  # its list may have come meanwhile

        return await self.upstreams.pool.serve(self.config, await self.upstream_names(routing), self.record, noted_work)

    def headers_for(self, upstream: Upstream, without: frozenset[str] = frozenset()) -> CIMultiDict[str]:
        """Returns the client's headers as this upstream gets them, with the key that is meant for it.

        The proxy's own Origin is left out, since servers differ in which they allow. A foreign one stays.
        """
        headers = end_to_end(self.http.headers, _NOT_FOR_UPSTREAM, without)
        if "Origin" in headers and is_same_origin(self.http):
            del headers["Origin"]
        headers.update(self.credentials.headers_for(upstream))
        return headers

    def json_headers(self, upstream: Upstream, *, is_translated: bool, mark: str | None) -> CIMultiDict[str]:
        headers = self.headers_for(upstream, _NOT_WITH_A_NEW_BODY)
        if mark:
            headers[mark] = "1"
            headers.popall("Idempotency-Key", None)  # which is that of the client's own request
        headers["Accept-Encoding"] = "identity"
        if "Origin" not in headers:  # a page's type stays, since an upstream may refuse a form from another site
            headers["Content-Type"] = "application/json"
        if is_translated and "X-Api-Key" in headers:  # a server with only OpenAI's API does not read that one
            headers.setdefault("Authorization", f"Bearer {headers['X-Api-Key']}")
        return headers
