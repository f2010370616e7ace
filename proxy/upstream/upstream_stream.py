"""An upstream's response body, handed over inside the event loop's own read callback.

Waking a coroutine for each token would cost as much as rewriting the token. So for the length of one body this class
stands between the socket and aiohttp's protocol. aiohttp still parses HTTP, and still stops reading the socket when
nobody takes the data.

A token nearly always arrives as one whole HTTP chunk. A parser that stands between two chunks is left as it was by
a whole one, so such a read need not pass through aiohttp's, which would cost as much again.
"""

import asyncio
from collections.abc import Awaitable, Callable

import aiohttp


class UpstreamStream(asyncio.Protocol):
    def __init__(self, response: aiohttp.ClientResponse) -> None:
        self._content = response.content
        # A body that ends by the connection's closing cannot be told from one that broke off.
        self._is_framed = "Content-Length" in response.headers or "Transfer-Encoding" in response.headers
        self._taken_bytes = 0
        self._latest_read = b""
        self._is_between_chunks = False
        self._unread_at_close = b""
        self._take: Callable[[bytes], bool] = lambda data: False  # until `deliver` is called
        self._waiter: asyncio.Future[bool] | None = None
        self._socket = response.connection and response.connection.transport
        self._has_ended = self._socket is None
        if self._socket:
            self._aiohttp: asyncio.Protocol = self._socket.get_protocol()  # type: ignore[assignment]
            self._socket.set_protocol(self)
            self._content.on_eof(self._restore_protocol)

    @property
    def broke_off(self) -> bool:
        """After the end: whether the connection failed before it."""
        return not self._content.is_eof() or self._content.exception() is not None

    @property
    def lost_connection(self) -> bool:
        """At any time: whether the upstream has gone in the middle of this body, as one that crashes does."""
        return self._has_ended and self.broke_off

    @property
    def body_complete(self) -> bool:
        """After the end: whether HTTP itself marked it."""
        return self._is_framed and not self.broke_off

    def deliver(self, take: Callable[[bytes], bool]) -> Awaitable[bool]:
        """Calls `take` with each read, for as long as it returns True. Gives False once the body has ended."""
        waiter: asyncio.Future[bool] = asyncio.get_running_loop().create_future()
        self._waiter, self._take = waiter, take
        self._hand_over(waiter)
        return waiter

    def data_received(self, data: bytes) -> None:
        data = bytes(data)  # Windows' event loop may give a bytearray
        size, _, rest = data.partition(b"\r\n")
        chunk = rest[:-2] if rest[-2:] == b"\r\n" and size == b"%x" % (len(rest) - 2) else None
        waiter = self._waiter
        if chunk and self._is_between_chunks and waiter and not waiter.done():
            try:
                if not self._take(chunk):
                    waiter.set_result(True)
            except Exception as error:
                waiter.set_exception(error)
            return
        self._latest_read = b""
        self._aiohttp.data_received(data)
        if waiter and not waiter.done():
            self._hand_over(waiter)
        self._is_between_chunks = self._latest_read == chunk  # aiohttp, too, took it for one whole chunk

    def connection_lost(self, error: Exception | None) -> None:
        if not self._content.exception():  # aiohttp is about to discard what nobody has read yet
            self._unread_at_close = self._read()
        self._aiohttp.connection_lost(error)
        self._has_ended = True
        if self._waiter and not self._waiter.done():
            self._hand_over(self._waiter)

    def pause_writing(self) -> None:
        self._aiohttp.pause_writing()

    def resume_writing(self) -> None:
        self._aiohttp.resume_writing()

    def _restore_protocol(self) -> None:
        """The connection may now serve another request."""
        self._has_ended = True
        if self._socket and not self._socket.is_closing():
            self._socket.set_protocol(self._aiohttp)

    def _read(self) -> bytes:
        data = self._latest_read = self._content.read_nowait()
        self._taken_bytes += len(data)
        return data

    def _hand_over(self, waiter: asyncio.Future[bool]) -> None:
        content = self._content
        try:
            while self._unread_at_close or (content.total_bytes > self._taken_bytes and not content.exception()):
                data, self._unread_at_close = self._unread_at_close or self._read(), b""
                if not self._take(data):
                    return waiter.set_result(True)
            if self._has_ended or content.exception():
                waiter.set_result(False)
        except Exception as error:
            waiter.set_exception(error)
        return None
