"""What the model is shown, and what is reported of it."""

import json

import pytest

from proxy.config.load import ConfigError, Source
from tests.reply.test_asking_again import READ, RUN, exchange, forced_tools, written
from tests.request.test_plan import sent
from tests.rewriting import translated
from tests.support import DONE, HI, STREAM, chat, chunk, metric, stream
from tests.text.test_properties import steps


@pytest.mark.parametrize(
    ("rules", "choice", "shown"),
    [
        pytest.param({"only_tools": "r*", "hide_tools": "run"}, "auto", [READ], id="hide_tools beats only_tools"),
        pytest.param({"only_tools": "read"}, RUN, [READ, RUN], id="a named tool is always shown"),
        pytest.param({"hide_tools": "*"}, "required", None, id="all are hidden"),
    ],
)
def test_which_tools_are_shown(rules, choice, shown):
    body = sent({"tools": [READ, RUN], "tool_choice": choice}, defaults=rules)
    assert (body.get("tools"), body.get("tool_choice")) == (shown, shown and choice)


def test_a_hidden_tool_may_be_called_but_is_never_suggested():
    rules = {"hide_tools": "run"}
    assert exchange(stream(written("run")), rules=rules).calls[0][0] == "run"
    assert "You can call: read." in exchange(stream(written("open")), rules=rules).asked[1]["messages"][-1]["content"]
    assert forced_tools(exchange(stream("No."), rules=rules, tool_choice="required").asked[1]) == ["read"]


def text(words):
    return [{"type": "text", "text": words}]


@pytest.mark.parametrize(
    ("messages", "expected"),
    [
        pytest.param(
            [
                ("system", "a\r\nId: 1\r\nb"),
                ("developer", text("Id: 2\nc")),
                ("user", text("Id: 3")),
                ("system", "Id: 4"),
            ],
            ["a\r\nb", text("c"), text("Id: 1\r\nId: 2") + text("Id: 3"), "Id: 4"],
            id="moved only from leading system messages",
        ),
        pytest.param([("system", "Id: 1"), ("assistant", "a")], ["Id: 1", "a"], id="no user's message to move to"),
        pytest.param([("system", "The Id: 1"), ("user", "a")], ["The Id: 1", "a"], id="a glob matches whole lines"),
    ],
)
def test_late_lines(messages, expected):
    request = {"messages": [{"role": role, "content": content} for role, content in messages]}
    assert [one["content"] for one in sent(request, defaults={"late_lines": "Id: *"})["messages"]] == expected


def test_early_system_text_goes_first_on_every_turn():
    turns = [("user", "Go"), ("system", "Skills"), ("assistant", "Done"), ("user", "More"), ("system", "Later")]
    messages = [{"role": role, "content": content} for role, content in turns]
    first, second = (translated("/v1/messages", HI | {"messages": messages[:n]}).body.get("messages") for n in (2, 5))
    assert [one["content"] for one in second] == ["Skills\n\nGo", "Done", "More", "Later"] and first == second[:1]


def test_a_large_request_takes_linear_work():
    def work(count):
        tools = [{"function": {"name": f"t{n}"}} for n in range(count)]
        messages = [{"role": "system", "content": "a\nId: 1\n" * count}] + HI["messages"] * count
        sent({"tools": tools, "messages": messages}, defaults={"late_lines": "Id: *", "hide_tools": "*1"})

    assert steps(lambda: work(3000)) < 12 * steps(lambda: work(300))


@pytest.mark.parametrize("line", ["only_tools: {a: b}", "tool_descriptions: [a]", 'late_lines: [""]', "ask_again: 6"])
def test_a_mistake_in_a_key_is_named_with_its_line(line):
    with pytest.raises(ConfigError, match=rf":3: defaults\.{line.partition(':')[0]}"):
        Source().load(f"defaults:\n  stop: a\n  {line}\n".encode())


@pytest.mark.parametrize(
    ("reported", "expected"),
    [
        pytest.param(
            {"usage": {"prompt_tokens": 9, "completion_tokens": 2, "prompt_tokens_details": {"cached_tokens": 7}}},
            [9, 7, 2],
            id="usage",
        ),
        pytest.param(
            {"timings": {"prompt_n": 2, "cache_n": 7, "predicted_n": 2}}, [9, 7, 2], id="llama-server's timings"
        ),
        pytest.param(
            {"usage": {"prompt_tokens": 9, "completion_tokens": "many"}},
            [9, None, None],
            id="a count that is no number",
        ),
    ],
)
async def test_tokens_are_reported_where_the_upstream_does(serve, upstream, reported, expected):
    upstream.script, client = [chunk("a", "stop", **reported), DONE], await serve(inspector=True)
    await chat(client, STREAM, headers={"X-Codex-Turn-Metadata": json.dumps({"session_id": "s1"})})
    (row,) = (await (await client.get("/_proxy/inspect/requests")).json())["requests"]
    assert [row[f"{kind}_tokens"] for kind in ("prompt", "cached", "output")] == expected and row["session"] == "s1"
    assert await metric(client, 'tokens_total{kind="prompt",model="m",profile="",upstream="main"}') == 9


@pytest.mark.parametrize(("kind", "model"), [("thread_title", "a b"), ("compaction", "m")])
async def test_only_codexs_title_goes_to_the_small_model(serve, upstream, kind, model):
    headers = {"X-Proxy-Small-Model": "a%20b", "X-Codex-Turn-Metadata": json.dumps({"thread_source": kind})}
    await (await serve()).post("/v1/responses", json={"model": "m", "input": "Hi", "store": False}, headers=headers)
    assert upstream.bodies[0]["model"] == model and "X-Proxy-Small-Model" not in upstream.requests[-1].headers
