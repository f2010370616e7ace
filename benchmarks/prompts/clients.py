"""Puts questions to a real agent, which runs with the settings that `launch` gives it."""

import asyncio
import contextlib
import itertools
import json
import os
import signal
import subprocess
from collections.abc import AsyncIterator, Awaitable, Callable
from pathlib import Path
from typing import Any, NamedTuple

from proxy.agents.base import KEY_VARIABLE, Agent, Served
from proxy.agents.claude_code import CLAUDE_CODE
from proxy.agents.codex import CODEX
from proxy.agents.copilot import COPILOT_CLI
from proxy.agents.opencode import OPENCODE
from proxy.jsonio import Json
from proxy.wire.models import Capabilities

MODEL = "model"
CONTEXT = 262_144
_INSTALLED = Path(__file__).parents[2] / "tests/live/clients/node_modules"
_OFFLINE = {"COPILOT_AUTO_UPDATE": "false"} | {
    f"OPENCODE_DISABLE_{what}": "true" for what in ("MODELS_FETCH", "AUTOUPDATE", "DEFAULT_PLUGINS")
}

Ask = Callable[[str], Awaitable[None]]  # returns once the agent has answered


class Client(NamedTuple):
    agent: Agent
    binary: str  # a glob
    starts: str  # the arguments before a first question
    continues: str | None  # and before a later one. With None, one process gets all by the Agent Client Protocol


_CODEX_EXEC = "exec -c analytics.enabled=false --skip-git-repo-check -s danger-full-access"
CLIENTS = [
    Client(CLAUDE_CODE, "@anthropic-ai/claude-code-*/claude", "-p", "--continue -p"),
    Client(CODEX, "@openai/codex-*/vendor/*/bin/codex", _CODEX_EXEC, f"{_CODEX_EXEC} resume --last"),
    Client(COPILOT_CLI, "@github/copilot-*/copilot", "--acp", None),  # with --continue, it would forget its thoughts
    Client(OPENCODE, "opencode-*/bin/opencode", "run --title t", "run --continue"),
]


def chat_with(client: Client, url: str, folder: Path) -> contextlib.AbstractAsyncContextManager[Ask]:
    """One conversation in that folder, whose parent is the agent's home."""
    return (_in_a_process_each if client.continues else _in_one_process)(client, url, folder)


@contextlib.asynccontextmanager
async def _in_a_process_each(client: Client, url: str, folder: Path) -> AsyncIterator[Ask]:
    arguments = itertools.chain([client.starts], itertools.repeat(client.continues or ""))

    async def ask(question: str) -> None:
        async with _started(client, [*next(arguments).split(), question], url, folder) as process:
            assert process.stdin
            process.stdin.close()
            output, _ = await process.communicate()
        if process.returncode:
            raise SystemExit(f"{client.agent.title} failed:\n{output.decode()[-2000:]}")

    yield ask


@contextlib.asynccontextmanager
async def _in_one_process(client: Client, url: str, folder: Path) -> AsyncIterator[Ask]:
    async with _started(client, client.starts.split(), url, folder) as process:
        numbers = itertools.count()

        async def call(method: str, parameters: Json) -> Any:
            assert process.stdin and process.stdout
            request = {"jsonrpc": "2.0", "id": next(numbers), "method": method, "params": parameters}
            process.stdin.write(f"{json.dumps(request)}\n".encode())
            line = b""
            async for line in process.stdout:
                message = json.loads(line) if line.startswith(b"{") else {}
                if "result" in message:
                    return message["result"]
                if "id" in message:  # an error, or a question that nobody answers
                    break
            raise SystemExit(f"{client.agent.title} failed at {method}:\n{line.decode()[-2000:]}")

        await call("initialize", {"protocolVersion": 1})
        session = (await call("session/new", {"cwd": str(folder), "mcpServers": []}))["sessionId"]
        yield lambda text: call("session/prompt", {"sessionId": session, "prompt": [{"type": "text", "text": text}]})


@contextlib.asynccontextmanager
async def _started(
    client: Client, arguments: list[str], url: str, folder: Path
) -> AsyncIterator[asyncio.subprocess.Process]:
    if not (binary := min(_INSTALLED.glob(client.binary), default=None)):
        raise SystemExit(f"{client.agent.title} is missing. Run `npm install --ignore-scripts` in tests/live/clients.")
    assert client.agent.program
    environment = {"PATH": os.environ["PATH"], "HOME": str(folder.parent), KEY_VARIABLE: "unused"} | _OFFLINE
    served = Served(url, [Capabilities(MODEL, CONTEXT)], None, True, environment)
    settings = client.agent.program.launch(served, folder.parent, arguments)
    for file, text in settings.files.items():
        file.write_text(text)
    process = await asyncio.create_subprocess_exec(
        binary,
        *settings.arguments,
        cwd=folder,
        env=environment | {name: value for name, value in settings.variables.items() if value is not None},
        start_new_session=True,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        limit=2**24,
    )
    try:
        yield process
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        await process.wait()
