"""Real llama-server, with a template that opens the think block, and no config about it."""

import aiohttp
import pytest
from aiohttp import web

from tests.apis.reading import QUESTIONS, essence
from tests.live.llama import Llama, always, saying
from tests.live.test_llama_server import ask
from tests.support import HI, READ_TOOL, STREAM, chat, until

THOUGHT = "plan\n</think>\n\nParis"


@pytest.fixture(scope="module")
def opened(models):
    with Llama(models, "--reasoning-format", "none", opened=True) as server:
        yield server


async def test_the_first_reply_equals_the_servers_own_split(command, models, opened):
    with Llama(models, opened=True) as splitting:
        expected = await ask(splitting, THOUGHT, True)
    assert expected == ("plan\n", "Paris", "stop")
    assert await ask(command("--upstream", opened.url), THOUGHT, False) == expected
    proxy = command("--upstream", opened.url)
    assert await ask(proxy, THOUGHT, True) == expected
    for stream in (True, True, False):
        assert await ask(proxy, "Rome", stream, reasoning_effort="none") == ("", "Rome", "stop")
    assert await ask(proxy, THOUGHT, True) == expected


@pytest.mark.parametrize(
    ("thought", "finding"),
    [
        pytest.param("plan\n", "opened", id="a short thought"),
        pytest.param("long " * 50, "unclear", id="one longer than the probe"),
    ],
)
async def test_a_server_that_is_not_asked_to_split_is_probed(command, opened, thought, finding):
    config = always(f"{thought}</think>\n\nParis")
    config["defaults"]["request"]["remove"] = ["reasoning_format"]
    proxy = command("--upstream", opened.url, config=config)
    assert await ask(proxy, "", True) == (thought, "Paris", "stop")
    assert [line["finding"] for line in await until(lambda: proxy.log("probe"))] == [finding]


@pytest.mark.parametrize("rules", [{"reasoning_budget": 20}, {}], ids=["budget", "loop"])
async def test_an_endless_thought_is_ended_and_frees_the_only_slot(command, opened, upstream, rules):
    # A grammar, added on the way, makes the model think for ever, unless thinking is off.
    async def model(request):
        body = await request.json()
        body |= saying("Paris") if body.get("think") is False else {"grammar": 'root ::= "and so on " root'}
        async with aiohttp.request("POST", opened.url + request.path, json=body) as answer:
            await (response := web.StreamResponse()).prepare(request)
            async for data in answer.content.iter_any():
                await response.write(data)
        return response

    upstream.pages["/v1/chat/completions"] = model
    proxy = command("--upstream", upstream.url, config={"defaults": rules | {"think": {"opened": True}}})
    async with aiohttp.ClientSession(proxy.url) as client:
        got = await chat(client, STREAM)
    assert (got.content, got.finish) == ("Paris", "stop") and got.reasoning.startswith("and so on and so on")
    assert (await until(lambda: proxy.log("request")))[0]["thought_cut"] == ("budget" if rules else "loop")
    async with aiohttp.request("GET", f"{opened.url}/slots") as response:
        assert [slot["is_processing"] for slot in await response.json()] == [False]


async def test_logprobs_with_tools_work_as_without_the_proxy(command, opened):
    proxy = command("--upstream", opened.url, config={"defaults": {"stop_scope": "answer", "reasoning_budget": 99}})
    body = (
        HI
        | {"logprobs": True, "tools": [READ_TOOL], "stop": "END", "max_tokens": 3, "tool_choice": "none"}
        | saying("abcdef")
    )
    async with aiohttp.ClientSession(proxy.url) as client:
        assert (await chat(client, body)).status == 200


@pytest.mark.parametrize("streams", [True, False])
@pytest.mark.parametrize("path", QUESTIONS)
async def test_a_thought_that_uses_up_the_limit_is_continued_into_an_answer(command, opened, upstream, path, streams):
    async def model(request):
        body = await request.json()
        body |= saying("A title") if "continue_final_message" in body else saying("hm " * 99)
        async with aiohttp.request("POST", opened.url + request.path, json=body) as answer:
            return web.Response(status=answer.status, body=await answer.read(), headers={"Server": "llama.cpp"})

    async def models(request):
        return web.json_response({"data": [{"id": "m"}]}, headers={"Server": "llama.cpp"})

    upstream.pages |= {"/v1/chat/completions": model, "/v1/models": models, "/props": models}
    limit = {"max_tokens": 64, "max_output_tokens": 64, "options": {"num_predict": 64}, "store": False}
    limit |= {"thinking": {"type": "adaptive"}} if path == "/v1/messages" else {}
    async with aiohttp.ClientSession(command("--upstream", upstream.url).url) as client:
        data = await (await client.post(path, json=QUESTIONS[path] | limit | {"stream": streams})).read()
    reasoning, answer, _, error = essence(path, data)
    assert (answer, error) == ("A title", None) and set(reasoning) <= set("hm \n")
