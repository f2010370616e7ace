"""Sends a probe, or asks what prompt a chat becomes, and reads the answer. `probing.py` says when."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

from aiohttp import ClientResponse

from proxy.failure import Failure
from proxy.jsonio import dig
from proxy.reply.probe_reader import ProbeReader
from proxy.request.build import UpstreamRequest
from proxy.request.plan import Plan
from proxy.request.refusals import Mender
from proxy.upstream.masking import mask_of_request
from proxy.upstream.transport import refusal
from proxy.upstream.upstream_stream import UpstreamStream
from proxy.wire.body import Body
from proxy.wire.models import Capabilities, Finding

T = TypeVar("T")
WAIT_FOR_USAGE_SECONDS = 3  # after the last finish


async def _send_with_mends(
    plan: Plan, capabilities: Capabilities, send: Callable[[UpstreamRequest], Awaitable[T]]
) -> T:
    """Sends the plan's request, and after each refusal a mended one. Raises Failure once no mend is left."""
    mender = Mender(plan, capabilities)
    request = mender.build()
    while True:
        try:
            return await send(request)
        except Failure as failure:
            request = mender.mend(request, failure)


async def rendered_prompt(plan: Plan, capabilities: Capabilities, post: Callable[[str, Body], Awaitable[Any]]) -> str:
    """Returns the prompt that a request becomes, from llama-server's `/apply-template`. Raises Failure."""
    answer = await _send_with_mends(plan, capabilities, lambda request: post("/apply-template", Body(request.body)))
    if not isinstance(prompt := dig(answer, "prompt"), str):
        raise Failure.unreadable("it has no prompt")
    return prompt


async def run_probe(
    plan: Plan,
    capabilities: Capabilities,
    post: Callable[[UpstreamRequest], Awaitable[ClientResponse]],
    patience: float,
) -> Finding:
    """Sends a probe and returns its finding. It hangs up once it knows.

    It waits `patience` seconds for each token, and raises Failure if none comes or the upstream fails.
    """

    async def send(request: UpstreamRequest) -> Finding:
        async with asyncio.timeout(patience) as limit, await post(request) as response:
            if response.status != 200:
                raise await refusal(response)
            body = UpstreamStream(response)
            try:
                return await _read(body, ProbeReader(plan, request), limit, patience)
            except Failure as failure:
                raise mask_of_request(response).in_failure(failure) from None
            finally:
                if not limit.expired():
                    limit.reschedule(None)  # the outcome is settled, and a timeout must not replace it
                await body.discard_for(capabilities.server.hang_up_delay)

    try:
        return await _send_with_mends(plan, capabilities, send)
    except TimeoutError:
        raise Failure(504, f"The probe got no token for {patience:g} s") from None


async def _read(body: UpstreamStream, reader: ProbeReader, limit: asyncio.Timeout, patience: float) -> Finding:
    """Reads a probe's reply until it shows a finding or ends. Each token moves the deadline `limit` on.

    After the finish it waits a little for the usage, which may show that the reply was cut at its token limit.
    """

    def take(data: bytes) -> bool:
        tokens_before = reader.tokens
        reader.feed(data)
        if reader.tokens > tokens_before and not limit.expired():  # a keep-alive does not count
            limit.reschedule(asyncio.get_running_loop().time() + patience)
        return not (reader.finding or reader.finish)

    has_more = await body.deliver(take)
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(min(WAIT_FOR_USAGE_SECONDS, patience / 2)):
            while has_more and not reader.finding:
                has_more = await body.deliver(take)
    if body.broke_off and not (reader.finding or reader.finish):
        raise Failure.broken_off()
    return reader.finding or reader.end()
