"""`--demo`: a scripted server behind the real proxy, for trying it without a model."""

import asyncio
import contextlib
import re
from dataclasses import replace

from aiohttp import web

from proxy.agents.shell import is_powershell, quoted
from proxy.config.load import UPSTREAM, Source
from proxy.config.schema import Listen
from proxy.jsonio import Json, dumps, loads
from proxy.server.listening import listening
from proxy.server.run import serve

MODEL = "scripted-demo"
REPLY = (
    "<think>\nThe user asks for the capital of France. I will end with Answer: and the name.\n</think>\n\n"
    "This reply is scripted; no model ran. Answer: Paris."
)


async def _chat(request: web.BaseRequest) -> web.StreamResponse:
    if not loads(await request.content.read()).get("stream"):
        return web.json_response({"model": MODEL, "choices": [{"message": {"content": REPLY}}]})
    response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
    with contextlib.suppress(ConnectionError):
        await response.prepare(request)
        for token in re.findall(r"\s*\S{1,5}", REPLY):
            await response.write(b"data: %b\n\n" % dumps({"model": MODEL, "choices": [{"delta": {"content": token}}]}))
            await asyncio.sleep(0.02)
        await response.write(b"data: [DONE]\n\n")
    return response


async def _backend(request: web.BaseRequest) -> web.StreamResponse:
    if request.path == "/v1/models":
        entry = {"id": MODEL, "object": "model", "owned_by": "think-proxy"}
        return web.json_response({"object": "list", "data": [entry]})
    if (request.method, request.path) == ("POST", "/v1/chat/completions"):
        return await _chat(request)
    return web.json_response({"error": {"message": "The demo's server has only chat and a model list"}}, status=404)


def _print_tour(address: str) -> None:
    def curl(fields: Json) -> str:
        question = {"role": "user", "content": "Capital of France?"}
        body = quoted(dumps({"model": MODEL, "messages": [question]} | fields).decode())
        if is_powershell():  # whose version 5 drops the quotes in an argument, and has a `curl` of its own
            return f"{body} | curl.exe -s {address}/v1/chat/completions -d '@-'"
        return f"curl -s {address}/v1/chat/completions -d {body}"

    which_shell = " These commands are for PowerShell." if is_powershell() else ""
    print(
        f"\nDemo: the server is a script, not a model. The proxy in front of it is the real one.{which_shell}",
        f"Raw, as the server sends it:\n  {curl({'reasoning_format': 'none'})}",
        f"Split into reasoning_content and content:\n  {curl({})}",
        f"Cut by a start string, and streamed:\n  {curl({'start_strings': ['Answer: '], 'stream': True})}",
        f"See what happened to each: {address}/_proxy/inspect\n",
        sep="\n\n",
        flush=True,
    )


async def demo(source: Source) -> None:
    async with listening(_backend, Listen(port=0)) as (_, port):
        own = {UPSTREAM: ("--demo", f"http://127.0.0.1:{port}"), ("inspector",): ("--demo", True)}
        await serve(replace(source, overrides={**source.overrides, **own}), _print_tour)
