"""A fast scripted upstream with Ollama's own API. The model's name says what to send, as in `upstream.py`."""

import asyncio
import json
import sys
import time
from datetime import UTC, datetime

import uvloop

from benchmarks.upstream import NOT_FOUND, SCRIPT, framed, serve, words
from proxy.jsonio import Json

_LINE = '{"model":"bench","created_at":"%s","message":{"role":"assistant",%s},"done":%s}\n'
_END = 'true,"done_reason":"stop","prompt_eval_count":9,"eval_count":%d'
_STREAM_HEADERS = b"HTTP/1.1 200 OK\r\nContent-Type: application/x-ndjson\r\nTransfer-Encoding: chunked\r\n\r\n"
_PAGES: dict[bytes, Json] = {
    b"/v1/models": {"data": [{"id": "bench", "owned_by": "library"}]},
    b"/api/ps": {"models": []},
    b"/api/show": {"capabilities": ["completion", "tools", "thinking"]},
}


def _line(message: str, done: str = "false") -> bytes:
    return framed(_LINE % (datetime.now(UTC).isoformat(), message, done))


async def _stream(writer: asyncio.StreamWriter, count: int, rate: int, burst: int) -> None:
    thought = [f'"content":"","thinking":"{word}"' for word in words(0, count // 2)]
    answer = [f'"content":"{word}"' for word in words(count // 2, count)]
    messages, due = thought + answer, time.monotonic()
    writer.write(_STREAM_HEADERS)
    for start in range(0, count, burst):
        writer.write(b"".join(map(_line, messages[start : start + burst])))
        await writer.drain()
        if rate:
            due += burst / rate
            await asyncio.sleep(max(0, due - time.monotonic()))
    writer.write(_line('"content":""', _END % count) + b"0\r\n\r\n")


async def _answer(writer: asyncio.StreamWriter, path: bytes, body: bytes) -> None:
    if path == b"/api/chat" and (script := SCRIPT.search(body)):
        await _stream(writer, *map(int, script.groups()[1:]))
    elif path in _PAGES:
        page = json.dumps(_PAGES[path])
        writer.write(f"HTTP/1.1 200 OK\r\nContent-Length: {len(page)}\r\n\r\n{page}".encode())
    else:
        writer.write(NOT_FOUND)


if __name__ == "__main__":
    uvloop.run(serve(int(sys.argv[1]), _answer))
