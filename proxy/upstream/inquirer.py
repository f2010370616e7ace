"""Sends the proxy's own small requests to upstreams, such as /v1/models, /props and /api/show.

They take no slot, so they never queue behind a generation here. A server may still keep them waiting behind one, as
GenieX does with /v1/models, so each has a time limit.
"""

import asyncio
from collections.abc import Callable, Coroutine, Hashable, Mapping
from typing import Any, TypeVar

from proxy.config.schema import Upstream
from proxy.failure import Failure
from proxy.jsonio import dumps, loads
from proxy.upstream.masking import mask_of_request
from proxy.upstream.transport import Transport, read_up_to, refusal, server_name_of
from proxy.wire.servers import ServerName

T = TypeVar("T")
LIST_PATH = "/v1/models"
PATIENCE = 2.0  # seconds to wait for an upstream's answer
_LONGEST_ANSWER_BYTES = 2**24
_ADVICE = {  # by the status of a refusal
    401: "Set or check its `api_key`",
    403: "Check its `api_key`",
    503: "If it is still loading, try again in a moment",
}


class Inquirer:
    """Asks upstreams for JSON, mostly for `Catalog` and `CapabilityCache`, and notes which server each one is."""

    def __init__(self, transport: Transport) -> None:
        self._transport = transport
        self.server_names: dict[str, ServerName] = {}  # by URL, as the header of its list or of its /props names it
        self._running_requests: dict[Hashable, asyncio.Task[Any]] = {}

    def close(self) -> None:
        """Cancels the shared requests that are still running."""
        for task in self._running_requests.values():
            task.cancel()

    def shared(self, key: Hashable, ask: Callable[[], Coroutine[Any, Any, T]]) -> "asyncio.Future[T]":
        """Runs `ask` once for all who come with the same key meanwhile. It goes on if they leave."""
        if key not in self._running_requests:
            self._running_requests[key] = asyncio.create_task(ask())
            self._running_requests[key].add_done_callback(lambda _: self._running_requests.pop(key))
        return asyncio.shield(self._running_requests[key])

    async def get(
        self, upstream: Upstream, target: str, headers: Mapping[str, str], body: Any = None, patience: float = 0
    ) -> Any:
        """Gives the JSON that an upstream answers at a path, or None if it is not JSON. With a body, it is a POST.

        It raises Failure for any status but 200, and one with status 504 after `patience` seconds, where 0 means
        PATIENCE.
        """
        method = "GET" if body is None else "POST"
        data = None if body is None else dumps(body)
        try:
            async with (
                asyncio.timeout(patience or PATIENCE),
                await self._transport.send(upstream, method, target, headers, data, PATIENCE * 0.9) as response,
            ):
                if target == LIST_PATH or (target == "/props" and server_name_of(response) != "other"):
                    self.server_names[upstream.url] = server_name_of(response)
                if response.status != 200:
                    failure = await refusal(response)
                    advice = _ADVICE.get(response.status, "Check its URL, or state its models in the config")
                    problem = f"{upstream.address(target)} answered {response.status}: {failure.message[:200]}"
                    status = response.status if response.status >= 400 else 502
                    raise Failure(status, f"{problem}. {advice}", cause=failure.cause)
                return loads(mask_of_request(response).in_body(await read_up_to(response, _LONGEST_ANSWER_BYTES)))
        except TimeoutError:
            if target != LIST_PATH:
                seconds = patience or PATIENCE
                raise Failure(504, f"The upstream at {upstream.url} did not answer within {seconds:g} s") from None
            message = f"The upstream at {upstream.url} is too busy to list its models. Try again, or state them"
            raise Failure(504, f"{message} in the config") from None
        except ValueError:
            return None
