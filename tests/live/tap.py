"""Stands before a real llama-server, to count what it reads of each prompt, and scripts the model's replies."""

import asyncio
import contextlib
import signal

import aiohttp
from aiohttp import web

from proxy.request.read_ahead import READ_AHEAD_HEADER
from proxy.server.listening import SERVER_OPTIONS
from tests.live.recital import END
from tests.support import CHAT, DONE, chunk, events_of

_SAY_NOTHING = {"max_tokens": 1, "stream": True, "logit_bias": [[END, 100]]}  # a random byte may not be UTF-8


class Tap:
    """A client's chat is read by the server, and then answered with `reply`. All else passes as it is."""

    def __init__(self, llama):
        self._llama = llama
        self.reply = []  # deltas
        self.tokens_read = []  # for each of the clients' chats, by the server's own count
        self.tokens_in_prompt = []
        self.freezes_next_reading = False
        self.is_frozen = False
        self._thawed = asyncio.Event()

    async def __aenter__(self):
        self._session = aiohttp.ClientSession(self._llama.url, connector=aiohttp.TCPConnector(force_close=True))
        app = web.Application(client_max_size=2**27)
        app.router.add_route("*", "/{path:.*}", self._handle)
        self._runner = web.AppRunner(app, shutdown_timeout=0.1, **SERVER_OPTIONS)
        await self._runner.setup()
        await (site := web.TCPSite(self._runner, "127.0.0.1", 0)).start()
        self.url = f"http://127.0.0.1:{site.port}"
        return self

    async def __aexit__(self, *_):
        self.thaw()
        await self._runner.cleanup()
        await self._session.close()

    def thaw(self):
        self._llama.process.send_signal(signal.SIGCONT)
        self.is_frozen = False
        self._thawed.set()

    async def _freeze(self):
        """Stops the server's process, so that a reading is half done for as long as a test needs."""
        self._llama.process.send_signal(signal.SIGSTOP)
        self.freezes_next_reading, self.is_frozen = False, True
        self._thawed.clear()
        await self._thawed.wait()

    async def _handle(self, request):
        is_the_proxys_own = READ_AHEAD_HEADER in request.headers or "X-Think-Proxy-Probe" in request.headers
        if request.path == CHAT and not is_the_proxys_own:
            return await self._read_and_reply(await request.json())
        return await self._pass_on(request)

    async def _read_and_reply(self, body):
        reply = self.reply
        async with self._session.post(CHAT, json=body | _SAY_NOTHING) as answer:
            data = await answer.read()
        timings = next(one["timings"] for one in reversed(events_of(data)) if "timings" in one)
        self.tokens_read.append(timings["prompt_n"])
        self.tokens_in_prompt.append(timings["prompt_n"] + timings["cache_n"])
        finish = "tool_calls" if "tool_calls" in reply[-1] else "stop"
        events = [*map(chunk, reply), chunk({}, finish, timings=timings), DONE]
        return web.Response(body=b"".join(events), headers=_headers_of(answer))

    async def _pass_on(self, request):
        async with self._session.request(request.method, request.path_qs, data=await request.read()) as answer:
            response = web.StreamResponse(status=answer.status, headers=_headers_of(answer))
            with contextlib.suppress(ConnectionError):  # the proxy has hung up
                await response.prepare(request)
                async for line in answer.content:
                    if self.freezes_next_reading and _shows_a_batch_read(line):
                        await self._freeze()
                    await response.write(line)
        return response


def _headers_of(answer):
    return {name: answer.headers[name] for name in ("Content-Type", "Server")}


def _shows_a_batch_read(line):
    progress = next((one.get("prompt_progress") for one in events_of(line)), None)
    return bool(progress) and progress["processed"] > progress["cache"]
