"""A scripted Ollama, which tells a model's context only while that is loaded."""

import pytest
from aiohttp import web

from tests.support import CHAT, DONE, READ_TOOL, STREAM, chat, chunk, event, events_of, think_proxy


@pytest.fixture
def loaded(upstream):
    """The context of each model that is loaded."""
    contexts = {}

    async def running(request):
        return web.json_response({"models": [{"model": name, "context_length": n} for name, n in contexts.items()]})

    async def load(request):
        contexts[(await request.json())["model"]] = 65536
        return web.json_response({})

    upstream.pages |= {
        "/v1/models": {"data": [{"id": "small"}, {"id": "m"}]},
        "/api/ps": running,
        "/api/show": {"capabilities": ["completion", "tools"]},
        "/api/generate": load,
    }
    return contexts


async def test_setup_loads_the_main_model_and_not_the_small_one(upstream, loaded):
    result = await think_proxy("setup", "claude-code", "--small-model", "small", "--upstream", upstream.url)
    assert list(loaded) == ["m"] and "65536" in result.stdout


async def test_a_stated_context_does_not_hide_a_smaller_one_in_use(serve, upstream, loaded):
    loaded["m"] = 4096
    del upstream.pages["/api/generate"]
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
