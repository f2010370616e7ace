"""Finds out why a stream ended before its first event.

llama-cpp-python answers a stream with status 200 before it has looked at the prompt. If it then refuses that, as for a
full context, it only ends the stream. It gives its reason to a request that is not streamed.

This is not for a connection that broke: the prompt may have crashed the server, and must not be sent again.
"""

import contextlib
from collections.abc import Awaitable, Callable

from aiohttp import ClientResponse

from proxy.failure import Failure
from proxy.jsonio import dumps, loads
from proxy.request.plan import OUTPUT_LIMITS
from proxy.upstream.transport import refusal

Post = Callable[[bytes], Awaitable[ClientResponse]]
_ABOUT_THE_REQUEST = range(400, 501)  # any later status is about the server, and says no more than the stream did


async def refusal_of_the_whole(streamed: bytes, post: Post) -> Failure | None:
    """Sends the same request for one token, not streamed, and returns the server's refusal of it, or else None."""
    left_out = ("stream_options", *OUTPUT_LIMITS)
    fields = {key: value for key, value in loads(streamed).items() if key not in left_out}
    with contextlib.suppress(Failure):
        async with await post(dumps(fields | {"stream": False, "max_tokens": 1})) as response:
            if response.status in _ABOUT_THE_REQUEST:
                return await refusal(response)
    return None
