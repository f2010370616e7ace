"""Servers that are scripted after their source: llama-swap, Lemonade, LM Studio and mlx-lm."""

import json
from typing import get_args

import pytest
from aiohttp import web

from proxy.wire.servers import SERVERS, ServerName
from tests.support import DONE, HI, READ_TOOL, STREAM, chat, chunk, stream

FORCED = STREAM | {"tools": [READ_TOOL], "tool_choice": "required"}
CALL = '{"name": "read", "arguments": {"path": "a"}}'


async def described(client):
    return {model["name"]: model for model in (await (await client.get("/_proxy/models")).json())["models"]}


def refusing_once(upstream, status, message):
    answers = [web.json_response({"error": message}, status=status), stream("Hi")]
    upstream.script = lambda body: answers.pop(0)


async def test_behind_llama_swap_each_model_stays_what_its_replies_show(serve, upstream):
    upstream.pages["/v1/models"] = {"data": [{"id": "m"}, {"id": "other"}]}
    upstream.script = lambda body: web.Response(
        body=b"".join(stream("Hi")), headers={"Server": "llama.cpp" if body["model"] == "m" else "uvicorn"}
    )
    client = await serve()
    for model in ("m", "other", "m", "other", "m"):
        await chat(client, STREAM | {"model": model})
        await described(client)
    assert [body.get("reasoning_format") for body in upstream.bodies[2:]] == ["deepseek", None, "deepseek"]


@pytest.mark.parametrize("state", ["unloaded", "sleeping"])
async def test_counting_tokens_loads_no_model(serve, upstream, state):
    upstream.pages["/v1/models"] = {"data": [{"id": "m", "status": {"value": state}}]}
    upstream.pages["/props"] = {"default_generation_settings": {"n_ctx": 8192}, "is_sleeping": True}
    client = await serve()
    assert await (await client.post("/v1/messages/count_tokens", json=HI)).json() == {"input_tokens": 10}
    assert not upstream.posts and (await described(client))["m"]["context"] == {"sleeping": 8192}.get(state)
    assert all("autoload=false" in one.target for one in upstream.requests if "props" in one.target)


async def test_lemonade(serve, upstream):
    trained = {"context_length": 200_000, "max_context_window": 200_000}
    labels = {"loaded": ["chat"], "idle": ["chat"], "music": ["new-kind"]}
    upstream.pages["/v1/models"] = {"data": [{"id": name, "labels": one} | trained for name, one in labels.items()]}
    upstream.pages["/v1/health"] = {
        "all_models_loaded": [{"model_name": "loaded", "recipe_options": {"ctx_size": 8192}}]
    }
    models = (await described(await serve())).values()
    assert [(one["context"], one["purpose"]) for one in models] == [(8192, "chat"), (None, "chat"), (None, "other")]
    assert all(one["thinking"] for one in models)


async def test_lm_studios_context(serve, upstream):
    upstream.pages |= {path: {"error": "Unexpected endpoint or method."} for path in ("/props", "/api/ps")}
    upstream.pages["/v1/models"] = {"data": [{"id": "m"}, {"id": "idle"}]}
    instances = {"m": [{"id": "m", "config": {"context_length": 8192}}], "idle": []}
    models = [{"key": key, "max_context_length": 99999, "loaded_instances": one} for key, one in instances.items()]
    upstream.pages["/api/v1/models"] = {"models": models}
    assert [one["context"] for one in (await described(await serve())).values()] == [8192, None]


@pytest.mark.parametrize(
    "reply",
    [
        [chunk({"reasoning_content": CALL}), chunk({}, "stop"), DONE],
        stream(f"<think>a</think><tool_call>{CALL}</tool_call>"),
        stream(f"```json\n{CALL}\n```"),
    ],
    ids=["as a thought", "the schema is ignored", "in a fence"],
)
async def test_a_forced_call(serve, upstream, reply):
    upstream.script = reply
    got = await chat(await serve(defaults={"tools_as_text": "always"}), FORCED)
    assert [(name, json.loads(arguments)) for name, arguments in got.calls] == [("read", {"path": "a"})]
    assert len(upstream.bodies) == 1 and "response_format" in upstream.bodies[0]


async def test_json_mode_becomes_a_schema_where_it_is_refused(serve, upstream):
    refusing_once(upstream, 400, "'response_format.type' must be 'json_schema' or 'text'")
    assert (await chat(await serve(), STREAM | {"response_format": {"type": "json_object"}})).content == "Hi"
    assert upstream.bodies[1]["response_format"]["json_schema"]["schema"] == {"type": "object"}


@pytest.mark.parametrize(("message", "status"), [("System message must be first", 200), ("model not found", 404)])
async def test_a_refusal_with_status_404_is_mended(serve, upstream, message, status):
    refusing_once(upstream, 404, message)
    messages = [*HI["messages"], {"role": "system", "content": "Be brief"}]
    assert (await chat(await serve(), STREAM | {"messages": messages})).status == status


async def test_a_refused_think_value_is_lowered(serve, upstream):
    refusing_once(upstream, 400, 'invalid think value: "xhigh" (must be "high", "medium", "low", true, or false)')
    assert (await chat(await serve(), STREAM | {"reasoning_effort": "xhigh"})).content == "Hi"
    assert upstream.bodies[1]["reasoning_effort"] == "high"


def test_each_kind_of_server_has_a_row():
    assert set(get_args(ServerName)) == set(SERVERS)
