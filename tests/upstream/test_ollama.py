"""A scripted Ollama, which tells a model's context only while that is loaded."""

import pytest
from aiohttp import web

from tests.support import CHAT, DONE, READ_TOOL, STREAM, chat, chunk, event, events_of, stream, think_proxy


@pytest.fixture
def loaded(upstream):
    """The context of each model that is loaded."""
    contexts = {}

    async def running(request):
        return web.json_response({"models": [{"model": name, "context_length": n} for name, n in contexts.items()]})

    def load(body):
        contexts.setdefault(body["model"], 65536)
        return stream("Hi")

    upstream.script = load
    upstream.pages |= {
        "/v1/models": {"data": [{"id": "small"}, {"id": "m"}]},
        "/api/ps": running,
        "/api/show": {"capabilities": ["completion", "tools"]},
    }
    return contexts


async def test_setup_loads_the_main_model_and_not_the_small_one(upstream, loaded):
    result = await think_proxy("setup", "claude-code", "--small-model", "small", "--upstream", upstream.url)
    assert list(loaded) == ["m"] and "65536" in result.stdout


async def test_a_stated_context_does_not_hide_a_smaller_one_in_use(serve, upstream, loaded):
    loaded["m"] = 4096
    client = await serve(upstreams={"u": {"url": upstream.url, "models": {"m": {"context": 32768}}}})
    got = await chat(client, STREAM | {"tools": [READ_TOOL], "messages": [{"role": "user", "content": "a b " * 9000}]})
    assert got.status == 400 and "prompt is too long" in got.error


async def test_the_context_is_remembered_once_the_model_is_unloaded(serve, loaded):
    client, loaded["m"] = await serve(), 65536
    for _ in range(2):
        assert "65536" in await (await client.post("/api/show", json={"model": "m"})).text()
        loaded.clear()


async def test_usage_that_only_the_proxy_asked_for_gets_no_chunk_without_choices(serve, upstream, loaded):
    upstream.script = [chunk("Hi", "stop"), event({"choices": [], "usage": {"prompt_tokens": 50}}), DONE]
    response = await (await serve()).post(CHAT, json=STREAM | {"tools": [READ_TOOL]})
    assert all(one["choices"] for one in events_of(await response.read()))
    assert upstream.bodies[-1]["stream_options"] == {"include_usage": True}


LONG = STREAM | {"tools": [READ_TOOL], "messages": [{"role": "user", "content": "a b " * 2000}]}


async def test_a_template_that_shows_no_earlier_message_is_not_taken_for_a_full_context(serve, upstream, loaded):
    def answer(body):
        shown = {"_debug_info": {"rendered_template": body["messages"][-1]["content"]}}
        return web.json_response(shown) if body.get("_debug_render_only") else stream("Hi")

    loaded["m"], upstream.script = 4096, answer
    assert (await chat(await serve(), LONG)).content == "Hi"


@pytest.mark.parametrize("owner", ["rkllama", "another"])
async def test_a_server_that_imitates_ollama_gets_only_the_chat(serve, upstream, loaded, owner):
    loaded["m"], upstream.pages["/v1/models"] = None, {"data": [{"id": "m", "owned_by": owner}]}
    assert (await chat(await serve(), LONG)).content == "Hi"
    assert [request.target for request in upstream.posts if request.target != "/api/show"] == [CHAT]


async def test_a_cloud_model_has_its_trained_context(serve, upstream, loaded):
    info = {"general.architecture": "x", "x.context_length": 200_000}
    upstream.pages["/api/show"] |= {"remote_host": "https://cloud.example", "model_info": info}
    assert "= 200000" in (await think_proxy("setup", "codex", "--upstream", upstream.url)).stdout and not loaded
