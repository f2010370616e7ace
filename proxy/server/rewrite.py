"""Carries one generation: sends the planned request, and passes each read of the reply through `wire.Reply`."""

import asyncio

import aiohttp
from aiohttp import web
from multidict import CIMultiDict

from proxy.config.schema import Upstream
from proxy.failure import Failure
from proxy.plan import Plan
from proxy.server.headers import ABOUT_THE_BODY, end_to_end, for_upstream
from proxy.server.outlet import Outlet
from proxy.server.pool import Pool
from proxy.server.transport import Transport, refusal
from proxy.server.visit import Visit
from proxy.wire.reply import Reply
from proxy.wire.writers import Writer

# With X-Conversation-Id, llama-server goes on generating after the client left, and keeps the raw text for replay.
_NOT_SENT = ABOUT_THE_BODY | {"x-conversation-id"}
_NOT_RETURNED = ABOUT_THE_BODY | {"content-type", "cache-control", "x-accel-buffering"}
_LINGER_SECONDS = 3  # after the finish, for usage and [DONE]
_FAREWELL_SECONDS = 2  # for a client to take the error that ends its stream


class Generation:
    def __init__(self, visit: Visit, plan: Plan, target: str, writer: Writer, transport: Transport) -> None:
        self._visit = visit
        self._plan = plan
        self._target = target
        self._transport = transport
        self._writer = writer
        self._reply: Reply | None = None

    async def run(self, pool: Pool, upstreams: list[str]) -> web.StreamResponse:
        visit = self._visit
        outlet = Outlet(visit, self._writer) if self._plan.stream else None
        try:
            return await pool.serve(visit, upstreams, lambda upstream, _: self._attempt(upstream, outlet), slot=True)
        except Failure as failure:
            if not (outlet and (outlet.begun or (self._reply and self._reply.started))):
                raise
            visit.record.error = failure.cause
            reply = self._reply or self._start_reply(visit.config.servers[upstreams[0]])
            try:
                async with asyncio.timeout(_FAREWELL_SECONDS):
                    await outlet.write(b"" if reply.over else reply.fail(failure), last=True)
            except TimeoutError:
                visit.record.error = "The client stopped reading"
                visit.hang_up()
            return outlet.response
        finally:
            visit.record.waiting = list
            if outlet:
                outlet.stop()

    def _start_reply(self, upstream: Upstream) -> Reply:
        self._reply = Reply(self._plan, upstream, self._writer, self._visit.record.tally)
        self._visit.record.waiting = self._reply.waiting
        return self._reply

    async def _attempt(self, upstream: Upstream, outlet: Outlet | None) -> web.StreamResponse:
        visit = self._visit
        headers = for_upstream(visit, upstream, _NOT_SENT)
        headers["Accept-Encoding"] = "identity"
        if "Origin" not in headers:  # a page's type stays, since an upstream may refuse a form from another site
            headers["Content-Type"] = "application/json"
        body, connect = self._plan.body_for(upstream), visit.config.timeouts.connect
        async with await self._transport.send(
            upstream, "POST", self._target, headers, body, connect=connect
        ) as response:
            if not 200 <= response.status < 300:
                raise await refusal(response)
            returned = end_to_end(response.headers, _NOT_RETURNED)
            pump = self._pump(response, self._start_reply(upstream), outlet, returned)
            # In a task of its own, a token wakes this one coroutine and not the dozen that called it.
            rest = await (asyncio.create_task(pump) if outlet else pump)
        if outlet:
            await outlet.write(rest, last=True)
            return outlet.response
        returned["Content-Type"] = self._writer.content_type
        returned.setdefault("X-Request-Id", visit.record.id)
        return web.Response(body=rest, headers=returned)

    async def _pump(
        self, response: aiohttp.ClientResponse, reply: Reply, outlet: Outlet | None, headers: CIMultiDict[str]
    ) -> bytes:
        """One read, one write, to the end. Returns the last bytes unwritten, so that the upstream is let go first."""
        visit, record, now = self._visit, self._visit.record, asyncio.get_running_loop().time
        # A body that ends by the connection's closing cannot be told from one that broke off.
        framed = "Content-Length" in response.headers or "Transfer-Encoding" in response.headers
        content, linger = response.content, min(_LINGER_SECONDS, visit.config.timeouts.idle / 2)
        while True:
            try:
                read = content.readany()
                data = await (asyncio.wait_for(read, linger) if reply.finished and not content.is_eof() else read)
            except (aiohttp.ClientError, aiohttp.http.HttpProcessingError, TimeoutError):
                data, framed = b"", False
            time = visit.watchdog.moved = now()
            try:
                out = reply.feed(data) if data else reply.end(proper=framed)
            finally:
                if reply.started and not visit.committed:
                    visit.committed = True
                    if outlet and not outlet.begun:
                        outlet.response.headers.update(headers)
            if record.first_answer is None:
                record.note_progress()
            if reply.over:
                return out
            if outlet and reply.started and not outlet.write_now(out, time):
                await outlet.write(out)
