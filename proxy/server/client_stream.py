"""The client's connection, for a response that is written in parts. It alone knows whether headers are out.

A client is *behind* while more waits for it than the socket's buffer should hold. The writer then stops reading from
the upstream, and awaits `drain`. A client has *stalled* if it takes nothing for `timeouts.idle` while it is waited for.
It is then hung up on, so that it cannot keep a slot for good.
"""

import asyncio
import contextlib
import sys
from collections.abc import Awaitable, Callable, Iterator

from aiohttp import HttpVersion11, web

from proxy.jsonio import dumps

NO_BUFFERING = {"X-Accel-Buffering": "no"}  # for an nginx in front
_FIRST_POLL_SECONDS = 0.001
_LONGEST_POLL_SECONDS = 0.05
_TIMER_SLACK = 0.002  # seconds by which a timer may fire early


def json_response(document: object, status: int = 200) -> web.Response:
    return web.Response(status=status, body=dumps(document), content_type="application/json")


class ClientStream:
    """Writes one response to the client's socket. Each `ClientRequest` has one.

    `Generation` and `Relay` call `begin`, `write` and `drain`. `app.py` ends it with `finish` or `break_off`.
    """

    def __init__(self, request: web.BaseRequest, patience: float) -> None:
        self._request = request
        self._patience = patience  # seconds for which a client may take nothing
        self.client_stalled = False  # and so it was hung up on
        self._socket: asyncio.Transport | None = None
        self._is_chunked = False
        self._most_unsent_bytes = 0  # with more, the client is behind
        self._has_written_all = False
        self.response: web.StreamResponse | None = None  # set once its headers are out
        self.last_write = 0.0  # the loop's time

    async def begin(self, response: web.StreamResponse) -> None:
        """Sends the status and the headers. After that, an error can no longer be an HTTP status."""
        self.response = response
        if self._request.version < HttpVersion11 and response.content_length is None:
            response.force_close()  # nothing else can mark the end for it
        await response.prepare(self._request)
        self._is_chunked = response.headers.get("Transfer-Encoding") == "chunked"
        self._socket = self._request.transport
        if self._socket and not self._socket.is_closing():
            _, self._most_unsent_bytes = self._socket.get_write_buffer_limits()

    @property
    def completed_status(self) -> int | None:
        """The response's status, once all of it is written and the client is not behind. It may then leave.

        Unsent bytes do not show that it left early: Windows' event loop counts a write as such until its next turn.
        """
        is_complete = self._has_written_all and not self.client_stalled
        return self.response.status if is_complete and self.response is not None else None

    def write(self, data: bytes, now: float) -> bool:
        """Writes straight to the socket, after `begin`. Raises ConnectionResetError if the client has left.

        It returns False if the client is behind: then `drain` before reading on.
        """
        socket = self._socket
        if socket is None or socket.is_closing():
            raise ConnectionResetError
        if data:
            socket.write(b"%x\r\n%b\r\n" % (len(data), data) if self._is_chunked else data)
            self.last_write = now
        return socket.get_write_buffer_size() <= self._most_unsent_bytes

    async def drain(self) -> None:
        """Waits until the client is no longer behind."""
        if self.unsent_bytes():
            with self._hanging_up_if_stalled():
                await self._request.writer.drain()

    async def finish(self, response: web.StreamResponse) -> None:
        """Ends the response, and returns once the client has taken all, so that a shutdown waits for that."""
        if self.response is None:
            await self.begin(response)
        with self._hanging_up_if_stalled():
            await response.write_eof()  # which waits while the client is behind
            self._has_written_all = True
            await self._until_all_is_sent()

    async def break_off(self) -> None:
        """Closes the connection after what was written, with no proper end, so that it cannot be taken for all."""
        with self._hanging_up_if_stalled():
            await self._until_all_is_sent()
        if self._socket:
            self._socket.close()

    def unsent_bytes(self) -> int:
        return self._socket.get_write_buffer_size() if self._socket and not self._socket.is_closing() else 0

    async def _until_all_is_sent(self) -> None:
        pause = _FIRST_POLL_SECONDS  # short, since the connection's next request waits for this
        while self.unsent_bytes():
            await asyncio.sleep(pause)
            pause = min(2 * pause, _LONGEST_POLL_SECONDS)

    @contextlib.contextmanager
    def _hanging_up_if_stalled(self) -> Iterator[None]:
        """Watches the client during a wait for it. No timer runs at any other time."""
        self._watch_for_stall(unsent_before=-1, seconds_stalled=0)  # so that the first look counts as progress
        try:
            yield
        finally:
            self._stall_timer.cancel()

    def _watch_for_stall(self, unsent_before: int, seconds_stalled: float) -> None:
        interval = self._patience / 4
        loop = asyncio.get_running_loop()
        self._stall_timer = loop.call_later(interval, self._check_stall, unsent_before, seconds_stalled + interval)

    def _check_stall(self, unsent_before: int, seconds_stalled: float) -> None:
        """Looks whether the client has taken anything since the last look, and hangs up if patience is over."""
        unsent = self.unsent_bytes() + _bytes_in_the_kernel(self._socket)
        if unsent != unsent_before:
            self._watch_for_stall(unsent, seconds_stalled=0)
        elif seconds_stalled < self._patience:
            self._watch_for_stall(unsent, seconds_stalled)
        elif self._socket:
            self.client_stalled = True
            self._socket.abort()  # which cancels the request's handler


def _bytes_in_the_kernel(transport: asyncio.Transport | None) -> int:
    """Returns how many bytes Linux still holds for the client, and 0 on any other system.

    Linux buffers megabytes, and asks for more only once a third has drained. A slow reader would look stalled.
    """
    if sys.platform == "linux" and transport and not transport.is_closing():
        import fcntl
        import termios

        count = fcntl.ioctl(transport.get_extra_info("socket").fileno(), termios.TIOCOUTQ, bytes(4))
        return int.from_bytes(count, sys.byteorder)
    return 0


async def keep_alive(
    stream: ClientStream, ping: Callable[[], Awaitable[object]], first: float, interval: float
) -> None:
    """Pings a stream whenever it has been quiet for `interval` seconds, until it is cancelled.

    If the headers are not out after `first` seconds, a ping sends them.
    """
    now = asyncio.get_running_loop().time
    headers_due = now() + first
    last_ping = 0.0
    with contextlib.suppress(ConnectionError):
        while True:
            ping_due = headers_due if stream.response is None else max(stream.last_write, last_ping) + interval
            left = ping_due - now()
            if left > _TIMER_SLACK:
                await asyncio.sleep(min(left, interval))
            else:
                if not stream.unsent_bytes():  # a ping would count as a stalled client's progress
                    await ping()
                last_ping = now()
                await asyncio.sleep(interval)
