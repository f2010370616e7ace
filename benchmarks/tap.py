"""Stands right in front of llama-server, and counts what each task costs it, whichever proxy is asking."""

import contextlib
import json
import re
from collections import defaultdict
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from typing import Any

import aiohttp
from aiohttp import web

from proxy.commands.agent.tasks import TASKS
from proxy.config.schema import Listen
from proxy.server.run import listening

_TIMINGS = re.compile(rb'"timings": ?(\{[^}]*\})')


@dataclass
class Cost:
    upstream_requests: int = 0
    prompt_tokens: int = 0  # cached ones too
    output_tokens: int = 0
    exchanges: list[dict[str, Any]] = field(default_factory=list)  # each request's messages, and what the model wrote

    def add(self, request: dict[str, Any], reply: bytes) -> None:
        """A stream that was hung up on has no counts. Then each event is a token, and its prompt is left out."""
        events = [json.loads(line[5:]) for line in reply.split(b"\n")[:-1] if line.startswith(b"data: {")]
        timings = json.loads(found[-1]) if (found := _TIMINGS.findall(reply)) else {"predicted_n": len(events)}
        self.upstream_requests += 1
        self.prompt_tokens += timings.get("prompt_n", 0) + timings.get("cache_n", 0)
        self.output_tokens += timings["predicted_n"]
        deltas = [choice["delta"] for event in events for choice in event.get("choices", ())]
        text = "".join(delta.get("reasoning_content") or delta.get("content") or "" for delta in deltas)
        self.exchanges.append({"messages": request["messages"], "reply": text or reply.decode(errors="replace")})


class Tap:
    def __init__(self, session: aiohttp.ClientSession) -> None:
        self._session = session
        self.costs: defaultdict[str, Cost] = defaultdict(Cost)  # by the task's name

    async def handle(self, request: web.BaseRequest) -> web.StreamResponse:
        body, reply = await request.content.read(), bytearray()
        headers = {"Content-Type": "application/json"}
        try:
            async with self._session.request(request.method, request.rel_url, data=body, headers=headers) as answer:
                kept = {name: answer.headers[name] for name in ("Content-Type", "Server") if name in answer.headers}
                response = web.StreamResponse(status=answer.status, headers=kept)
                with contextlib.suppress(ConnectionResetError):
                    await response.prepare(request)
                    async for data in answer.content.iter_any():
                        reply += data
                        await response.write(data)
                return response
        finally:
            if request.path.endswith("/chat/completions"):
                self._charge(json.loads(body), bytes(reply))

    def _charge(self, request: dict[str, Any], reply: bytes) -> None:
        text = json.dumps(request["messages"])
        task = next(task for task in TASKS if json.dumps(task.prompt)[1:-1] in text)
        self.costs[task.name].add(request, reply)


@contextlib.asynccontextmanager
async def tapped(url: str) -> AsyncIterator[tuple[Tap, str]]:
    """Gives the tap, and its address."""
    connector = aiohttp.TCPConnector(force_close=True)  # llama-server closes idle connections without notice
    async with aiohttp.ClientSession(url, connector=connector, timeout=aiohttp.ClientTimeout(total=None)) as session:
        tap = Tap(session)
        async with listening(tap.handle, Listen(port=0)) as (_, port):
            yield tap, f"http://127.0.0.1:{port}"
