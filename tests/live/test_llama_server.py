"""The real command in front of real llama-server, driven by the `openai` and `ollama` clients."""

import asyncio
import contextlib
import json

import aiohttp
import ollama
import openai
import pytest
from playwright.async_api import TimeoutError as BrowserTimeout

from tests.live.llama import CONTEXT, Llama, always, saying
from tests.support import HI, READ_TOOL, STREAM, chat, events_of, think_proxy, until

THOUGHT = "<think>\nplan\n</think>\n\nParis"
either_way = pytest.mark.parametrize("stream", [True, False], ids=["streamed", "whole"])


async def ask(server, text, stream, **more):
    """The reasoning, the answer and the finish."""
    async with openai.AsyncOpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0) as client:
        reply = await client.chat.completions.create(**HI, stream=stream, extra_body=saying(text) | more)
        choices = [choice async for chunk in reply for choice in chunk.choices] if stream else reply.choices
    parts = [choice.delta if stream else choice.message for choice in choices]
    texts = ("".join(getattr(part, key, None) or "" for part in parts) for key in ("reasoning_content", "content"))
    return *texts, choices[-1].finish_reason


@either_way
async def test_the_proxy_on_a_raw_server_equals_llama_servers_own_split(command, splitting, inline, stream):
    proxies = [command("--upstream", server.url) for server in (inline, splitting)]
    for text, more in [
        (THOUGHT, {}),
        ("<think>\nabc\n</think>\n\n  indented", {}),
        ("<think>\nun café 🙂 <b>\n\nmore\n</think>\n\nUse </think> and <think> 🙂", {}),
        ("No block at all", {}),
        (THOUGHT, {"max_tokens": 11}),
    ]:
        expected = await ask(splitting, text, stream, **more)
        assert bool(expected[0]) == text.startswith("<think>")
        assert [await ask(proxy, text, stream, **more) for proxy in proxies] == [expected] * 2


@either_way
@pytest.mark.parametrize("mode", ["splitting", "inline"])
async def test_start_strings(command, request, mode, stream):
    proxy = command("--upstream", request.getfixturevalue(mode).url, "--start-string", "</think>")
    assert await ask(proxy, THOUGHT, stream) == ("", "Paris", "stop")
    for text in (THOUGHT, "<thinking>plan</thinking>Paris"):
        assert await ask(proxy, text, stream, start_strings=["</think>", "</thinking>"]) == ("", "Paris", "stop")


@either_way
async def test_stop_strings(command, splitting, stream):
    proxy = command("--upstream", splitting.url)
    for stop in ("", [""], ["", "zzz"]):
        assert await ask(proxy, THOUGHT, stream, stop=stop) == ("plan\n", "Paris", "stop")
    proxy = command("--upstream", splitting.url, config={"defaults": {"stop_scope": "answer"}})
    assert await ask(proxy, THOUGHT, stream, stop="a") == ("plan\n", "P", "stop")


async def test_usage_after_a_stop_string_is_llama_servers(command, splitting):
    proxy = command("--upstream", splitting.url, config={"defaults": {"stop_scope": "answer"}})
    body = HI | saying("ab END" + " more" * 50) | {"stop": "END"}
    async with aiohttp.ClientSession() as client:
        ours, theirs = [(await chat(client, body, f"{s.url}/v1/chat/completions")).usage for s in (proxy, splitting)]
    assert ours == {key: theirs[key] for key in ("prompt_tokens", "completion_tokens", "total_tokens")}


@either_way
@pytest.mark.parametrize("path", ["/v1/completions", "/completion", "/completions"])
async def test_the_text_routes(command, splitting, path, stream):
    body = saying("plan</think>\nParis") | {"prompt": "Q<think>", "stream": stream, "reasoning_format": "drop"}
    async with aiohttp.ClientSession(command("--upstream", splitting.url).url) as client:
        response = await client.post(path, json=body)
        events = events_of(await response.read()) if stream else [await response.json()]
    assert "".join(one["choices"][0]["text"] if "choices" in one else one["content"] for one in events) == "Paris"


async def send_from_web_ui(page, url, question):
    """Types the question until the page has sent it.

    While it starts, build 9222's page ignores Enter, or fails with "No active conversation" before any request.
    """
    for _ in range(12):
        await page.goto(url, wait_until="networkidle")
        await page.get_by_text("tiny", exact=True).first.wait_for()
        await page.locator("textarea").first.fill(question)
        with contextlib.suppress(BrowserTimeout):
            async with page.expect_request("**/v1/chat/completions", timeout=8000):
                await page.keyboard.press("Enter")
            return
    pytest.fail("the page never sent the question")


async def test_the_web_ui_chats(command, inline, page):
    proxy = command("--upstream", inline.url, config=always(THOUGHT))
    await send_from_web_ui(page, proxy.url, "Capital of France?")
    await page.get_by_text("Paris", exact=True).wait_for()
    assert "</think>" not in await page.inner_text("body")


async def test_the_ollama_client(command, inline):
    text = '<think>\nplan\n</think>\n\n<tool_call>\n{"name": "read", "arguments": {"path": "a"}}\n</tool_call>'
    # llama-server takes a grammar only without tools, so a second proxy takes them out behind the first.
    edits = {"set": saying(text), "remove": ["tools"]}
    behind = command("--upstream", inline.url, config={"defaults": {"request": edits, "think": False}})
    client = ollama.AsyncClient(command("--upstream", behind.url).url)
    assert [model.model for model in (await client.list()).models] == ["tiny"]
    shown = await client.show("tiny")
    assert (shown.capabilities, shown.modelinfo["llama.context_length"]) == (
        ["completion", "tools", "thinking"],
        CONTEXT,
    )
    message = (await client.chat("tiny", HI["messages"], tools=[READ_TOOL])).message
    assert (message.thinking, message.tool_calls[0].function.arguments) == ("plan\n", {"path": "a"})


async def test_router_mode(command, models):
    with Llama(models, router=True) as router:
        client = ollama.AsyncClient(command("--upstream", router.url, config=always(THOUGHT)).url)
        assert (await client.show("tiny")).modelinfo["llama.context_length"] == CONTEXT
        assert not (await client.ps()).models  # asking loaded nothing
        assert (await client.chat("tiny", HI["messages"])).message.content == "Paris"
        assert [(model.model, model.context_length) for model in (await client.ps()).models] == [("tiny", CONTEXT)]


@pytest.mark.parametrize(("opened", "finding"), [("auto", "split:"), (True, "inline:")])
async def test_the_probe(inline, tmp_path, opened, finding):
    config = always(THOUGHT)
    config["defaults"]["think"] = {"opened": opened}
    (file := tmp_path / "config.yaml").write_text(json.dumps(config))
    result = await think_proxy("check", "--probe", "--config", file, "--upstream", inline.url)
    assert result.returncode == 0 and finding in result.stdout and "Probing tiny" in result.stderr


async def test_killing_the_first_of_two_servers_fails_no_later_request(command, models, splitting):
    with Llama(models) as first:
        proxy = command(
            config={"upstreams": {"a": first.url, "b": splitting.url}, "routes": [{"upstream": ["a", "b"]}]}
        )
        async with aiohttp.ClientSession(proxy.url) as client:

            async def answers():
                bodies = [body | saying(THOUGHT) for body in (HI, STREAM)] * 5
                return {got.content for got in await asyncio.gather(*(chat(client, body) for body in bodies))}

            assert await answers() == {"Paris"}
            first.process.kill()
            first.process.wait()
            assert await answers() == await answers() == {"Paris"}
    await until(lambda: len(proxy.log("request")) >= 20)
    assert [line["upstream"] for line in proxy.log("request")][:20] == ["a"] * 10 + ["b"] * 10
