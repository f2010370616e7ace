"""llama-server on a random model, and a stand-in before it that counts what each prompt makes it read."""

import asyncio
import contextlib
import json
import re
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import aiohttp
from aiohttp import web

from benchmarks.prepare import LLAMA_MODELS
from benchmarks.prompts.clients import CONTEXT, MODEL
from benchmarks.prompts.script import LLAMA_HEADERS, Script
from benchmarks.random_model import write_random_model
from benchmarks.servers import Server, running, until_healthy
from benchmarks.tap import one_off_session
from proxy.jsonio import Json
from proxy.request.read_ahead import READ_AHEAD_HEADER


class Template(NamedTuple):
    file: str
    vocabulary: str  # llama.cpp's source has none of GLM's or gpt-oss's
    first_token: str = "a"  # that the model must write. At one that no reply can begin with, the server fails


TEMPLATES = {
    "Qwen3.5": Template("Qwen3.5-4B", "qwen35"),
    "Gemma 4": Template("google-gemma-4-31B-it", "gemma-4"),
    "GLM-4.7": Template("GLM-4.7-Flash", "qwen35"),
    "gpt-oss": Template("openai-gpt-oss-120b", "qwen35", "<|channel|>"),
}
_PAUSE_SECONDS = 2.5


class Count(NamedTuple):
    """In tokens."""

    read: int
    prompt: int

    def __str__(self) -> str:
        return f"{self.read:,} ({self.read / self.prompt:.1%})"


class RefusedError(Exception):
    """A request got an error, so nothing can be counted."""


class Counter:
    """Has llama-server read each prompt, and gives the script's reply in place of the random model's."""

    _session: aiohttp.ClientSession

    def __init__(self, start: Callable[[], contextlib.AbstractContextManager[Server]], first_token: str) -> None:
        self._first_token = first_token
        self._one_token: Json = {"stream": False, "max_tokens": 1, "max_output_tokens": 1}
        self._start = start
        self._server = contextlib.AsyncExitStack()
        self._busy = asyncio.Lock()
        self.script = Script("", 0)
        self.waited_for: list[Count] = []  # so not what was read ahead

    async def handle(self, request: web.BaseRequest) -> web.StreamResponse:
        data = await request.content.read()
        if request.path not in ("/v1/chat/completions", "/v1/messages", "/v1/responses"):
            return await _relayed(await self._session.request(request.method, request.rel_url, data=data))
        body = json.loads(data)
        async with self._busy:
            answer = await self._session.post(request.path, json=body | self._one_token)
            if not answer.ok:  # the proxy may mend it
                return await _relayed(answer)
            count = _count_in(await answer.json())
        if READ_AHEAD_HEADER not in request.headers:
            self.waited_for.append(count)
        return self.script.reply(body) if request.path == "/v1/chat/completions" else web.Response()

    async def pause(self) -> None:
        """Lasts until the server has nothing left to read, as if the user were reading or typing."""
        await asyncio.sleep(_PAUSE_SECONDS)
        async with self._busy:
            pass

    async def restart_the_server(self) -> None:
        """Also starts it for the first time."""
        async with self._busy:
            await self.aclose()
            server = self._server.enter_context(self._start())
            await until_healthy(server.url, tries=200)
            self._session = await self._server.enter_async_context(one_off_session(server.url))
            answer = await self._session.post("/tokenize", json={"content": self._first_token, "parse_special": True})
            self._one_token["logit_bias"] = [[token, 100] for token in (await answer.json())["tokens"]]

    async def aclose(self) -> None:
        await self._server.aclose()


async def _relayed(answer: aiohttp.ClientResponse) -> web.Response:
    body = await answer.read()
    return web.Response(status=answer.status, body=body, content_type=answer.content_type, headers=LLAMA_HEADERS)


def _count_in(answer: Json) -> Count:
    """`prompt_n`. In Messages and Responses, llama-server gives it only as part of the usage."""
    if timings := answer.get("timings"):
        return Count(timings["prompt_n"], timings["prompt_n"] + timings["cache_n"])
    usage = answer["usage"]
    if "cache_read_input_tokens" in usage:
        return Count(usage["input_tokens"], usage["input_tokens"] + usage["cache_read_input_tokens"])
    return Count(usage["input_tokens"] - usage["input_tokens_details"]["cached_tokens"], usage["input_tokens"])


def counter_for(llama_server: Path, template_name: str, kind: str, folder: Path) -> Counter:
    """Writes the model. Its server has one slot, and otherwise the default cache."""
    name, vocabulary, first_token = TEMPLATES[template_name]
    template, model = LLAMA_MODELS / f"templates/{name}.jinja", folder / "random.gguf"
    markers = re.findall(r"<\|\w+\|>", template.read_text())
    write_random_model(model, kind, LLAMA_MODELS / f"ggml-vocab-{vocabulary}.gguf", CONTEXT, markers)
    command = [str(llama_server.absolute()), "--model", str(model), "--alias", MODEL, "--ctx-size", str(CONTEXT)]
    command += ["--chat-template-file", str(template), "--parallel", "1", "--threads", "1"]
    command += ["--flash-attn", "off"]  # which is very slow at this width
    return Counter(partial(running, "llama-server", lambda port: [*command, "--port", str(port)], folder), first_token)
