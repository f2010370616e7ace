"""Finds out how a model's reasoning arrives, from one short generation."""

import asyncio
import contextlib
from collections.abc import Callable
from typing import Literal

import aiohttp

from proxy.config.schema import DEFAULT_TAGS, Timeouts, Upstream
from proxy.failure import Failure
from proxy.jsonio import dig, dumps, loads
from proxy.request.flow import Refused, flow
from proxy.request.plan import Plan, ends_in_opening_tag
from proxy.text.tags import Tags
from proxy.text.think import Labeller
from proxy.upstream.headers import OWN_CREDENTIALS
from proxy.upstream.masking import key_mask
from proxy.upstream.transport import Transport, read_up_to, refusal
from proxy.wire.body import Body
from proxy.wire.delta import Delta, Token
from proxy.wire.dialects import CHAT_PATH
from proxy.wire.models import Traits

Finding = Literal["split", "inline", "opened", "none", "unclear"]
MAX_TOKENS = 512
QUESTION = {
    "messages": [{"role": "user", "content": "What is 2 + 3? Answer briefly."}],
    "stream": True,
    "max_tokens": MAX_TOKENS,
}


class _Observer:
    def __init__(self, tags: Tags, limit: int) -> None:
        self._labeller = Labeller(tags, limit)
        self.tokens = 0
        self.finding: Finding | None = None

    def see(self, delta: Token | Delta) -> None:
        self.tokens += 1
        if isinstance(delta, Token):
            delta = Delta(delta.choice, [delta.piece], delta.extras)
        labels = {out.kind for piece in delta.pieces for out in self._labeller.feed(piece)}
        signs: list[tuple[object, Finding]] = [
            (self._labeller.saw_split_reasoning, "split"),
            (labels - {"answer", "call"}, "inline"),
            (self._labeller.watch.evidence, "opened"),
            (delta.finish == "length" or self.tokens > MAX_TOKENS, "unclear"),
            (delta.finish, "none"),
        ]
        self.finding = self.finding or next((finding for sign, finding in signs if sign), None)


async def probe(
    transport: Transport, plan: Plan, upstream: Upstream, timeouts: Timeouts, progress: Callable[[int], None]
) -> Finding:
    """It hangs up as soon as it knows."""
    asks = flow(plan, Traits(upstream.name_for(plan.model)))
    tags, sent = plan.text.tags or DEFAULT_TAGS, Body(next(asks).take_body())
    headers = {**OWN_CREDENTIALS.headers_for(upstream), "Content-Type": "application/json"}

    async def post(path: str) -> aiohttp.ClientResponse:
        body = dumps(sent.without("reasoning_format", "stop"))
        return await transport.send(upstream, "POST", path, headers, body, connect=timeouts.connect)

    reader, observer = plan.new_reader(), _Observer(tags, plan.limits.reply_bytes)
    try:
        async with asyncio.timeout(timeouts.idle):
            while (response := await post(CHAT_PATH)).status != 200:
                async with response:
                    sent = Body(asks.send(Refused(await refusal(response))).take_body())
            async with response:
                while not observer.finding:
                    data = await response.content.readany()
                    for delta in reader.feed(data) if data else reader.end(body_complete=True):
                        observer.see(delta)
                    if reader.done or not data:
                        observer.finding = observer.finding or "none"
                    progress(observer.tokens)
    except Failure as failure:
        raise key_mask(upstream.api_key or "").in_failure(failure) from None
    except (TimeoutError, aiohttp.ClientError):
        raise Failure(502, "The reply broke off, or took longer than timeouts.idle") from None
    if observer.finding == "unclear":  # still thinking, perhaps; llama-server can show the prompt
        with contextlib.suppress(Failure, ValueError, TimeoutError):
            async with asyncio.timeout(timeouts.connect), await post("/apply-template") as response:
                if isinstance(prompt := dig(loads(await read_up_to(response)), "prompt"), str):
                    return "opened" if ends_in_opening_tag(prompt, tags) else "none"
    return observer.finding
