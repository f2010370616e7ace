"""One client cannot stall the others. Each case has ten times the size that once did, under a cap on memory."""

import asyncio
import base64
import gc
import gzip
import json
import random
import socket
import subprocess
import sys

import aiohttp
import psutil
import pytest

from proxy.server.client_request import ClientRequest
from tests.rewriting import rewrite, translated
from tests.server.test_process import linux, posix
from tests.support import CHAT, HI, STREAM, chat, chunk, environment, free_port, metric, until, wait_for_port
from tests.text.test_properties import steps

pytestmark = pytest.mark.slow  # they send inputs at the limits


def ollama_loop(count):
    calls = [{"function": {"name": f"f{n}"}} for n in range(count)]
    results = [{"role": "tool", "tool_name": f"f{n}"} for n in reversed(range(count))]
    return {"model": "m", "messages": [{"role": "assistant", "tool_calls": calls}, *results]}


@posix
async def test_a_log_that_nobody_reads_drops_and_counts_lines(upstream):
    port = free_port()
    arguments = [sys.executable, "-m", "proxy", "--port", str(port), "--upstream", upstream.url]
    with subprocess.Popen(arguments, stderr=subprocess.PIPE, env=environment()) as process:
        try:
            wait_for_port(port, process)
            async with asyncio.timeout(60), aiohttp.ClientSession(f"http://127.0.0.1:{port}") as client:
                for _ in range(5000):
                    await (await client.get("/api/version")).read()
                assert await metric(client, "dropped_log_lines_total") > 1000
            process.terminate()
            assert await asyncio.to_thread(process.wait, 20) == 0
        finally:
            process.kill()


@linux
async def test_what_is_past_a_limit_is_refused_by_name(command, upstream):
    def with_list(field):
        return json.dumps(HI | {field: "LIST"}).encode().replace(b'"LIST"', b"[" + b"[]," * 20_000_000 + b"0]")

    read_by_rules = ["n", "model", "stream", "chat_template_kwargs", "messages", "tools"]
    cases = [
        *((CHAT, field, lambda field=field: with_list(field)) for field in read_by_rules),
        ("/completion", "prompt", lambda: with_list("prompt")),
        ("/v1/messages", "system", lambda: with_list("system")),
        (CHAT, "choices", lambda: json.dumps(HI | {"n": 30_000})),
        ("/completion", "choices", lambda: json.dumps({"prompt": ["a"] * 30_000})),
        ("/api/chat", "messages", lambda: json.dumps(ollama_loop(100_000))),
        (
            f"/p/copilot{CHAT}",
            "messages",
            lambda: json.dumps({"messages": [{"role": "assistant", "content": "a"}] * 80_000}),
        ),
        (CHAT, "think", lambda: json.dumps(HI | {"think": "x" * 30_000_000})),
        (CHAT, "keys", lambda: "{" + "".join(f'"{n}":0,' for n in range(4_000_000)) + '"a":0}'),
        (CHAT, "values", lambda: with_list("other").replace(b"Hi", b"\\ud83d", 1).replace(b"model", b"\\ud83d", 1)),
    ]
    proxy = command("--upstream", upstream.url)
    process = psutil.Process(proxy.process.pid)
    async with aiohttp.ClientSession(proxy.url) as client:
        await chat(client)
        process.rlimit(psutil.RLIMIT_AS, (process.memory_info().vms + 350 * 2**20,) * 2)
        for path, named, body in cases:
            async with client.post(
                path, data=aiohttp.BytesPayload(data if isinstance(data := body(), bytes) else data.encode())
            ) as response:
                assert response.status == 400 and named in await response.text(), (named, await response.text())
        assert (await chat(client)).content == "Hi"


async def test_punctuation_in_text_does_not_count_against_the_limit(serve):
    text = '{"a": [1, 2]}, \\' * 500_000
    assert (await chat(await serve(), STREAM | {"messages": [{"role": "user", "content": text}]})).status == 200


def test_ollamas_results_and_choices_take_linear_work():
    def choices(count):
        rewrite([chunk("a", "stop", index) for index in range(count)], n=count)

    assert steps(lambda: translated("/api/chat", ollama_loop(5000))) < 12 * steps(
        lambda: translated("/api/chat", ollama_loop(500))
    )
    assert steps(lambda: choices(3000)) < 12 * steps(lambda: choices(300))


async def test_a_large_packed_request(serve, upstream):
    body = HI | {"padding": base64.b64encode(random.Random(0).randbytes(27 * 2**20)).decode()}
    packed, client = gzip.compress(json.dumps(body).encode(), 1), await serve()
    for data, status in ((packed, 200), (packed[:-4], 400)):
        response = await client.post(CHAT, data=aiohttp.BytesPayload(data), headers={"Content-Encoding": "gzip"})
        assert response.status == status
    assert upstream.bodies == [body]


@pytest.mark.parametrize(
    ("path", "waits"),
    [
        pytest.param("/tokenize", False, id="tokenizing does not"),
        pytest.param("/apply-template", False, id="applying the template does not"),
        pytest.param("/slots/0", False, id="managing a slot does not"),
        pytest.param("/v1/embeddings", True, id="embedding does"),
    ],
)
async def test_only_work_that_runs_the_model_takes_a_slot(serve, upstream, path, waits):
    upstream.script, upstream.pages[path] = [chunk("a"), asyncio.Event()], {}
    client = await serve(upstreams={"u": {"url": upstream.url, "max_concurrent": 1, "max_queue": 0}})
    async with client.post(CHAT, json=STREAM):
        assert (await client.post(path, json=HI)).status == (503 if waits else 200)


@pytest.mark.skipif(not socket.has_dualstack_ipv6(), reason="needs IPv6")
async def test_the_unspecified_ipv6_address_takes_ipv4_too(command):
    port = command("--host", "::").port
    for host in ("127.0.0.1", "[::1]"):
        async with aiohttp.request("GET", f"http://{host}:{port}/_proxy/health") as response:
            assert response.status == 200


async def test_a_log_line_is_json_in_any_encoding(command, upstream):
    proxy = command("--upstream", upstream.url, env={"PYTHONIOENCODING": "cp1252"})
    async with aiohttp.ClientSession(proxy.url) as client:
        await chat(client, STREAM | {"model": "é模型🙂"})
    assert (await until(lambda: proxy.log("request")))[0]["model"] == "é模型🙂"


async def test_a_refused_request_is_freed_without_the_garbage_collector(serve):
    def requests_in_memory():
        return sum(type(thing) is ClientRequest for thing in gc.get_objects())

    client = await serve()
    gc.disable()
    try:
        before = requests_in_memory()
        for _ in range(5):
            assert (await chat(client, HI | {"n": 30_000})).status == 400
        assert requests_in_memory() <= before
    finally:
        gc.enable()
