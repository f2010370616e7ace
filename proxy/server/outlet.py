"""A streamed response to the client, kept alive while there is nothing to send (rule W5)."""

import asyncio
import contextlib

from aiohttp import web

from proxy.server.headers import NO_BUFFERING
from proxy.server.visit import Visit
from proxy.wire.writers import Writer


class Outlet:
    """Headers go out with the first write. One timer serves the whole stream, not one for each write."""

    def __init__(self, visit: Visit, writer: Writer) -> None:
        self._visit = visit
        self._ping = writer.ping
        self._loop = asyncio.get_running_loop()
        self._pinging: asyncio.Task[None] | None = None
        self._written = 0.0
        self._chunked_socket: asyncio.Transport | None = None
        self._timer = self._loop.call_later(visit.config.timeouts.headers, self._look)
        headers = {"Content-Type": writer.content_type, "Cache-Control": "no-cache", "X-Request-Id": visit.record.id}
        self.response = web.StreamResponse(headers=headers | NO_BUFFERING)
        self.begun = False

    def write_now(self, data: bytes, time: float) -> bool:
        """The short way for a token: as one HTTP chunk, straight to a socket that has room. If False, use `write`."""
        if not data:
            return self.begun
        socket = self._chunked_socket
        if socket is None or socket.is_closing() or socket.get_write_buffer_size():
            return False
        socket.write(b"%x\r\n%b\r\n" % (len(data), data))
        self._written = time
        return True

    async def write(self, data: bytes, *, last: bool = False) -> None:
        self._written = self._loop.time()
        if last:
            self.stop()
        if not self.begun:
            self.begun = True
            self._visit.record.status = 200
            if not last:
                self._look_in(self._visit.config.timeouts.keepalive)
            await self.response.prepare(self._visit.request)
        await (self.response.write_eof(data) if last else self.response.write(data))
        if self.response.headers.get("Transfer-Encoding") == "chunked":  # not so for an HTTP/1.0 client
            self._chunked_socket = self._visit.request.transport

    def stop(self) -> None:
        self._timer.cancel()
        if self._pinging:
            self._pinging.cancel()

    def _look_in(self, seconds: float) -> None:
        self._timer.cancel()
        self._timer = self._loop.call_later(seconds, self._look)

    def _look(self) -> None:
        keepalive = self._visit.config.timeouts.keepalive
        left = self._written + keepalive - self._loop.time() if self.begun else 0
        self._look_in(left if left > 0.002 else keepalive)
        if left <= 0.002 and (self._pinging is None or self._pinging.done()):
            self._pinging = asyncio.create_task(self._send_ping())

    async def _send_ping(self) -> None:
        with contextlib.suppress(ConnectionError):
            await self.write(self._ping)
