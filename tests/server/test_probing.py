"""The probe, over real sockets."""

import asyncio
import json
from functools import partial

import pytest
from aiohttp import web
from hypothesis import given
from hypothesis import strategies as st

from proxy.upstream import findings, recent
from tests.support import CHAT, HI, READ_TOOL, STREAM, chat, chunk, config_of, examples, metric, stream, until

THINKS, ANSWERS = stream("plan\n</think>\n\nParis"), stream("Paris")
CALL = {"id": "c", "type": "function", "function": {"name": "read", "arguments": "{}"}}
AFTER_TOOL = {
    "messages": [
        *HI["messages"],
        {"role": "assistant", "tool_calls": [CALL]},
        {"role": "tool", "tool_call_id": "c", "content": "END = </think>"},
    ]
}
OFF = {"reasoning_effort": "none"}


@pytest.fixture
def opening(upstream):
    """Its template opens the block."""
    upstream.script = upstream.probe_script = THINKS
    return upstream


def probes_of(upstream):
    return [json.loads(probe.body) for probe in upstream.probes]


async def from_llama_server(page, request):
    return web.json_response(page, headers={"Server": "llama.cpp"})


llama_servers_list = partial(from_llama_server, {"data": [{"id": "m"}]})


async def test_twenty_first_requests_share_one_probe_that_is_logged_and_counted(serve, opening, capsys):
    client, opening.probe_script = await serve(), [0.1, *THINKS]
    replies = await asyncio.gather(*(chat(client) for _ in range(20)))
    assert {(got.reasoning, got.content) for got in replies} == {("plan\n", "Paris")}
    asked = len(opening.requests)
    await chat(client)
    assert (len(opening.probes), len(opening.requests)) == (1, asked + 1)
    assert await metric(client, 'probes_total{finding="opened",upstream="main"}') == 1
    assert capsys.readouterr().out.count("info probe") == 1


async def test_it_has_the_requests_key_origin_and_switches_and_none_of_its_text(serve, opening):
    kwargs = {"enable_thinking": True, "level": "low", "instructions": "a SECRET", "documents": ["SECRET"], "a": "秘密"}
    body = STREAM | {"messages": [{"role": "user", "content": "SECRET"}], "chat_template_kwargs": kwargs}
    client = await serve(defaults={"system_prompt": "SECRET", "stop": "SECRET", "request": {"set": {"vendor": 1}}})
    headers = {"Authorization": "Bearer k", "Origin": "http://site.test"}
    await chat(client, body | {"user": "SECRET", "tools": [READ_TOOL | {"x": "SECRET"}]}, headers=headers)
    assert [body["messages"][-1]["role"] for body in probes_of(opening)] == ["user", "tool"]
    for probe, sent in zip(opening.probes, probes_of(opening), strict=True):
        assert b"SECRET" not in probe.body and all(probe.headers[name] == headers[name] for name in headers)
        assert sent["chat_template_kwargs"] == {"enable_thinking": True, "thinking": True, "level": "low"}
        assert (sent["max_tokens"], sent["vendor"]) == (64, 1)


async def test_it_goes_only_to_the_routes_upstream_and_is_mended(serve, opening, new_upstream):
    other = await new_upstream()
    opening.probe_script = lambda body: web.Response(status=400, text="Unknown: think") if "think" in body else THINKS
    client = await serve(upstreams={"a": other.url, "b": opening.url}, routes=[{"upstream": "b"}])
    await chat(client, STREAM | OFF)
    assert (len(opening.probes), other.probes, other.requests) == (2, [], [])
    assert await metric(client, 'probes_total{finding="opened",upstream="b"}') == 1


async def test_it_hangs_up_once_it_knows(serve, opening):
    opening.probe_script = [chunk("<think>"), asyncio.Event()]
    opening.script = stream("<think>a</think>b")
    assert (await chat(await serve())).content == "b"
    await until(lambda: opening.open == 0)


@pytest.mark.parametrize(
    "failing",
    [
        lambda: web.Response(status=400),
        lambda: web.Response(status=401),
        lambda: web.Response(status=503),
        lambda: [chunk("a"), 0.02, "cut"],
        lambda: [b"<html>\n"],
        lambda: [asyncio.Event()],
        lambda: [b": ping\n\n", 0.1] * 100,
    ],
    ids=["refused", "no key", "down", "cut", "garbage", "silent", "only pings"],
)
async def test_after_a_failed_probe_replies_are_held_and_it_is_not_repeated_at_once(serve, opening, failing):
    opening.probe_script = lambda body: failing()
    config = {"upstreams": {"u": {"url": opening.url, "max_concurrent": 1, "max_queue": 0}}, "timeouts": {"idle": 0.5}}
    client = await serve(**config)
    for opening.script, reasoning in ((THINKS, "plan\n"), (ANSWERS, "")):
        got = await chat(client)
        assert (got.reasoning, got.content) == (reasoning, "Paris")
    assert len(opening.probes) == 1


async def test_a_failed_probe_is_tried_again_later_and_at_once_for_another_key(serve, opening, monkeypatch):
    client, opening.probe_script = await serve(), lambda body: web.Response(status=401)
    await chat(client, headers={"Authorization": "Bearer wrong"})
    monkeypatch.setattr(findings, "PAUSE_SECONDS", 0)
    await chat(client)
    await chat(client)
    assert len(opening.probes) == 3


@pytest.mark.parametrize("slots", [pytest.param(1, id="one slot"), pytest.param(2, id="two slots")])
async def test_if_its_client_leaves_the_next_request_takes_over(serve, opening, slots):
    client = await serve(upstreams={"u": {"url": opening.url, "max_concurrent": slots}})
    opening.probe_script = [asyncio.Event()]
    leaving = asyncio.create_task(client.post(CHAT, json=STREAM))
    await until(lambda: opening.probes)
    opening.probe_script, waiting = THINKS, asyncio.create_task(chat(client))
    await until(lambda: len(client.proxy.open_requests) == 2)
    leaving.cancel()
    assert (await waiting).content == "Paris" and len(opening.probes) == 2
    await until(lambda: opening.open == 0)


async def test_a_name_that_is_refused_pauses_no_probe_for_another(serve, opening):
    def by_name(body):
        return THINKS if body["model"] == "unlisted" else web.Response(status=404)

    client, opening.script, opening.probe_script = await serve(), by_name, by_name
    assert {(await chat(client, STREAM | {"model": "typo"})).status for _ in range(5)} == {404}
    await chat(client, STREAM | {"model": "unlisted"})
    assert [body["model"] for body in probes_of(opening)] == ["typo", "unlisted"]
    assert await metric(client, 'probes_total{finding="opened",upstream="main"}') == 1


@pytest.mark.parametrize(
    ("rules", "fields", "sent", "probes"),
    [
        pytest.param({}, {}, "deepseek", 0, id="by default"),
        pytest.param({"reasoning_format": "drop"}, {}, "deepseek", 0, id="though the thought is dropped"),
        pytest.param({}, {"reasoning_format": "none"}, "none", 0, id="not if the client wants it raw"),
        pytest.param({"think": {"opened": True}}, {}, None, 0, id="not if the config says opened"),
        pytest.param({"think": False}, {}, None, 0, id="not with think off"),
        pytest.param(
            {"request": {"remove": "reasoning_format"}}, {}, None, 1, id="not if the config removes the field"
        ),
    ],
)
async def test_llama_server_is_asked_to_split(serve, upstream, rules, fields, sent, probes):
    upstream.pages |= {"/v1/models": llama_servers_list, "/props": partial(from_llama_server, {})}
    await chat(await serve(defaults=rules), STREAM | fields)
    assert (upstream.bodies[0].get("reasoning_format"), len(upstream.probes)) == (sent, probes)


@pytest.mark.parametrize(
    ("prompt", "probes"),
    [
        pytest.param("assistant\n<think>\n", 1, id="it opens the block"),
        pytest.param("assistant\n", 0, id="it does not"),
    ],
)
async def test_llama_server_is_probed_only_if_its_template_opens_the_block(serve, opening, prompt, probes):
    for path, page in {"/props": {"chat_template": "<think>"}, "/apply-template": {"prompt": prompt}}.items():
        opening.pages[path] = partial(from_llama_server, page)
    opening.pages["/v1/models"] = llama_servers_list
    assert bool((await chat(await serve())).reasoning) == bool(probes) and len(opening.probes) == probes


@pytest.mark.parametrize(
    ("capabilities", "probes"),
    [
        pytest.param(["completion", "thinking"], 0, id="a thinking model"),
        pytest.param(["completion"], 1, id="any other model"),
    ],
)
async def test_ollama_is_probed_only_where_it_does_not_split(serve, upstream, capabilities, probes):
    upstream.pages |= {"/api/ps": {"models": []}, "/api/show": {"capabilities": capabilities}}
    await chat(await serve())
    assert len(upstream.probes) == probes


async def test_a_contradiction_brings_one_more_probe_and_a_reload_none(serve, upstream):
    client, upstream.script = await serve(), stream("It ends with:\n</think>")
    for _ in range(5):
        await chat(client)
        client.proxy.configure(config_of({"upstreams": {"renamed": upstream.url}}))
    assert len(upstream.probes) == 2


async def test_a_swapped_model_is_found_by_the_next_probe(serve, opening):
    client = await serve()
    await chat(client)
    opening.script = opening.probe_script = ANSWERS
    replies = [await chat(client) for _ in range(2)]
    assert [(got.reasoning, got.content) for got in replies] == [("Paris", "Paris"), ("", "Paris")]


async def test_any_closing_tag_counts_in_a_probe(serve, opening):
    opening.probe_script = stream("Easy. </think> 2")
    assert (await chat(await serve())).content == "Paris"


async def test_a_first_request_with_tools_finds_both_even_after_a_plain_chat(serve, upstream):
    client = await serve()
    await chat(client)
    await chat(client, STREAM | {"tools": [READ_TOOL]})
    assert len(upstream.probes) == 2


async def test_llama_server_is_probed_if_it_did_not_show_its_template(serve, opening):
    async def loading(request):
        return web.Response(status=503, headers={"Server": "llama.cpp"})

    opening.pages |= {"/v1/models": llama_servers_list, "/props": loading}
    assert (await chat(await serve())).content == "Paris"


@pytest.mark.parametrize(
    ("fields", "reasoning"),
    [
        pytest.param({}, "", id="it split unasked"),
        pytest.param({"reasoning_format": "deepseek"}, "Paris", id="it was asked to split"),
    ],
)
async def test_a_stated_true_gives_way_to_a_server_that_splits_unasked(serve, upstream, fields, reasoning):
    client, upstream.script = await serve(defaults={"think": {"opened": True}}), stream({"reasoning": "a"}, "b")
    await chat(client, STREAM | fields)
    upstream.script = ANSWERS
    assert (await chat(client)).reasoning == reasoning


async def test_the_table_is_bounded_and_keeps_a_model_in_use(serve, upstream, monkeypatch):
    monkeypatch.setattr(recent, "MOST_ENTRIES", 4)
    client = await serve()
    for name in "mambmcmdmema":
        await chat(client, STREAM | {"model": name})
    assert "".join(body["model"] for body in probes_of(upstream)) == "mabcdea"


REQUESTS = [
    *({}, OFF, AFTER_TOOL, {"stop": "\nUser:"}, {"grammar": "x"}, {"chat_template": "<think>"}, {"stream": False}),
    *({"reasoning_format": name} for name in ("none", "deepseek")),
    {"response_format": {"type": "json_object"}},
    {"tools": [READ_TOOL]},
    {"messages": [*HI["messages"], {"role": "assistant", "content": "<think>"}]},
    {"messages": [{"role": "user", "content": "/no_think"}]},
    {"chat_template_kwargs": {"thinking_budget": 0}},
]
REPLIES = [THINKS, ANSWERS, stream("so", finish="length"), stream({"reasoning_content": "a"}, "b"), stream("</think>")]
exchanges = st.tuples(st.sampled_from(REQUESTS), st.sampled_from(REPLIES))
OPENS = {
    "never": lambda body: False,
    "always": lambda body: True,
    "with thinking on": lambda body: body.get("think") is not False,
    "after a tool": lambda body: body["messages"][-1]["role"] == "tool",
}


@examples(0.6)
@given(model=st.sampled_from(sorted(OPENS)), earlier=st.lists(exchanges, min_size=1, max_size=5), last=exchanges)
async def test_whatever_other_clients_sent_before_a_request_gets_the_same_reply(serve, upstream, model, earlier, last):
    async def last_reply(*history):
        client = await serve()
        for fields, upstream.script in history:
            got = await chat(client, STREAM | fields)
        return got.reasoning, got.content, got.finish

    upstream.probe_script = lambda body: THINKS if OPENS[model](body) else ANSWERS
    assert await last_reply(*earlier, last) == await last_reply(last)
