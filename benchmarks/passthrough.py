"""The least that an aiohttp proxy can do: the floor for think-proxy's cost."""

import sys

import aiohttp
import uvloop
from aiohttp import web


async def _app(upstream: str) -> web.Application:
    session = aiohttp.ClientSession(upstream, connector=aiohttp.TCPConnector(limit=0))

    async def relay(request: web.Request) -> web.StreamResponse:
        async with session.post(request.path, data=await request.read()) as answer:
            response = web.StreamResponse(headers={"Content-Type": answer.content_type})
            await response.prepare(request)
            while data := await answer.content.readany():
                await response.write(data)
        return response

    app = web.Application(client_max_size=2**26)
    app.router.add_post("/{path:.*}", relay)
    return app


if __name__ == "__main__":
    loop = uvloop.new_event_loop()
    web.run_app(_app(sys.argv[2]), host="127.0.0.1", port=int(sys.argv[1]), access_log=None, loop=loop, backlog=2048)
