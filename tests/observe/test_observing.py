"""The log, the metrics and the inspector's data."""

import asyncio
import os
import sys

import aiohttp
import pytest
from aiohttp import web

from tests.support import CHAT, READ_TOOL, STREAM, chat, chunk, environment, metric, raw, stream, until

DATA = "/_proxy/inspect/requests"


async def test_one_line_for_each_request_and_no_secret(command, upstream):
    config = {"upstreams": {"u": upstream.url}, "routes": [{"start_strings": "GO"}], "auth": {"api_keys": "SECRET"}}
    proxy = command(config=config)
    body = STREAM | {"messages": [{"role": "user", "content": "SECRET"}]}
    async with aiohttp.ClientSession(proxy.url, headers={"X-Api-Key": "SECRET", "X-Initiator": "user"}) as client:
        upstream.script = stream("SECRET GO SECRET")
        got = await chat(client, body, f"{CHAT}?key=SECRET")
        upstream.script = web.Response(status=400, text="cannot parse SECRET")
        await chat(client, body)
        await client.post(CHAT, data='{"SECRET": SECRET}')
        await raw(proxy.port, "GET / HTTP/1.1\r\nAuthorization: SECRET\0\r\n\r\n")
    await until(lambda: len(proxy.log("request")) == 3)
    line = proxy.log("request")[0]
    expected = {"profile": "copilot", "route": 0, "upstream": "u", "status": 200, "start_matched": True}
    assert line.items() >= (expected | {"id": got.headers["X-Request-Id"]}).items()
    assert 0 < line["ttft_ms"] <= line["duration_ms"]
    assert "SECRET" not in proxy.output.read_text() and proxy.log("listening")[0]["url"] == f"{proxy.url}/v1"


@pytest.mark.skipif(sys.platform == "win32", reason="needs a pseudo-terminal")
async def test_a_terminal_gets_readable_lines_that_a_client_cannot_steer(upstream):
    ours, theirs = os.openpty()
    flags = ["--port", "0", "--upstream", upstream.url]
    process = await asyncio.create_subprocess_exec(
        sys.executable, "-m", "proxy", *flags, stderr=theirs, env=environment()
    )
    try:
        with open(ours, encoding="utf-8") as terminal:
            first = await asyncio.to_thread(terminal.readline)
            async with aiohttp.ClientSession("http://" + first.split("http://")[1].split("/")[0]) as client:
                await chat(client, STREAM | {"model": "\x1b[2J\nfake"})
            assert r"\x1b[2J\nfake" in await asyncio.to_thread(terminal.readline) and not first.startswith("{")
    finally:
        process.kill()
        await process.wait()
        os.close(theirs)


async def test_metrics(serve, upstream):
    client = await serve()
    upstream.script = stream("<think>abc</think>GOde")
    await chat(client, STREAM | {"start_strings": "GO"})
    await chat(client, STREAM | {"start_strings": "never"})
    upstream.script = stream('<tool_call>{"name":"read"}</tool_call>')
    await chat(client, STREAM | {"tools": [READ_TOOL]})
    upstream.script = [chunk({}), asyncio.Event()]
    async with client.post(CHAT, json=STREAM):
        expected = {
            'requests_total{api="chat",profile="",status="200",upstream="main"}': 3,
            'characters_total{kind="reasoning"}': 3,
            'characters_total{kind="answer"}': 6,
            'characters_total{kind="discarded"}': 20,
            'time_to_first_token_seconds_count{upstream="main"}': 3,
            'time_to_first_answer_seconds_count{upstream="main"}': 3,
            "start_string_misses_total": 1,
            "recovered_calls_total": 1,
            "open_streams": 1,
        }
        assert {name: await metric(client, name) for name in expected} == expected


async def test_no_label_comes_from_a_request(serve):
    client = await serve()
    await chat(client, STREAM | {"model": "MINE"})
    await client.get("/MINE")
    await client.get("/p/MINE/v1/models")
    assert "MINE" not in await (await client.get("/_proxy/metrics")).text()


async def test_the_inspector_is_off_by_default(serve):
    client = await serve()
    assert [(await client.get(path)).status for path in ("/_proxy/inspect", DATA)] == [404, 404]


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        pytest.param({"X-Api-Key": "MAIN"}, 200, id="the owner's key"),
        pytest.param({}, 401, id="no key"),
        pytest.param({"X-Api-Key": "OWN"}, 403, id="a profile's key"),
        pytest.param({"X-Api-Key": "MAIN", "Origin": "http://localhost:1"}, 403, id="another origin"),
        pytest.param({"X-Api-Key": "MAIN", "Sec-Fetch-Site": "cross-site"}, 403, id="a cross-site fetch"),
        pytest.param({"X-Api-Key": "MAIN", "Host": "rebound.example"}, 403, id="a rebound host"),
    ],
)
async def test_who_may_inspect(serve, headers, status):
    client = await serve(inspector=True, auth={"api_keys": "MAIN"}, profiles={"p": {"api_keys": "OWN"}})
    assert [(await client.get(path, headers=headers)).status for path in ("/_proxy/inspect", DATA)] == [status] * 2


async def test_the_inspector_is_bounded(serve, upstream):
    client = await serve(inspector=True)
    upstream.script = stream("begin", *["é" * 1000] * 200, "end")
    for _ in range(55):
        await chat(client)
    data = await (await client.get(DATA)).json()
    assert len(data["requests"]) == 50 and data["chosen"]["shortened"]
    assert data["chosen"]["client"] == [
        ["answer", "begin".ljust(2**15, "é")],
        ["gap", f"{200_008 - 2**16:,} characters left out"],
        ["answer", "end".rjust(2**15, "é")],
    ]
