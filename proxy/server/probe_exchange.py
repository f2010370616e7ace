"""Sends a probe, or asks what prompt a chat becomes, and reads the answer."""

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
    mender = Mender(plan, capabilities)
    request = mender.build()
    while True:
        try:
            return await send(request)
        except Failure as failure:
            request = mender.mend(request, failure)


async def rendered_prompt(plan: Plan, capabilities: Capabilities, post: Callable[[str, Body], Awaitable[Any]]) -> str:
    """llama-server shows the prompt that a request becomes. Raises Failure."""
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
    """Sends a probe, and hangs up as soon as it knows. It waits `patience` seconds for each token. Raises Failure."""

    async def send(request: UpstreamRequest) -> Finding:
        async with asyncio.timeout(patience) as limit, await post(request) as response:
            if response.status != 200:
                raise await refusal(response)
            try:
                return await _read(UpstreamStream(response), ProbeReader(plan, request), limit, patience)
            except Failure as failure:
                raise mask_of_request(response).in_failure(failure) from None

    try:
        return await _send_with_mends(plan, capabilities, send)
    except TimeoutError:
        raise Failure(504, f"The probe got no token for {patience:g} s") from None


async def _read(body: UpstreamStream, reader: ProbeReader, limit: asyncio.Timeout, patience: float) -> Finding:
    def take(data: bytes) -> bool:
        tokens = reader.tokens
        reader.feed(data)
        if reader.tokens > tokens and not limit.expired():  # a keep-alive does not count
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
