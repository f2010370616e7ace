"""A fast scripted upstream with llama-server's chunk shape. The model's name says what to send.

`m-TOKENS-RATE-BURST`: that many tokens, half of them in a think block; RATE a second (0: as fast as
they are taken), BURST in each write. `clock-...` sends the time of sending as each token.
`call-...` puts the second half in a tool call left as text. `arguments-...` sends all tokens as the arguments of a
structured call. A request with `timings_per_token` gets llama-server's timings on every event, and one with
`include_usage` gets a last event with the usage.
"""

import asyncio
import itertools
import re
import sys
import time
from collections.abc import Awaitable, Callable, Iterator

import uvloop

SCRIPT = re.compile(rb'"model": ?"(\w+)-(\d+)-(\d+)-(\d+)"')  # the kind, the tokens, the rate and the burst
NOT_FOUND = b"HTTP/1.1 404 Not Found\r\nContent-Length: 0\r\n\r\n"
_CHUNK = (
    'data: {"choices":[{"finish_reason":%s,"index":0,"delta":%s}],"created":%d,"id":"chatcmpl-%032d",'
    '"model":"bench.gguf","system_fingerprint":"b9222-3c585b3","object":"chat.completion.chunk"%s}\n\n'
)
_USAGE_CHUNK = (
    'data: {"choices":[],"created":%d,"id":"chatcmpl-%032d","model":"bench.gguf",'
    '"system_fingerprint":"b9222-3c585b3","object":"chat.completion.chunk","usage":%s}\n\n'
)
_TIMINGS = (
    ',"timings":{"cache_n":0,"prompt_n":9,"prompt_ms":31.25,"prompt_per_token_ms":3.4722222222222223,'
    '"prompt_per_second":288.0,"predicted_n":%d,"predicted_ms":%f,"predicted_per_token_ms":20.018867924528301,'
    '"predicted_per_second":49.952874646559849}'
)
_STREAM_HEADERS = (
    b"HTTP/1.1 200 OK\r\nServer: llama.cpp\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n"
)
_CALL_START = r"<tool_call>{\"name\":\"tool_0\",\"arguments\":{\"path\":\""
_CALL_END = r"\"}}</tool_call>"


def words(start: int, end: int) -> Iterator[str]:
    """Numbered, so that a lost or misplaced token shows."""
    return (f"w{number} " for number in range(start, end))


def _tokens(kind: str, count: int) -> Iterator[str]:
    half = count // 2
    yield "<think>"
    yield from words(0, half)
    yield "</think>"
    if kind == "clock":
        yield from (f"{time.monotonic_ns()} " for _ in range(half, count))
    elif kind == "call":
        yield from (_CALL_START, *words(half, count), _CALL_END)
    else:
        yield from words(half, count)


def _deltas(kind: str, count: int) -> Iterator[str]:
    if kind != "arguments":
        yield from (f'{{"content":"{token}"}}' for token in _tokens(kind, count))
        return
    yield r'{"tool_calls":[{"index":0,"id":"c1","type":"function","function":{"name":"tool_0","arguments":"{"}}]}'
    for token in (r"\"path\":\"", *words(0, count), r"\"}"):
        yield f'{{"tool_calls":[{{"index":0,"function":{{"arguments":"{token}"}}}}]}}'


def framed(event: str) -> bytes:
    """Each event is an HTTP chunk of its own, as llama-server sends it."""
    return f"{len(event):x}\r\n{event}\r\n".encode()


async def _stream(writer: asyncio.StreamWriter, kind: str, count: int, rate: int, burst: int, request: bytes) -> None:
    timings = b"timings_per_token" in request
    number, sent = time.monotonic_ns(), itertools.count()

    def event(delta: str, finish: str = "null") -> str:
        more = _TIMINGS % (next(sent), time.monotonic()) if timings else ""
        return _CHUNK % (finish, delta, time.time(), number, more)

    writer.write(_STREAM_HEADERS)
    waiting = [event('{"role":"assistant","content":null}')]
    due = time.monotonic()
    for delta in _deltas(kind, count):
        waiting.append(event(delta))
        if len(waiting) >= burst:
            writer.write(b"".join(map(framed, waiting)))
            waiting = []
            await writer.drain()
            if rate:
                due += burst / rate
                await asyncio.sleep(max(0, due - time.monotonic()))
    waiting.append(event("{}", '"stop"'))
    if b"include_usage" in request:
        waiting.append(_USAGE_CHUNK % (time.time(), number, _usage(count, request)))
    writer.write(b"".join(map(framed, [*waiting, "data: [DONE]\n\n"])) + b"0\r\n\r\n")


def _usage(count: int, request: bytes) -> str:
    """With cached tokens, as llama-server reports them, so that the proxy compares the request with earlier ones."""
    prompt_tokens = len(request) // 4
    return (
        f'{{"completion_tokens":{count},"prompt_tokens":{prompt_tokens},"total_tokens":{count + prompt_tokens},'
        f'"prompt_tokens_details":{{"cached_tokens":{prompt_tokens - 1}}}}}'
    )


def _whole(count: int, request: bytes) -> bytes:
    message = f'{{"role":"assistant","content":"{"".join(_tokens("m", count))}"}}'
    body = (
        f'{{"choices":[{{"finish_reason":"stop","index":0,"message":{message}}}],"created":1,"id":"chatcmpl-1",'
        f'"model":"bench.gguf","object":"chat.completion","usage":{_usage(count, request)}}}'
    )
    headers = f"Server: llama.cpp\r\nContent-Type: application/json\r\nContent-Length: {len(body)}"
    return f"HTTP/1.1 200 OK\r\n{headers}\r\n\r\n{body}".encode()


async def _answer(writer: asyncio.StreamWriter, path: bytes, body: bytes) -> None:
    script = SCRIPT.search(body)
    if not script:
        writer.write(NOT_FOUND)
    elif b'"stream":true' in body or b'"stream": true' in body:
        count, rate, burst = map(int, script.groups()[1:])
        await _stream(writer, script[1].decode(), count, rate, burst, body)
    else:
        writer.write(_whole(int(script[2]), body))


async def serve(port: int, answer: Callable[[asyncio.StreamWriter, bytes, bytes], Awaitable[None]]) -> None:
    """Calls `answer` with each request's path and body, for ever."""

    async def serve_connection(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        try:
            while True:
                head = await reader.readuntil(b"\r\n\r\n")
                length = re.search(rb"(?i)content-length: (\d+)", head)
                await answer(writer, head.split()[1], await reader.readexactly(int(length[1]) if length else 0))
        except (asyncio.IncompleteReadError, ConnectionError):
            writer.close()

    server = await asyncio.start_server(serve_connection, "127.0.0.1", port, backlog=2048, limit=2**20)
    await server.serve_forever()


if __name__ == "__main__":
    uvloop.run(serve(int(sys.argv[1]), _answer))
