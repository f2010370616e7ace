import asyncio
import subprocess

import aiohttp
from aiohttp import web

from tests.support import ROOT, STREAM, chat, free_port, program, stream, until, wait_for_port


async def test_two_replicas_behind_nginx_with_one_restarted_under_load(command, upstream, tmp_path):
    def slowly(body):
        """Each client has a pace of its own, so that they are not all between two requests at once."""
        pause = 0.01 + int(body["user"].removeprefix("client ")) / 1000
        return [step for data in stream("<think>", "a", "</think>", *body["user"]) for step in (data, pause)]

    async def greet(request):
        await (socket := web.WebSocketResponse()).prepare(request)
        await socket.send_str("hello")
        await socket.close()
        return socket

    upstream.script, upstream.pages["/ws"] = slowly, greet
    first, second, port = command("--upstream", upstream.url), command("--upstream", upstream.url), free_port()
    example = (ROOT / "deploy/nginx.conf").read_text()
    for old, new in {8081: port, 8091: first.port, 8092: second.port}.items():
        example = example.replace(f":{old}", f":{new}")
    paths = "".join(f"{kind}_temp_path {tmp_path};" for kind in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi"))
    main = (
        f"daemon off; master_process off; pid {tmp_path}/pid; events {{}} http {{ access_log off; {paths} {example} }}"
    )
    (tmp_path / "nginx.conf").write_text(main)
    nginx = subprocess.Popen([program("nginx"), "-e", "stderr", "-c", tmp_path / "nginx.conf"])
    done = asyncio.Event()

    async def load(name):
        while not done.is_set():
            got = await chat(client, STREAM | {"user": name})
            assert (got.reasoning, got.content, got.finish) == ("a", name, "stop")

    try:
        wait_for_port(port, nginx)
        async with aiohttp.ClientSession(f"http://127.0.0.1:{port}") as client, asyncio.TaskGroup() as loads:
            async with client.ws_connect("/ws") as socket:
                assert await socket.receive_str() == "hello"
            for number in range(20):
                loads.create_task(load(f"client {number}"))
            await until(lambda: first.log("request") and second.log("request"))
            first.process.terminate()
            assert await asyncio.to_thread(first.process.wait) == 0
            again = await asyncio.to_thread(command, "--upstream", upstream.url, port=first.port)
            await until(lambda: len(again.log("request")) > 20)
            done.set()
        assert first.log("shutting down")[0]["open_requests"] > 0
    finally:
        nginx.kill()
        nginx.wait()
