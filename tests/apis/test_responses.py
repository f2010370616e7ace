import json

import openai
import pytest

from tests.apis.reading import QUESTIONS, RESPONSES, SCHEMA, TOOLS, named_events, response_of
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
    ids=["function with its namespace", "function without its namespace", "custom tool", "tool search"],
)
def test_a_call_comes_back_as_its_kind_of_tool(name, arguments, item, streams):
    (got,) = response_of(rewrite(stream(call(name, arguments)), RESPONSES, tools=KINDS, stream=streams))["output"]
    assert got.items() >= item.items()


@pytest.mark.parametrize(
    ("agent", "last_event", "is_done"),
    [
        ("GitHubCopilotChat/1", "incomplete", False),
        ("codex_exec/1", "completed", True),
        ("OpenAI/Python 3", "completed", False),
        ("Agents/Python 0.28", "completed", False),
    ],
)
def test_a_cut_reply_and_its_half_call_do_not_look_whole(agent, last_event, is_done):
    parts = stream("a", call(arguments='{"pa'), finish="length")
    *events, last = named_events(rewrite(parts, RESPONSES, tools=TOOLS[RESPONSES], headers={"User-Agent": agent}))
    response = last["response"]
    assert (last["type"], response["incomplete_details"]) == (f"response.{last_event}", {"reason": "max_output_tokens"})
    assert [response["status"], *(item["status"] for item in response["output"])] == [
        "incomplete",
        "completed",
        "incomplete",
    ]
    assert sum(event["type"] == "response.output_item.done" for event in events) == 1 + is_done


def test_a_response_has_the_required_fields():
    response = response_of(rewrite(stream("<think>a</think>b"), RESPONSES, temperature=None, text={"verbosity": "low"}))
    openai.types.responses.Response.model_validate(response)
    never_null = [
        "truncation",
        "presence_penalty",
        "top_logprobs",
        "background",
        "service_tier",
        "temperature",
        "top_p",
    ]
    assert None not in map(response.get, never_null) and response["text"]["format"] and response["completed_at"]


def test_a_subagent_hears_its_task():
    content = [{"type": "input_text", "text": "From root"}, {"type": "encrypted_content", "encrypted_content": "Count"}]
    item = {"type": "agent_message", "author": "root", "recipient": "sub", "content": content}
    assert sent(input=[item])["messages"] == [{"role": "user", "content": "From root\n\nCount"}]


async def test_a_previous_response_gets_the_code_at_which_vscode_sends_all(serve, upstream):
    client = await serve(upstreams={"u": {"url": upstream.url, "translate": "always"}})
    response = await client.post(RESPONSES, json=QUESTIONS[RESPONSES] | {"previous_response_id": "resp_1"})
    assert (response.status, (await response.json())["error"]["code"]) == (400, "previous_response_not_found")


@pytest.mark.parametrize(
    ("tool", "arguments", "output", "shown"),
    [
        ("apply_patch", {"type": "delete_file", "path": "a"}, {"status": "failed", "output": "No"}, "failed\n\nNo"),
        (
            "shell",
            {"commands": ["ls"]},
            {"output": [{"stdout": "a", "stderr": "", "outcome": {"exit_code": 0}}]},
            "a\n",
        ),
    ],
    ids=["apply_patch", "shell"],
)
def test_one_of_the_apis_own_tools_makes_the_round_trip(tool, arguments, output, shown):
    tools = [{"type": tool}]
    (item,) = response_of(rewrite(stream(call(tool, json.dumps(arguments))), RESPONSES, tools=tools))["output"]
    result = {"type": f"{tool}_call_output", "call_id": item["call_id"]} | output
    asked, answered = sent(input=[item, result], tools=tools)["messages"]
    assert item["type"] == f"{tool}_call" and shown in answered["content"]
    assert json.loads(asked["tool_calls"][0]["function"]["arguments"]) == arguments


async def test_the_sdk(command, upstream):
    client = openai.AsyncOpenAI(base_url=f"{command('--upstream', upstream.url).url}/v1", api_key="none")
    upstream.script = stream("<think>a</think>b", call())
    async with client.responses.stream(**QUESTIONS[RESPONSES], tools=TOOLS[RESPONSES], store=False) as events:
        streamed = await events.get_final_response()
    for response in (streamed, await client.responses.create(**QUESTIONS[RESPONSES], store=False)):
        reasoning, _, made = response.output
        assert (reasoning.content[0].text, response.output_text, made.arguments) == ("a", "b", '{"path":"a"}')
        assert response.usage.total_tokens > 0


def test_an_item_whose_action_is_a_word_is_no_error():
    items = [{"role": "user", "content": "Draw"}, {"type": "image_generation_call", "action": "generate"}]
    assert named_events(rewrite(stream("Hi"), RESPONSES, input=items))[-1]["type"] == "response.completed"
