"""Real Ollama's context: nothing is cut in silence, and it is as large as the client, the config or `launch` asks."""

import json
import re
from datetime import UTC, datetime, timedelta
from itertools import product

import aiohttp
import pytest

from tests.launching import LAUNCH, Terminal, user_environment
from tests.live.ollama_server import BARE, URL, conversation
from tests.live.running_clients import installed
from tests.support import READ_TOOL, chat, run

STOCK_CONTEXT = 4096


def asking(messages, **more):
    return {"model": "tiny", "messages": messages, "stream": False} | more


async def tokens_read(client, body, path="/api/chat"):
    async with client.post(path, json=body) as response:
        assert response.status == 200, await response.text()
        return (await response.json())["prompt_eval_count"]


@pytest.mark.parametrize("fields", [{}, {"stream": True}, {"tools": [READ_TOOL]}], ids=["whole", "streamed", "tools"])
async def test_a_conversation_is_never_cut_and_one_that_fits_is_answered(ollama, command, fields):
    proxy = command(config={"defaults": {"ask_again": 0}})  # a retry's note would count as overhead
    async with aiohttp.ClientSession(proxy.url) as client:
        overhead = (await chat(client, asking(conversation(2), **fields))).usage["prompt_tokens"]
        fits = await chat(client, asking(conversation(1990 - overhead), **fields))
        assert 1985 <= fits.usage["prompt_tokens"] <= 2000
        one_long_turn = [{"role": "user", "content": "a" * 2100}]
        for messages in (conversation(2060 - overhead), conversation(20_000), one_long_turn):
            refused = await chat(client, asking(messages, **fields))
            assert refused.status == 400 and refused.error.startswith("prompt is too long: ")
            assert "> 2048 maximum" in refused.error and "OLLAMA_CONTEXT_LENGTH=65536" in refused.error
    await proxy.stop()
    assert [line["context"] for line in proxy.log("a prompt is too long")] == [2048] * 3
    assert "TASK" not in json.dumps(proxy.log())


async def test_ollamas_own_client_is_cut_as_by_ollama_alone_unless_it_asks_for_more(ollama, command):
    long_chat = asking(conversation(3000))
    async with aiohttp.ClientSession(command().url) as client:
        assert await tokens_read(client, long_chat) == await tokens_read(client, long_chat, f"{URL}/api/chat") < 2048
        assert (await client.post("/api/chat", json=long_chat | {"truncate": False})).status == 400
        assert await tokens_read(client, long_chat | {"options": {"num_ctx": 5000}}) > 3000
    assert [model["context_length"] for model in await ollama.loaded()] == [5000]


async def test_a_text_completion_is_not_cut(ollama, command):
    async with aiohttp.ClientSession(command().url) as client:
        response = await client.post("/v1/completions", json={"model": "tiny", "prompt": "a" * 3000})
        assert response.status == 400 and "> 2048 maximum" in await response.text()


async def test_a_model_that_was_asked_for_before_it_was_there_is_not_cut(ollama, command):
    async with aiohttp.ClientSession(command().url) as client:
        assert (await chat(client, asking(conversation(3000), model="new"))).status == 404
        await ollama.create("new")
        assert (await chat(client, asking(conversation(3000), model="new"))).status == 400


async def test_the_configs_context_is_asked_for(ollama, command):
    proxy = command(config={"upstreams": {"ollama": {"url": URL, "models": {"tiny": {"context": 5000}}}}})
    async with aiohttp.ClientSession(proxy.url) as client:
        assert (await chat(client, asking(conversation(3000)))).usage["prompt_tokens"] > 3000
        refused = await chat(client, asking(conversation(6000)))
    assert "> 5000 maximum" in refused.error and "in the proxy's config" in refused.error


async def test_a_retry_does_not_push_the_question_out(ollama, command):
    """The model answers only the retry's note, which ends in a full stop. Before that, it only thinks."""
    await ollama.create_reciting("mute", ["Hm", "</think>"], BARE, after_a_full_stop=["\n</think>", "ANSWER"])
    async with aiohttp.ClientSession(command().url) as client:

        async def reply_to(letters, path, streams):
            body = asking([{"role": "user", "content": "q" * letters}], model="mute", stream=streams)
            return await (await client.post(path, json=body)).text()

        for way in product(["/v1/chat/completions", "/api/chat"], [True, False]):
            assert "ANSWER" in await reply_to(100, *way)
            with_no_room_for_the_note = await reply_to(2030, *way)
            assert "Hm" in with_no_room_for_the_note and "ANSWER" not in with_no_room_for_the_note


async def test_a_reply_that_fills_the_context_ends_there(ollama, command):
    """Ollama would drop the prompt's beginning, and go on."""
    await ollama.create_reciting("long", ["</think>", *(f"w{n} " for n in range(100)), "END"])
    async with aiohttp.ClientSession(command().url) as client:
        short = await chat(client, asking(conversation(2), model="long"))
        got = await chat(client, asking(conversation(2000 - short.usage["prompt_tokens"]), model="long"))
    assert short.content.endswith("END")
    assert got.finish == "length" and got.content.startswith("w0 ") and "END" not in got.content


async def test_ollama_run_keeps_its_context_and_keep_alive(ollama, command):
    await ollama.create_reciting("paris", ["So", "</think>", "Paris"], "PARSER qwen3.5\nPARAMETER num_ctx 3000")
    proxy = command()
    assert "Paris" in await ollama.run("run", "--keepalive", "2h", "paris", "Hi", through=proxy)
    (model,) = await ollama.loaded()
    assert model["context_length"] == 3000 and seconds_left(model) > 7000
    await ollama.unload("paris", through=proxy)


async def test_ollama_run_keeps_a_context_that_is_set_at_its_prompt(ollama, command, home):
    await ollama.create_reciting("paris", ["So", "</think>", "Paris"])
    variables = user_environment(home, OLLAMA_HOST=command().url)
    with Terminal(["ollama", "run", "--keepalive", "2h", "paris"], env=variables) as terminal:
        await terminal.shows(">>>")
        assert seconds_left((await ollama.loaded())[0]) > 7000
        terminal.type("/set parameter num_ctx 5000\r")
        await terminal.shows("Set parameter")
        terminal.type("Hi\r")
        await terminal.shows("Paris")
        (model,) = await ollama.loaded()
    assert model["context_length"] == 5000 and seconds_left(model) > 7000


def seconds_left(model):
    return (datetime.fromisoformat(model["expires_at"]) - datetime.now(UTC)) / timedelta(seconds=1)


async def test_launch_has_a_stock_ollama_read_all_of_claude_codes_prompt(ollama, home):
    ollama.restart(context=None)
    await ollama.create_reciting("paris", ["So", "</think>", "Paris"])
    await ollama.run("run", "paris", "Hi")
    assert [model["context_length"] for model in await ollama.loaded()] == [STOCK_CONTEXT]
    (home / "bin").mkdir()
    (home / "bin/claude").symlink_to(installed("@anthropic-ai/claude-code-*/claude"))
    question = "q" * (3 * STOCK_CONTEXT)  # a token for each letter
    claudes = ["--system-prompt", "Be brief", "--tools", "Read", "--output-format", "json", "-p", question]
    result = await run(*LAUNCH, "claude", "--model", "paris", "--", *claudes, cwd=home, env=user_environment(home))
    assert result.returncode == 0, result.stderr
    answer = json.loads(result.stdout)
    assert answer["result"] == "Paris" and answer["usage"]["input_tokens"] > len(question)
    said = int(re.search(r"([\d,]+) tokens", result.stderr)[1].replace(",", ""))
    assert [model["context_length"] for model in await ollama.loaded()] == [said]


async def test_the_status_page_keeps_a_conversation_that_was_too_long_until_its_advice_is_taken(ollama, command, page):
    async def warnings():
        await page.goto(f"{proxy.url}/_proxy/")
        while "has not answered" in await page.content():  # on a busy machine, Ollama may miss the page's second
            await page.reload()
        return await page.locator("p:has(b)").all_inner_texts()

    await ollama.run("rm", "tiny")
    await ollama.create_reciting("tiny", ["So", "</think>", "Paris"])  # it has tools
    proxy = command()
    assert await warnings() == []
    async with aiohttp.ClientSession(proxy.url) as client:
        assert (await chat(client, asking(conversation(2500)))).status == 400
        small, too_long = await warnings()
        assert "too small for" in small
        assert "context of 2,048 tokens: 1." in too_long and "OLLAMA_CONTEXT_LENGTH=65536" in too_long
        await ollama.unload("tiny")
        assert too_long in await warnings()
        ollama.restart(context=65536)
        assert (await chat(client, asking(conversation(2500)))).content == "Paris"
        assert await warnings() == []
        await ollama.unload("tiny")
        assert await warnings() == []
