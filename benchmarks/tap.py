"""Stands right in front of llama-server, and counts what each task costs it, whichever proxy is asking.

A request with a seed has one reply. So replies are kept in a folder, and the model does not write one twice. That
saves most of the time for a column that differs from another in one rule, and lets both have the same luck.
"""

import contextlib
import hashlib
import json
import re
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import aiohttp
from aiohttp import web

from proxy.config.schema import Listen
from proxy.server.listening import listening

_TIMINGS = re.compile(rb'"timings": ?(\{[^}]*\})')
_CALL_ID = re.compile(r"call_[0-9a-f]{8,}")  # a proxy makes these up at random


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
    def __init__(self, session: aiohttp.ClientSession, replies: Path) -> None:
        self._session = session
        self._replies = replies
        self.cost = Cost()  # of the task that is running

    async def handle(self, request: web.BaseRequest) -> web.StreamResponse:
        body, reply, cost = await request.content.read(), bytearray(), self.cost
        if not request.path.endswith("/chat/completions"):
            return await self._pass_on(request, body, reply)
        fields = json.loads(body)
        if fields.get("reasoning_format") == "deepseek":  # the server's default
            del fields["reasoning_format"]
        kept = self._replies / hashlib.sha256(_CALL_ID.sub("", json.dumps(fields, sort_keys=True)).encode()).hexdigest()
        try:
            if kept.exists():
                reply += kept.read_bytes()
                kind = "text/event-stream" if fields.get("stream") else "application/json"
                return web.Response(body=reply, content_type=kind, headers={"Server": "llama.cpp"})
            return await self._pass_on(request, body, reply)
        finally:
            cost.add(fields, bytes(reply))
            if "seed" in fields and _TIMINGS.search(reply):  # which come at its end
                kept.write_bytes(reply)

    async def _pass_on(self, request: web.BaseRequest, body: bytes, reply: bytearray) -> web.StreamResponse:
        headers = {"Content-Type": "application/json"}
        async with self._session.request(request.method, request.rel_url, data=body, headers=headers) as answer:
            kept = {name: answer.headers[name] for name in ("Content-Type", "Server") if name in answer.headers}
            response = web.StreamResponse(status=answer.status, headers=kept)
            with contextlib.suppress(ConnectionResetError):
                await response.prepare(request)
                async for data in answer.content.iter_any():
                    reply += data
                    await response.write(data)
            return response


@contextlib.asynccontextmanager
async def tapped(url: str, replies: Path) -> AsyncIterator[tuple[Tap, str]]:
    """Gives the tap, and its address."""
    replies.mkdir(parents=True, exist_ok=True)
    async with one_off_session(url) as session:
        tap = Tap(session, replies)
        async with listening(tap.handle, Listen(port=0)) as (_, port):
            yield tap, f"http://127.0.0.1:{port}"


def one_off_session(url: str) -> aiohttp.ClientSession:
    """llama-server and forge both close a connection that they said they would keep."""
    connector = aiohttp.TCPConnector(force_close=True)
    return aiohttp.ClientSession(url, connector=connector, timeout=aiohttp.ClientTimeout(total=None))
