"""/api/chat, through Ollama's own Python client where it can say it."""

import asyncio
import json

import ollama
import pytest
from aiohttp import web

from tests.support import DONE, HI, READ_TOOL, call, chunk, event, metric, stream


@pytest.fixture
async def client(command, upstream):
    return ollama.AsyncClient(command("--upstream", upstream.url).url)


async def test_it_lists_and_shows(client, upstream):
    upstream.pages["/props"] = {"default_generation_settings": {"n_ctx": 4096}}
    assert [model.model for model in (await client.list()).models] == ["m"]
    assert [model.context_length for model in (await client.ps()).models] == [4096]
    assert "tools" in (await client.show("m")).capabilities
    with pytest.raises(ollama.ResponseError, match="does not manage models"):
        await client.pull("x")


async def test_a_tool_round_trip(client, upstream):
    usage = event({"choices": [], "usage": {"prompt_tokens": 5, "completion_tokens": 7}})
    upstream.script = [*stream("<think>pl", "an</think>", call(arguments='{"pa'), call("", 'th":"a"}'))[:-1], usage]
    parts = [part async for part in await client.chat(**HI, tools=[READ_TOOL], stream=True)]
    (made,) = [one for part in parts for one in part.message.tool_calls or []]
    assert (made.function.name, made.function.arguments) == ("read", {"path": "a"})
    assert "".join(part.message.thinking or "" for part in parts) == "plan"
    assert [part.done for part in parts] == [False] * (len(parts) - 1) + [True]
    assert (parts[-1].done_reason, parts[-1].prompt_eval_count, parts[-1].eval_count) == ("stop", 5, 7)

    upstream.script = stream("<think>so</think>42", finish="length")
    history = [
        {"role": "assistant", "thinking": "plan", "tool_calls": [made]},
        {"role": "tool", "tool_name": "read", "content": "42"},
    ]
    reply = await client.chat("m", HI["messages"] + history, tools=[READ_TOOL])
    assert (reply.message.thinking, reply.message.content, reply.done_reason) == ("so", "42", "length")
    _, asked, answered = upstream.bodies[1]["messages"]
    assert asked["reasoning_content"] == "plan" and asked["tool_calls"][0]["id"] == answered["tool_call_id"]
    assert json.loads(asked["tool_calls"][0]["function"]["arguments"]) == {"path": "a"}


async def test_options_think_format_and_images(client, upstream):
    upstream.script = stream("<think>a</think>{}")
    message = {"role": "user", "content": "Hi", "images": [b"\xff\xd8\xff\xe0"]}
    options = {"temperature": 0, "num_predict": 9, "num_ctx": 1, "stop": ["", "END"]}
    reply = await client.chat("m", [message], think=False, format={"type": "object"}, options=options)
    assert (reply.message.thinking, reply.message.content) == (None, "{}")
    (sent,) = upstream.bodies
    assert (sent["temperature"], sent["max_tokens"], sent["stop"]) == (0, 9, ["END"]) and "num_ctx" not in sent
    assert sent["chat_template_kwargs"] == {"enable_thinking": False, "thinking": False} and sent["think"] is False
    assert sent["response_format"]["json_schema"]["schema"] == {"type": "object"}
    assert sent["messages"][0]["content"][0]["image_url"]["url"] == "data:image/jpeg;base64,/9j/4A=="


@pytest.mark.parametrize(
    ("script", "message"),
    [
        ([event({"error": {"message": "too long", "code": 400}})], "too long"),
        ([chunk("a"), event({"error": {"message": "crashed"}}), DONE], "crashed"),
        (stream(call(arguments='{"pa'), finish="length"), "cut off a tool call"),
    ],
    ids=["error before any text", "error after some text", "call cut off"],
)
async def test_errors_reach_the_user(client, upstream, script, message):
    upstream.script = script
    with pytest.raises(ollama.ResponseError, match=message):
        await client.chat(**HI)
    with pytest.raises(ollama.ResponseError, match=message):
        [part async for part in await client.chat(**HI, stream=True)]


async def test_the_keep_alive_is_an_empty_message(serve, upstream):
    upstream.script = [asyncio.Event()]
    response = await (await serve(timeouts={"headers": 0.05})).post("/api/chat", json=HI)
    ping = json.loads(await response.content.readline())
    assert (response.content_type, ping["done"], ping["message"]["content"]) == ("application/x-ndjson", False, "")


@pytest.mark.parametrize(
    "field",
    [{"messages": "x"}, {"messages": [5]}, {"options": []}, {"think": 3}, {"format": "xml"}, {"tools": [1]}],
    ids=str,
)
async def test_a_malformed_request_names_the_field(serve, field):
    response = await (await serve()).post("/api/chat", json=HI | field)
    assert response.status == 400 and (await response.json())["error"].startswith(f"`{next(iter(field))}")


async def test_generate(client, upstream):
    upstream.script = stream("<think>a</think>", "b")
    whole = await client.generate("m", "Hi", system="Be brief.", images=[b"\x89PNG"], think=True, format="json")
    parts = [part async for part in await client.generate("m", "Hi", stream=True)]
    assert (
        (whole.thinking, whole.response)
        == ("a", "b")
        == tuple("".join(getattr(p, k) or "" for p in parts) for k in ("thinking", "response"))
    )
    system, user = upstream.bodies[0]["messages"]
    assert (system["content"], user["content"][1]["text"], upstream.bodies[0]["think"]) == ("Be brief.", "Hi", True)
    assert (await client.generate("m")).done_reason == "load" and len(upstream.bodies) == 2


@pytest.mark.parametrize(
    ("server", "more", "target", "fields"),
    [
        ("llama.cpp", {"raw": True}, "/v1/completions", {"prompt": "a"}),
        ("other", {"suffix": "c"}, "/v1/completions", {"prompt": "a", "suffix": "c"}),
        ("llama.cpp", {"suffix": "c"}, "/infill", {"input_prefix": "a", "input_suffix": "c"}),
    ],
    ids=["raw prompt", "suffix without an infill route", "suffix with an infill route"],
)
async def test_autocomplete_goes_to_a_text_route(client, upstream, server, more, target, fields):
    async def models(request):
        return web.json_response({"data": [{"id": "m"}]}, headers={"Server": server})

    upstream.pages["/v1/models"] = models
    upstream.script = web.json_response({"content": "b"} if target == "/infill" else {"choices": [{"text": "b"}]})
    assert (await client.generate("m", "a", **more)).response == "b"
    assert upstream.requests[-1].target == target and upstream.bodies[0].items() >= fields.items()


async def test_embeddings(client, upstream):
    def backwards(body):
        return web.json_response(
            {"data": [{"index": n, "embedding": [len(text)]} for n, text in enumerate(body["input"])][::-1]}
        )

    upstream.script = backwards
    assert (await client.embed("m", ["a", "bb"])).embeddings == [[1], [2]]
    assert (await client.embeddings("m", "ccc")).embedding == [3]


async def test_the_command_line_finds_a_server_without_a_key(serve):
    assert (await (await serve(auth={"api_keys": "K"})).head("/")).status == 200


async def test_the_repeat_options_suit_every_server(client, upstream):
    await client.chat("m", HI["messages"], options={"repeat_penalty": 1.5, "repeat_last_n": -1, "num_ctx": 4096})
    assert (
        upstream.bodies[0].items() >= {"repeat_penalty": 1.5, "repetition_penalty": 1.5, "repeat_last_n": 4096}.items()
    )


async def test_a_call_that_cannot_be_written_counts_as_a_broken_stream(serve, upstream):
    upstream.script, client = stream(call(arguments="{")), await serve()
    assert "a tool call is malformed" in await (await client.post("/api/chat", json=HI)).text()
    assert await metric(client, 'broken_streams_total{upstream="main"}') == 1
