"""Unpacks an upstream's compressed body as it arrives, so that the upstream's key can be masked in it."""

import asyncio
import zlib
from collections.abc import AsyncIterator, Mapping

import aiohttp

from proxy.failure import Failure
from proxy.upstream.upstream_stream import UpstreamStream

_READABLE_CODINGS = ("gzip", "x-gzip", "deflate")
_LONGEST_PIECE_BYTES = 2**16
_GZIP_FIRST_BYTE = 0x1F


def coding_to_ask_for(request_headers: Mapping[str, str]) -> str:
    """Gives an Accept-Encoding whose answer can be unpacked here.

    It is not always `identity`, since llama-server may have its web page only as gzip, and then refuses that.
    """
    offers_gzip = "gzip" in request_headers.get("Accept-Encoding", "").lower()
    return "gzip" if offers_gzip and "Range" not in request_headers else "identity"


def is_packed(response: aiohttp.ClientResponse) -> bool:
    return bool(_codings(response))


def can_be_unpacked(response: aiohttp.ClientResponse) -> bool:
    """Whether it is packed once, in a known way, and is not a range from the middle of the packed bytes."""
    codings = _codings(response)
    return len(codings) == 1 and codings[0] in _READABLE_CODINGS and response.status != 206


async def unpacked_pieces(response: aiohttp.ClientResponse) -> AsyncIterator[bytes]:
    """Yields the unpacked body in small pieces. Raises Failure if it is damaged or cut off.

    Nothing is read or unpacked until the next piece is asked for, so a slow client costs no memory.
    """
    body = UpstreamStream(response)
    unpacker = None
    packed = b""

    def take(data: bytes) -> bool:
        nonlocal packed
        packed = data
        return False  # so that `deliver` returns after each read

    while await body.deliver(take):
        has_more = bool(packed)
        while has_more:
            if unpacker is None or unpacker.eof:  # several packed streams may follow each other
                unpacker = zlib.decompressobj(_window_bits(packed[0]))
            try:
                piece = unpacker.decompress(packed, _LONGEST_PIECE_BYTES)
            except zlib.error:
                raise Failure.unreadable("its compressed data is damaged") from None
            packed = unpacker.unused_data if unpacker.eof else unpacker.unconsumed_tail
            may_hold_output = len(piece) == _LONGEST_PIECE_BYTES and not unpacker.eof
            has_more = bool(packed) or may_hold_output
            yield piece
            await asyncio.sleep(0)  # so that other requests go on meanwhile
    if body.broke_off or (unpacker and not unpacker.eof):
        raise Failure.broken_off()


def _codings(response: aiohttp.ClientResponse) -> list[str]:
    """Lists the ways in which the body is packed. Either header may name some."""
    values = [*response.headers.getall("Content-Encoding", ()), *response.headers.getall("Transfer-Encoding", ())]
    names = [name.strip().lower() for name in ",".join(values).split(",")]
    return [name for name in names if name not in ("", "identity", "chunked")]


def _window_bits(first_byte: int) -> int:
    """Tells zlib which header to expect. Some servers send `deflate` with none."""
    if first_byte == _GZIP_FIRST_BYTE:
        return zlib.MAX_WBITS | 16
    has_zlib_header = first_byte & 0x0F == zlib.DEFLATED
    return zlib.MAX_WBITS if has_zlib_header else -zlib.MAX_WBITS
