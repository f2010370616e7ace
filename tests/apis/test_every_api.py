"""What holds for all client APIs alike."""

import asyncio

import pytest
from aiohttp import web
from hypothesis import given
from hypothesis import strategies as st

from tests.apis.reading import (
    MESSAGES,
    OLLAMA,
    QUESTIONS,
    RESPONSES,
    TOOLS,
    essence,
    message_of,
    named_events,
    response_of,
)
from tests.rewriting import requests, rewrite
from tests.strategies import cut, replies
from tests.support import CHAT, call, chunk, event, free_port, metric, stream

UNSTORED = {MESSAGES: QUESTIONS[MESSAGES], RESPONSES: QUESTIONS[RESPONSES] | {"store": False}}
FULL = {"code": 500, "type": "exceed_context_size_error", "message": "too big", "n_prompt_tokens": 9, "n_ctx": 8}
new_apis = pytest.mark.parametrize("path", [MESSAGES, RESPONSES])


@given(st.sampled_from(["", "plan "]), replies, st.sampled_from([[], [call()]]), requests, st.data())
def test_any_reply_is_the_same_on_every_api_streamed_or_whole(reasoning, text, calls, request, data):
    parts = stream(*({"reasoning_content": part} for part in cut(data, reasoning)), *cut(data, text), *calls)
    request["thinking"] = {"type": "adaptive"}  # without which Messages shows no thought
    results = [
        essence(path, rewrite(parts, path, **request | {"stream": streams, "tools": request["tools"] and TOOLS[path]}))
        for path in QUESTIONS
        for streams in (True, False)
    ]
    assert results == [results[0]] * 8


@new_apis
async def test_routes_profiles_aliases_keys_and_metrics_apply(serve, upstream, path):
    upstream.script = stream("<think>a</think>no GO yes END no")
    routes = [{"match": {"model": "m", "path": CHAT}, "request": {"set": {"model": "real"}}, "stop": "END"}]
    client = await serve(
        routes=routes, auth={"api_keys": "K"}, profiles={"p": {"api_keys": "P", "start_strings": "GO"}}
    )
    assert (await client.post(path, json=UNSTORED[path])).status == 401
    response = await client.post(path, json=UNSTORED[path] | {"x_mine": [1]}, headers={"x-api-key": "P"})
    assert essence(path, await response.read()) == ("", " yes ", [], None) and (await response.json())["model"] == "m"
    assert (upstream.bodies[0]["model"], upstream.bodies[0]["x_mine"], upstream.requests[-1].target) == (
        "real",
        [1],
        CHAT,
    )
    client.session.headers["x-api-key"] = "K"
    assert await metric(client, f'requests_total{{api="{path[4:]}",profile="p",status="200",upstream="main"}}') == 1


async def test_a_key_for_the_upstream_arrives_as_it_reads_one(serve, upstream):
    await (await serve()).post(MESSAGES, json=UNSTORED[MESSAGES], headers={"x-api-key": "theirs"})
    assert upstream.requests[-1].headers["Authorization"] == "Bearer theirs"


@new_apis
async def test_a_block_that_a_failure_cut_is_never_finished(serve, upstream, path):
    upstream.script = [chunk("Done."), chunk(call(arguments='{"pa')), event({"error": {"message": "crashed"}})]
    data = await (await (await serve()).post(path, json=UNSTORED[path] | {"stream": True})).read()
    assert essence(path, data)[3] == "crashed"
    assert [one["type"] in ("content_block_stop", "response.output_item.done") for one in named_events(data)].count(
        True
    ) == 1


@new_apis
async def test_a_full_context_is_worded_so_that_the_client_compacts(serve, upstream, path):
    client, upstream.script = await serve(), web.json_response({"error": FULL}, status=500)
    response = await client.post(path, json=UNSTORED[path])
    upstream.script = [chunk("a"), event({"error": FULL})]
    late = await (await client.post(path, json=UNSTORED[path] | {"stream": True})).read()
    assert response.status == 400
    for error in ((await response.json())["error"], (message_of if path == MESSAGES else response_of)(late)["error"]):
        assert error["message"].startswith("prompt is too long: 9 tokens > 8 maximum")
        assert (
            error["type"] == "invalid_request_error" if path == MESSAGES else error["code"] == "context_length_exceeded"
        )


@pytest.mark.parametrize(
    ("path", "before", "ping"),
    [
        (MESSAGES, [], b"event: ping"),
        (MESSAGES, [chunk("a")], b'"text_delta","text":""'),
        (RESPONSES, [], b'"response.in_progress"'),
    ],
    ids=["Messages before any text", "Messages inside a text block", "Responses before any text"],
)
async def test_keep_alives_leave_the_reply_whole(serve, upstream, path, before, ping):
    go = asyncio.Event()
    upstream.script = [*before, go, chunk("b", "stop")]
    response = await (await serve(timeouts={"headers": 0.02, "keepalive": 0.02})).post(
        path, json=UNSTORED[path] | {"stream": True}
    )
    start = b"".join([await response.content.readuntil(ping) for _ in range(3)])
    go.set()
    assert essence(path, start + await response.content.read())[1] == "a" * len(before) + "b"


@new_apis
async def test_usage_is_the_upstreams_or_else_estimated(serve, upstream, path):
    async def usage(**more):
        return (await (await client.post(path, json=UNSTORED[path] | more)).json())["usage"]

    client, upstream.script = await serve(), stream("x" * 400)
    estimated = await usage(**{"system" if path == MESSAGES else "instructions": "y" * 4000})
    assert 1000 < estimated["input_tokens"] < 1100 and estimated["output_tokens"] == 100
    counts = {"prompt_tokens": 10, "completion_tokens": 2, "prompt_tokens_details": {"cached_tokens": 7}}
    upstream.script = [chunk("a", "stop", usage=counts)]
    expected = (
        {"input_tokens": 3, "cache_read_input_tokens": 7}
        if path == MESSAGES
        else {"input_tokens_details": {"cached_tokens": 7, "cache_write_tokens": 0}, "total_tokens": 12}
    )
    assert (await usage()).items() >= expected.items()


@pytest.mark.parametrize(("translate", "is_relayed"), [("auto", False), ("always", False), ("never", True)])
async def test_a_response_is_translated_whatever_store_says(serve, upstream, translate, is_relayed):
    upstream.pages[RESPONSES] = {"native": True}
    upstream.script = stream("<think>SECRET</think>Hi")
    client = await serve(upstreams={"u": {"url": upstream.url, "translate": translate}})
    text = await (await client.post(f"/p/answer-only{RESPONSES}", json=QUESTIONS[RESPONSES])).text()
    assert ("native" in text, '"Hi"' in text, "SECRET" in text) == (is_relayed, not is_relayed, False)


async def test_whoever_needs_stored_responses_is_told_the_setting(serve):
    response = await (await serve()).post(RESPONSES, json=QUESTIONS[RESPONSES] | {"previous_response_id": "resp_1"})
    assert response.status == 400 and "translate: never" in (await response.json())["error"]["message"]


async def test_ollamas_image_becomes_a_note_for_a_model_that_cannot_see(serve, upstream):
    upstream.pages["/props"] = {"modalities": {"vision": False}}
    await (await serve()).post("/api/generate", json={"model": "m", "prompt": "Hi", "images": ["iVBO"]})
    assert "An image was left out" in upstream.bodies[0]["messages"][0]["content"]


async def test_the_assistants_texts_stay_apart_and_none_vanishes(serve, upstream):
    items = [{"type": "reasoning", "encrypted_content": "x"}, *({"role": "assistant", "content": c} for c in "ab")]
    await (await serve()).post(RESPONSES, json=UNSTORED[RESPONSES] | {"input": items})
    (message,) = upstream.bodies[0]["messages"]
    assert message["content"] == "a\n\nb" and "was left out" in message["reasoning_content"]


async def test_failover_from_an_upstream_that_is_relayed_to_one_that_is_translated(serve, upstream):
    upstreams = {"a": {"url": f"127.0.0.1:{free_port()}", "translate": "never"}, "b": upstream.url}
    client = await serve(upstreams=upstreams, routes=[{"upstream": ["a", "b"]}])
    response = await client.post(MESSAGES, json=UNSTORED[MESSAGES])
    assert essence(MESSAGES, await response.read())[1] == "Hi"
    assert await metric(client, 'failovers_total{upstream="a"}') == 1


@pytest.mark.parametrize(
    ("path", "fields", "named"),
    [
        pytest.param(MESSAGES, {"messages": []}, "`messages`", id="Messages with no message"),
        pytest.param(
            MESSAGES,
            {"messages": [{"role": "tool", "content": ""}]},
            "`messages[0].role`",
            id="Messages with an unknown role",
        ),
        pytest.param(
            MESSAGES,
            {"messages": [{"role": "user", "content": [{"type": "tool_result"}]}]},
            "tool_use_id",
            id="Messages with a result that names no call",
        ),
        pytest.param(MESSAGES, {"max_tokens": "many"}, "`max_tokens`", id="Messages with a limit that is no number"),
        pytest.param(
            MESSAGES,
            {"tools": [{"type": "web_search_20250305", "name": "web_search"}]},
            "`tools[0].type`",
            id="Messages with a hosted tool",
        ),
        pytest.param(MESSAGES, {"max_tokens": -1}, "`max_tokens`", id="Messages with a negative limit"),
        pytest.param(
            MESSAGES, {"stop_sequences": ["a"] * 200}, "`stop_sequences`", id="Messages with too many stop sequences"
        ),
        pytest.param(
            MESSAGES,
            {"tool_choice": {"type": "tool", "name": "f"}},
            "`tool_choice.name`",
            id="Messages choosing an undeclared tool",
        ),
        pytest.param(
            RESPONSES,
            {"tool_choice": {"type": "function", "name": "f"}},
            "`tool_choice.name`",
            id="Responses choosing an undeclared tool",
        ),
        pytest.param(RESPONSES, {"input": []}, "`input`", id="Responses with no input"),
        pytest.param(RESPONSES, {"input": 5}, "`input`", id="Responses with a number as input"),
        pytest.param(
            RESPONSES,
            {"input": [{"type": "function_call", "name": "f"}]},
            "call_id",
            id="Responses with a call that has no id",
        ),
        pytest.param(
            RESPONSES, {"tools": [{"type": "file_search"}]}, "`tools[0].type`", id="Responses with a hosted tool"
        ),
        pytest.param("/api/generate", {"prompt": 5}, "`prompt`", id="Ollama with a number as prompt"),
        pytest.param("/api/embed", {"input": [5]}, "`input[0]`", id="Ollama with a number to embed"),
    ],
)
async def test_a_bad_request_names_the_field_in_the_apis_shape(serve, upstream, path, fields, named):
    response = await (await serve()).post(path, json=UNSTORED.get(path, {"model": "m"}) | fields)
    body = await response.json()
    assert response.status == 400 and not upstream.bodies and (body.get("type") == "error") == (path == MESSAGES)
    assert named in (body["error"] if path.startswith(OLLAMA[:5]) else body["error"]["message"])
