"""A scripted Ollama, which has only its own chat API, and tells a model's context only while that is loaded."""

import asyncio
import json

import pytest
from aiohttp import web

from proxy.commands import launch_context
from proxy.recording.format import decode
from proxy.recording.replay import replay
from proxy.wire.models import Capabilities
from tests.apis.reading import OLLAMA, QUESTIONS, TOOLS, essence
from tests.support import HI, READ_TOOL, STREAM, chat, config_of, think_proxy, until

TOO_LONG = {"error": "the input length exceeds the context length"}
CALL = {"id": "c", "function": {"index": 0, "name": "read", "arguments": {"path": "a"}}}


def line(message, **more):
    fields = {"model": "m", "created_at": "2027-01-01T00:00:00Z", "done": False} | more
    return json.dumps(fields | {"message": {"role": "assistant", "content": ""} | message}).encode() + b"\n"


def lines(*messages, reason="stop"):
    messages = [{"content": message} if isinstance(message, str) else message for message in messages]
    return [*map(line, messages), line({}, done=True, done_reason=reason, prompt_eval_count=50, eval_count=4)]


@pytest.fixture
def loaded(upstream):
    """The context of each model that is loaded."""
    contexts = {}

    async def running(request):
        return web.json_response({"models": [{"model": name, "context_length": n} for name, n in contexts.items()]})

    def load(body):
        contexts[body["model"]] = body.get("options", {}).get("num_ctx", 65536)
        return lines("Hi") if body.get("messages") else [line({}, done=True, done_reason="load")]

    upstream.script = load
    upstream.probe_script = lines("2")
    upstream.pages |= {
        "/v1/models": {"data": [{"id": "small"}, {"id": "m"}]},
        "/api/ps": running,
        "/api/show": {"capabilities": ["completion", "tools", "thinking", "vision"]},
    }
    return contexts


def chats_of(upstream):
    return [json.loads(request.body) for request in upstream.posts if request.target == OLLAMA]


def in_turn(upstream, *answers):
    remaining = list(answers)
    upstream.script = lambda body: remaining.pop(0)


@pytest.mark.parametrize("path", QUESTIONS)
@pytest.mark.parametrize("streams", [True, False], ids=["streamed", "whole"])
async def test_every_api_gets_its_thought_its_answer_and_its_calls(serve, upstream, loaded, path, streams):
    parts = [{"thinking": "So"}, {"thinking": " yes"}, "Look", ".", {"tool_calls": [CALL]}, {"tool_calls": [CALL]}]
    whole = {"thinking": "So yes", "content": "Look.", "tool_calls": [CALL, CALL]}
    upstream.script = lines(*parts) if streams else [line(whole, done=True, done_reason="stop")]
    response = await (await serve()).post(path, json=QUESTIONS[path] | {"stream": streams, "tools": TOOLS[path]})
    assert essence(path, await response.read()) == ("So yes", "Look.", [["read", {"path": "a"}]] * 2, None)
    assert [(body["truncate"], body["shift"]) for body in chats_of(upstream)] == [(False, False)]


async def test_a_chat_is_translated_whole(serve, upstream, loaded):
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
    call = {"id": "c", "type": "function", "function": {"name": "read", "arguments": '{"z": 1, "a": 2}'}}
    messages = [
        {"role": "developer", "content": "Be brief."},
        {"role": "user", "content": [{"type": "text", "text": "See"}, image, {"type": "text", "text": "this"}]},
        {"role": "assistant", "content": None, "reasoning_content": "Hm.", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "c", "content": "A"},
    ]
    fields = {"temperature": 0, "top_k": 5, "seed": 1, "stop": "END", "max_completion_tokens": 99}
    fields |= {
        "reasoning_effort": "low",
        "response_format": {"type": "json_schema", "json_schema": {"schema": {"a": 1}}},
    }
    got = await chat(await serve(), STREAM | fields | {"messages": messages, "tools": [READ_TOOL]})
    assert (got.usage["prompt_tokens"], got.usage["total_tokens"]) == (50, 54)
    assert chats_of(upstream) == [
        {
            "model": "m",
            "messages": [
                {"role": "system", "content": "Be brief."},
                {"role": "user", "content": "See\n\nthis", "images": ["AAAA"]},
                {
                    "role": "assistant",
                    "content": "",
                    "thinking": "Hm.",
                    "tool_calls": [{"id": "c", "function": {"name": "read", "arguments": {"z": 1, "a": 2}}}],
                },
                {"role": "tool", "content": "A", "tool_call_id": "c", "tool_name": "read"},
            ],
            "tools": [READ_TOOL],
            "options": {"temperature": 0, "top_k": 5, "seed": 1, "stop": ["END"], "num_predict": 99},
            "think": "low",
            "format": {"a": 1},
            "stream": True,
            "truncate": False,
            "shift": False,
        }
    ]


@pytest.mark.parametrize(
    ("content", "named"),
    [
        ([{"type": "image_url", "image_url": {"url": "http://a.test/b"}}], "fetches none"),
        ([{"type": "file"}], "`file`"),
    ],
    ids=["an image's address", "a file"],
)
async def test_what_ollama_cannot_take_is_refused_by_name(serve, loaded, content, named):
    got = await chat(await serve(), HI | {"messages": [{"role": "user", "content": content}]})
    assert got.status == 400 and named in got.error


@pytest.mark.parametrize(
    ("path", "fields", "context", "keep_alive"),
    [
        pytest.param("/v1/chat/completions", {}, 32768, None, id="the config's"),
        pytest.param(OLLAMA, {"options": {"num_ctx": 9000}, "keep_alive": "1h"}, 9000, "1h", id="the client's"),
        pytest.param("/v1/chat/completions", {"options": {"num_ctx": 9000}, "keep_alive": -1}, 9000, -1, id="extras"),
    ],
)
async def test_the_request_its_retry_and_its_probe_load_the_model_alike(
    serve, upstream, loaded, path, fields, context, keep_alive
):
    in_turn(upstream, lines({"thinking": "Hm."}), lines("Hi"))
    client = await serve(upstreams={"u": {"url": upstream.url, "models": {"m": {"context": 32768}}}})
    await (await client.post(path, json=STREAM | fields)).read()
    sent = [*chats_of(upstream), *(json.loads(probe.body) for probe in upstream.probes)]
    assert [(body["options"]["num_ctx"], body.get("keep_alive")) for body in sent] == [(context, keep_alive)] * 3
    assert len({body.get("shift") for body in sent}) == 1


@pytest.mark.parametrize(
    ("fields", "truncate"),
    [({}, None), ({"truncate": False}, False), ({"truncate": True, "tools": [READ_TOOL]}, False)],
    ids=["as Ollama alone", "its own choice", "an agent"],
)
async def test_only_a_plain_chat_of_ollamas_own_client_may_be_cut_and_never_its_retry(
    serve, upstream, loaded, fields, truncate
):
    in_turn(upstream, lines({"thinking": "Hm."}), lines("Hi"))
    await (await (await serve()).post(OLLAMA, json=HI | fields)).read()
    assert [body.get("truncate") for body in chats_of(upstream)] == [truncate, False]


@pytest.mark.parametrize("mends", [pytest.param(True, id="mending on"), pytest.param(False, id="mending off")])
async def test_an_image_is_a_note_for_a_model_that_cannot_see(serve, upstream, loaded, mends):
    upstream.pages["/api/show"] = {"capabilities": ["completion"]}
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
    client = await serve(defaults={"mend_requests": mends})
    await chat(client, STREAM | {"messages": [{"role": "user", "content": [image]}]})
    ((message,),) = [body["messages"] for body in chats_of(upstream)]
    assert ("cannot see images" in message["content"], "images" in message) == (mends, not mends)


async def test_a_text_completion_in_openais_api_is_never_cut(serve, upstream, loaded):
    upstream.script = [b'{"response":"a","done":true}\n']
    await (await serve()).post("/v1/completions", json={"model": "m", "prompt": "def"})
    assert (upstream.posts[-1].target, upstream.bodies[-1]["truncate"]) == ("/api/generate", False)


async def test_a_model_that_was_asked_for_before_it_was_pulled_gets_ollamas_own_api(serve, upstream, loaded):
    missing = {"error": "model 'm' not found"}

    async def not_found(request):
        return web.json_response(missing, status=404)

    client, shown = await serve(), upstream.pages["/api/show"]
    upstream.pages["/api/show"], upstream.script = not_found, lambda body: web.json_response(missing, status=404)
    assert (await chat(client)).status == 404
    upstream.pages["/api/show"], upstream.script = shown, lines("Hi")
    await chat(client)
    assert upstream.posts[-1].target == OLLAMA


async def test_a_request_to_load_or_unload_reaches_ollama(serve, upstream, loaded):
    fields = {"model": "m", "keep_alive": "2h", "options": {"num_ctx": 5000}}
    assert (await (await (await serve()).post("/api/generate", json=fields)).json())["done_reason"] == "load"
    assert chats_of(upstream) == [fields | {"messages": [], "stream": False}]


async def test_a_completion_keeps_its_context_and_stays_raw(serve, upstream, loaded):
    upstream.script = [b'{"response":"a","done":false}\n{"response":"b","done":false}\n{"response":"","done":true}\n']
    fields = {"model": "m", "prompt": "def", "suffix": ")", "raw": True, "options": {"num_ctx": 5000}, "stream": False}
    assert (await (await (await serve()).post("/api/generate", json=fields)).json())["response"] == "ab"
    assert (upstream.posts[-1].target, upstream.bodies[-1]) == ("/api/generate", fields)


@pytest.mark.parametrize(
    ("path", "fields", "size", "advice"),
    [
        pytest.param("/v1/messages", {}, 4096, "OLLAMA_CONTEXT_LENGTH=65536", id="the server's context"),
        pytest.param(
            OLLAMA, {"truncate": False, "options": {"num_ctx": 4096}}, 4096, "in the client", id="the client's"
        ),
    ],
)
async def test_a_full_context_has_its_size_and_advice(serve, upstream, loaded, path, fields, size, advice):
    loaded["m"], upstream.script = 4096, web.json_response(TOO_LONG, status=400)
    response = await (await serve()).post(path, json=HI | fields)
    words = await response.text()
    assert response.status == 400 and f"tokens > {size} maximum" in words and advice in words


async def test_a_stream_that_ends_without_done_has_failed(serve, upstream, loaded):
    upstream.script = lines("First, copy")[:-1]
    assert (await chat(await serve())).finish == "error"


async def test_a_recording_of_it_replays(serve, upstream, loaded, tmp_path):
    in_turn(
        upstream,
        [line({"content": "Look."}), b'{"error":"XML syntax error on line 6"}\n'],
        lines({"tool_calls": [CALL]}),
    )
    got = await chat(await serve(record=str(tmp_path)), STREAM | {"tools": [READ_TOOL]})
    (file,) = await until(lambda: list(tmp_path.glob("*.json")))
    then = decode(file.read_bytes())
    now = await replay(then, config_of({}))
    assert got.calls == [["read", '{"path":"a"}']] and (now.got, now.caveats) == (then.got, [])


async def test_setup_loads_the_main_model_and_not_the_small_one(upstream, loaded):
    result = await think_proxy("setup", "claude-code", "--small-model", "small", "--upstream", upstream.url)
    assert list(loaded) == ["m"] and "65536" in result.stdout


async def test_the_context_is_remembered_once_the_model_is_unloaded(serve, loaded):
    client, loaded["m"] = await serve(), 65536
    for _ in range(2):
        assert "65536" in await (await client.post("/api/show", json={"model": "m"})).text()
        loaded.clear()


@pytest.mark.parametrize(
    ("context", "source", "trained", "asked"),
    [
        pytest.param(4096, "server", 200_000, 65536, id="too small"),
        pytest.param(4096, "model", 40_000, 40_000, id="trained for less"),
        pytest.param(131_072, "server", 200_000, 131_072, id="larger already"),
        pytest.param(8192, "config", 200_000, 8192, id="stated by the user"),
    ],
)
def test_the_context_that_launch_asks_for(context, source, trained, asked):
    main = Capabilities("m", context, source, trained, server_name="ollama")
    small = Capabilities("small", server_name="ollama")
    models = launch_context.with_enough_context([main, small, Capabilities("other")], small, 65536)
    assert [model.context_to_ask_for for model in models] == [asked, None, None]


async def test_launch_keeps_the_model_loaded_but_loads_no_other(serve, upstream, loaded, monkeypatch):
    monkeypatch.setattr(launch_context, "_RENEWAL_SECONDS", 0.02)
    client = await serve()
    models = [Capabilities(name, 30_000, "config", server_name="ollama") for name in ("m", "small")]
    async with launch_context.keeping_loaded(client.proxy, models):
        await until(lambda: len(chats_of(upstream)) > 2)
        assert loaded == {"m": 30_000} and chats_of(upstream)[-1]["keep_alive"] == "5m"
        await chat(client, STREAM | {"model": "small"})
    await asyncio.sleep(0.1)
    count = len(upstream.requests)
    await asyncio.sleep(0.1)
    assert loaded["small"] == 30_000 and len(upstream.requests) == count


@pytest.mark.parametrize("owner", ["rkllama", "another"])
async def test_a_server_that_imitates_ollama_is_asked_in_openais_api(serve, upstream, loaded, owner):
    loaded["m"], upstream.pages["/v1/models"] = None, {"data": [{"id": "m", "owned_by": owner}]}
    await chat(await serve())
    assert {request.target for request in upstream.posts} - {"/api/show"} == {"/v1/chat/completions"}


async def test_a_cloud_model_has_its_trained_context(serve, upstream, loaded):
    info = {"general.architecture": "x", "x.context_length": 200_000}
    upstream.pages["/api/show"] |= {"remote_host": "https://cloud.example", "model_info": info}
    assert "= 200000" in (await think_proxy("setup", "codex", "--upstream", upstream.url)).stdout and not loaded
