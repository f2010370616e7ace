import json

import anthropic
import pytest
from aiohttp import web

from tests.apis.reading import MESSAGES, SCHEMA, TOOLS
from tests.rewriting import rewrite, translated
from tests.support import HI, call, stream

IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}


def sent(**request):
    return json.loads(translated(MESSAGES, HI | request).body.encode())


def text(words):
    return {"type": "text", "text": words, "cache_control": {"type": "ephemeral"}}


def use(name):
    return {"type": "tool_use", "id": name, "name": "read", "input": {"path": name}}


def result(name, content):
    return {"type": "tool_result", "tool_use_id": name, "content": content}


def test_a_conversation_and_each_of_its_beginnings():
    system = [text("x-anthropic-billing-header: cc=1;"), text("One."), text("Two.")]
    turns = [
        {"role": "user", "content": [text("a"), text("b")]},
        {"role": "system", "content": "Later."},
        {"role": "assistant", "content": [{"type": "thinking", "thinking": "plan"}, text("So."), use("x"), use("y")]},
        {"role": "user", "content": [result("y", [text("Y"), IMAGE]), result("x", "X"), text("c")]},
    ]
    messages = sent(system=system, messages=turns)["messages"]
    calls = [
        {"id": n, "type": "function", "function": {"name": "read", "arguments": f'{{"path":"{n}"}}'}} for n in "xy"
    ]
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
    assert messages == [
        {"role": "system", "content": "One.\n\nTwo."},
        {"role": "user", "content": "Later.\n\na\n\nb"},
        {"role": "assistant", "content": "So.", "reasoning_content": "plan", "tool_calls": calls},
        {"role": "tool", "tool_call_id": "x", "content": "X"},
        {"role": "tool", "tool_call_id": "y", "content": "Y\n\n[An image; see the next user message.]"},
        {"role": "user", "content": [image, {"type": "text", "text": "c"}]},
    ]
    for count in (2, 3):
        assert sent(system=system, messages=turns[:count])["messages"] == messages[:count]


@pytest.mark.parametrize(
    ("block", "shown"),
    [
        pytest.param(
            {"type": "document", "source": {"type": "text", "data": "Its text"}}, "Its text", id="text document"
        ),
        pytest.param(
            {"type": "document", "source": {"type": "base64", "data": "JVBE"}},
            "`document` was left out",
            id="binary document",
        ),
        pytest.param({"type": "hologram"}, "`hologram` was left out", id="unknown type"),
        pytest.param(
            result("x", "No such file") | {"is_error": True}, "error:\n\nNo such file", id="failed tool result"
        ),
        pytest.param(text("half an emoji \ud83d"), "\ud83d", id="lone surrogate"),
    ],
)
def test_no_block_vanishes(block, shown):
    assert shown in sent(messages=[{"role": "user", "content": [block]}])["messages"][0]["content"]


def test_settings():
    request = {
        "max_tokens": 9,
        "top_k": 2,
        "stop_sequences": ["END"],
        "metadata": {"user_id": "u"},
        "thinking": {"type": "enabled", "budget_tokens": 5},
        "output_config": {"format": {"type": "json_schema", "schema": SCHEMA}},
        "tool_choice": {"type": "any", "disable_parallel_tool_use": True},
    }
    chat = sent(tools=TOOLS[MESSAGES], **request)
    assert (
        chat.pop("tools")[0]["function"]["parameters"] == chat.pop("response_format")["json_schema"]["schema"] == SCHEMA
    )
    expected = {"max_tokens": 9, "top_k": 2, "stop": ["END"], "thinking_budget_tokens": 5, "stream": False}
    assert chat == HI | expected | {"tool_choice": "required", "parallel_tool_calls": False}
    switches = [
        translated(MESSAGES, HI | {"thinking": {"type": kind}}).needs.thinking_enabled
        for kind in ("enabled", "disabled", "adaptive")
    ]
    assert switches == [True, False, None]


def test_a_deferred_tool_is_hidden_until_it_is_named():
    tools = [*TOOLS[MESSAGES], *({"name": name, "defer_loading": True} for name in ("late", "never"))]
    found = [{"role": "user", "content": [result("x", [{"type": "tool_reference", "tool_name": "late"}])]}]
    before, after = sent(tools=tools), sent(tools=tools, messages=found)
    assert [[tool["function"]["name"] for tool in chat["tools"]] for chat in (before, after)] == [
        ["read"],
        ["read", "late"],
    ]
    assert "late" in after["messages"][0]["content"]


def test_broken_arguments_reach_a_whole_reply():
    message = json.loads(rewrite(stream(call(arguments='{"pa'), finish="length"), MESSAGES, stream=False))
    assert (message["content"][0]["input"], message["stop_reason"]) == ({"INVALID_JSON": '{"pa'}, "max_tokens")


@pytest.mark.parametrize(
    ("props", "is_sent"),
    [({"modalities": {"vision": False}}, False), ({"modalities": {"vision": True}}, True), ({}, True)],
    ids=["cannot see", "can see", "not stated"],
)
async def test_an_image_becomes_a_note_for_a_model_that_cannot_see(serve, upstream, props, is_sent):
    upstream.pages["/props"] = props
    await (await serve()).post(MESSAGES, json=HI | {"messages": [{"role": "user", "content": [IMAGE]}]})
    assert (b"AAAA" in upstream.requests[-1].body, b"left out" in upstream.requests[-1].body) == (is_sent, not is_sent)


async def test_the_sdk(command, upstream):
    client = anthropic.AsyncAnthropic(base_url=command("--upstream", upstream.url).url, api_key="none")
    upstream.script = stream("<think>a</think>b", call(), call(index=1))
    async with client.messages.stream(**HI, max_tokens=9, tools=TOOLS[MESSAGES]) as events:
        streamed = await events.get_final_message()
    whole = await client.messages.create(**HI, max_tokens=9, tools=TOOLS[MESSAGES])
    for message in (streamed, whole):
        thinking, answer, *calls = message.content
        assert (thinking.thinking, answer.text, [one.input for one in calls]) == ("a", "b", [{"path": "a"}] * 2)
        assert message.stop_reason == "tool_use" and message.usage.input_tokens > 0
    assert len({block.id for message in (streamed, whole) for block in message.content[2:]}) == 4
    upstream.script = stream("a END b")
    assert (await client.messages.create(**HI, max_tokens=9, stop_sequences=["END"])).stop_sequence == "END"


async def test_counting_tokens_takes_no_slot(serve, upstream):
    client = await serve(upstreams={"u": {"url": upstream.url, "max_concurrent": 1, "max_queue": 0}})
    upstream.script = [stream()[0], 60]
    async with client.post(MESSAGES, json=HI | {"stream": True}):
        for page, count in [({"input_tokens": 77}, 77), ({"error": "no such route"}, 10)]:
            upstream.pages[f"{MESSAGES}/count_tokens"] = page
            assert await (await client.post(f"{MESSAGES}/count_tokens", json=HI)).json() == {"input_tokens": count}


@pytest.mark.parametrize(
    "own_count", [None, {"input_tokens": 1000}], ids=["the server has no count", "the server counts"]
)
async def test_count_tokens_counts_what_is_sent(serve, upstream, own_count):
    upstream.script, upstream.pages["/v1/messages/count_tokens"] = web.Response(status=404), own_count
    body = HI | {"tools": [{"name": "long", "description": "word " * 800, "input_schema": {}}]}
    clients = [await serve(defaults=rules) for rules in ({}, {"hide_tools": "long"})]
    whole, hidden = [
        (await (await c.post("/v1/messages/count_tokens", json=body)).json())["input_tokens"] for c in clients
    ]
    assert hidden < 20 and 1000 <= whole < 1100


@pytest.mark.parametrize(("kind", "argument"), [("bash_20250124", "command"), ("text_editor_20250728", "old_str")])
def test_a_tool_that_runs_in_the_client_becomes_a_function(kind, argument):
    (tool,) = translated(MESSAGES, HI | {"tools": [{"type": kind, "name": "mine"}]}).body.get("tools")
    assert tool["function"]["name"] == "mine" and argument in tool["function"]["parameters"]["properties"]
