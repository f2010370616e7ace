"""An upstream in a process of its own, so that it can be killed. Each reply's tokens carry its request's name.

A reply pauses half way until GET /go?wave=N has come for its wave. Two turns in a row are refused, and so are tools.
With tools as text, the reply ends in an invalid call, and a further try corrects it.
"""

import asyncio
import collections
import sys
from itertools import pairwise

from aiohttp import web

from tests.support import chunk, stream

RUNAWAY = "z" * 700
gates = collections.defaultdict(asyncio.Event)


def words(name):
    return [f"{name}.{number} " for number in range(6)]


async def generate(request):
    if "X-Think-Proxy-Probe" in request.headers:
        return web.Response(body=b"".join(stream("<think>")))
    body = await request.json()
    name, reasoning = body["name"], words(f"{body['name']}r")
    roles = [message["role"] for message in body["messages"]]
    if "tools" in body:
        return web.json_response({"error": "This model does not support tools"}, status=400)
    if ("user", "user") in pairwise(roles):
        return web.json_response({"error": "Roles must alternate"}, status=500)
    if body["runs_away"] and body.get("think") is not False:
        events = [*stream("<think>", *reasoning, RUNAWAY)[:-2], None]
    elif body["runs_away"]:
        events = stream(*words(name))
    else:
        events = stream("<think>", *reasoning, "</th", "ink>", *words(name))
    if "There is no tool" in body["messages"][-1]["content"]:
        events = stream(f'<tool_call>{{"name": "read", "arguments": {{"path": "{name}"}}}}</tool_call>')
    elif "system" in roles and events[-1]:
        events.insert(-2, chunk('<tool_call>{"name": "open", "arguments": {}}</tool_call>'))
    response = web.StreamResponse()
    await response.prepare(request)
    for data in events:
        if data is None:
            await asyncio.Event().wait()
        if words(name)[2].encode() in data:
            while body["flood"]:
                await response.write(chunk("x" * 1000) * 20)
            await gates[body["wave"]].wait()
        await response.write(data)
        await asyncio.sleep(0.01)
    return response


async def go(request):
    gates[int(request.query["wave"])].set()
    return web.Response()


if __name__ == "__main__":
    app = web.Application()
    app.add_routes([web.post("/v1/chat/completions", generate), web.get("/go", go)])
    web.run_app(app, host="127.0.0.1", port=int(sys.argv[1]), backlog=2048, handler_cancellation=True, print=None)
