"""The client's connection, for a response that is written in parts. It alone knows whether headers are out."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable

from aiohttp import web

NO_BUFFERING = {"X-Accel-Buffering": "no"}  # for an nginx in front
_TIMER_SLACK = 0.002  # seconds by which a timer may fire early


class Outlet:
    def __init__(self, request: web.Request) -> None:
        self._request = request
        self._socket: asyncio.Transport | None = None
        self._is_chunked = False
        self.response: web.StreamResponse | None = None  # set once its headers are out
        self.last_write = 0.0  # the loop's time

    async def begin(self, response: web.StreamResponse) -> None:
        self.response = response
        await response.prepare(self._request)
        self._is_chunked = response.headers.get("Transfer-Encoding") == "chunked"
        self._socket = self._request.transport

    def write(self, data: bytes, now: float) -> bool:
        """Straight to the socket, after `begin`. False if the client is behind: then `drain` before reading on."""
        socket = self._socket
        if socket is None or socket.is_closing():
            raise ConnectionResetError
        if data:
            socket.write(b"%x\r\n%b\r\n" % (len(data), data) if self._is_chunked else data)
            self.last_write = now
        return not socket.get_write_buffer_size()

    async def drain(self) -> None:
        await self._request.writer.drain()

    def hang_up(self) -> None:
        """Drop the connection, so that the client cannot take what it got for all of it."""
        socket = self._request.transport
        if socket and socket.get_write_buffer_size():
            socket.abort()  # closing would wait for a client that does not read
        elif socket:
            socket.close()


class KeepAlive:
    """Pings a quiet stream (rule W5). One timer serves the whole stream, not one for each write."""

    def __init__(self, outlet: Outlet, ping: Callable[[], Awaitable[object]], first: float, interval: float) -> None:
        self._outlet = outlet
        self._ping = ping
        self._interval = interval
        self._loop = asyncio.get_running_loop()
        self._pinging: asyncio.Task[None] | None = None
        self._timer = self._loop.call_later(first, self._ping_if_quiet)

    def restart(self) -> None:
        self._reschedule(self._interval)

    def stop(self) -> None:
        self._timer.cancel()
        if self._pinging:
            self._pinging.cancel()

    def _reschedule(self, seconds: float) -> None:
        self._timer.cancel()
        self._timer = self._loop.call_later(seconds, self._ping_if_quiet)

    def _ping_if_quiet(self) -> None:
        left = self._outlet.last_write + self._interval - self._loop.time() if self._outlet.response is not None else 0
        self._reschedule(left if left > _TIMER_SLACK else self._interval)
        if left <= _TIMER_SLACK and (self._pinging is None or self._pinging.done()):
            self._pinging = asyncio.create_task(self._send_ping())

    async def _send_ping(self) -> None:
        with contextlib.suppress(ConnectionError):
            await self._ping()
