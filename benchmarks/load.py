"""The load client. It checks every reply, after the measuring, against what the upstream was told to send."""

import asyncio
import json
import re
import statistics
import time
from dataclasses import dataclass, field

import aiohttp

from benchmarks.history import history
from benchmarks.servers import KEY, Server
from benchmarks.upstream import words
from proxy.jsonio import Json, loads

PATH, MESSAGES, RESPONSES = "/v1/chat/completions", "/v1/messages", "/v1/responses"
OLLAMA = "/api/chat"


class WrongReply(Exception):
    """A server's reply is not what the upstream sent."""


@dataclass(frozen=True)
class Load:
    tokens: int
    clients: int = 1
    requests: int = 1  # for each client, one after another
    rate: int = 0
    burst: int = 1
    kind: str = "m"
    stream: bool = True
    path: str = PATH
    has_history: bool = False  # an agent's long one, in place of a greeting
    fields: Json = field(default_factory=dict)
    headers: dict[str, str] = field(default_factory=dict)

    @property
    def units(self) -> int:
        """Events if it streams, else requests."""
        return self.clients * self.requests * (self.tokens if self.stream else 1)

    def body(self) -> bytes:
        model = f"{self.kind}-{self.tokens}-{self.rate}-{self.burst}"
        question = [{"role": "user", "content": "Hello"}]
        request = {"model": model, "stream": self.stream, "messages": question} | self.fields
        request = _in_api(request, self.path)
        if self.has_history:
            request |= history(self.path)
        return json.dumps(request, ensure_ascii=False).encode()


def _in_api(chat: Json, path: str) -> Json:
    """The same request, as a client of that API sends it."""
    functions = [tool["function"] for tool in chat.get("tools", ())]
    if path == MESSAGES:
        declared = [
            {"name": f["name"], "description": f["description"], "input_schema": f["parameters"]} for f in functions
        ]
        return chat | {"tools": declared, "max_tokens": 4096, "thinking": {"type": "adaptive"}}
    if path == RESPONSES:
        declared = [{"type": "function"} | function for function in functions]
        return {
            "model": chat["model"],
            "stream": chat["stream"],
            "input": chat["messages"],
            "tools": declared,
            "store": False,
        }
    return chat


def tools(count: int) -> list[Json]:
    properties = {name: {"type": "string", "description": f"The {name}. " * 10} for name in ("path", "query", "mode")}
    schema = {"type": "object", "properties": properties, "required": ["path"]}
    described = {"description": "Does one thing to a file in the workspace. " * 8, "parameters": schema}
    return [{"type": "function", "function": {"name": f"tool_{n}", **described}} for n in range(count)]


def agent_request(kilobytes: int) -> Json:
    """60 tools, and turns of source code up to the size."""
    code = 'def handle(request):\n    return {"status": request.items[0], "text": "ok"}\n' * 50
    turns = (kilobytes * 1000 - len(json.dumps(tools(60)))) // (len(json.dumps(code)) + 35)
    return {
        "tools": tools(60),
        "messages": [{"role": ("assistant", "user")[n % 2], "content": code} for n in range(turns | 1)][1:],
    }


def _session(server: Server, load: Load) -> aiohttp.ClientSession:
    headers = {"Content-Type": "application/json", "Authorization": f"Bearer {KEY}"} | load.headers
    return aiohttp.ClientSession(server.url, connector=aiohttp.TCPConnector(limit=0), headers=headers)


async def cpu(server: Server, load: Load) -> float:
    """Microseconds of the server's CPU time for each event or request."""
    body = load.body()
    replies: list[bytes] = []

    async def client(number: int) -> None:
        await asyncio.sleep(number / load.clients / load.rate * load.burst if load.rate else 0)  # not in step
        for _ in range(load.requests):
            async with session.post(load.path, data=body, raise_for_status=True) as response:
                replies.append(await response.read())

    async with _session(server, load) as session:
        before = server.cpu()
        await asyncio.gather(*map(client, range(load.clients)))
        spent = server.cpu() - before
    for reply in set(replies):
        _verify(server, load, reply)
    return spent / load.units * 1e6


def _verify(server: Server, load: Load, reply: bytes) -> None:
    is_translated = load.path != PATH and b'"choices"' not in reply
    if is_translated:  # the tests check these APIs' shapes; here, that no token is lost
        if not set(re.findall(r"w\d+ ", reply.decode())) >= set(words(0, load.tokens)):
            raise WrongReply(f"{server.name} gave a wrong reply: {reply[:300]!r}")
        return
    if load.stream:
        events = [loads(line[5:]) for line in reply.splitlines() if line.startswith(b"data: {")]
        parts = [choice["delta"] for event in events for choice in event["choices"]]
    else:
        parts = [loads(reply)["choices"][0]["message"]]
    reasoning, content = ("".join(part.get(key) or "" for part in parts) for key in ("reasoning_content", "content"))
    thought, answer = "".join(words(0, load.tokens // 2)), "".join(words(load.tokens // 2, load.tokens))
    if arguments := "".join(call["function"]["arguments"] for part in parts for call in part.get("tool_calls") or ()):
        content += loads(arguments)["path"]
    right = [("", thought + answer) if load.kind == "arguments" else (thought, answer)]
    if start := load.fields.get("start_strings"):
        right = [("", answer.partition(start)[2])]
    if server.name not in ("think-proxy", "baseline"):
        right.append(("", f"<think>{thought}</think>{answer}"))
    if (reasoning, content) not in right:
        raise WrongReply(f"{server.name} gave a wrong reply: {reasoning[:80]!r}, {content[:80]!r}")


async def latency(server: Server, load: Load) -> float:
    """The median microseconds from the upstream's writing a token to the client's reading it."""
    delays: list[float] = []

    async def client(number: int) -> None:
        await asyncio.sleep(number / load.clients / load.rate)
        async with session.post(PATH, data=load.body(), raise_for_status=True) as response:
            async for line in response.content:
                now = time.monotonic_ns()
                if line.startswith(b"data: {"):
                    text = loads(line[5:])["choices"][0]["delta"].get("content") or ""
                    delays.extend((now - int(word)) / 1000 for word in text.split() if word.isdecimal())

    async with _session(server, load) as session:
        await asyncio.gather(*map(client, range(load.clients)))
    if len(delays) != load.units // 2:
        raise SystemExit(f"{server.name} lost tokens")
    return float(statistics.median(delays))


async def memory(server: Server, streams: int) -> tuple[float, float]:
    """MiB when idle after a few requests, and KiB for each open stream."""
    await cpu(server, Load(tokens=20, requests=5))
    idle, slow = server.memory(), Load(tokens=600, rate=2)
    async with _session(server, slow) as session:
        responses = await asyncio.gather(*(session.post(PATH, data=slow.body()) for _ in range(streams)))
        await asyncio.sleep(3)
        busy = server.memory()
        for response in responses:
            response.raise_for_status()
            response.close()
    return idle / 2**20, (busy - idle) / streams / 1024
