"""Reads a client's body, within its limits."""

import asyncio
import zlib

import aiohttp
from aiohttp import web

from proxy.failure import Failure
from proxy.server.limited_keys import naming_one_model
from proxy.wire.body import Body

_PACKED_STEP_BYTES = 2**13  # which unpack to 8 MiB at the most


class RequestBody:
    """Reads one request's body: in chunks, whole, or as JSON. Each `ClientRequest` has one.

    Nothing is read until it is asked for. A method's `limit` takes the place of `limits.request_bytes`.
    """

    def __init__(self, http: web.BaseRequest, limit: int, patience: float) -> None:
        self._http = http
        self._limit = limit
        self._patience = patience  # seconds for which a client may send nothing
        self._bytes_read = 0
        self.as_sent: bytes | None = None  # this and the next are kept once they are read
        self._json: Body | None = None
        self.must_name_one_model = False  # set for a key that is limited to some models

    def check_length(self) -> None:
        """Raises 413 if the Content-Length is over the limit, before any of the body is read."""
        if (self._http.content_length or 0) > self._limit:
            raise _too_large(self._limit)

    async def invite(self) -> None:
        """Sends `100 Continue` to a client that waits for leave to send its body, as curl does with a large one."""
        if self._http.version >= aiohttp.HttpVersion11 and self._http.headers["Expect"].lower() == "100-continue":
            await self._http.writer.write(b"HTTP/1.1 100 Continue\r\n\r\n")
            self._http.writer.output_size = 0  # aiohttp would take the response for begun

    async def next_chunk(self, limit: int | None = None) -> bytes:
        """Returns the next bytes of the body, or none at its end. Raises 400, 408 or 413."""
        content = self._http.content
        limit = limit or self._limit
        try:
            chunk = content.read_nowait()
            if not chunk and not content.is_eof():  # only a real wait is worth a timer
                async with asyncio.timeout(self._patience):
                    chunk = await content.readany()
        except (aiohttp.http.HttpProcessingError, web.RequestPayloadError):
            raise Failure(400, "The request body is cut off or badly framed") from None
        except TimeoutError:
            message = f"The client sent no more of its request for {self._patience:g} s (timeouts.idle)"
            raise Failure(408, message) from None
        self._bytes_read += len(chunk)
        if self._bytes_read > limit:
            raise _too_large(limit)
        return chunk

    async def read(self, limit: int | None = None) -> bytes:
        """Returns the whole body as it was sent, packed or not."""
        if self.as_sent is None:
            chunks = []
            while chunk := await self.next_chunk(limit):
                chunks.append(chunk)
            self.as_sent = b"".join(chunks)
        return self.as_sent

    async def json(self, limit: int | None = None) -> Body:
        """Returns the body, unpacked, as a JSON object. Every call gives the same one, so an edit to it lasts."""
        if self._json is None:
            encoding = self._http.headers.get("Content-Encoding", "identity").lower()
            if encoding not in ("identity", "gzip", "deflate"):
                raise Failure(415, "The request's Content-Encoding must be gzip, deflate or none")
            data = await self.read(limit)
            if encoding != "identity":
                data = await _unpacked(data, encoding, limit or self._limit)
            body = Body(data)
            self._json = naming_one_model(body) if self.must_name_one_model else body
        return self._json


def _too_large(limit: int) -> Failure:
    return Failure(413, f"The request body is larger than {limit} bytes (limits.request_bytes)")


async def _unpacked(data: bytes, encoding: str, limit: int) -> bytes:
    """Unpacks gzip or deflate data in steps, so that a small body cannot swell far beyond the limit."""
    unpacker = zlib.decompressobj(zlib.MAX_WBITS | 32)  # takes either header
    parts = []
    size = 0
    for start in range(0, len(data), _PACKED_STEP_BYTES):
        try:
            parts.append(unpacker.decompress(data[start : start + _PACKED_STEP_BYTES]))
        except zlib.error:
            raise Failure(400, f"The request body is not valid {encoding} data") from None
        size += len(parts[-1])
        if size > limit:
            raise _too_large(limit)
        if unpacker.eof:
            return b"".join(parts)
        await asyncio.sleep(0)  # so that other requests go on meanwhile
    raise Failure(400, f"The request body's {encoding} data is cut off")
