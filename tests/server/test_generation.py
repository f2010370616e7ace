"""Generations over real sockets: what is sent up, what comes back, and when."""

import asyncio
import gzip
import json
import socket

import pytest
from aiohttp import web

from tests.support import CHAT, DONE, HI, STREAM, chat, chunk, event, free_port, raw, read, stream, until


async def test_text_streams_before_the_reply_ends(serve, upstream):
    rest = asyncio.Event()
    upstream.script = [chunk("<think>a</think>b"), rest, chunk("c", "stop"), DONE]
    response = await (await serve()).post(CHAT, json=STREAM)
    first = await response.content.readuntil(b'"content":"b"')
    rest.set()
    got = read(first + await response.content.read())
    assert (got.reasoning, got.content) == ("a", "bc")
    assert response.headers["X-Accel-Buffering"] == "no"


async def test_an_untouched_request_keeps_its_bytes(serve, upstream):
    body = b'{ "model":"m",  "messages":[], "big":123456789012345678901234567890, "t":1.10 }'
    await (await serve()).post(f"{CHAT}?a=%26", data=body, headers={"X-Conversation-Id": "1", "X-Mine": "2"})
    (sent,) = upstream.posts
    assert (sent.body, sent.target, sent.headers["X-Mine"]) == (body, f"{CHAT}?a=%26", "2")
    assert sent.headers["Accept-Encoding"] == "identity" and "X-Conversation-Id" not in sent.headers


async def test_an_http_1_0_client_gets_no_chunks(serve, upstream):
    upstream.script = [step for data in stream(*"abc") for step in (data, 0.02)]
    answer = await raw((await serve()).port, f'POST {CHAT} HTTP/1.0\r\nContent-Length: 15\r\n\r\n{{"stream":true}}')
    body = answer.partition(b"\r\n\r\n")[2]
    assert read(body).content == "abc" and b"\r" not in body


async def test_large_requests_and_events(serve, upstream):
    text = "x" * 3 * 2**20
    upstream.script = stream(text)
    assert (await chat(await serve(), STREAM | {"padding": text})).content == text
    assert upstream.bodies[0]["padding"] == text


async def test_compression_in_both_directions(serve, upstream):
    reply = gzip.compress(json.dumps({"choices": [{"message": {"content": "<think>a</think>b"}}]}).encode())
    upstream.script = web.Response(body=reply, headers={"Content-Encoding": "gzip"})
    body = gzip.compress(json.dumps(HI).encode())
    response = await (await serve()).post(CHAT, data=body, headers={"Content-Encoding": "gzip"})
    assert read(await response.read()).content == "b" and upstream.bodies == [HI]
    assert "Content-Encoding" not in {*response.headers, *upstream.posts[0].headers}


@pytest.mark.parametrize(
    ("body", "named"),
    [
        pytest.param(b'{"model": ', "not valid JSON", id="cut-off JSON"),
        pytest.param(b"", "not valid JSON", id="an empty body"),
        pytest.param(b'{"a": "\xff"}', "not UTF-8", id="not UTF-8"),
        pytest.param(b"[]", "a JSON object", id="a list"),
        pytest.param(b'{"a":' + b"[" * 100_000 + b"]" * 100_000 + b"}", "nested too deeply", id="nested too deeply"),
        pytest.param(b'{"model": 5}', "`model`", id="a number as the model"),
        pytest.param(b'{"stream": "yes"}', "`stream`", id="a string as stream"),
        pytest.param(b'{"start_strings": [1]}', "`start_strings`", id="a number as a start string"),
        pytest.param(
            json.dumps({"stop": list(map(str, range(129)))}).encode(), "more than 128", id="too many stop strings"
        ),
        pytest.param(json.dumps({"stop": "x" * 1025}).encode(), "more than 1024", id="too long a stop string"),
        pytest.param(b'{"reasoning_format": "x"}', "`reasoning_format`", id="an unknown reasoning format"),
    ],
)
async def test_a_bad_request_names_its_cause(serve, upstream, body, named):
    response = await (await serve()).post(CHAT, data=body)
    assert response.status == 400 and named in (await response.json())["error"]["message"]
    assert not upstream.requests


async def test_an_unreachable_upstream_is_named(serve):
    url = f"http://127.0.0.1:{free_port()}"
    got = await chat(await serve(upstreams={"u": url}))
    assert got.status == 502 and url in got.error


async def test_a_silent_upstream(serve, upstream):
    client = await serve(timeouts={"idle": 0.2})
    upstream.script = [asyncio.Event()]
    assert (await chat(client)).status == 504
    upstream.script = [chunk("a"), asyncio.Event()]
    got = await chat(client)
    assert (got.content, got.finish) == ("a", "error") and "timeouts.idle" in got.error
    await until(lambda: upstream.open == 0)


async def test_silence_after_the_finish_is_no_failure(serve, upstream):
    upstream.script = [chunk("a", "stop"), asyncio.Event()]
    assert (await chat(await serve(timeouts={"idle": 1}))).finish == "stop"


async def test_a_live_stream_outlasts_the_idle_limit(serve, upstream):
    upstream.script = [*[chunk("a"), 0.1] * 15, DONE]
    assert (await chat(await serve(timeouts={"idle": 1}))).content == "a" * 15


async def test_an_error_keeps_its_status_and_headers(serve, upstream):
    upstream.script = web.Response(status=429, text="slow down", headers={"Retry-After": "7"})
    got = await chat(await serve())
    assert (got.status, got.error, got.headers["Retry-After"]) == (429, "slow down", "7")
    upstream.script = web.Response(status=400, body=event({"error": {"message": "too long"}}) + DONE)
    assert (await chat(await serve())).error == "too long"


async def test_a_cut_connection_is_an_error_and_releases_no_held_text(serve, upstream):
    upstream.script = [chunk("secret"), 0.05, "cut"]
    client = await serve()
    got = await chat(client, STREAM | {"start_strings": "GO"})
    assert (got.content, got.finish) == ("", "error")
    assert (await chat(client, HI)).status == 502


async def test_a_stop_string_closes_the_upstream_request(serve, upstream):
    upstream.script = [chunk("<think>END</think>a END b"), asyncio.Event()]
    got = await chat(await serve(defaults={"stop_scope": "answer"}), HI | {"stop": "END"})
    assert (got.reasoning, got.content, got.finish) == ("END", "a ", "stop")
    await until(lambda: upstream.open == 0)


@pytest.mark.parametrize(
    "more",
    [
        pytest.param({"start_strings": "GO"}, id="before a start string"),
        pytest.param({"reasoning_format": "drop"}, id="a dropped thought"),
    ],
)
async def test_pings_while_tokens_come_and_none_is_sent(serve, upstream, more):
    upstream.script = [chunk("<think>"), *[chunk("a"), 0.02] * 1000]
    response = await (await serve(timeouts={"keepalive": 0.2})).post(CHAT, json=STREAM | more)
    role, *pings = [await response.content.readuntil(b"\n\n") for _ in range(3)]
    assert b'"role"' in role and pings == [b": ping\n\n"] * 2


async def test_pings_during_a_long_prompt_and_then_the_real_message(serve, upstream):
    ready = asyncio.Event()
    upstream.script = [ready, event({"error": {"message": "too long", "code": 400}})]
    response = await (await serve(timeouts={"headers": 0.05, "keepalive": 0.05})).post(CHAT, json=STREAM)
    assert [await response.content.readuntil(b"\n\n") for _ in range(2)] == [b": ping\n\n"] * 2
    ready.set()
    got = read(await response.content.read())
    assert (response.status, got.finish, got.error) == (200, "error", "too long")


async def test_a_whole_reply_gets_no_pings(serve, upstream):
    upstream.script = [0.2, *stream("a")]
    response = await (await serve(timeouts={"headers": 0.01, "keepalive": 0.01})).post(CHAT, json=HI)
    assert (await response.read()).startswith(b"{")


@pytest.mark.slow
async def test_a_kept_connection_that_the_upstream_closes_costs_no_request(serve):
    async def once(reader, writer):
        await reader.readuntil(b"]}")
        body = b'{"choices":[{"message":{"content":"a"}}]}'
        writer.write(b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n%b" % (len(body), body))
        await reader.read(1)
        writer.close()

    async with await asyncio.start_server(once, "127.0.0.1", 0) as server:
        client = await serve(
            upstreams={"u": f"127.0.0.1:{server.sockets[0].getsockname()[1]}"}, defaults={"think": False}
        )
        assert [(await chat(client, HI)).content for _ in range(5)] == ["a"] * 5
        await client.close()


async def test_a_client_that_leaves_just_as_the_usage_comes_is_noticed(serve, upstream, capsys):
    finished, connections = asyncio.Event(), []

    async def only_a_thought(request):
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        await response.write(chunk("<think>Hm.</think>", "stop"))
        connections.append(request.transport)
        finished.set()
        await asyncio.sleep(20)

    upstream.pages[CHAT] = only_a_thought
    client, body = await serve(), json.dumps(HI).encode()
    with socket.create_connection(("127.0.0.1", client.port)) as leaving:
        leaving.sendall(b"POST %b HTTP/1.1\r\nHost: localhost\r\n" % CHAT.encode())
        leaving.sendall(b"Content-Length: %d\r\n\r\n%b" % (len(body), body))
        await finished.wait()
        await until(lambda: any(record.first_token for record in client.proxy.open_requests))
        await asyncio.sleep(0.05)
        connections[0].write(b"%x\r\n%b\r\n" % (len(DONE), DONE))  # the proxy sees this and the closing in one turn
    await until(lambda: not client.proxy.open_requests, seconds=2)
    assert "'status': 499" in capsys.readouterr().out
