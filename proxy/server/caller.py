"""On whose behalf the proxy sends a request that it has built: a client's, or its own."""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Mapping
from typing import Any

from aiohttp import ClientResponse

from proxy.config.schema import Config, Upstream
from proxy.failure import Failure
from proxy.jsonio import loads
from proxy.observe.record import Record
from proxy.upstream.headers import OWN_CREDENTIALS, Credentials
from proxy.upstream.masking import mask_of_request
from proxy.upstream.transport import read_up_to, refusal
from proxy.upstream.upstreams import Upstreams
from proxy.wire.body import Body


class Caller(ABC):
    """Sends the requests that the proxy builds, with the headers and keys of whoever they are for.

    `ClientRequest` and `OwnCaller` are the two kinds, so that `Prober` works with or without a client.
    """

    upstreams: Upstreams
    config: Config
    credentials: Credentials
    record: Record

    @property
    def origin(self) -> str | None:
        """The Origin of the web page that is calling, or None if no page is."""
        return None

    @abstractmethod
    def json_headers(self, upstream: Upstream, *, is_translated: bool, mark: str | None) -> Mapping[str, str]:
        """Returns the headers for a JSON body that the proxy has built.

        `is_translated` says that the client spoke another API. `mark` names a header that says what kind of request it
        is, such as a probe.
        """

    def post_json(
        self, upstream: Upstream, target: str, body: bytes, *, is_translated: bool, mark: str | None = None
    ) -> Awaitable[ClientResponse]:
        """Sends a JSON body, and gives the response once its headers have come. The caller closes it."""
        headers = self.json_headers(upstream, is_translated=is_translated, mark=mark)
        return self.upstreams.transport.send(upstream, "POST", target, headers, body, self.config.timeouts.connect)

    async def json_answer(self, upstream: Upstream, path: str, body: Body) -> Any:
        """Sends a body and returns the whole answer, decoded. Raises Failure for an error, even under status 200."""
        limit = self.config.limits.reply_bytes
        async with await self.post_json(upstream, path, body.encode(), is_translated=True) as response:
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


class OwnCaller(Caller):
    """Sends on behalf of the proxy itself, as when `launch` reads ahead before any client has asked."""

    def __init__(self, upstreams: Upstreams, config: Config, path: str) -> None:
        self.upstreams = upstreams
        self.config = config
        self.credentials = OWN_CREDENTIALS
        self.record = Record("POST", path)

    def json_headers(self, upstream: Upstream, *, is_translated: bool, mark: str | None) -> Mapping[str, str]:
        marks = {mark: "1"} if mark else {}
        return {"Content-Type": "application/json", **marks, **self.credentials.headers_for(upstream)}
