"""Replies are held to the real APIs' specs by `llm-comply`, and to what programs for those APIs expect."""

import asyncio
import json
import sys
from pathlib import Path

import aiohttp
import anthropic
import pytest

from tests.live.llama import Llama, saying
from tests.support import DONE, HI, READ_TOOL, call, chat, event, run, stream, think_proxy

USAGE = event({"choices": [], "usage": {"prompt_tokens": 9, "completion_tokens": 5, "total_tokens": 14}})
ONLY_X = {"logit_bias": [[3 + ord("x"), 100]]}


def reply_to(body):
    last = call(body["tools"][0]["function"]["name"], '{"location":"Paris"}') if body.get("tools") else "Hello"
    return [*stream("<think>plan</think>", last)[:-1], USAGE, DONE]


@pytest.mark.parametrize(
    ("api", "model", "unmet"),
    [
        pytest.param("openai-chat", "gpt-5", ["chat-error-handling"], id="chat"),
        pytest.param(
            "open-responses",
            "gpt-5",
            ["streaming-response", "streaming-usage", "compact-missing-model", "error-handling"],
            id="Responses",
        ),
        pytest.param("anthropic", "claude-sonnet-4", [], id="Messages"),
    ],
)
async def test_llm_comply(command, upstream, api, model, unmet):
    """Those that are unmet want a 400 for a request with no model or prompt, or other event names than OpenAI's."""
    upstream.script = reply_to
    url = command(config={"upstreams": {"u": {"url": upstream.url, "translate": "always"}}}).url
    tool = Path(sys.executable).with_name("llm-comply")
    report = json.loads((await run(tool, "--format", api, "-u", f"{url}/v1", "-k", "x", "-m", model, "--json")).stdout)
    failed = {one["id"]: one["errors"] for one in report["results"] if one["status"] != "passed"}
    assert list(failed) == unmet and len(report["results"]) >= 9, str(failed)[:1500]


async def test_the_first_block_is_the_text_and_a_prefill_is_not_in_it(command, splitting):
    messages = anthropic.AsyncAnthropic(base_url=command("--upstream", splitting.url).url, api_key="none").messages
    reply = await messages.create(**HI, max_tokens=99, extra_body=saying("<think>a</think>b"))
    assert reply.content[0].text == "b"
    prefilled = [*HI["messages"], {"role": "assistant", "content": "It is"}]
    reply = await messages.create(model="m", messages=prefilled, max_tokens=2, extra_body=ONLY_X)
    assert reply.content[0].text == "xx"
    async with messages.stream(model="m", messages=prefilled, max_tokens=2, extra_body=ONLY_X) as streamed:
        assert await streamed.get_final_text() == "xx"


@pytest.mark.parametrize(
    ("fields", "rules"),
    [
        pytest.param({"reasoning_format": "none"}, {}, id="the request keeps the tags"),
        pytest.param({}, {"think": {"opened": True}}, id="the config says opened"),
    ],
)
async def test_a_schema_works_under_a_template_that_opens_the_block(command, models, fields, rules):
    schema = {"type": "json_schema", "json_schema": {"name": "a", "schema": {"enum": [1]}}}
    with Llama(models, "--reasoning-format", "none", opened=True) as server:
        async with aiohttp.ClientSession(command("--upstream", server.url, config={"defaults": rules}).url) as client:
            got = await chat(client, HI | fields | ONLY_X | {"response_format": schema, "max_tokens": 3})
    assert got.status == 200 and "xxx" in got.reasoning + got.content, got.error


async def test_a_routers_model_gets_its_tools_as_text_from_the_first_turn(command, models, tmp_path):
    (template := tmp_path / "plain.jinja").write_text("{% for one in messages %}{{ one.content }}{% endfor %}")
    with Llama(models, "--chat-template-file", template, router=True) as server:
        proxy = command("--upstream", server.url)
        async with aiohttp.ClientSession(proxy.url) as client:
            await chat(client, HI | {"model": "tiny", "tools": [READ_TOOL], "max_tokens": 1})
    await proxy.stop()
    assert proxy.log("request")[0]["tools_as_text"]


async def test_counting_tokens_does_not_wake_llama_server_and_its_advice_holds(command, models):
    async def is_sleeping():
        return (await (await client.get(f"{server.url}/props")).json())["is_sleeping"]

    with Llama(models, "--sleep-idle-seconds", "2", context=4096) as server:
        async with aiohttp.ClientSession(command("--upstream", server.url).url) as client:
            while not await is_sleeping():
                await asyncio.sleep(0.2)
            assert (await client.post("/v1/messages/count_tokens", json=HI)).status == 200 and await is_sleeping()
        assert "with --ctx-size 65536." in (await think_proxy("check", "--upstream", server.url)).stdout
