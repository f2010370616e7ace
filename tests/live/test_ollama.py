"""Real Ollama as the upstream, on its default port, with a model that has no tools and cannot think."""

import json
import subprocess

import aiohttp
import pytest

from tests.support import (
    READ_TOOL,
    STREAM,
    chat,
    environment,
    program,
    require_isolation,
    run,
    think_proxy,
    wait_for_port,
)

PORT = 11434


@pytest.fixture
async def ollama(models, tmp_path):
    require_isolation()
    variables = environment(HOME=str(tmp_path), OLLAMA_HOST=f"127.0.0.1:{PORT}", OLLAMA_CONTEXT_LENGTH="2048")
    template = 'TEMPLATE "{{ .System }} {{ .Prompt }}"'
    (tmp_path / "Modelfile").write_text(f"FROM {models / 'tiny.gguf'}\n{template}\nPARAMETER num_predict 3\n")
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen([program("ollama"), "serve"], env=variables | {"OLLAMA_NO_CLOUD": "1"}, **quiet) as server:
        try:
            wait_for_port(PORT, server)
            assert (await run(program("ollama"), "create", "tiny", cwd=tmp_path, env=variables)).returncode == 0
            yield
        finally:
            server.terminate()


def asking(words, **more):
    return STREAM | {"model": "tiny", "messages": [{"role": "user", "content": words}]} | more


async def test_it_is_found_and_described_truthfully(ollama, command):
    proxy = command(config={"defaults": {"tools_as_text": "never"}})
    assert "4096 is assumed" in (await think_proxy("check")).stdout
    result = await think_proxy("setup", "codex", "--port", proxy.port, "--model", "tiny")
    assert "model_context_window = 2048" in result.stdout and "OLLAMA_CONTEXT_LENGTH=65536" in result.stderr
    async with aiohttp.ClientSession(proxy.url) as client:
        for name in ("tiny", "tiny:latest"):
            shown = await (await client.post("/api/show", json={"model": name})).json()
            assert (shown["capabilities"], shown["model_info"]["llama.context_length"]) == (["completion"], 2048)


async def test_setup_loads_the_model_to_learn_its_context(ollama):
    assert "model_context_window = 2048" in (await think_proxy("setup", "codex")).stdout


async def test_a_request_like_claude_codes_is_answered(ollama, command):
    fields = {"thinking": {"type": "adaptive"}, "output_config": {"effort": "high"}, "max_tokens": 3, "stream": False}
    body = asking("Hi", tools=[{"name": "Read", "input_schema": {"type": "object"}}], **fields)
    async with aiohttp.ClientSession(command().url) as client, client.post("/v1/messages", json=body) as response:
        assert response.status == 200, await response.text()
        assert (await response.json())["usage"]["input_tokens"] > 300  # so it was shown the tool


async def test_an_agents_prompt_is_never_cut_in_silence(ollama, command):
    proxy = command()
    async with aiohttp.ClientSession(proxy.url) as client:
        refused = await chat(client, asking("word " * 3000, tools=[READ_TOOL]))
        assert refused.status == 400 and "OLLAMA_CONTEXT_LENGTH" in refused.error
        assert refused.error.startswith("prompt is too long: 2519 tokens > 2048 maximum")
        for body in (
            asking("word " * 3000),
            asking("Hi", tools=[READ_TOOL]),
            asking("word " * 1000, tools=[READ_TOOL]),
        ):
            assert (await chat(client, body)).status == 200  # a token of this model is one letter
        assert "cut to fit its context: 1." in await (await client.get("/_proxy/")).text()
    await proxy.stop()
    assert [line["context"] for line in proxy.log("Ollama cut")] == [2048]
    assert "word" not in json.dumps(proxy.log())
