"""An answer always comes, and a model keeps its thread."""

import json

import pytest
from aiohttp import web
from hypothesis import given
from hypothesis import strategies as st

from proxy.reply.stats import Stats
from tests.apis.reading import QUESTIONS, essence
from tests.reply.test_asking_again import GOOD, INVALID, WITH_TOOLS, scripted, written
from tests.rewriting import rewrite, whole
from tests.strategies import replies
from tests.support import HI, STREAM, call, chat, chunk, event, read, stream

LLAMA = {"capabilities": {"server_name": "llama-server"}}
THOUGHT, SPLIT = stream("<think>Hm.</think>"), stream({"reasoning_content": "Hm."}, finish="length")


def exchange(first, again=None, **options):
    asked, stats = [], Stats()
    got = read(rewrite(first, again=again or stream("Paris"), asked=asked, stats=stats, **options))
    got.asked, got.stats = asked, stats
    return got


@pytest.mark.parametrize("streams", [True, False])
@pytest.mark.parametrize(
    "first",
    [
        pytest.param(THOUGHT, id="a closed thought"),
        pytest.param(SPLIT, id="a split thought"),
        pytest.param(stream("<think>Hm."), id="an unclosed thought"),
        pytest.param(stream("<think>Hm.", finish="length"), id="a cut thought"),
    ],
)
def test_a_thought_with_no_answer_is_carried_into_one_more_request(first, streams):
    got = exchange(first, stream("<think>More.</think>Paris. No"), stream=streams, max_tokens=64, stop=".")
    assert (got.reasoning, got.content, got.finish, got.stats.asked_again) == ("Hm.", "Paris", "stop", ["no_answer"])
    second = got.asked[1]
    assert (second["think"], second["max_tokens"], second.get("stop")) == (False, 64, None)
    assert second["messages"][1] == {"role": "assistant", "content": "Hm."}


@pytest.mark.parametrize("path", QUESTIONS)
def test_every_api_gets_the_answer(path):
    got = rewrite(SPLIT, path, again=stream("Paris"), thinking={"type": "adaptive"})
    assert essence(path, got)[:2] == ("Hm.", "Paris")


def test_llama_server_continues_the_thought_and_its_echo_is_not_sent():
    got = exchange(SPLIT, stream({"reasoning_content": "Hm. Enough."}, "Paris"), **LLAMA)
    second = got.asked[1]
    assert (got.reasoning, got.content, second["continue_final_message"]) == ("Hm.", "Paris", "content")
    assert "think" not in second and second["messages"][-1]["reasoning_content"].startswith("Hm.")
    assert "continue_final_message" not in exchange(THOUGHT, **LLAMA).asked[1]  # which it did not split


async def test_a_refused_continuation_becomes_a_note_and_a_full_context_shortens_the_thought(serve, upstream):
    async def props(request):
        return web.json_response({}, headers={"Server": "llama.cpp"})

    upstream.pages["/v1/models"] = props
    refusals = [web.Response(status=400, text=words) for words in ("No prefill", "Context size has been exceeded")]
    scripted(upstream, stream({"reasoning_content": "a" * 2000}), *refusals, stream("Paris"))
    assert (await chat(await serve())).content == "Paris"
    assert [len(body["messages"][1]["content"]) for body in upstream.bodies[1:]] == [0, 2000, 1000]


@pytest.mark.parametrize(
    ("first", "options"),
    [
        pytest.param(SPLIT, {"max_tokens": 8}, id="a health check"),
        pytest.param(SPLIT, {"max_completion_tokens": 1}, id="a health check by the newer field"),
        pytest.param(stream("<think>Hm.", finish="content_filter"), {}, id="filtered"),
        pytest.param(stream(), {"stop": "x"}, id="empty under a stop string"),
        pytest.param(
            stream(),
            {"messages": [*HI["messages"], {"role": "assistant", "content": "Done."}]},
            id="empty after a prefill",
        ),
        pytest.param(THOUGHT, {"reasoning_format": "none"}, id="the thought is content"),
        pytest.param(THOUGHT, {"reasoning_format": "deepseek-legacy"}, id="the legacy format"),
        pytest.param(THOUGHT, {"n": 2}, id="two choices"),
        pytest.param(THOUGHT, {"rules": {"ask_again": 0}}, id="ask_again is 0"),
        pytest.param(stream("Well. GO"), {"start_strings": "GO"}, id="a start string took the answer"),
        pytest.param(stream("<think>a</think>Par", finish="length"), {}, id="half an answer"),
    ],
)
def test_what_is_not_asked_again(first, options):
    assert len(exchange(first, **options).asked) == 1


@pytest.mark.parametrize(
    ("first", "again", "promotes", "content", "finish"),
    [
        pytest.param(THOUGHT, THOUGHT, False, "", "stop", id="a thought again"),
        pytest.param(THOUGHT, SPLIT, False, "", "length", id="cut the second time"),
        pytest.param(SPLIT, THOUGHT, True, "", "length", id="a cut thought is not promoted"),
        pytest.param(THOUGHT, stream(finish="content_filter"), False, "", "content_filter", id="filtered"),
        pytest.param(THOUGHT, stream("…\n"), False, "", "stop", id="it echoes the empty turn"),
        pytest.param(
            THOUGHT,
            stream(*"You have not answered yet. Give your answer now."),
            False,
            "",
            "stop",
            id="it echoes the note",
        ),
        pytest.param(
            THOUGHT, stream(*"\n\nYou have won."), False, "You have won.", "stop", id="it only begins like the note"
        ),
        pytest.param(THOUGHT, SPLIT, True, "Hm.", "stop", id="the first thought is promoted"),
        pytest.param(THOUGHT, [event({"error": "crashed"})], True, "Hm.", "stop", id="promoted after an error"),
        pytest.param(
            THOUGHT, [chunk("Par"), event({"error": "crashed"})], True, "Par", "length", id="an error amid the answer"
        ),
    ],
)
def test_if_the_second_reply_has_no_answer_either(first, again, promotes, content, finish):
    got = exchange(first, again, rules={"promote_reasoning": promotes, "ask_again": 5})
    assert (got.reasoning, got.content, got.finish, got.error, len(got.asked)) == ("Hm.", content, finish, None, 2)


@pytest.mark.parametrize(
    ("finish", "more", "content"),
    [
        pytest.param("length", [], "Paris", id="cut, so asked again"),
        pytest.param("stop", [], "4", id="finished, so it is the answer"),
        pytest.param("length", ["2"], "42", id="more follows, so it is the answer"),
    ],
)
def test_a_cut_thought_that_is_repeated_is_no_answer(finish, more, content):
    assert exchange(stream({"reasoning_content": "4"}, "4", *more, finish=finish)).content == content
    message = {"reasoning_content": "4", "content": "".join(["4", *more])}
    assert exchange([whole(message, finish)], stream=False).content == content


def test_an_answer_that_the_server_then_fails_to_parse_ends_in_length():
    again = [chunk("Par"), event({"error": "Failed to parse input"})]
    got = exchange(THOUGHT, again, rules={"promote_reasoning": True, "ask_again": 1}, **WITH_TOOLS)
    assert (got.content, got.finish, got.error) == ("Par", "length", None)


def test_a_second_thought_that_is_held_and_cut_is_no_answer():
    cut = stream("So", finish="length")
    assert exchange(cut, cut, finding="likely").content == ""


def test_a_note_is_not_continued_as_the_clients_prefill_would_be():
    prefill = {"messages": [*HI["messages"], {"role": "assistant", "content": "A"}], "continue_final_message": True}
    assert "continue_final_message" not in exchange(THOUGHT, **prefill).asked[1]


async def test_a_cut_thought_uses_up_no_retry(serve, upstream):
    scripted(upstream, stream("<think>", "x" * 99), stream(INVALID), stream(written()))
    assert (await chat(await serve(defaults={"ask_again": 1, "reasoning_budget": 1}), STREAM | WITH_TOOLS)).calls == [
        GOOD
    ]


def test_a_loop_is_not_carried_back():
    got = exchange(stream("<think>So. ", *["and so on, "] * 999))
    assert got.content == "Paris" and got.asked[1]["messages"][1]["content"].startswith("So. and")
    assert len(got.asked[1]["messages"][1]["content"]) < 1100


@given(replies, replies, st.sampled_from(["stop", "length"]), st.sampled_from([{}, WITH_TOOLS, LLAMA]), st.booleans())
def test_a_reply_has_an_answer_or_was_asked_for_one_and_never_has_the_proxys_words(
    first, second, finish, more, streams
):
    got = exchange(stream(first, finish=finish), stream(second, "Paris"), stream=streams, **more)
    if not (got.content.strip() or got.calls):  # then the second reply was all thought too
        assert got.stats.asked_again == ["no_answer"] and got.stats.tries[1].fault == "no_answer"
        assert got.finish == finish
    assert "…" not in got.content and "answer now" not in got.content


def turn(number, result="x = 1", **more):
    function = {"name": "read", "arguments": '{"path":"a"}'}
    asking = {"role": "assistant", "tool_calls": [{"id": f"c{number}", "function": function}], **more}
    return [asking, {"role": "tool", "tool_call_id": f"c{number}", "content": result}]


CIRCLING = {"messages": [*HI["messages"], *turn(1), *turn(2)]} | WITH_TOOLS


@pytest.mark.parametrize("server", [pytest.param({}, id="any server"), pytest.param(LLAMA, id="llama-server")])
@pytest.mark.parametrize(
    ("again", "content", "calls"),
    [
        pytest.param(stream("It is 1."), "It is 1.", [], id="an answer"),
        pytest.param(stream("So. ", written("run")), "", [["run", GOOD[1]]], id="another call"),
        pytest.param(stream("So. ", written()), "", [GOOD], id="the same call"),
        pytest.param(stream(written("open")), "", [GOOD], id="an unknown tool"),
        pytest.param(stream(), "", [GOOD], id="nothing"),
        pytest.param(stream("It is", finish="length"), "", [GOOD], id="a cut answer"),
        pytest.param(stream({"refusal": "No."}), "", [GOOD], id="a refusal"),
    ],
)
def test_a_call_that_goes_in_circles_is_asked_about_once(server, again, content, calls):
    got = exchange(stream(call(*GOOD)), again, **CIRCLING | server)
    assert (got.content, got.calls, got.stats.asked_again) == (content, calls, ["repeated_call"])


@pytest.mark.parametrize(
    "turns",
    [
        pytest.param(turn(1), id="made once"),
        pytest.param([*turn(1), *turn(2, "x = 2")], id="the result has changed"),
        pytest.param([*turn(1), *turn(2), *HI["messages"]], id="the user has spoken since"),
        pytest.param([*turn(1), *HI["messages"], *turn(2)], id="the user spoke between"),
    ],
)
def test_a_call_that_may_be_meant_is_not(turns):
    assert len(exchange(stream(written()), messages=HI["messages"] + turns, **WITH_TOOLS).asked) == 1


@pytest.mark.parametrize(
    ("turns", "requests"),
    [
        pytest.param(turn(1), 2, id="made once"),
        pytest.param([*turn(1), *turn(2, "x = 2")], 1, id="the result has changed"),
    ],
)
def test_with_tools_as_text_the_first_repeat_is_asked_about(turns, requests):
    options = WITH_TOOLS | {"rules": {"tools_as_text": "always"}}
    assert len(exchange(stream(written()), messages=HI["messages"] + turns, **options).asked) == requests


@pytest.mark.parametrize("after", ['\n{"version": "1.0"}\n</tool_call>', "\n</think>\nIt is 1.0."])
def test_a_made_up_result_ends_the_reply(after):
    got = exchange(stream(written(), after, written("run")), **WITH_TOOLS)
    assert (got.content, got.calls) == ("", [GOOD])


@pytest.mark.parametrize("field", ["reasoning", "reasoning_text", "cot_summary"])
def test_an_earlier_thought_reaches_the_template_in_any_field(field):
    got = exchange(stream("Hi"), messages=[*HI["messages"], *turn(1, **{field: "Look."})])
    assert got.asked[0]["messages"][1]["reasoning_content"] == "Look."


def test_a_note_in_a_loop_with_thoughts_comes_as_a_result():
    options = WITH_TOOLS | {"messages": [*HI["messages"], *turn(1, reasoning_content="Look.")]}
    failed, note = exchange(stream(INVALID), stream(written()), **options).asked[1]["messages"][-2:]
    assert note["role"] == "tool" and note["tool_call_id"] == failed["tool_calls"][0]["id"]
    note = exchange(THOUGHT, **options).asked[1]["messages"][-1]["content"]
    assert note.startswith("<tool_response>") and note.endswith("</tool_response>")


LOOP = stream("<think>", *["and so on, "] * 999)
BARE = '{"name": "read", "arguments": {"path": "a"}}'


@pytest.mark.parametrize(
    ("script", "fields", "told", "fault"),
    [
        pytest.param(
            [stream(INVALID), stream(written("open"))],
            {},
            "though a call was not valid. There is no",
            "invalid_call",
            id="still invalid",
        ),
        pytest.param(
            [stream(INVALID), [1.0]], {}, "Try 2: It failed: The upstream at", "invalid_call", id="the retry fails"
        ),
        pytest.param(
            [stream(INVALID), stream("So", finish="length")],
            {},
            "Try 2: It was cut short",
            "invalid_call",
            id="the retry is cut",
        ),
        pytest.param(
            [stream(INVALID), stream("Sorry.")], {}, "declined to make the call", "invalid_call", id="declined"
        ),
        pytest.param(
            [stream(INVALID), LOOP, stream(written())],
            {},
            "Try 2: The thought went round in a loop",
            None,
            id="a loop, then a call",
        ),
        pytest.param([LOOP, LOOP], {}, "Try 2: The thought went round in a loop", "no_answer", id="two loops"),
        pytest.param(
            [stream('{"name": "read", "arguments": {}}'), stream("No.")],
            {},
            "required argument `path`",
            "call_as_text",
            id="bare JSON lacks an argument",
        ),
        pytest.param(
            [stream(BARE.replace("read", "open"))],
            {},
            "names no tool that the request declares",
            None,
            id="bare JSON names no tool",
        ),
        pytest.param(
            [stream(BARE)],
            {"response_format": {"type": "json_object"}},
            "sets a `response_format`",
            None,
            id="JSON is the answer",
        ),
        pytest.param(
            [stream('So: [read(path="a")]'), stream("No.")],
            {},
            "a Python list counts only",
            "call_as_text",
            id="a Python list after prose",
        ),
        pytest.param([stream("Well. GO")], {"start_strings": "GO"}, "The start string 'GO'", None, id="a start string"),
        pytest.param([stream("END")], {"stop": "END"}, "The stop string 'END'", None, id="a stop string"),
    ],
)
async def test_the_inspector_tells_of_each_try(serve, upstream, script, fields, told, fault):
    scripted(upstream, *script)
    client = await serve(inspector=True, defaults={"ask_again": 1}, timeouts={"idle": 0.5})
    await chat(client, STREAM | WITH_TOOLS | fields)
    shown = await (await client.get("/_proxy/inspect/requests")).json()
    why, (row,) = " ".join(shown["chosen"]["why"]), shown["requests"]
    assert told in why and (row["fault"], bool(row["reason"])) == (fault, bool(fault))
    assert ("output limit" in why) == ("cut short" in told) and "gave no answer" not in why


@pytest.mark.parametrize(
    "calls", [[written(), written("run")], [call(), call("run", index=1, id="c2")]], ids=["as text", "parsed"]
)
async def test_the_inspector_keeps_two_calls_apart(serve, upstream, calls):
    client, upstream.script = await serve(inspector=True), stream(*calls)
    await chat(client, STREAM | WITH_TOOLS)
    chosen = json.loads(await (await client.get("/_proxy/inspect/requests")).read())["chosen"]
    assert [[kind for kind, _ in chosen[side]].count("call") for side in ("upstream", "client")] == [2, 2]
