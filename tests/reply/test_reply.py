"""What a client gets of a reply."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from proxy.failure import Failure
from tests.rewriting import chat, essence, requests, rewrite, whole
from tests.strategies import cut, replies
from tests.support import DONE, READ_TOOL, call, chunk, event, events_of, read, stream

USAGE = {"prompt_tokens": 1, "completion_tokens": 2}
TOTAL = USAGE | {"total_tokens": 3}


def test_a_joined_reply_past_the_limit_is_an_error():
    with pytest.raises(Failure, match="reply_bytes"):
        rewrite([chunk("x" * 100)] * 20, stream=False, limits={"reply_bytes": 1000})


@pytest.mark.parametrize(
    "fragments",
    [
        pytest.param(
            [(17, "x", "f", '{"a"'), (18, "y", "g", "{}"), (17, None, None, ":1}")], id="interleaved, with odd indexes"
        ),
        pytest.param([(0, "x", "f", '{"a":1}'), (0, "y", "g", "{}")], id="one index, two ids"),
        pytest.param(
            [(None, None, "f", '{"a":'), (None, None, "f", "1}"), (None, None, "g", {})],
            id="no marks, the name repeated",
        ),
        pytest.param([(0, "x", "f", '{"a":1}'), (0, "x", "g", "{}")], id="one index and one id"),
        pytest.param(
            [(0, "x", "f", ""), (None, None, None, '{"a":1}'), (1, "y", "g", ""), (None, None, None, "{}")],
            id="arguments without marks",
        ),
        pytest.param(
            [(3, "x", "f", '{"a"'), (4, "x", None, ":1}"), (5, "y", "g", "{"), (6, None, None, "}")],
            id="an index for each fragment",
        ),
        pytest.param(
            [(0, "x", "f", ""), (1, "x", "g", ""), (0, "x", None, '{"a":1}'), (1, "x", None, "{}")],
            id="one id, two indexes",
        ),
        pytest.param(
            [(0, "x", "f", ""), (0, "other", "", '{"a":1}'), (1, "x", "g", "{}")], id="an empty name with another id"
        ),
    ],
)
@pytest.mark.parametrize("streamed", [True, False])
def test_tool_calls_are_numbered_from_zero(fragments, streamed):
    deltas = [
        {"tool_calls": [{"index": n, "id": i, "function": {"name": f, "arguments": a}}]} for n, i, f, a in fragments
    ]
    got = chat(stream(*deltas), stream=streamed)
    assert (got.calls, got.finish) == ([["f", '{"a":1}'], ["g", "{}"]], "tool_calls")


@pytest.mark.parametrize(
    ("fragments", "calls"),
    [
        pytest.param([(None, "f", ""), (None, "g", "{}")], [["f", "{}"], ["g", "{}"]], id="another name"),
        pytest.param([("x", "f", "{}"), ("x", "f", "{}")], [["f", "{}"], ["f", "{}"]], id="the same call twice"),
        pytest.param([("x", "re", ""), (None, "ad", "{}")], [["read", "{}"]], id="a name in parts"),
    ],
)
def test_where_one_call_ends_under_one_index(fragments, calls):
    assert chat(stream(*(call(name, arguments, id=id_) for id_, name, arguments in fragments))).calls == calls


def test_usage_waits_for_choices_that_the_upstream_ended_too():
    parts = [chunk("END"), chunk({}, "stop"), chunk("b", "stop", index=1), event({"choices": [], "usage": USAGE})]
    assert json.loads(rewrite(parts, n=2, stop="END", stream=False))["usage"] == TOTAL


def test_usage_has_a_chunk_of_its_own_only_if_someone_asks():
    def last(parts, **request):
        got = chat(parts, **request)
        assert [sent.get("usage") for sent in got.events if "usage" in sent] == [TOTAL]
        return got.events[-1]

    on_finish = [chunk("a", usage=USAGE), chunk({}, "stop", usage=USAGE), DONE]
    assert last(on_finish)["choices"]
    assert not last(on_finish, stream_options={"include_usage": True})["choices"]
    edit = {"request": {"set": {"stream_options": {"include_usage": True}}}}
    assert not last(on_finish, rules=edit)["choices"]
    assert not last([chunk("a", "stop"), event({"choices": [], "usage": USAGE}), DONE])["choices"]


def test_usage_after_a_stop_string_is_the_upstreams_own_count():
    timings = {"cache_n": 4, "prompt_n": 1, "predicted_n": 2}
    options = {"rules": {"stop_scope": "answer"}, "stop": "END", "stream_options": {"include_usage": True}}
    got = chat([chunk("a", timings=timings), chunk("END", timings=timings), chunk("b")], **options)
    assert got.usage == {"prompt_tokens": 5, "completion_tokens": 2, "total_tokens": 7}
    assert "timings" not in got.events[1]
    assert chat([chunk("a END")], **options).usage is None


def test_unknown_fields_survive_at_every_level():
    choice = {"message": {"content": "<think>a</think>b", "x_message": 1}, "x_choice": 2}
    reply = json.loads(rewrite([json.dumps({"choices": [choice], "x_top": 3, "model": "real"}).encode()], stream=False))
    assert (reply["choices"][0]["message"]["x_message"], reply["choices"][0]["x_choice"], reply["x_top"]) == (1, 2, 3)
    assert reply["model"] == "m"
    assert events_of(rewrite(stream({"refusal": "no"})))[1]["choices"][0]["delta"] == {"refusal": "no"}


def test_progress_passes_while_a_start_string_holds():
    parts = [chunk({}, prompt_progress={"processed": n}) for n in (1, 2)] + stream("a", "b", "GO", "c")
    events = chat(parts, start_strings="GO").events
    assert [sent.get("prompt_progress") for sent in events] == [{"processed": 1}, {"processed": 2}, None, None]


def test_logprobs_and_raw_copies_stay_only_with_unchanged_text():
    def token(text):
        return event({"choices": [{"delta": {"content": text}, "logprobs": {"content": [text]}}], "__verbose": text})

    parts = [*map(token, ["secret", "GOa", "b", "E", "c"]), DONE]
    data = rewrite(parts, start_strings="GO", stop="END")
    assert [sent["choices"][0]["logprobs"] for sent in events_of(data) if "__verbose" in sent] == [{"content": ["b"]}]
    assert data.count(b"logprobs") == 1 and b"secret" not in data
    assert json.loads(rewrite(parts, start_strings="GO", stream=False))["choices"][0]["logprobs"] is None
    assert b"logprobs" not in rewrite([token("E"), token("E"), DONE], stop="END")  # the first comes out with the second
    joined = json.loads(rewrite([token("a"), token("b"), DONE], stream=False))
    assert joined["choices"][0]["logprobs"] == {"content": ["a", "b"]}


def test_choices_are_filtered_separately_and_all_must_end():
    parts = [
        chunk("<think>x", index=1),
        chunk("a END b"),
        chunk("</think>c", index=1),
        chunk("END", index=1),
        b"junk!\n",
    ]
    choices = json.loads(rewrite(parts, n=2, stop="END", stream=False))["choices"]
    assert [(c["message"]["content"], c["message"].get("reasoning_content")) for c in choices] == [
        ("a ", None),
        ("c", "x"),
    ]
    assert b'"error"' in rewrite([chunk("a", "stop")], n=2, body_complete=False)


@pytest.mark.parametrize(
    ("parts", "options", "content"),
    [
        pytest.param(stream("<think>4</think>\n"), {}, "4", id="a closed thought"),
        pytest.param(stream({"reasoning": "4"}), {"reasoning_format": "drop"}, "4", id="a dropped thought"),
        pytest.param(stream("<think>4", finish="length"), {}, "", id="cut"),
        pytest.param([chunk("<think>4", "length"), chunk({}, "stop")], {}, "", id="a stop after length"),
        pytest.param(stream("<think>4"), {"stop": "END"}, "", id="a stop string may have cut it"),
        pytest.param(stream("<think>4"), {"reasoning_format": "none"}, "<think>4", id="it is content already"),
        pytest.param(stream("<think>4</think>"), {"start_strings": "</think>"}, "", id="a start string"),
        pytest.param(stream("<think>4", call()), {}, "", id="a call"),
        pytest.param(stream("<think>" + "4" * 20), {"limits": {"held_bytes": 10}}, "", id="past held_bytes"),
        pytest.param([chunk("<think>4")], {"body_complete": False}, "", id="broken off"),
    ],
)
def test_promotion(parts, options, content):
    assert chat(parts, rules={"promote_reasoning": True}, **options).content == content


def test_reasoning_fields_and_one_id():
    rules = {"reasoning_fields": ["reasoning_content", "thought"], "reasoning_id": True}
    deltas = [sent["choices"][0]["delta"] for sent in chat(stream("<think>", "a", "b", "c"), rules=rules).events[1:-1]]
    assert "".join(delta["thought"] for delta in deltas) == "abc"
    assert [bool(delta.get("cot_id")) for delta in deltas] == [True, False, False]


def test_without_think_handling_a_start_string_matches_anywhere():
    got = chat(stream({"reasoning_content": "x GO y"}, "z"), rules={"think": False}, start_strings="GO")
    assert (got.reasoning, got.content) == (" y", "z")


@pytest.mark.parametrize("head", ["<function=other>", "other<arg_key>"])
def test_a_call_to_an_undeclared_tool_stays_text(head):
    assert chat(stream("<tool_call>", head, "a", "b"), tools=[READ_TOOL]).content == f"<tool_call>{head}ab"


def test_the_native_format():
    with pytest.raises(Failure, match="not loaded"):
        rewrite([b'{"detail": "not loaded"}'], "/completion")
    parts = [event({"content": text, "tokens": [1], "stop": False}) for text in ("x GO", "a", " END", "b")]
    events = events_of(data := rewrite(parts, "/completion", start_strings="GO", stop=["END"]))
    assert [(sent["content"], sent.get("tokens")) for sent in events] == [("a", [1]), (" ", None), ("", None)]
    assert (events[-1]["stop"], events[-1]["stopping_word"]) == (True, "END") and DONE not in data
    assert list(events_of(rewrite(parts[:1], "/completion", body_complete=False))[-1]) == ["error"]


def test_each_prompt_of_a_batch_decides_for_itself():
    body = json.dumps([{"index": n, "content": "a</think>b", "stop": True} for n in (0, 1)]).encode()
    reply = rewrite([body], "/completion", prompt=["Q", "Q<think>\n"], reasoning_format="drop", stream=False)
    assert [sent["content"] for sent in json.loads(reply)] == ["a</think>b", "b"]


@given(st.sampled_from(["", "plan "]), replies, requests, st.data())
def test_streamed_equals_whole_in_any_cutting_of_text_and_bytes(reasoning, text, request, data):
    wire = b"".join(stream(*({"reasoning_content": part} for part in cut(data, reasoning)), *cut(data, text)))
    at_once = whole({"reasoning_content": reasoning, "content": text})
    expected = essence(read(rewrite([at_once], stream=False, **request)))
    assert essence(read(rewrite(cut(data, wire), **request))) == expected
    assert essence(read(rewrite(cut(data, wire), stream=False, **request))) == expected
    assert essence(read(rewrite(cut(data, at_once), **request))) == expected
