"""An upstream's response body, handed over inside the event loop's own read callback.

Waking a coroutine for each token would cost as much as rewriting the token. So for the length of one body this class
stands between the socket and aiohttp's protocol. aiohttp still parses HTTP, and still stops reading the socket when
nobody takes the data.

A token nearly always arrives as one whole HTTP chunk. A parser that stands between two chunks is left as it was by
a whole one, so such a read need not pass through aiohttp's, which would cost as much again.
"""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable

import aiohttp


class UpstreamStream(asyncio.Protocol):
    """Reads one response's body. Call `deliver` until it gives False, and then ask how the body ended."""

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
        """Whether the connection failed before the body's end. Ask only once `deliver` has given False."""
        return not self._content.is_eof() or self._content.exception() is not None

    @property
    def lost_connection(self) -> bool:
        """Whether the upstream has gone in the middle of this body, as one that crashes does. Ask at any time."""
        return self._has_ended and self.broke_off

    @property
    def body_complete(self) -> bool:
        """Whether HTTP itself marked the body's end. Ask only once `deliver` has given False."""
        return self._is_framed and not self.broke_off

    def deliver(self, take: Callable[[bytes], bool]) -> Awaitable[bool]:
        """Calls `take` with each read, for as long as it returns True. Gives False once the body has ended."""
        waiter: asyncio.Future[bool] = asyncio.get_running_loop().create_future()
        self._waiter = waiter
        self._take = take
        self._hand_over(waiter)
        return waiter

    async def discard_for(self, seconds: float) -> None:
        """Reads on and keeps nothing, until the body ends or the time is over. See `Server.hang_up_delay`."""
        if seconds and not self._has_ended:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(seconds):
                    await self.deliver(lambda data: True)

    def data_received(self, data: bytes) -> None:
        r"""Takes a read from the event loop. A whole chunk, as `5\r\nHello\r\n` is, may go straight to `take`."""
        data = bytes(data)  # Windows' event loop may give a bytearray
        size, _, rest = data.partition(b"\r\n")
        chunk = rest[:-2] if rest[-2:] == b"\r\n" and size == b"%x" % (len(rest) - 2) else None
        waiter = self._waiter
        # The fast path: one whole chunk, where aiohttp expects a chunk, while `deliver` is waiting for data.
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
        """Passes the loss on to aiohttp, and still delivers all that came before it."""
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
        """Gives the socket back to aiohttp at the body's end, so that it may serve another request."""
        self._has_ended = True
        if self._socket and not self._socket.is_closing():
            self._socket.set_protocol(self._aiohttp)

    def _read(self) -> bytes:
        data = self._latest_read = self._content.read_nowait()
        self._taken_bytes += len(data)
        return data

    def _hand_over(self, waiter: asyncio.Future[bool]) -> None:
        """Gives `take` what aiohttp has buffered. Ends the wait if it wants no more, or if the body has ended."""
        content = self._content
        try:
            while self._unread_at_close or (content.total_bytes > self._taken_bytes and not content.exception()):
                data = self._unread_at_close or self._read()
                self._unread_at_close = b""
                if not self._take(data):
                    return waiter.set_result(True)
            if self._has_ended or content.exception():
                waiter.set_result(False)
        except Exception as error:
            waiter.set_exception(error)
        return None
