"""Real Ollama as the upstream: finding it, and learning about its models."""

import aiohttp
import pytest

from tests.live.ollama_server import URL, conversation
from tests.support import READ_TOOL, ROOT, STREAM, chat, environment, run, think_proxy


def asking(words, **more):
    return STREAM | {"model": "tiny", "messages": [{"role": "user", "content": words}]} | more


async def test_it_is_found_and_described_truthfully(ollama, command):
    proxy = command(config={"defaults": {"tools_as_text": "never"}})
    report = (await think_proxy("check")).stdout
    assert "assumed" not in report and "tiny:latest" in report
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


async def test_a_models_own_context_is_the_setting_to_change(ollama):
    await ollama.create("tiny", "PARAMETER num_ctx 3000")
    report = (await think_proxy("check")).stdout
    assert "3,000 tokens" in report and "PARAMETER num_ctx 65536" in report and "OLLAMA_CONTEXT" not in report


@pytest.mark.parametrize("name", ["copy", "TINY", "sibling"])
async def test_a_copy_and_a_name_in_another_case_have_the_context_in_use(ollama, name):
    await ollama.run("cp", "tiny", "copy")
    await ollama.create("sibling", "SYSTEM Be brief.")
    for model in ("tiny", name):
        assert "model_context_window = 2048" in (await think_proxy("setup", "codex", "--model", model)).stdout


async def test_with_no_model_the_advice_is_to_get_one(ollama):
    await ollama.run("rm", "tiny")
    assert "ollama pull" in (await think_proxy("check")).stdout
    assert "ollama pull" in (await think_proxy("setup", "codex")).stderr


async def test_a_page_that_ollama_refuses_loads_no_model(ollama, command):
    async with aiohttp.ClientSession(command().url) as client:
        body = asking("", messages=conversation(2500), tools=[READ_TOOL])
        assert (await chat(client, body, headers={"Origin": "https://site.example"})).status == 403
        assert await ollama.loaded() == []
        assert (await chat(client, asking("Hi"), headers={"Origin": "vscode-file://vscode-app"})).status == 200


async def test_the_steps_for_systemd_give_a_proxy_that_finds_it(ollama, command, tmp_path):
    steps = (
        (ROOT / "docs/deployment.md").read_text().partition("for your user:\n\n```sh\n")[2].partition("systemctl")[0]
    )
    assert (await run("sh", "-ec", steps, cwd=ROOT, env=environment(HOME=str(tmp_path)))).returncode == 0
    unit = (tmp_path / ".config/systemd/user/think-proxy.service").read_text().replace("%h", str(tmp_path))
    _, *flags = unit.partition("ExecStart=")[2].partition("\n")[0].split()
    async with aiohttp.ClientSession(command(*flags).url) as client:
        assert (await chat(client, asking("Hi"))).status == 200


async def test_a_template_that_shows_only_the_last_message_is_no_full_context(ollama, command):
    last = "{{ $last := 0 }}{{ range .Messages }}{{ $last = .Content }}{{ end }}{{ $last }}"
    await ollama.create("last", f'TEMPLATE "{last}"')
    async with aiohttp.ClientSession(command().url) as client:
        assert (
            await chat(client, asking("", model="last", messages=conversation(900), tools=[READ_TOOL]))
        ).status == 200


@pytest.mark.parametrize("streams", [True, False], ids=["streamed", "whole"])
async def test_a_model_that_cannot_stop_thinking_shows_no_thought_as_its_answer(
    ollama, serve, long_hang_up_delay, streams
):
    await ollama.create_reciting("thinker", [*(f"SECRET{n} " for n in range(30)), "</think>", "Paris"])
    client = await serve(upstreams={"ollama": URL})
    question = asking("Hi", model="thinker", stream=streams)
    cut = await chat(client, question | {"max_tokens": 20})
    switched_off = await chat(client, question | {"reasoning_effort": "none"})
    assert (cut.content, cut.finish, switched_off.content) == ("", "length", "Paris")
