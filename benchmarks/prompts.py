"""How much of an agent's first prompt a server has to read, in a first conversation and in a second.

Each real client is started twice in one folder, and its first request with tools is kept. llama-server then gets both,
and counts. Only its tokenizer, template and cache matter here, so it runs one small layer of random weights.
"""

import argparse
import asyncio
import contextlib
import json
import os
import re
import shlex
import signal
import socket
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from aiohttp import web

from benchmarks import prepare
from benchmarks.random_model import write_random_model
from benchmarks.servers import running, until_healthy
from benchmarks.tap import one_off_session
from proxy.config.schema import Listen
from proxy.server.run import listening

_ROOT = Path(__file__).parent.parent
_INSTALLED = _ROOT / "tests/live/clients/node_modules"
_CONTEXT = 65536
_QUESTIONS = ("Say hello", "What does this project do?")
_CLAUDE = "@anthropic-ai/claude-code-*/claude"
# Each client's program, its arguments, and where its settings go.
_CLIENTS = {
    "claude-code": (_CLAUDE, "--permission-mode default -p", None),
    "claude-code --tools": (_CLAUDE, "--tools Read,Edit,Write,Bash --permission-mode default -p", None),
    "codex": ("@openai/codex-*/vendor/*/bin/codex", "exec --skip-git-repo-check", ".codex/config.toml"),
    "copilot-cli": ("@github/copilot-*/copilot", "--disable-client-telemetry -p", None),
    "opencode": ("opencode-*/bin/opencode", "run --title t", "opencode.json"),
}
_OFFLINE = {"COPILOT_OFFLINE": "true", "COPILOT_AUTO_UPDATE": "false"} | {
    f"OPENCODE_DISABLE_{what}": "true" for what in ("MODELS_FETCH", "AUTOUPDATE", "DEFAULT_PLUGINS")
}

Request = tuple[str, dict[str, Any]]  # the path and the body


def add_options(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("--only prompts; it also takes --gguf, for the tokenizer, and --llama-server")
    group.add_argument("--template", metavar="FILE", type=Path, default=prepare.QWEN_TEMPLATE)


class _Recorder:
    """Stands in for the server."""

    def __init__(self) -> None:
        self.requests: asyncio.Queue[Request] = asyncio.Queue()

    async def handle(self, request: web.BaseRequest) -> web.StreamResponse:
        if request.path == "/v1/models":
            return web.json_response({"data": [{"id": "model", "context_length": _CONTEXT}]})
        if request.method == "POST" and (body := json.loads(await request.content.read())).get("tools"):
            self.requests.put_nowait((request.path, body))
            await asyncio.Event().wait()
        return web.Response(status=404)


def _profiles() -> str:
    """The YAML in the manual that keeps only the core tools."""
    blocks = re.findall(r"```yaml\n(.*?)```", (_ROOT / "docs/prompts.md").read_text(), re.DOTALL)
    return next((str(block) for block in blocks if "only_tools" in block), "{}")


async def _first_requests(client: str, url: str, recorder: _Recorder, home: Path) -> list[Request]:
    pattern, arguments, settings_file = _CLIENTS[client]
    setup = shlex.join([sys.executable, "-m", "proxy", "setup", client.split()[0], "--upstream", url])
    setup += f" | sed s,http://127.0.0.1:8081,{url},"  # so that it goes to the server alone too
    (home / ".codex").mkdir(parents=True)
    script = f"{setup} > {settings_file}" if settings_file else f'eval "$({setup})"'
    requests = []
    for question in _QUESTIONS:
        start = f"{shlex.quote(str(min(_INSTALLED.glob(pattern))))} {arguments} {shlex.quote(question)}"
        variables = {"PATH": os.environ["PATH"], "HOME": str(home), "PYTHONPATH": str(_ROOT)} | _OFFLINE
        log = home.with_suffix(".log")
        with log.open("wb") as output:
            quiet: dict[str, Any] = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
            process = subprocess.Popen(
                ["sh", "-c", f"{script}; {start}"], cwd=home, env=variables, process_group=0, **quiet
            )
        try:
            while recorder.requests.empty():
                if process.poll() is not None:
                    raise SystemExit(f"{client} ended before it asked:\n{log.read_text()[-2000:]}")
                await asyncio.sleep(0.1)
            requests.append(recorder.requests.get_nowait())
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
    return requests


async def _tokens(url: str, request: Request, *, from_cache: bool) -> tuple[int, int]:
    """The prompt's size, and how much of it was cached, as the server counts them in that API."""
    path, body = request
    body = body | {"stream": False, "max_tokens": 1, "max_output_tokens": 1}
    async with one_off_session(url) as session:
        if not from_cache:
            await session.post("/completion", json={"prompt": "-", "n_predict": 1, "cache_prompt": False})
        answer = await (await session.post(path, json=body)).json()
    if not (usage := answer.get("usage")):
        raise SystemExit(f"llama-server refused {path}: {answer}")
    if "cache_read_input_tokens" in usage:
        return usage["input_tokens"] + usage["cache_read_input_tokens"], usage["cache_read_input_tokens"]
    kind = "prompt" if "prompt_tokens" in usage else "input"
    return usage[f"{kind}_tokens"], usage[f"{kind}_tokens_details"]["cached_tokens"]


async def run_prompts(options: argparse.Namespace) -> None:
    if [name for _, name in socket.if_nameindex() if name != "lo" and not name.endswith(("tunl0", "sit0"))]:
        raise SystemExit("This starts other people's clients, so it needs a network with only loopback.")
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        write_random_model(folder / "random.gguf", options.gguf, _CONTEXT)
        llama = [str(options.llama_server.absolute()), "--model", str(folder / "random.gguf"), "--parallel", "1"]
        llama += ["--ctx-size", str(_CONTEXT), "--cache-ram", "0", "--chat-template-file", str(options.template)]
        server = stack.enter_context(running("llama-server", lambda port: [*llama, "--port", str(port)], folder))
        await until_healthy(server.url, tries=200)
        print("| Client | Column | First prompt | Read again in a second conversation |\n|---|---|---|---|")
        for client in [name for name in _CLIENTS if re.search(options.rows, name)]:
            configs = {"server alone": None, "think-proxy": "{}", "core tools": _profiles()}
            for title, config in configs.items():
                first, second = await _requests_through(client, config, folder / f"{client}-{len(title)}")
                await _tokens(server.url, first, from_cache=False)
                size, cached = await _tokens(server.url, second, from_cache=True)
                print(f"| {client} | {title} | {size:,} | {size - cached:,}, or {1 - cached / size:.1%} |", flush=True)


async def _requests_through(client: str, config: str | None, home: Path) -> list[Request]:
    """With no config, there is no proxy."""
    recorder = _Recorder()
    with contextlib.ExitStack() as stack:
        async with listening(recorder.handle, Listen(port=0)) as (_, port):
            url = f"http://127.0.0.1:{port}"
            if config:
                (file := home.with_suffix(".yaml")).write_text(config)
                proxy = [sys.executable, "-m", "proxy", f"--upstream={url}", f"--config={file}"]
                url = stack.enter_context(running("proxy", lambda port: [*proxy, f"--port={port}"], home.parent)).url
            return await _first_requests(client, url, recorder, home)
