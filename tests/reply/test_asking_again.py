"""Turns that an agent cannot act on."""

import asyncio
import json

import pytest
from aiohttp import web

from proxy.reply.stats import Stats
from tests.apis.reading import QUESTIONS, TOOLS, essence
from tests.rewriting import rewrite
from tests.support import CHAT, DONE, HI, STREAM, call, chat, chunk, event, metric, read, stream, until

SCHEMA = {"type": "object", "required": ["path"], "properties": {"path": {"type": "string"}}}
READ, RUN = ({"type": "function", "function": {"name": name, "parameters": SCHEMA}} for name in ("read", "run"))
WITH_TOOLS = {"tools": [READ, RUN]}
GOOD, INVALID = ["read", '{"path": "a"}'], call(arguments="{}")
UNPARSED = {"error": {"code": 500, "message": "Failed to parse input at pos 3"}}


def written(name="read", arguments='{"path": "a"}'):
    return f'<tool_call>{{"name": "{name}", "arguments": {arguments}}}</tool_call>'


def exchange(first, again=None, **options):
    asked, stats = [], Stats()
    got = read(
        rewrite(first, again=again or stream("So. ", written()), asked=asked, stats=stats, **WITH_TOOLS | options)
    )
    got.asked, got.reasons = asked, stats.asked_again
    return got


def forced_tools(body):
    schema = body.get("response_format", {}).get("json_schema", {}).get("schema")
    return schema and [option["properties"]["name"]["enum"][0] for option in schema.get("anyOf", [schema])]


@pytest.mark.parametrize("streams", [True, False])
@pytest.mark.parametrize(
    ("first", "options", "reason", "content", "named"),
    [
        pytest.param(
            stream("Look.", INVALID), {}, "invalid_call", "Look.", "`path` is missing", id="a missing argument"
        ),
        pytest.param(
            stream("Look.", written("open")),
            {},
            "invalid_call",
            "Look.",
            "no tool `open`. You can call: read, run.",
            id="an unknown tool",
        ),
        pytest.param(
            stream(written(arguments='{"path": "a "b""}')),
            {},
            "invalid_call",
            "",
            "`read` cannot be read",
            id="an unescaped quote",
        ),
        pytest.param(
            stream('Ok.<tool_call>{"tool": "read"}</tool_call>'),
            {},
            "invalid_call",
            "Ok.",
            "cannot be read",
            id="no name",
        ),
        pytest.param(
            stream('<tool_call>{"name": "read", "argu'), {}, "invalid_call", "", "cannot be read", id="half a call"
        ),
        pytest.param(
            [chunk("Look."), event(UNPARSED)],
            {},
            "invalid_call",
            "Look.",
            "could not read your reply",
            id="unparsed after text",
        ),
        pytest.param([event(UNPARSED)], {}, "invalid_call", "", "could not read your reply", id="unparsed at once"),
        pytest.param(stream("<think>Hm.</think>\n"), {}, "no_answer", "So. ", "not answered", id="only a thought"),
        pytest.param(
            stream("No."), {"tool_choice": "required"}, "call_demanded", "No.", "required", id="a demanded call"
        ),
        pytest.param(
            stream("No", finish="length"),
            {"tool_choice": "required"},
            "call_demanded",
            "No",
            "required",
            id="a demanded call, cut",
        ),
        pytest.param(
            stream(bare := 'So\n{"name": "run", "arguments": {}}'),
            {},
            "call_as_text",
            bare,
            "only text",
            id="bare JSON after prose",
        ),
        pytest.param(stream("So:"), {"rules": {"ask_after_colon": True}}, "colon", "So:", "a colon", id="a colon"),
    ],
)
def test_each_reason(first, options, reason, content, named, streams):
    got = exchange(first, stream=streams, **options)
    assert (got.content, got.calls, got.finish, got.reasons) == (content, [GOOD], "tool_calls", [reason])
    *conversation, failed, note = got.asked[1]["messages"]
    assert conversation == HI["messages"] and failed["role"] == "assistant" and named in note["content"]
    assert (got.asked[1].get("think") is False) == (reason == "no_answer")


@pytest.mark.parametrize(
    ("first", "options"),
    [
        pytest.param(stream("It is fine."), {}, id="an answer"),
        pytest.param(stream(written()), {"tool_choice": "required"}, id="the demanded call"),
        pytest.param(stream("So:"), {}, id="a colon, by default"),
        pytest.param(stream('So\n```\n{"name": "run", "arguments": {}}'), {}, id="JSON in an open fence"),
        pytest.param(stream(f"A call is {written('open')} and no more."), {}, id="a call amid prose"),
        pytest.param(
            stream('It starts as <tool_call>{"name": NAME\n\nand goes on.'), {}, id="the start of a call amid prose"
        ),
        pytest.param(stream('Qwen writes <tool_call>{"name": "read", ...} for a call.'), {}, id="a sketch of a call"),
        pytest.param(
            stream("It opens with <tool_call><function=read><parameter=path> and so on.\n\nSo it does."),
            {},
            id="tags amid prose",
        ),
        pytest.param(
            stream(f"Like so:\n{written('open')}\n<tool_response>a</tool_response>\nThat is all"),
            {},
            id="an example with its result",
        ),
        pytest.param(
            stream('<tool_call>{"name": "read", oops END secret'), {"stop": "END"}, id="a call cut by a stop string"
        ),
        pytest.param(
            stream('Done, with\n{"name": "read", "arguments": {"path": "a"}}'),
            {"messages": [*HI["messages"], {"role": "assistant"} | call(), {"role": "tool", "content": "A"}]},
            id="a report of the last call",
        ),
        pytest.param(stream({"refusal": "I cannot."}), {"stream": False}, id="a refusal"),
        pytest.param(stream(call()), {"tools": [{"type": "function", "name": "read"}]}, id="a tool without a schema"),
        pytest.param(
            stream(written(), written("open")),
            {"parallel_tool_calls": False, "rules": {"tools_as_text": "always"}},
            id="a faulty call beyond the one allowed",
        ),
        pytest.param(stream(INVALID, finish="length"), {}, id="a cut reply"),
        pytest.param(stream("<think>Hm.</think>END"), {"stop": "END"}, id="a stop string took the answer"),
        pytest.param(stream("Hm."), {"rules": {"think": {"opened": True}}}, id="an answer taken for a thought"),
        pytest.param(stream(INVALID), {"capabilities": {"server_name": "llama-server"}}, id="llama-server"),
        pytest.param(stream(INVALID), {"rules": {"ask_again": 0}}, id="ask_again is 0"),
    ],
)
def test_what_costs_no_further_request(first, options):
    assert len(exchange(first, **options).asked) == 1


@pytest.mark.parametrize(
    "again",
    [
        pytest.param(stream("Nonsense."), id="words"),
        pytest.param(stream(written("open"), written()), id="another faulty call"),
        pytest.param([chunk(written()), event({"error": "crashed"})], id="an error after the call"),
        pytest.param([event({"error": {"code": 400, "message": "No"}})], id="a refusal"),
        pytest.param(stream("<think>Hm", finish="length"), id="a cut thought"),
    ],
)
@pytest.mark.parametrize(
    "first",
    [
        pytest.param(stream("Look.", INVALID), id="an invalid call"),
        pytest.param(stream(written(), written("open")), id="a valid call and an unknown tool"),
        pytest.param([chunk("Look."), event(UNPARSED)], id="unparsed"),
    ],
)
def test_if_no_try_succeeds_the_client_gets_what_it_would_have_got(first, again):
    asked, unasked = exchange(first, again), exchange(first, rules={"ask_again": 0})
    assert asked.reasons and len(asked.asked) <= 4
    assert [getattr(asked, key) for key in ("content", "calls", "finish", "error")] == [
        getattr(unasked, key) for key in ("content", "calls", "finish", "error")
    ]


@pytest.mark.parametrize(
    "answer",
    [
        pytest.param('Let me read it:\n\n```json\n{"name": "read", "arguments": {"path": "a"}}\n```', id="in a fence"),
        pytest.param("\n{'name': 'read', 'arguments': {'path': 'a'}}\nThe file holds this.", id="before prose"),
    ],
)
@pytest.mark.parametrize("rule", ["always", "never"])
def test_a_model_that_has_its_tools_as_text_is_asked_about_a_json_call_anywhere(answer, rule):
    got = exchange(stream(answer), rules={"tools_as_text": rule})
    assert (got.content, got.calls) == (answer, [GOOD] if rule == "always" else [])


def test_a_valid_call_is_kept_and_not_repeated_and_usage_is_the_last_used():
    again = [
        *stream(written(arguments='{"path":"a"}'), written("run"))[:-1],
        event({"usage": {"total_tokens": 9}}),
        DONE,
    ]
    got = exchange(stream(written(), written("run", "{}")), again)
    assert got.calls == [GOOD, ["run", GOOD[1]]] and got.usage == {"total_tokens": 9}


def test_a_corrected_call_keeps_its_place():
    assert [name for name, _ in exchange(stream(written(arguments="{}"), written("run"))).calls] == ["read", "run"]


def test_every_try_for_a_demanded_call_is_constrained_and_its_reply_must_be_the_call():
    options = {"tool_choice": "required", "rules": {"ask_again": 3}}
    assert all(map(forced_tools, exchange(stream("No."), stream(INVALID), **options).asked[1:]))
    quoted = 'Never this:\n```\n{"name": "run", "arguments": {"path": "a"}}\n</tool_call>'
    assert exchange(stream("No."), stream(quoted), **options).calls == []


def test_an_answer_after_a_thought_beats_promoting_the_thought():
    got = exchange(stream("<think>Hm.</think>"), stream("Paris"), rules={"promote_reasoning": True})
    assert (got.reasoning, got.content, got.finish) == ("Hm.", "Paris", "stop")


@pytest.mark.parametrize(
    ("first", "options", "forced"),
    [
        pytest.param(
            stream(INVALID), {"rules": {"ask_again": 3}}, [None, None, None, ["read"]], id="only the last is forced"
        ),
        pytest.param(stream(written("delete")), {}, [None] * 3, id="an unknown tool is never forced"),
        pytest.param(stream(written("delete")), {"tool_choice": "required"}, [None] * 3, id="nor under required"),
        pytest.param(
            stream("No."),
            {"tool_choice": "required"},
            [None, ["read", "run"], ["read", "run"]],
            id="a demanded call is forced at once",
        ),
        pytest.param(stream(written()), {"tool_choice": RUN}, [None, None, ["run"]], id="the wrong tool"),
        pytest.param(
            stream("No."),
            {"tool_choice": RUN, "rules": {"tools_as_text": "always"}},
            [["run"]] * 3,
            id="tools as text force the first try",
        ),
        pytest.param(stream("So:"), {"rules": {"ask_after_colon": True}}, [None] * 2, id="a colon is asked about once"),
    ],
)
def test_how_often_it_is_asked_and_which_tries_are_constrained(first, options, forced):
    assert list(map(forced_tools, exchange(first, first, **options).asked)) == forced


def test_a_constrained_reply_is_never_doubtful_and_its_references_lead_somewhere():
    schema = {"properties": {"path": {"$ref": "#/definitions/p"}, "more": {"$ref": "#"}}, "definitions": {"p": {}}}
    tools = [{"type": "function", "function": {"name": "read", "parameters": schema}}]
    options = {"tools": tools, "tool_choice": "required", "stop": "a", "rules": {"think": {"opened": True}}}
    got = exchange(stream("</think>No."), stream('{"name": "read", "arguments": {"path": "a"}}'), **options)
    root = got.asked[1]["response_format"]["json_schema"]["schema"]
    references = [schema["$ref"] for schema in root["properties"]["arguments"]["properties"].values()]
    assert got.calls == [GOOD] and "stop" not in got.asked[1]
    assert references == [f"#/$defs/{name}" for name in root["$defs"]]


@pytest.mark.parametrize("path", QUESTIONS)
def test_every_api_gets_the_corrected_call(path):
    data = rewrite(stream("Look.", written("open")), path, again=stream(written()), tools=TOOLS[path])
    assert essence(path, data)[1:3] == ("Look.", [["read", {"path": "a"}]])


def scripted(upstream, *answers):
    remaining = list(answers)
    upstream.script = lambda body: remaining.pop(0)


async def test_a_refused_schema_is_left_out(serve, upstream):
    scripted(upstream, stream("No."), web.Response(status=400, text="Odd"), stream(written()))
    got = await chat(await serve(), STREAM | WITH_TOOLS | {"tool_choice": "required"})
    assert got.calls == [GOOD] and [bool(forced_tools(body)) for body in upstream.bodies] == [False, True, False]


@pytest.mark.parametrize("body", [pytest.param(HI, id="whole"), pytest.param(STREAM, id="streamed")])
@pytest.mark.parametrize(
    "again",
    [
        pytest.param([asyncio.Event()], id="it stalls"),
        pytest.param(["cut"], id="it breaks off"),
        pytest.param(web.Response(status=503), id="503"),
    ],
)
async def test_a_try_that_stalls_or_fails_is_no_error_and_no_failover(serve, upstream, new_upstream, body, again):
    second = await new_upstream()
    upstream.script = lambda body: stream("Look.", INVALID) if len(body["messages"]) == 1 else again
    routed = {"upstreams": {"a": upstream.url, "b": second.url}, "routes": [{"upstream": ["a", "b"]}]}
    got = await chat(await serve(**routed, timeouts={"idle": 0.5}), body | WITH_TOOLS)
    assert (got.content, got.calls, got.error) == ("Look.", [["read", "{}"]], None) and not second.bodies


async def test_a_retry_does_not_fail_over_though_the_client_has_had_nothing(serve, upstream, new_upstream):
    second = await new_upstream()
    scripted(upstream, web.json_response(UNPARSED, status=500), [asyncio.Event()])
    routed = {"upstreams": {"a": upstream.url, "b": second.url}, "routes": [{"upstream": ["a", "b"]}]}
    got = await chat(await serve(**routed, timeouts={"idle": 0.5}), HI | WITH_TOOLS)
    assert (got.status, got.error, second.bodies) == (500, UNPARSED["error"]["message"], [])


async def test_it_keeps_its_slot_and_pings_and_ends_when_the_client_leaves(serve, upstream):
    scripted(upstream, stream("Look.", INVALID), [chunk("Hidden"), asyncio.Event()], stream("Next"))
    client = await serve(upstreams={"u": {"url": upstream.url, "max_concurrent": 1}}, timeouts={"keepalive": 0.05})
    response = await client.post(CHAT, json=STREAM | WITH_TOOLS)
    waiting = asyncio.create_task(chat(client))
    await until(lambda: len(upstream.bodies) == 2)
    seen = b"".join([await response.content.readuntil(b": ping\n\n") for _ in range(3)])
    assert b"Look." in seen and b"Hidden" not in seen and len(upstream.bodies) == 2
    response.close()
    assert (await waiting).content == "Next"
    await until(lambda: upstream.open == 0)


async def test_the_log_the_metrics_and_the_inspector_tell_of_it(serve, upstream):
    scripted(upstream, stream(INVALID), stream("Sorry. ", written("READ")))
    client = await serve(inspector=True)
    await chat(client, STREAM | WITH_TOOLS)
    assert await metric(client, 'asked_again_total{reason="invalid_call"}') == 1
    assert await metric(client, 'repairs_total{repair="name"}') == 1
    shown = await (await client.get("/_proxy/inspect/requests")).json()
    (row,), texts = shown["requests"], shown["chosen"]
    assert (row["asked_again"], row["repairs"]) == (["invalid_call"], ["name"])
    assert [kind for kind, _ in texts["upstream"]] == ["call", "retry", "answer", "call"]
    assert "`path` is missing" in texts["upstream"][1][1] and "Sorry" not in json.dumps(texts["client"])
