"""Reading a client's body within its limit, and answering with JSON."""

import asyncio
import zlib
from collections.abc import AsyncIterator
from functools import partial

import aiohttp
from aiohttp import web

from proxy.failure import Failure
from proxy.jsonio import dumps
from proxy.server.visit import Visit
from proxy.wire.body import Body

_PACKED_STEP_BYTES = 2**13  # which unpack to 8 MiB at the most


def _too_large(limit: int) -> Failure:
    return Failure(413, f"The request body is larger than {limit} bytes (limits.request_bytes)")


def check_length(visit: Visit) -> None:
    if (visit.request.content_length or 0) > visit.config.limits.request_bytes:
        raise _too_large(visit.config.limits.request_bytes)


async def invite_body(visit: Visit) -> None:
    """For a client that waits for leave to send it, as curl does with a large one."""
    request = visit.request
    if request.version >= aiohttp.HttpVersion11 and request.headers["Expect"].lower() == "100-continue":
        await request.writer.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        request.writer.output_size = 0  # aiohttp would take the response for begun


async def request_chunks(visit: Visit, limit: int | None = None) -> AsyncIterator[bytes]:
    size, limit = 0, limit or visit.config.limits.request_bytes
    try:
        while chunk := await _next_chunk(visit):
            size += len(chunk)
            if size > limit:
                raise _too_large(limit)
            yield chunk
    except (aiohttp.http.HttpProcessingError, web.RequestPayloadError):
        raise Failure(400, "The request body is cut off or badly framed") from None
    except TimeoutError:
        seconds = visit.config.timeouts.idle
        raise Failure(408, f"The client sent no more of its request for {seconds:g} s (timeouts.idle)") from None


async def _next_chunk(visit: Visit) -> bytes:
    content = visit.request.content
    if chunk := content.read_nowait():
        return chunk
    if content.is_eof():
        return b""
    give_up = partial(content.set_exception, TimeoutError())  # aiohttp would log any other type as unhandled
    visit.alarms.set(give_up, visit.config.timeouts.idle)
    try:
        return await content.readany()
    finally:
        visit.alarms.clear(give_up)


async def json_body(visit: Visit, limit: int | None = None) -> Body:
    if visit.body is None:
        encoding = visit.request.headers.get("Content-Encoding", "identity").lower()
        if encoding not in ("identity", "gzip", "deflate"):
            raise Failure(415, "The request's Content-Encoding must be gzip, deflate or none")
        limit = limit or visit.config.limits.request_bytes
        data = await request_bytes(visit, limit)
        visit.body = Body(data if encoding == "identity" else await _unpacked(data, encoding, limit))
    return visit.body


async def request_bytes(visit: Visit, limit: int | None = None) -> bytes:
    if visit.sent_body is None:
        content, limit = visit.request.content, limit or visit.config.limits.request_bytes
        if content.is_eof() and not content.exception() and content.total_bytes <= limit:
            visit.sent_body = content.read_nowait()  # all has come; an async generator would cost more than reading it
        else:
            visit.sent_body = b"".join([chunk async for chunk in request_chunks(visit, limit)])
    return visit.sent_body


async def _unpacked(data: bytes, encoding: str, limit: int) -> bytes:
    unpacker = zlib.decompressobj(zlib.MAX_WBITS | 32)  # takes either header
    parts, size = [], 0
    for start in range(0, len(data), _PACKED_STEP_BYTES):
        try:
            parts.append(unpacker.decompress(data[start : start + _PACKED_STEP_BYTES]))
        except zlib.error:
            raise Failure(400, f"The request body is not valid {encoding} data") from None
        if (size := size + len(parts[-1])) > limit:
            raise _too_large(limit)
        if unpacker.eof:
            return b"".join(parts)
        await asyncio.sleep(0)  # so that other requests go on meanwhile
    raise Failure(400, f"The request body's {encoding} data is cut off")


def json_response(document: object, status: int = 200) -> web.Response:
    return web.Response(status=status, body=dumps(document), content_type="application/json")
