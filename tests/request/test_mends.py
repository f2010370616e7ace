import json
import re

import pytest
from aiohttp import web
from hypothesis import given
from hypothesis import strategies as st

from proxy.request.mends.table import mended as mended_body
from proxy.request.mends.table import mends_for_step
from proxy.wire.body import Body
from tests.apis.reading import QUESTIONS
from tests.support import CHAT, STREAM, chat, chunk, event, metric, stream

IMAGE = {"type": "image_url", "image_url": {"url": "data:,"}}
SHAPES = [
    *({"role": role, "content": "TEXT"} for role in ("system", "developer", "user", "assistant", "tool")),
    {"role": "user", "content": [{"type": "text", "text": "TEXT"}, IMAGE]},
    {"role": "assistant", "reasoning_content": "THOUGHT", "content": "TEXT"},
    {"role": "assistant", "content": [{"type": "thinking", "thinking": "THOUGHT"}, {"type": "text", "text": "TEXT"}]},
    {"role": "assistant", "content": None, "tool_calls": [{"function": {"name": "TEXT", "arguments": "{"}}]},
]
conversations = st.lists(st.sampled_from(SHAPES), min_size=1, max_size=8).map(
    lambda shapes: [json.loads(re.sub("TEXT|THOUGHT", rf"\g<0>{n}", json.dumps(one))) for n, one in enumerate(shapes)]
)
steps, refusals = st.sampled_from([1, 2, 3]), st.sampled_from(["", "image", "message must have"])
UNRULY = [{"role": role, "content": role} for role in ("system", "developer", "user", "user")]


def mended(value, step=3, refusals="", field="messages"):
    body, _ = mended_body(Body(json.dumps({field: value}).encode()), mends_for_step(step, refusals))
    return json.loads(body.encode())[field]


def texts(messages, kind):
    return re.findall(rf"{kind}\d", json.dumps(messages, sort_keys=True))


@given(conversations, steps, refusals)
def test_no_text_is_lost_or_reordered_and_mending_twice_changes_nothing(messages, step, refusals):
    once = mended(messages, step, refusals)
    assert [texts(once, kind) for kind in ("TEXT", "THOUGHT")] == [
        texts(messages, kind) for kind in ("TEXT", "THOUGHT")
    ]
    assert mended(once, step, refusals) == once


@given(conversations, steps, refusals, st.integers(1, 8))
def test_a_beginning_is_mended_alike_as_the_conversation_grows(messages, step, refusals, length):
    beginning = mended(messages[:length], step, refusals)
    while beginning and not texts(
        beginning.pop(), "TEXT"
    ):  # the last message with text may still be joined to the next
        pass
    assert mended(messages, step, refusals)[: len(beginning)] == beginning


@given(conversations)
def test_the_result_is_what_strict_templates_take(messages):
    result = mended(messages)
    turns = [one["role"] for one in result if one["role"] in ("user", "assistant") and not one.get("tool_calls")]
    assert turns and turns == (["user", "assistant"] * 9)[: len(turns)]
    assert not {"system", "developer"} & {one["role"] for one in result[1:]}
    assert all(isinstance(one["content"], str) for one in result if one["role"] == "assistant")


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        pytest.param('{"a', "{}", id="cut off"),
        pytest.param("[]", "{}", id="a list"),
        pytest.param(None, "{}", id="null"),
        pytest.param('{"a": 1.0}', '{"a": 1.0}', id="good ones keep their text"),
        pytest.param('{"a":"\n"}', '{"a": "\\n"}', id="a raw line break"),
        pytest.param('{"a":"\\ud83d"}', '{"a": "?"}', id="half an emoji"),
    ],
)
def test_arguments(arguments, expected):
    (message,) = mended([{"role": "assistant", "tool_calls": [{"function": {"arguments": arguments}}]}], step=1)
    assert message["tool_calls"] == [{"function": {"arguments": expected}}]


def test_a_schema_loses_only_what_a_grammar_cannot_take():
    kept = {
        "pattern": {"type": "string", "pattern": "^a$", "default": {"pattern": "a"}},
        "b": {"$ref": "#/properties/pattern", "additionalProperties": True, "enum": [True]},
    }
    bad = {
        "c": True,
        "e": {"$ref": "#"},
        "d": {"anyOf": [{"items": {"pattern": "a"}}, {"$ref": "#/$defs/gone", "title": "t"}]},
    }
    (tool,) = mended([{"function": {"parameters": {"properties": kept | bad}}}], field="tools")
    assert tool["function"]["parameters"]["properties"] == kept | {
        "c": {},
        "e": {},
        "d": {"anyOf": [{"items": {}}, {"title": "t"}]},
    }


@given(
    st.recursive(
        st.none() | st.integers() | st.sampled_from(["user", "assistant", "system", "thinking"]),
        lambda inner: (
            st.lists(inner, max_size=3)
            | st.dictionaries(
                st.sampled_from(["role", "content", "type", "text", "tool_calls", "function", "parameters", "$ref"]),
                inner,
            )
        ),
    )
)
def test_no_malformed_request_breaks_a_mend(value):
    for field in ("messages", "tools"):
        assert len(mended([{"role": "assistant", "content": value}, value], 2, "image", field)) >= 1


def refusing(*answers):
    """Each is (status, message), or the steps of a reply."""
    answers = [web.json_response({"error": a[1]}, status=a[0]) if isinstance(a, tuple) else a for a in answers]
    return lambda body: answers.pop(0)


@pytest.mark.parametrize(
    ("answers", "status", "shown"),
    [
        pytest.param(
            [(422, "first"), (400, "second"), (500, "third")], 422, "first", id="all are refused, so the first is shown"
        ),
        pytest.param([(400, "first"), (429, "slow down")], 429, "slow down", id="a rate limit"),
        pytest.param(
            [(400, "first"), (500, "Context size has been exceeded.")], 500, "prompt is too long", id="a full context"
        ),
        pytest.param([(500, "Failed to parse input at pos 3")], 500, "Failed to parse", id="unparsable output"),
        pytest.param(
            [[chunk("a"), event({"error": {"code": 400, "message": "late"}})]],
            200,
            "late",
            id="an error after the start",
        ),
    ],
)
async def test_what_ends_the_asking(serve, upstream, answers, status, shown):
    upstream.script = refusing(*answers)
    got = await chat(await serve(), STREAM | {"messages": UNRULY})
    assert (got.status, len(upstream.bodies)) == (status, len(answers)) and got.error.startswith(shown)


async def test_the_mends_share_one_slot_are_logged_and_counted_and_not_remembered(serve, upstream):
    upstream.script = refusing((400, "no"), (500, "no"), stream("Hi"), stream("Hi"))
    client = await serve(upstreams={"u": {"url": upstream.url, "max_concurrent": 1, "max_queue": 0}}, inspector=True)
    history = [{"role": "assistant", "content": "a", "cot_summary": "b"}, UNRULY[-1]]  # which the profile edits first
    for _ in range(2):
        got = await chat(client, STREAM | {"messages": UNRULY + history}, f"/p/copilot{CHAT}")
        assert got.content == "Hi"
    assert [len(body["messages"]) for body in upstream.bodies] == [6, 5, 4, 6]
    assert await metric(client, 'mends_total{mend="joined_turns"}') == 1
    rows = (await (await client.get("/_proxy/inspect/requests")).json())["requests"]
    assert [row["mends"] for row in rows] == [None, ["system_messages", "joined_turns"]]


@pytest.mark.parametrize(
    "words",
    [
        pytest.param("Failed to initialize samplers: failed to parse grammar", id="the grammar failed"),
        pytest.param("no", id="another refusal"),
    ],
)
async def test_schemas_lose_their_limits_only_where_the_grammar_failed(serve, upstream, words):
    script = {"type": "string", "maxLength": 524288, "pattern": r"^\d+$", "default": {"maxLength": 1}}
    properties = {"pattern": {"type": "array", "maxItems": 50, "items": script}}
    tools = [{"type": "function", "function": {"name": "run", "parameters": {"properties": properties}}}]
    upstream.script = refusing((400, words), stream("Hi"))
    got = await chat(await serve(), STREAM | {"tools": tools})
    sent = upstream.bodies[-1]["tools"][0]["function"]["parameters"]["properties"]
    without_limits = {"pattern": {"type": "array", "items": {"type": "string", "default": {"maxLength": 1}}}}
    assert (got.status, sent) == ((400, properties) if words == "no" else (200, without_limits))


@pytest.mark.parametrize(
    ("words", "requests"),
    [
        pytest.param("no", 1, id="no reason"),
        pytest.param("image input is not supported - hint: you may need to provide the mmproj", 2, id="llama-server"),
        pytest.param("this model is missing data required for image input", 2, id="Ollama"),
        pytest.param("Model does not support images. Please use a model that does.", 2, id="LM Studio"),
        pytest.param("At most 0 image(s) may be provided in one request", 2, id="vLLM"),
        pytest.param("Failed to load image or audio file", 1, id="a broken image"),
        pytest.param("The image is too large for this vision model", 1, id="a large image"),
        pytest.param("This server does not support image format webp", 1, id="another format"),
        pytest.param("Unsupported image type", 1, id="another type"),
    ],
)
async def test_images_go_only_when_named(serve, upstream, words, requests):
    upstream.script = refusing((500, words), stream("Hi"))
    await chat(await serve(), STREAM | {"reasoning_effort": "max", "messages": [{"role": "user", "content": [IMAGE]}]})
    last = upstream.bodies[-1]
    assert len(upstream.bodies) == requests
    assert last["reasoning_effort"] == "max"
    assert ("left out" in str(last)) == (requests == 2)


async def test_an_effort_that_the_template_refuses_goes_from_every_field(serve, upstream):
    def template(body):
        refusal = web.Response(status=500, text="Unexpected reasoning effort")
        return refusal if "reasoning_effort" in json.dumps(body) else stream("Hi")

    upstream.script = template
    assert (await chat(await serve(), STREAM | {"reasoning_effort": "max"})).content == "Hi"
    assert len(upstream.bodies) == 2


@pytest.mark.parametrize("path", QUESTIONS)
@pytest.mark.parametrize("mends", [True, False])
async def test_every_api_is_served_unless_it_is_switched_off(serve, upstream, path, mends):
    upstream.script = refusing((400, "no"), stream("Hi"))
    fields = {"input": UNRULY[2:], "store": False} if "input" in QUESTIONS[path] else {"messages": UNRULY[2:]}
    response = await (await serve(defaults={"mend_requests": mends})).post(path, json=QUESTIONS[path] | fields)
    assert response.status == (200 if mends else 400)


async def test_the_request_after_a_cut_thought_keeps_the_mends(serve, upstream):
    upstream.script = refusing((400, "no"), stream("<think>", "x" * 99), stream("Hi"))
    got = await chat(await serve(defaults={"reasoning_budget": 1}), STREAM | {"messages": UNRULY})
    assert got.content == "Hi" and upstream.bodies[2]["messages"][:-2] == upstream.bodies[1]["messages"] != UNRULY


CALLING = {"role": "assistant", "tool_calls": [{"id": "a", "function": {"name": "look", "arguments": "{}"}}]}


async def test_text_beside_a_call_joins_the_thought_where_a_template_takes_only_one(serve, upstream):
    upstream.script = refusing((500, "Cannot pass both content and thinking in an assistant message"), stream("Hi"))
    messages = [
        *STREAM["messages"],
        CALLING | {"content": "B", "reasoning_content": "A"},
        {"role": "tool", "content": ""},
    ]
    assert (await chat(await serve(), STREAM | {"messages": messages})).content == "Hi"
    assert upstream.bodies[1]["messages"][1] == CALLING | {"content": "", "reasoning_content": "A\n\nB"}


async def test_an_image_in_a_result_moves_behind_all_results_before_it_is_given_up(serve, upstream):
    upstream.script = refusing(*[(400, "Images are not supported")] * 2, stream("Hi"))
    messages = [
        *STREAM["messages"],
        CALLING | {"content": ""},
        *({"role": "tool", "content": one} for one in ([IMAGE], "b")),
    ]
    assert (await chat(await serve(), STREAM | {"messages": messages})).content == "Hi"
    assert [one["role"] for one in upstream.bodies[1]["messages"][2:]] == ["tool", "tool", "user"]
    assert upstream.bodies[1]["messages"][-1]["content"] == [IMAGE] and "image_url" not in str(upstream.bodies[2])


@pytest.mark.parametrize(
    ("effort", "words", "sent"),
    [
        pytest.param(
            "xhigh",
            "Unsupported reasoning_effort: 'xhigh'. Supported values: high, medium, low.",
            "high",
            id="the highest of several lower",
        ),
        pytest.param("medium", "reasoning_effort error : medium, should be no_think/low/high", "low", id="between two"),
        pytest.param("minimal", "reasoning_effort must be low or high", "low", id="none is lower"),
        pytest.param("high", "Unknown reasoning_effort: high", None, id="no other is named"),
    ],
)
async def test_a_refused_effort_becomes_the_next_lower_that_is_named(serve, upstream, effort, words, sent):
    async def props(request):
        return web.json_response({}, headers={"Server": "llama.cpp"})

    def model(body):
        return web.Response(status=500, text=words) if effort in json.dumps(body) else stream("Hi")

    upstream.pages["/props"], upstream.script = props, model
    assert (await chat(await serve(), STREAM | {"reasoning_effort": effort})).content == "Hi"
    assert upstream.bodies[0]["chat_template_kwargs"] == {"reasoning_effort": effort}
    last = upstream.bodies[-1]
    assert last.get("reasoning_effort") == last.get("chat_template_kwargs", {}).get("reasoning_effort") == sent
