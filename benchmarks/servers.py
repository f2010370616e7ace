"""Starts the upstream and the proxies, and reads their CPU time and memory. Linux only."""

import asyncio
import contextlib
import json
import os
import secrets
import shutil
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import aiohttp
import psutil

OURS = "think-proxy"
KEY = f"sk-{secrets.token_hex(32)}"  # LiteLLM does not start without one; the others pass it on
_CORES = os.sched_getaffinity(0)
_NGINX = """
daemon off; master_process off; pid {folder}/nginx.pid; error_log stderr;
events {{ worker_connections 8192; }}
http {{
  access_log {folder}/access.log;
  client_max_body_size 64m; client_body_buffer_size 8m; keepalive_requests 1000000;
  client_body_temp_path {folder}; proxy_temp_path {folder};
  fastcgi_temp_path {folder}; uwsgi_temp_path {folder}; scgi_temp_path {folder};
  upstream model {{ server {upstream}; keepalive 256; }}
  server {{
    listen 127.0.0.1:{port} backlog=2048;
    location / {{
      proxy_pass http://model; proxy_http_version 1.1; proxy_set_header Connection ""; proxy_buffering off;
    }}
  }}
}}
"""


@dataclass
class Server:
    name: str
    url: str
    process: psutil.Process

    def cpu(self) -> float:
        """Seconds, user and system, from the process's CPU clock, which is finer than ticks."""
        return time.clock_gettime(~self.process.pid << 3 | 2)  # the id that clock_getcpuclockid gives

    def memory(self) -> int:
        return int(self.process.memory_info().rss)


def _command(name: str, port: int, upstream: str, folder: Path, litellm: str | None) -> list[str]:
    match name:
        case "upstream" | "ollama_upstream":
            return [sys.executable, "-m", f"benchmarks.{name}", str(port)]
        case "passthrough":
            return [sys.executable, "-m", "benchmarks.passthrough", str(port), upstream]
        case "nginx":
            config = folder / f"nginx-{port}.conf"
            config.write_text(_NGINX.format(folder=folder, port=port, upstream=upstream.removeprefix("http://")))
            return [shutil.which("nginx") or "/usr/sbin/nginx", "-e", "stderr", "-c", str(config)]
        case "litellm" if litellm:
            model = {"model": "custom_openai/*", "api_base": f"{upstream}/v1", "api_key": "none"}
            settings = {"model_list": [{"model_name": "*", "litellm_params": model}]}
            config = folder / "litellm.yaml"
            config.write_text(json.dumps(settings | {"litellm_settings": {"telemetry": False, "drop_params": True}}))
            return [litellm, f"--config={config}", "--host=127.0.0.1", f"--port={port}", "--telemetry=False"]
    return [sys.executable, "-m", "proxy", "--port", str(port), "--upstream", upstream]


@contextlib.contextmanager
def running(name: str, command: Callable[[int], list[str]], folder: Path, cwd: Path | None = None) -> Iterator[Server]:
    """`command` is given a free port. The server is handed over once it listens there."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    environment = {key: value for key, value in os.environ.items() if not key.startswith("THINK_PROXY_")}
    environment |= {"LITELLM_LOCAL_MODEL_COST_MAP": "True", "LITELLM_MASTER_KEY": KEY}
    log = folder / f"{name}-{port}.log"
    with log.open("wb") as output:
        process = subprocess.Popen(command(port), stdout=output, stderr=output, env=environment, cwd=cwd)
    try:
        deadline = time.monotonic() + 120
        while True:
            with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port)):
                break
            if process.poll() is not None or time.monotonic() > deadline:
                raise SystemExit(f"{name} did not start:\n{log.read_text()[-2000:]}")
            time.sleep(0.1)
        yield Server(name, f"http://127.0.0.1:{port}", psutil.Process(process.pid))
    finally:
        process.kill()
        process.wait()


@contextlib.contextmanager
def started(
    name: str, folder: Path, upstream: str = "", litellm: str | None = None, baseline: Path | None = None
) -> Iterator[Server]:
    """The proxy under test has the last core to itself; the upstream and the client share the others."""
    command = partial(_command, name, upstream=upstream, folder=folder, litellm=litellm)
    with running(name, command, folder, baseline if name == "baseline" else None) as server:
        cores = sorted(_CORES)
        server.process.cpu_affinity((cores[:-1] or cores) if name.endswith("upstream") else cores[-1:])
        os.sched_setaffinity(0, cores[:-1] or cores)
        yield server


async def until_healthy(url: str, tries: int) -> None:
    for _ in range(tries):
        try:
            async with aiohttp.request("GET", f"{url}/health", raise_for_status=True):
                return
        except aiohttp.ClientError:
            await asyncio.sleep(0.5)
    raise SystemExit("llama-server does not answer.")
