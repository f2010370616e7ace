"""Real Ollama as the upstream, on its default port, with a model that has no tools and cannot think."""

import json
import subprocess

import aiohttp
import pytest

from tests.live.recital import write_reciting_model
from tests.support import (
    READ_TOOL,
    ROOT,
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


class Ollama:
    def __init__(self, folder, model):
        self._folder, self._model = folder, model
        self._variables = environment(HOME=str(folder), OLLAMA_HOST=f"127.0.0.1:{PORT}", OLLAMA_NO_CLOUD="1")

    def start(self, context=2048):
        variables = self._variables | {"OLLAMA_CONTEXT_LENGTH": str(context)}
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        self._server = subprocess.Popen([program("ollama"), "serve"], env=variables, **quiet)
        wait_for_port(PORT, self._server)

    def stop(self):
        self._server.terminate()
        self._server.wait()

    async def run(self, *arguments):
        assert (await run(program("ollama"), *arguments, cwd=self._folder, env=self._variables)).returncode == 0

    async def create(self, name, more=""):
        template = 'TEMPLATE "{{ .System }} {{ .Prompt }} {{ .Response }}"'
        (self._folder / "Modelfile").write_text(f"FROM {self._model}\n{template}\nPARAMETER num_predict 3\n{more}")
        await self.run("create", name)

    async def create_reciting(self, name, pieces):
        """A model that has Qwen3.5's prompt and Ollama's own parser for it, and always says these pieces."""
        write_reciting_model(self._folder / f"{name}.gguf", pieces)
        (self._folder / "Modelfile").write_text(f"FROM ./{name}.gguf\nRENDERER qwen3.5\nPARSER qwen3.5")
        await self.run("create", name)


@pytest.fixture
async def ollama(models, tmp_path):
    require_isolation()
    (server := Ollama(tmp_path, models / "tiny.gguf")).start()
    try:
        await server.create("tiny")
        yield server
    finally:
        server.stop()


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


def conversation(size):
    """A token of this model is one letter. The tool takes some 600 more."""
    turns = [("user", "TASK " + "a" * (size // 2)), ("assistant", "b" * (size // 2)), ("user", "Go on")]
    return [{"role": role, "content": text} for role, text in turns]


async def test_an_agents_conversation_is_never_cut_and_one_that_fits_is_answered(ollama, command):
    proxy = command(config={"defaults": {"ask_again": 0}})  # a retry's note would count as overhead
    async with aiohttp.ClientSession(proxy.url) as client:
        whole = asking("", tools=[READ_TOOL], stream=False)
        short = await chat(client, whole | {"messages": conversation(2)})
        assert short.usage, short.error
        overhead = short.usage["prompt_tokens"]
        fits = await chat(client, whole | {"messages": conversation(1990 - overhead)})
        assert 1985 <= fits.usage["prompt_tokens"] <= 2000
        for messages in (
            conversation(2060 - overhead),
            conversation(20_000),
            [{"role": "user", "content": "a" * 2000}],
        ):
            refused = await chat(client, whole | {"messages": messages})
            assert refused.status == 400 and refused.error.startswith("prompt is too long: ")
            assert "> 2048 maximum" in refused.error and "OLLAMA_CONTEXT_LENGTH=65536" in refused.error
    await proxy.stop()
    assert [line["context"] for line in proxy.log("Ollama would cut")] == [2048] * 3
    assert "TASK" not in json.dumps(proxy.log())


async def test_the_status_page_tells_of_a_cut_and_its_advice_mends(ollama, command, page):
    async def warnings():
        await page.goto(f"{proxy.url}/_proxy/")
        return await page.locator("p:has(b)").all_inner_texts()

    proxy = command(config={"defaults": {"think": False}})
    (only,) = await warnings()
    assert "tiny:latest is not loaded" in only and "too small" not in only
    async with aiohttp.ClientSession(proxy.url) as client:
        assert (await chat(client, asking("", messages=conversation(2500)))).status == 200
        small, cut = await warnings()
        assert "opencode" in small and "Ollama would cut to fit: 1." in cut and "OLLAMA_CONTEXT_LENGTH=65536" in cut
        ollama.stop()
        ollama.start(65536)
        assert "2,048" not in str(await warnings()) and "cut" not in str(await warnings())
        await chat(client, asking("Hi"))
        assert "context" not in str(await warnings())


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
        assert (await (await client.get(f"http://127.0.0.1:{PORT}/api/ps")).json())["models"] == []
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
async def test_a_model_that_cannot_stop_thinking_shows_no_thought_as_its_answer(ollama, command, streams):
    await ollama.create_reciting("thinker", [*(f"SECRET{n} " for n in range(30)), "</think>", "Paris"])
    async with aiohttp.ClientSession(command().url) as client:
        question = asking("Hi", model="thinker", stream=streams)
        cut = await chat(client, question | {"max_tokens": 20})
        switched_off = await chat(client, question | {"reasoning_effort": "none"})
    assert (cut.content, cut.finish, switched_off.content) == ("", "length", "Paris")
