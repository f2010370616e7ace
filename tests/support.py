"""A scripted upstream, the real command, and reading replies as a client does."""

import asyncio
import io
import json
import os
import secrets
import shutil
import socket
import subprocess
import sys
import time
import tracemalloc
from contextlib import redirect_stderr, redirect_stdout
from itertools import pairwise
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import yaml
from aiohttp import web
from hypothesis import settings

from proxy.cli import main
from proxy.config.load import Source
from proxy.observe.log import log

ROOT = Path(__file__).parent.parent
CHAT = "/v1/chat/completions"
DONE = b"data: [DONE]\n\n"
HI = {"model": "m", "messages": [{"role": "user", "content": "Hi"}]}
STREAM = HI | {"stream": True}
READ_TOOL = {
    "type": "function",
    "function": {"name": "read", "parameters": {"type": "object", "properties": {"path": {"type": "string"}}}},
}


def sizes(name, small, full):
    """Runs a test at two sizes, of which the full one is marked as slow."""
    return pytest.mark.parametrize(name, [small, pytest.param(full, marks=pytest.mark.slow)])


def examples(factor):
    """For a property that needs more or fewer examples than the profile gives."""
    return settings(max_examples=int(settings().max_examples * factor))


def config_of(keys):
    return Source().load(yaml.safe_dump(keys, sort_keys=False).encode())


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def program(name):
    return shutil.which(name) or pytest.skip(f"{name} is not on PATH")


def require_isolation():
    if [name for _, name in socket.if_nameindex() if name != "lo" and not name.endswith(("tunl0", "sit0"))]:
        pytest.skip("needs a network with only loopback: run as root, or under `unshare -rn`")


async def until(condition, seconds=20):
    """The time limit only ends a test that has failed."""
    async with asyncio.timeout(seconds):
        while not (result := condition()):
            await asyncio.sleep(0.02)
    return result


def bytes_allocated(consume, parts, **options):
    """The sum of how far memory rose for each part that `consume` took. It sees copying that takes only one line."""
    total = 0

    def metered():
        nonlocal total
        for part in parts:
            tracemalloc.reset_peak()
            before = tracemalloc.get_traced_memory()[0]
            yield part
            total += tracemalloc.get_traced_memory()[1] - before

    tracemalloc.start()
    try:
        consume(metered(), **options)
    finally:
        tracemalloc.stop()
    return total


def cut_at(whole, places):
    return [whole[start:end] for start, end in pairwise(sorted({0, *places, len(whole)}))]


def event(value):
    return f"data: {json.dumps(value)}\n\n".encode()


def chunk(delta, finish=None, index=0, **top):
    delta = {"content": delta} if isinstance(delta, str) else delta
    choice = {"finish_reason": finish, "index": index, "delta": delta}
    return event({"choices": [choice], "created": 1, "id": "c1", "model": "real", **top})


def stream(*deltas, finish="stop"):
    return [chunk({"role": "assistant", "content": None}), *map(chunk, deltas), chunk({}, finish), DONE]


def call(name="read", arguments='{"path":"a"}', **more):
    return {"tool_calls": [{"index": 0, "id": "c1", "function": {"name": name, "arguments": arguments}, **more}]}


def events_of(data):
    return [json.loads(line[5:]) for line in data.split(b"\n") if line.startswith(b"data: {")]


def read(data):
    """A chat reply, streamed or whole, joined. It checks that a stream is well formed."""
    streamed = not data.startswith(b"{")
    events = events_of(data) if streamed else [json.loads(data)]
    got = SimpleNamespace(reasoning="", content="", calls=[], finish=None, usage=None, error=None, events=events)
    assert not streamed or data.endswith(DONE)
    for position, one in enumerate(events):
        assert got.error is None
        if "error" in one:
            got.error = one["error"]["message"]
            continue
        assert one["id"] == events[0]["id"] and one["object"] and one["created"] and one["model"]
        got.usage = one.get("usage") or got.usage
        for choice in one["choices"]:
            delta = choice["delta" if streamed else "message"]
            parts = [delta.get("reasoning_content"), delta.get("content"), delta.get("tool_calls")]
            assert got.finish is None and choice["index"] == 0 and parts[2] != []
            assert position or delta["role"] == "assistant"
            carried = sum(map(bool, [*parts, choice["finish_reason"]]))
            assert not streamed or carried == 1 or (carried == 0 and delta.get("role"))
            got.reasoning += parts[0] or ""
            got.content += parts[1] or ""
            got.finish = choice["finish_reason"]
            for number, fragment in enumerate(parts[2] or []):
                if (number := fragment.get("index", number)) == len(got.calls):
                    assert fragment["id"] and fragment["type"] == "function"
                    got.calls.append(["", ""])
                got.calls[number][0] += fragment["function"].get("name", "")
                got.calls[number][1] += fragment["function"]["arguments"]
    return got


async def chat(client, body=STREAM, path=CHAT, **options):
    async with client.post(path, json=body, **options) as response:
        got = read(await response.read())
        got.status, got.headers = response.status, response.headers
        return got


async def raw(port, request):
    """The answer to a request that is sent to the letter."""
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    writer.write(request.encode("latin-1"))
    try:
        return await reader.read()
    finally:
        writer.close()


async def metric(client, name):
    lines = (await (await client.get("/_proxy/metrics")).text()).splitlines()
    return next(float(line.split()[-1]) for line in lines if line.startswith(f"think_proxy_{name} "))


class Upstream:
    """Answers a POST with `script`, or with what `script(body)` gives: a response, or a list of steps.

    A step is bytes to write, seconds to sleep, an asyncio.Event to wait for, or "cut". A probe is answered with
    `probe_script` in the same way, and is kept apart from the other requests.
    """

    def __init__(self):
        self.script = stream("Hi")
        self.pages = {"/v1/models": {"data": [{"id": "m"}]}}  # JSON or a handler, by path
        self.probe_script = stream("2")
        self.stream_headers = {"Content-Type": "text/event-stream"}
        self.requests, self.probes = [], []
        self.open = self.most_open = 0

    @property
    def posts(self):
        """Without the GET requests in which the proxy asks about the server."""
        return [request for request in self.requests if request.method == "POST"]

    @property
    def bodies(self):
        return [json.loads(request.body) for request in self.posts]

    async def handle(self, request):
        body = await request.read()
        seen = SimpleNamespace(method=request.method, target=request.raw_path, headers=request.headers, body=body)
        is_probe = "X-Think-Proxy-Probe" in request.headers
        (self.probes if is_probe else self.requests).append(seen)
        if (page := self.pages.get(request.path)) is not None and not is_probe:
            return await page(request) if callable(page) else web.json_response(page)
        if request.method != "POST":
            return web.json_response({"error": {"message": "File Not Found"}}, status=404)
        self.open += 1
        self.most_open = max(self.most_open, self.open)
        try:
            script = self.probe_script if is_probe else self.script
            steps = script(json.loads(body)) if callable(script) else script
            return await self._play(request, steps) if isinstance(steps, list) else steps
        finally:
            self.open -= 1

    async def _play(self, request, steps):
        response = web.StreamResponse(headers=self.stream_headers)
        for step in steps:
            if isinstance(step, bytes):
                await response.prepare(request)
                await response.write(step)
            elif step == "cut":
                request.transport.close()
            else:
                await (step.wait() if isinstance(step, asyncio.Event) else asyncio.sleep(step))
        return response


def environment(**more):
    kept = {name: value for name, value in os.environ.items() if not name.startswith("THINK_PROXY_")}
    return kept | {"PYTHONPATH": str(ROOT), "MSYSTEM": "MINGW64"} | more  # on Windows too, commands are printed for sh


async def run(*arguments, **options):
    options.setdefault("env", environment())
    options = {"capture_output": True, "text": True, "timeout": 120, "stdin": subprocess.DEVNULL} | options
    return await asyncio.to_thread(subprocess.run, list(map(str, arguments)), **options)


async def think_proxy(*arguments, **options):
    """A subcommand. It gets a process only if there are options for one."""
    if options:
        return await run(sys.executable, "-m", "proxy", *arguments, **options)
    with (
        redirect_stdout(io.StringIO()) as stdout,
        redirect_stderr(io.StringIO()) as stderr,
        patch.dict(os.environ, environment(), clear=True),
        patch.object(log, "put"),
    ):
        status = await asyncio.to_thread(main, list(map(str, arguments)))
    return subprocess.CompletedProcess(arguments, status, stdout.getvalue(), stderr.getvalue())


def wait_for_port(port, process):
    deadline = time.monotonic() + 60
    while time.monotonic() < deadline:
        assert process.poll() is None, "it ended before it listened"
        try:
            return socket.create_connection(("127.0.0.1", port)).close()
        except OSError:
            time.sleep(0.03)
    pytest.fail("it never listened")


class Command:
    def __init__(self, folder, *flags, config=None, port=None, env=None):
        name = secrets.token_hex(4)
        self.port = port or free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self.file, self.output = folder / f"{name}.yaml", folder / f"{name}.log"
        if config is not None:
            self.write(config)
            flags = (*flags, "--config", str(self.file))
        with self.output.open("wb") as output:
            arguments = [sys.executable, "-m", "proxy", "--port", str(self.port), *flags]
            self.process = subprocess.Popen(arguments, stdout=output, stderr=output, env=environment(**env or {}))

    def write(self, config):
        self.file.write_text(config if isinstance(config, str) else yaml.safe_dump(config, sort_keys=False))

    def log(self, event=""):
        lines = [json.loads(line) for line in self.output.read_text().split("\n")[:-1] if line.startswith("{")]
        return [line for line in lines if line["event"].startswith(event)]

    async def stop(self):
        """Its log is then complete."""
        self.process.terminate()
        await asyncio.to_thread(self.process.wait, 20)

    def __enter__(self):
        wait_for_port(self.port, self.process)
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
