"""Finds out how a model's reasoning arrives, from one short generation."""

import asyncio
import contextlib
from collections.abc import Callable
from typing import Literal

import aiohttp

from proxy.config.schema import DEFAULT_TAGS, Upstream
from proxy.failure import Failure
from proxy.jsonio import dig, loads
from proxy.plan import Planner
from proxy.server.bodies import response_start
from proxy.server.headers import credentials
from proxy.server.transport import Transport, refusal
from proxy.text.pieces import Piece
from proxy.text.think import Labeller, Tags
from proxy.wire.apis import CHAT, CHAT_PATH
from proxy.wire.body import Body
from proxy.wire.sse import Event, EventReader

Finding = Literal["split", "inline", "opened", "none", "unclear"]
MAX_TOKENS = 512


class _Observer:
    def __init__(self, tags: Tags, limit: int) -> None:
        self._labeller = Labeller(tags, limit)
        self.tokens = 0
        self.finding: Finding | None = None

    def see(self, event: Event) -> None:
        if event.kind == "error" or dig(event.value, "error"):
            raise Failure.reported(event.value)
        if event.kind == "done":
            self.finding = self.finding or "none"
        for delta in CHAT.read(event.value, event.kind == "bare") if isinstance(event.value, dict) else []:
            self.tokens += 1
            pieces = self._labeller.feed(Piece("answer", delta.content))
            signs: list[tuple[object, Finding]] = [
                (delta.reasoning, "split"),
                (any(piece.kind != "answer" for piece in pieces), "inline"),
                (self._labeller.unopened_tag, "opened"),
                (delta.finish == "length" or self.tokens > MAX_TOKENS, "unclear"),
                (delta.finish, "none"),
            ]
            self.finding = self.finding or next((finding for sign, finding in signs if sign), None)


async def probe(
    transport: Transport, planner: Planner, upstream: Upstream, model: str, progress: Callable[[int], None]
) -> Finding:
    """The route's request edits apply, since they may switch thinking on or off. It hangs up as soon as it knows."""
    question = [{"role": "user", "content": "What is 2 + 3? Answer briefly."}]
    body = Body({"model": model, "messages": question, "stream": True, "max_tokens": MAX_TOKENS})
    plan = planner.plan(CHAT, body, planner.route(model, CHAT_PATH), None)
    for key in ("reasoning_format", "stop"):
        body.remove(key)
    tags, config = plan.text.tags or DEFAULT_TAGS, planner.config
    headers = credentials(None, upstream) | {"Content-Type": "application/json"}

    async def post(path: str) -> aiohttp.ClientResponse:
        data = plan.body_for(upstream)
        return await transport.send(upstream, "POST", path, headers, data, connect=config.timeouts.connect)

    limit = config.limits.reply_bytes
    reader, observer = EventReader(limit), _Observer(tags, limit)
    try:
        async with asyncio.timeout(config.timeouts.idle), await post(CHAT_PATH) as response:
            if response.status != 200:
                raise await refusal(response)
            while not observer.finding:
                data = await response.content.readany()
                for event in reader.feed(data) if data else [*reader.end(proper=True), Event("done")]:
                    observer.see(event)
                progress(observer.tokens)
    except (TimeoutError, aiohttp.ClientError):
        raise Failure(502, "The reply broke off, or took longer than timeouts.idle") from None
    if observer.finding == "unclear":  # still thinking, perhaps; llama-server can show the prompt
        with contextlib.suppress(Failure, ValueError, TimeoutError):
            async with asyncio.timeout(config.timeouts.connect), await post("/apply-template") as response:
                prompt = str(dig(loads(await response_start(response)), "prompt"))
                if prompt.rstrip().endswith(tuple(opener for opener, _ in tags)):
                    return "opened"
    return observer.finding
