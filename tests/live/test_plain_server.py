"""The real command in front of a real server of which the proxy knows nothing: llama-cpp-python's."""

import json
import shutil

import aiohttp
import pytest

from tests.apis.reading import MESSAGES, message_of
from tests.live.llama import saying
from tests.live.plain_server import CONTEXT, PlainServer
from tests.support import CHAT, HI, READ_TOOL, STREAM, chat, read, think_proxy

THOUGHT = "<think>\nplan\n</think>\n\nParis"
CALL = '<tool_call>\n{"name": "read", "arguments": {"path": "a"}}\n</tool_call>'
either_way = pytest.mark.parametrize("stream", [True, False], ids=["streamed", "whole"])


@pytest.fixture(scope="module")
def plain(models, tmp_path_factory):
    folder = tmp_path_factory.mktemp("plain")  # a router of other tests serves every model in `models`
    shutil.copy(models / "tiny.gguf", folder)
    with PlainServer(folder) as server:
        yield server


@pytest.fixture
def proxy_saying(command, plain):
    """A client of a proxy whose model always says this text, also to a probe. Keywords are rules."""

    def start(text, **rules):
        config = {"defaults": {"request": {"set": saying(text)}, **rules}}
        return aiohttp.ClientSession(command("--upstream", plain.url, config=config).url)

    return start


@pytest.mark.parametrize("text", [THOUGHT, THOUGHT.removeprefix("<think>\n")], ids=["inline", "opened"])
async def test_a_think_block_is_split_out(proxy_saying, text):
    async with proxy_saying(text) as client:
        for stream in (True, False):
            got = await chat(client, HI | {"stream": stream})
            assert (got.reasoning, got.content, got.finish) == ("plan\n", "Paris", "stop")
            response = await client.post(MESSAGES, json=HI | {"stream": stream, "max_tokens": 100})
            assert message_of(await response.read())["content"][-1]["text"] == "Paris"


@pytest.mark.parametrize(
    ("text", "finding"), [(THOUGHT, "inline:"), ("plan</think>2", "opened by the template:"), ("2", "no reasoning")]
)
async def test_the_probe(plain, tmp_path, text, finding):
    (file := tmp_path / "config.yaml").write_text(json.dumps({"defaults": {"request": {"set": saying(text)}}}))
    result = await think_proxy("check", "--probe", "--config", file, "--upstream", plain.url)
    assert result.returncode == 0 and finding in result.stdout


@pytest.mark.parametrize(("scope", "thought"), [("all", "pl"), ("answer", "plan\n")])
async def test_a_stop_string(proxy_saying, scope, thought):
    """Where the server has ended the thought at it, the answer comes from asking again."""
    async with proxy_saying(THOUGHT, stop_scope=scope) as client:
        for stream in (True, False):
            got = await chat(client, HI | {"stream": stream, "stop": "a"})
            assert (got.reasoning, got.content, got.finish) == (thought, "P", "stop")


async def test_the_newer_name_of_the_output_limit_holds(proxy_saying):
    async with proxy_saying("abcdefghijklmnop") as client:
        got = await chat(client, HI | {"max_completion_tokens": 5})
    assert (got.content, got.finish) == ("abcde", "length")


async def test_tools_as_text(proxy_saying):
    """The server drops tools in silence, so only the size of a prompt shows that the model got them."""
    asking = HI | {"tools": [READ_TOOL]}
    async with proxy_saying(CALL, tools_as_text="always") as client:
        for stream in (True, False):
            got = await chat(client, asking | {"stream": stream})
            [(name, arguments)] = got.calls
            assert (name, json.loads(arguments), got.content, got.finish) == ("read", {"path": "a"}, "", "tool_calls")
    async with proxy_saying(CALL) as by_default:  # only now, since its first request would interrupt a stream
        dropped = await chat(by_default, asking)
    assert got.usage["prompt_tokens"] > dropped.usage["prompt_tokens"] + len(json.dumps(READ_TOOL["function"])) / 2


async def test_a_tools_result_is_taken_after_a_call_with_no_text(proxy_saying):
    async with proxy_saying(CALL) as calling, proxy_saying("Done") as answering:
        first = await (await calling.post(CHAT, json=HI | {"tools": [READ_TOOL]})).json()
        turn = first["choices"][0]["message"]
        result = {"role": "tool", "tool_call_id": turn["tool_calls"][0]["id"], "content": "text"}
        got = await chat(answering, HI | {"tools": [READ_TOOL], "messages": [*HI["messages"], turn, result]})
    assert (got.error, got.content) == (None, "Done")


async def test_a_reply_that_the_server_drops_for_another_request_is_not_passed_off_as_whole(proxy_saying):
    async with proxy_saying("<think>a</think>" + "b" * (CONTEXT - 200)) as client:
        response = await client.post(CHAT, json=STREAM)
        await client.get("/v1/models")
        assert "--interrupt_requests false" in read(await response.read()).error


@either_way
async def test_a_full_context_is_told_in_the_words_by_which_agents_compact(proxy_saying, stream):
    too_long = HI | {"stream": stream, "messages": [{"role": "user", "content": "x" * 2 * CONTEXT}]}
    async with proxy_saying("Hi") as client:
        for path in (CHAT, MESSAGES):
            response = await client.post(path, json=too_long | {"max_tokens": 10})
            message = (await response.json())["error"]["message"]
            assert response.status == 400 and message.startswith("prompt is too long") and f"> {CONTEXT}" in message
