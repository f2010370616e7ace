import json

import openai
import pytest

from tests.apis.reading import QUESTIONS, RESPONSES, SCHEMA, TOOLS, response_of
from tests.rewriting import rewrite, translated
from tests.support import call, stream

KINDS = [
    {"type": "namespace", "name": "files", "tools": TOOLS[RESPONSES]},
    {"type": "custom", "name": "apply_patch", "format": {"type": "grammar", "definition": "start: PATCH"}},
    {"type": "tool_search", "execution": "client", "parameters": SCHEMA},
    {"type": "web_search"},
    {"type": "function", "name": "late", "defer_loading": True},
]


def sent(**request):
    return json.loads(translated(RESPONSES, QUESTIONS[RESPONSES] | request).body.encode())


def said(role, words):
    return {"type": "message", "role": role, "content": [{"type": "input_text", "text": words}]}


def test_a_conversation():
    items = [
        said("developer", "Two."),
        {"role": "user", "content": "a"},
        said("developer", "Later."),
        {"type": "reasoning", "summary": [{"type": "summary_text", "text": "plan"}], "content": None},
        said("assistant", "So."),
        {"type": "function_call", "call_id": "x", "name": "read", "namespace": "files", "arguments": '{"pa'},
        {"type": "custom_tool_call", "call_id": "y", "name": "apply_patch", "input": "P"},
        {"type": "function_call_output", "call_id": "x", "output": [{"type": "input_image", "image_url": "data:,"}]},
        {"type": "custom_tool_call_output", "call_id": "y", "output": "Y"},
        {"type": "web_search_call"},
    ]
    system, _, later, turn, *results, last = sent(instructions="One.", input=items, tools=KINDS)["messages"]
    assert (system, later) == ({"role": "system", "content": "One.\n\nTwo."}, {"role": "user", "content": "Later."})
    assert (turn["reasoning_content"], turn["content"]) == ("plan", "So.")
    assert [tuple(one["function"].values()) for one in turn["tool_calls"]] == [
        ("files__read", "{}"),
        ("apply_patch", '{"input":"P"}'),
    ]
    assert [one["tool_call_id"] for one in results] == ["x", "y"]
    assert last["content"][0]["image_url"]["url"] == "data:," and "web_search_call" in last["content"][1]["text"]


def test_settings():
    format_ = {"type": "json_schema", "name": "n", "schema": SCHEMA}
    chat = sent(
        max_output_tokens=9,
        reasoning={"effort": "none", "summary": "auto"},
        text={"format": format_},
        include=[],
        top_k=2,
    )
    assert chat.pop("response_format") == {"type": "json_schema", "json_schema": {"name": "n", "schema": SCHEMA}}
    assert chat.keys() == {"model", "messages", "stream", "max_tokens", "reasoning_effort", "top_k"}


def test_a_search_declares_what_it_found():
    search = [
        {"type": "tool_search_call", "call_id": "s", "arguments": {"query": "q"}},
        {"type": "tool_search_output", "call_id": "s", "tools": KINDS[-1:]},
    ]
    before, after = (
        [tool["function"]["name"] for tool in sent(tools=KINDS, input=items)["tools"]] for items in ("Hi", search)
    )
    assert before == ["files__read", "apply_patch", "tool_search"] and after == [*before, "late"]


@pytest.mark.parametrize("streams", [True, False])
@pytest.mark.parametrize(
    ("name", "arguments", "item"),
    [
        *(
            (name, "{}", {"type": "function_call", "name": "read", "namespace": "files"})
            for name in ("files__read", "read")
        ),
        ("apply_patch", '{"input": "a\\nb"}', {"type": "custom_tool_call", "name": "apply_patch", "input": "a\nb"}),
        (
            "tool_search",
            '{"query": "q"}',
            {"type": "tool_search_call", "execution": "client", "arguments": {"query": "q"}},
        ),
    ],
)
def test_a_call_comes_back_as_its_kind_of_tool(name, arguments, item, streams):
    (got,) = response_of(rewrite(stream(call(name, arguments)), RESPONSES, tools=KINDS, stream=streams))["output"]
    assert got.items() >= item.items()


def test_a_length_cut_is_completed_as_incomplete():
    response = response_of(rewrite(stream("a", finish="length"), RESPONSES))
    assert (response["status"], response["incomplete_details"]) == ("incomplete", {"reason": "max_output_tokens"})


async def test_the_sdk(command, upstream):
    client = openai.AsyncOpenAI(base_url=f"{command('--upstream', upstream.url).url}/v1", api_key="none")
    upstream.script = stream("<think>a</think>b", call())
    async with client.responses.stream(**QUESTIONS[RESPONSES], tools=TOOLS[RESPONSES], store=False) as events:
        streamed = await events.get_final_response()
    for response in (streamed, await client.responses.create(**QUESTIONS[RESPONSES], store=False)):
        reasoning, _, made = response.output
        assert (reasoning.content[0].text, response.output_text, made.arguments) == ("a", "b", '{"path":"a"}')
        assert response.usage.total_tokens > 0
