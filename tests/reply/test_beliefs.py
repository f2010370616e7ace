"""Replies, one after another, to the same model."""

import copy
import json

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from proxy.observe.tally import Tally
from proxy.reply.beliefs import Beliefs
from tests.rewriting import rewrite, whole
from tests.support import call, read, stream

THINKS, ANSWERS, SPLITS = stream("plan\n</think>\n\nParis"), stream("Hi"), stream({"reasoning_content": "a"}, "b")
OFF = {"reasoning_effort": "none"}
AFTER_TOOL = {"messages": [{"role": "user", "content": "Go"}, {"role": "tool", "content": "x"}]}
PREFILL = {"messages": [{"role": "user", "content": "Go"}, {"role": "assistant", "content": "1,"}]}
NO_THINK = {"messages": [{"role": "user", "content": [{"type": "text", "text": "Go /no_think"}]}]}
ECHO = {"messages": [{"role": "user", "content": "Repeat: </think>"}]}
JSON = {"response_format": {"type": "json_object"}}


def last_reply(opened, *exchanges):
    beliefs = Beliefs()
    for exchange in exchanges:
        parts, request = exchange if isinstance(exchange, tuple) else (exchange, {})
        got = read(
            rewrite(parts, rules={"think": {"opened": opened}}, beliefs=beliefs, tally=(tally := Tally()), **request)
        )
    got.belief = tally.belief
    return got


@pytest.mark.parametrize(
    ("opened", "earlier", "request_", "belief"),
    [
        ("auto", [], {}, "plain"),
        ("auto", [THINKS], {}, "opened"),
        *(("auto", [THINKS], other, "unsure") for other in (OFF, {"think": True}, AFTER_TOOL, NO_THINK)),
        ("auto", [THINKS], {"model": "other"}, "plain"),
        ("auto", [THINKS, (ANSWERS, OFF)], OFF, "plain"),
        ("auto", [THINKS, (ANSWERS, OFF)], {}, "opened"),
        ("auto", [THINKS, ANSWERS], {}, "unsure"),
        ("auto", [THINKS, ANSWERS, ANSWERS], {}, "plain"),
        ("auto", [THINKS, stream("a", finish="length"), stream("a", call()), (ANSWERS, JSON)], {}, "opened"),
        ("auto", [THINKS, stream("<think>a</think>b")], {}, "opened"),
        ("auto", [THINKS, SPLITS], OFF, "plain"),
        ("auto", [SPLITS, THINKS], {}, "opened"),
        ("auto", [SPLITS, (THINKS, {"reasoning_format": "none"})], {}, "plain"),
        ("auto", [(THINKS, ECHO)], {}, "plain"),
        ("auto", [THINKS, (THINKS, ECHO | OFF)], OFF, "unsure"),
        ("auto", [(THINKS, OFF)], OFF, "unsure"),
        ("auto", [(THINKS, OFF)], {}, "plain"),
        ("auto", [SPLITS, (THINKS, OFF)], OFF, "plain"),
        *(("auto", [THINKS, (ANSWERS, shaping)], {}, "opened") for shaping in ({"stop": "x"}, {"grammar": "x"})),
        ("auto", [THINKS, (SPLITS, {"reasoning_format": "deepseek"})], {}, "opened"),
        ("auto", [stream("Write `</think>` there.")], {}, "plain"),
        (False, [THINKS], {}, "plain"),
        (True, [ANSWERS] * 3, {}, "unsure"),
        ("always", [ANSWERS] * 3, {}, "opened"),
        (True, [SPLITS], {}, "plain"),
        (True, [], NO_THINK, "unsure"),
    ],
)
def test_what_is_believed(opened, earlier, request_, belief):
    assert last_reply(opened, *earlier, (ANSWERS, request_)).belief == belief


@pytest.mark.parametrize(
    ("parts", "request_", "reasoning", "content"),
    [
        (THINKS, OFF, "plan\n", "Paris"),
        (ANSWERS, OFF, "", "Hi"),
        (stream("Look.", call()), AFTER_TOOL, "", "Look."),
        (stream("So", finish="length"), AFTER_TOOL, "So", ""),
        (stream("So", finish="content_filter"), AFTER_TOOL, "So", ""),
        (stream("Use ``` here\n</think>Rome"), OFF, "Use ``` here\n", "Rome"),
        (stream("So", finish="length"), OFF, "", "So"),
        (stream(" 2", finish="length"), PREFILL, "", " 2"),
        (stream('{"a":"x</think>"}'), JSON | OFF, "", '{"a":"x</think>"}'),
        (stream("So")[:-2], AFTER_TOOL | {"body_complete": False}, "So", ""),
        (THINKS, OFF | {"limits": {"held_bytes": 12}}, "", "plan\n</think>\n\nParis"),
        (THINKS, OFF | {"limits": {"held_bytes": 13}}, "plan\n", "Paris"),
    ],
)
def test_how_a_wait_ends(parts, request_, reasoning, content):
    got = last_reply("auto", THINKS, (parts, request_))
    assert (got.belief, got.reasoning, got.content) == ("unsure", reasoning, content)


@pytest.mark.parametrize(
    ("opened", "earlier", "more", "content"),
    [
        ("auto", [], {}, "b"),
        ("auto", [], {"stop": "X"}, "a</think>b"),
        ("auto", [SPLITS], {}, "a</think>b"),
        (False, [], {}, "a</think>b"),
    ],
)
def test_a_whole_reply_is_split_at_first_sight(opened, earlier, more, content):
    assert (
        last_reply(opened, *earlier, ([whole({"content": "a</think>b"})], {"stream": False} | more)).content == content
    )


@pytest.mark.parametrize(
    ("opened", "earlier", "request_", "text", "content"),
    [
        ("auto", [], {}, "\n</think>\n\nParis", "Paris"),
        ("auto", [], OFF, " </think>Paris", "Paris"),
        ("auto", [SPLITS], OFF, "[/THINK]Paris", "Paris"),
        ("auto", [], {}, " </think> ends a block.", " </think> ends a block."),
        ("auto", [], {}, "</thing>", "</thing>"),
        ("auto", [], {}, "</thi", "</thi"),
        ("auto", [], ECHO, "</think>", "</think>"),
        (False, [], {}, "</think>Paris", "</think>Paris"),
        ("auto", [SPLITS], PREFILL, "</think>Paris", "</think>Paris"),
        ("auto", [SPLITS], {"chat_template": "<think>"}, "</think>Paris", "</think>Paris"),
    ],
)
def test_a_closing_tag_that_begins_a_reply_is_hidden_at_first_sight(opened, earlier, request_, text, content):
    for exchange in (
        (stream(text), request_),
        (stream(*text), request_),
        ([whole({"content": text})], request_ | {"stream": False}),
    ):
        got = last_reply(opened, *earlier, exchange)
        assert (got.belief, got.reasoning, got.content) == ("plain", "", content)


@pytest.mark.parametrize(
    ("opened", "parts", "content"),
    [(True, ANSWERS, "Hi"), ("always", ANSWERS, ""), (True, stream("<think>a"), ""), (True, stream("a</think>"), "")],
)
def test_a_wrong_belief_loses_no_answer(opened, parts, content):
    assert last_reply(opened, parts).content == content


def test_a_promoted_answer_loses_its_json_fence():
    assert last_reply(True, (stream("``` json\n{}\n```"), JSON)).content == "{}"


def test_a_thought_that_waited_counts_once_against_the_budget():
    parts = stream("a" * 100, "</think><think>", "b", "</think>Hi")
    assert last_reply("auto", THINKS, (parts, AFTER_TOOL | {"thinking_budget_tokens": 20})).content == "Hi"


def test_an_answer_after_a_cut_may_repeat_itself():
    request = {"thinking_budget_tokens": 1, "stream": False, "again": stream(*["0,0,0,0\n"] * 1000)}
    assert last_reply("auto", (stream("<think>", "a long thought"), request)).content == "0,0,0,0\n" * 1000


def test_made_up_names_leave_memory_bounded_and_a_model_in_use_known():
    beliefs = Beliefs()
    for number in range(1100):
        rewrite(THINKS, beliefs=beliefs, model="used" if number % 100 == 0 else f"made-up-{number}")
    assert len(beliefs.models) == 1024 and ("http://u", "used") in beliefs.models


OTHER_CLIENTS = {
    "plain": {},
    "off": OFF,
    "stray tag": OFF,
    "stop": {"stop": "\n"},
    "grammar": {"grammar": "x"},
    "json": JSON,
    "cut": {"max_tokens": 1},
    "after a tool": AFTER_TOOL,
    "prefill": PREFILL,
    "opens the block": {"messages": [{"role": "user", "content": "Go"}, {"role": "assistant", "content": "<think>"}]},
    "raw": {"reasoning_format": "none"},
    "split": {"reasoning_format": "deepseek"},
    "echo": ECHO,
    "own template": {"chat_template": "<think>"},
    "no budget": {"chat_template_kwargs": {"thinking_budget": 0}},
}


def reply_of(model, client):
    """Each model always behaves alike. On the `splitting` one, the template opens the block, and the server splits."""
    thinks = model != "plain"
    if client in ("off", "no budget", "grammar", "json", "prefill") or (client == "stop" and model != "splitting"):
        return stream("Paris")
    if client in ("stray tag", "opens the block", "own template") or (client == "echo" and not thinks):
        return THINKS
    finish = "length" if client == "cut" else "stop"
    if thinks and ((model == "splitting" and client != "raw") or client == "split"):
        return stream({"reasoning_content": "plan\n"}, *["Paris"] * (client not in ("cut", "stop")), finish=finish)
    text = {"plain": "", "tagged": "<think>"}.get(model, "") + ("plan\n" if thinks else "Paris")
    return stream(text + "</think>Paris" * (thinks and client != "cut"), finish=finish)


@settings(max_examples=150)
@example("opened", ["split"])
@example("plain", ["own template"])
@example("opened", ["plain", "no budget", "no budget"])
@given(
    st.sampled_from(["plain", "tagged", "opened", "splitting"]),
    st.lists(st.sampled_from(list(OTHER_CLIENTS)), max_size=6),
)
def test_no_other_clients_requests_make_a_plain_requests_reply_worse(model, clients):
    def right_replies():
        reasoning = "" if model == "plain" else "plan\n"
        wanted = {"plain": (reasoning, "Paris"), "cut": (reasoning, "" if reasoning else "Paris"), "off": ("", "Paris")}
        replies = {
            name: read(rewrite(reply_of(model, name), beliefs=copy.deepcopy(beliefs), **OTHER_CLIENTS[name]))
            for name in wanted
        }
        right = {name for name, got in replies.items() if (got.reasoning, got.content) == wanted[name]}
        whole = json.loads(rewrite(reply_of(model, "plain"), beliefs=copy.deepcopy(beliefs), stream=False))
        return right | ({"whole"} if whole["choices"][0]["message"]["content"] == "Paris" else set())

    beliefs = Beliefs()
    before = right_replies()
    for client in clients:
        rewrite(reply_of(model, client), beliefs=beliefs, **OTHER_CLIENTS[client])
        now = right_replies()
        assert now >= before, client
        before = now
