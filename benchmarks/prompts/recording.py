"""Has the benchmark's conversations with a real agent, and keeps the requests that it sends.

An agent takes seconds to start, and sends the same whatever the server's model is. So it is run once and replayed.
"""

import asyncio
import json
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

from aiohttp import web

from benchmarks.prompts.clients import CONTEXT, MODEL, Client, chat_with
from benchmarks.prompts.script import LLAMA_HEADERS, Script
from benchmarks.servers import running
from benchmarks.tap import one_off_session
from proxy.config.schema import Listen
from proxy.jsonio import Json
from proxy.server.listening import listening

_SECONDS_FOR_A_TURN = 180
_NOT_REPLAYED = ("host", "content-length", "connection", "accept-encoding", "authorization", "x-api-key")


class Request(NamedTuple):
    path: str
    headers: dict[str, str]
    body: Json


class Conversation(NamedTuple):
    script: Script
    turns: list[list[Request]]


class _Plan(NamedTuple):
    questions: list[str]
    reads: int = 0
    in_git: bool = False


_TWO_QUESTIONS = ["What do the files here hold?", "Thank you. Which store is the largest?"]
_PLANS = {
    "loop": _Plan(_TWO_QUESTIONS, reads=3),
    "folder": _Plan(["What does this project do?"]),
    "repository": _Plan(["Say hello."], in_git=True),
    "other-repository": _Plan(["How do I run the tests?"], in_git=True),
    "long-loop": _Plan(_TWO_QUESTIONS, reads=30),
}


class _Recorder:
    """Stands on both sides of a proxy, which puts the script's replies into the client's API."""

    def __init__(self) -> None:
        self.script = Script("", 0)
        self.proxy = ""
        self.requests: list[Request] = []

    async def as_the_server(self, request: web.BaseRequest) -> web.StreamResponse:
        if request.path == "/v1/models":
            return web.json_response({"data": [{"id": MODEL, "context_length": CONTEXT}]}, headers=LLAMA_HEADERS)
        if request.path == "/v1/chat/completions":
            return self.script.reply(json.loads(await request.content.read()))
        return web.Response(status=404, headers=LLAMA_HEADERS)

    async def as_the_proxy(self, request: web.BaseRequest) -> web.StreamResponse:
        data = await request.content.read()
        headers = {name: value for name, value in request.headers.items() if name.lower() not in _NOT_REPLAYED}
        if data and (body := json.loads(data)).get("tools") and "count_tokens" not in request.path:
            self.requests.append(Request(request.path_qs, headers, body))
        async with one_off_session(self.proxy) as session:
            answer = await session.request(request.method, request.rel_url, data=data, headers=headers)
            return web.Response(status=answer.status, body=await answer.read(), content_type=answer.content_type)


async def conversations_of(client: Client, recordings: Path) -> dict[str, Conversation]:
    """Reads them from the folder, and records them there first if they are missing."""
    file = recordings / f"{client.agent.name}.json"
    if not file.exists():
        file.write_text(json.dumps(await _record(client, (recordings / client.agent.name).absolute())))
    return {
        name: Conversation(Script(*script), [[Request(*request) for request in turn] for turn in turns])
        for name, (script, turns) in json.loads(file.read_text()).items()
    }


async def _record(client: Client, home: Path) -> dict[str, Conversation]:
    recorder, conversations = _Recorder(), {}
    home.mkdir(parents=True)
    async with (
        listening(recorder.as_the_server, Listen(port=0)) as (_, server_port),
        listening(recorder.as_the_proxy, Listen(port=0)) as (_, port),
    ):
        command = [sys.executable, "-m", "proxy", f"--upstream=http://127.0.0.1:{server_port}"]
        with running("proxy", lambda port: [*command, f"--port={port}"], home) as proxy:
            recorder.proxy = proxy.url
            for name, plan in _PLANS.items():
                (folder := home / name).mkdir()
                recorder.script = Script(str(folder), plan.reads)
                recorder.script.write_files()
                if plan.in_git:
                    _make_repository(folder)
                turns = []
                async with chat_with(client, f"http://127.0.0.1:{port}/v1", folder) as ask:
                    for question in plan.questions:
                        recorder.requests = []
                        await asyncio.wait_for(ask(question), _SECONDS_FOR_A_TURN)
                        turns.append(recorder.requests)
                conversations[name] = Conversation(recorder.script, turns)
    return conversations


def _make_repository(folder: Path) -> None:
    """Its branch, commit, remote and files are all its own."""
    name = folder.name
    git = ["git", "-c", "user.name=Ada", "-c", "user.email=ada@example.invalid", "-c", "commit.gpgsign=false"]
    (folder / f"{name}.txt").write_text("Not committed yet.\n")
    for arguments in (
        ["init", "--quiet", f"--initial-branch={name}-work"],
        ["commit", "--quiet", "--allow-empty", f"--message=Begin {name}"],
        ["remote", "add", "origin", f"https://github.com/example/{name}.git"],
    ):
        subprocess.run([*git, *arguments], cwd=folder, check=True)
