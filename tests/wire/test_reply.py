"""Upstream bytes in, client bytes out, with no sockets."""

import json
from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

from proxy.failure import Failure
from proxy.plan import Planner
from proxy.wire import apis
from proxy.wire.body import Body
from proxy.wire.pattern import Pattern
from proxy.wire.reply import Reply
from proxy.wire.tally import Tally
from proxy.wire.writers import writer_for
from tests.strategies import CALLS, PLAIN, TAGS, cut, markers, replies
from tests.support import DONE, HI, READ_TOOL, call, chunk, config_of, event, events_of, read, stream

USAGE = {"prompt_tokens": 1, "completion_tokens": 2}
TOTAL = USAGE | {"total_tokens": 3}


def rewrite(parts, api=apis.CHAT, proper=True, rules=None, limits=None, tally=None, **request):
    config = config_of({"defaults": rules or {}, "limits": limits or {}, "upstreams": {"u": "http://u"}})
    plan = Planner(config).plan(api, Body(json.dumps(HI | {"stream": True} | request).encode()), None, None)
    reply, out = Reply(plan, config.upstreams["u"], writer_for(plan), tally or Tally()), b""
    try:
        for part in parts:
            out += b"" if reply.over else reply.feed(part)
        return out if reply.over else out + reply.end(proper=proper)
    except Failure as failure:
        if not (reply.started and plan.stream):
            raise
        return out + reply.fail(failure)


def chat(parts, **options):
    """Fed as written and byte by byte."""
    data = b"".join(parts)
    got, bytewise = (read(rewrite(feed, **options)) for feed in (parts, [data[n : n + 1] for n in range(len(data))]))
    assert essence(got) == essence(bytewise)
    return got


def essence(got):
    return got.reasoning, got.content, got.calls, got.finish, got.error


def whole(message, finish="stop", **top):
    return json.dumps({"choices": [{"message": message, "finish_reason": finish}], **top}).encode()


@pytest.mark.parametrize(
    "wire",
    [
        b'data:{"choices":[{"delta":{"content":"a\tb"}}]}\n\ndata:[DONE]',
        b'\xef\xbb\xbfdata: {"choices":[{"delta":{"content":"a\\tb"}}]}\r\r: hello\r\r',
        b'id: 1\r\nevent: message\r\ndata: {"choices":\r\n:\r\ndata: [{"delta":{"content":"a\\tb"}}]}\r\n\r\n',
        b'data: {"choices":[{"delta":{"content":"a"}}]}\ndata: {"choices":[{"delta":{"content":"\\tb"}}]}\n',
        b'event: ping\ndata: on\n\ndata:\n\ndata: {"choices":[{"index":7,"delta":{"content":"a\\tb"}}],"error":null}',
        b'{\n  "choices": [\n\n    {"message": {"content": "a\\tb", "tool_calls": []}}\n  ]\n}\n',
        chunk("a", "stop") + chunk("\tb", "UNKNOWN") + chunk({}) + chunk({}, "stop") + DONE,
        event({"choices": [{"delta": {"content": "a\tb"}, "message": {"content": "a\tb"}}]}) + DONE + chunk("late"),
    ],
)
@pytest.mark.parametrize("streamed", [True, False])
def test_odd_streams_are_repaired(wire, streamed):
    assert essence(chat([wire], stream=streamed)) == ("", "a\tb", [], "stop", None)


@pytest.mark.parametrize(
    ("wire", "status"),
    [
        (event({"error": {"message": "no room", "code": 400}}), 400),
        (b": ping\n\n" + event({"error": {"message": "no room", "status_code": 503, "code": "full"}}), 503),
        (b'{"error": "no room", "code": 429}', 429),
        (b'{\n"error": "no room"\n}', 502),
        (b'{"detail": "no room"}', 502),
        (event({"detail": "no room", "code": 500}) + DONE, 500),
        (b'data: {"message": "no room"}\nevent: error\n\n', 502),
        (event({"choices": [{"error": {"message": "no room", "code": 402}, "finish_reason": "error"}]}), 402),
        (b"error: no room\n\n", 502),
        (b'event: error\ndata: {"message": "no room", "code": 200}\n\n', 502),
        (chunk({}, "error") + event({"error": {"message": "no room"}}) + DONE, 502),
    ],
)
def test_an_error_has_its_status_before_the_start_and_ends_the_stream_after_it(wire, status):
    with pytest.raises(Failure, match="no room") as raised:
        rewrite([wire])
    assert raised.value.status == status and "no room" not in raised.value.cause
    assert essence(chat([chunk("a"), wire])) == ("", "a", [], "error", "no room")


@pytest.mark.parametrize(
    "wire",
    [
        b"data: {broken\n\n",
        b"data: [1]\n\n",
        b"<html>Bad Gateway</html>\n",
        b'data: {"choices":[{"delta":{"content":"\xff"}}]}\n\n',
        b"data: " + b"[" * 20_000 + b"\n\n",
        event({"choices": "x"}),
        chunk({"content": 5}),
        chunk({"tool_calls": [{"function": "x"}]}),
        chunk({}, "cancel"),
    ],
    ids=lambda wire: wire[:40],
)
def test_what_cannot_be_read_ends_the_reply_with_an_error(wire):
    got = chat([chunk("a"), wire, DONE])
    assert (got.content, got.finish) == ("a", "error") and got.error


def test_a_cut_stream_never_looks_finished():
    assert chat([chunk("a")], proper=False).finish == "error"
    assert "broke off" in chat([chunk("a"), chunk("b")[:30]], proper=False).error
    assert chat([chunk("a", "null")], proper=False).finish == "error"
    assert chat([b'{"choices":[{"delta":{"content":"a"},"message":{"content":"a"}}]}\n'], proper=False).error
    assert "no room" in chat([chunk("a"), b'{"error":"no room"}' + DONE]).error
    assert chat([chunk("a")], proper=True).finish == "stop"
    assert chat([chunk("a", "length"), b"data: {"], proper=False).finish == "length"
    assert chat([chunk("a"), chunk("b", "stop")], proper=False, n=1).content == "ab"
    with pytest.raises(Failure, match="no reply"):
        rewrite([b": ping\n\n"])


@pytest.mark.parametrize("endless", [b"x" * 100, b"data: x\n" * 20])
def test_an_event_past_the_limit_is_an_error(endless):
    assert "reply_bytes" in chat([chunk("a"), b"data: {", *[endless] * 30], limits={"reply_bytes": 1000}).error


def test_a_joined_reply_past_the_limit_is_an_error():
    with pytest.raises(Failure, match="reply_bytes"):
        rewrite([chunk("x" * 100)] * 20, stream=False, limits={"reply_bytes": 1000})


@pytest.mark.parametrize(
    "fragments",
    [
        [(17, "x", "f", '{"a"'), (18, "y", "g", "{}"), (17, None, None, ":1}")],
        [(0, "x", "f", '{"a":1}'), (0, "y", "g", "{}")],
        [(None, None, "f", '{"a":'), (None, None, "f", "1}"), (None, None, "g", {})],
        [(0, "x", "f", '{"a":1}'), (0, "x", "g", "{}")],
        [(0, "x", "f", ""), (None, None, None, '{"a":1}'), (1, "y", "g", ""), (None, None, None, "{}")],
        [(3, "x", "f", '{"a"'), (4, "x", None, ":1}"), (5, "y", "g", "{"), (6, None, None, "}")],
        [(0, "x", "f", ""), (1, "x", "g", ""), (0, "x", None, '{"a":1}'), (1, "x", None, "{}")],
        [(0, "x", "f", ""), (0, "other", "", '{"a":1}'), (1, "x", "g", "{}")],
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
        ([(None, "f", ""), (None, "g", "{}")], [["f", ""], ["g", "{}"]]),
        ([("x", "f", "{}"), ("x", "f", "{}")], [["f", "{}"], ["f", "{}"]]),
        ([("x", "re", ""), (None, "ad", "{}")], [["read", "{}"]]),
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
        assert [one.get("usage") for one in got.events if "usage" in one] == [TOTAL]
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
    assert [one.get("prompt_progress") for one in events] == [{"processed": 1}, {"processed": 2}, None, None]


def test_logprobs_and_raw_copies_stay_only_with_unchanged_text():
    def token(text):
        return event({"choices": [{"delta": {"content": text}, "logprobs": {"content": [text]}}], "__verbose": text})

    parts = [*map(token, ["secret", "GOa", "b", "E", "c"]), DONE]
    data = rewrite(parts, start_strings="GO", stop="END")
    assert [one["choices"][0]["logprobs"] for one in events_of(data) if "__verbose" in one] == [{"content": ["b"]}]
    assert data.count(b"logprobs") == 1 and b"secret" not in data
    assert b"logprobs" not in rewrite(parts, start_strings="GO", stream=False)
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
    assert b'"error"' in rewrite([chunk("a", "stop")], n=2, proper=False)


@pytest.mark.parametrize(
    ("parts", "options", "content"),
    [
        (stream("<think>4</think>\n"), {}, "4"),
        (stream({"reasoning": "4"}), {"reasoning_format": "drop"}, "4"),
        (stream("<think>4", finish="length"), {}, ""),
        ([chunk("<think>4", "length"), chunk({}, "stop")], {}, ""),
        (stream("<think>4"), {"stop": "END"}, ""),
        (stream("<think>4"), {"reasoning_format": "none"}, "<think>4"),
        (stream("<think>4</think>"), {"start_strings": "</think>"}, ""),
        (stream("<think>4", call()), {}, ""),
        (stream("<think>" + "4" * 20), {"limits": {"held_bytes": 10}}, ""),
        ([chunk("<think>4")], {"proper": False}, ""),
    ],
)
def test_promotion(parts, options, content):
    assert chat(parts, rules={"promote_reasoning": True}, **options).content == content


def test_reasoning_fields_and_one_id():
    rules = {"reasoning_fields": ["reasoning_content", "thought"], "reasoning_id": True}
    deltas = [one["choices"][0]["delta"] for one in chat(stream("<think>", "a", "b", "c"), rules=rules).events[1:-1]]
    assert "".join(delta["thought"] for delta in deltas) == "abc"
    assert [bool(delta.get("cot_id")) for delta in deltas] == [True, False, False]


def test_without_think_handling_a_start_string_matches_anywhere():
    got = chat(stream({"reasoning_content": "x GO y"}, "z"), rules={"think": False}, start_strings="GO")
    assert (got.reasoning, got.content) == (" y", "z")


@pytest.mark.parametrize("head", ["<function=other>", "other<arg_key>"])
def test_a_call_to_an_undeclared_tool_holds_nothing(head):
    events = chat(stream("<tool_call>", head, "a", "b"), tools=[READ_TOOL]).events
    assert events[-2]["choices"][0]["delta"] == {"content": "b"}


def test_the_native_format():
    with pytest.raises(Failure, match="not loaded"):
        rewrite([b'{"detail": "not loaded"}'], apis.NATIVE)
    parts = [event({"content": text, "tokens": [1], "stop": False}) for text in ("x GO", "a", " END", "b")]
    events = events_of(data := rewrite(parts, apis.NATIVE, start_strings="GO", stop=["END"]))
    assert [(one["content"], one.get("tokens")) for one in events] == [("a", [1]), (" ", None), ("", None)]
    assert (events[-1]["stop"], events[-1]["stopping_word"]) == (True, "END") and DONE not in data
    assert list(events_of(rewrite(parts[:1], apis.NATIVE, proper=False))[-1]) == ["error"]


def test_each_prompt_of_a_batch_decides_for_itself():
    body = json.dumps([{"index": n, "content": "a</think>b", "stop": True} for n in (0, 1)]).encode()
    reply = rewrite([body], apis.NATIVE, prompt=["Q", "Q<think>\n"], reasoning_format="drop", stream=False)
    assert [one["content"] for one in json.loads(reply)] == ["a</think>b", "b"]


requests = st.fixed_dictionaries(
    {
        "start_strings": markers,
        "stop": markers,
        "reasoning_format": st.sampled_from(["auto", "none", "drop", "deepseek-legacy"]),
        "tools": st.sampled_from([[], [READ_TOOL]]),
        "rules": st.fixed_dictionaries(
            {"think": st.sampled_from([False, {}, {"opened": True}])}
            | dict.fromkeys(["promote_reasoning", "reasoning_id"], st.booleans())
        ),
    }
)


@given(st.sampled_from(["", "plan "]), replies, requests, st.data())
def test_streamed_equals_whole_in_any_cutting_of_text_and_bytes(reasoning, text, request, data):
    wire = b"".join(stream(*({"reasoning_content": part} for part in cut(data, reasoning)), *cut(data, text)))
    at_once = whole({"reasoning_content": reasoning, "content": text})
    expected = essence(read(rewrite([at_once], stream=False, **request)))
    assert essence(read(rewrite(cut(data, wire), **request))) == expected
    assert essence(read(rewrite(cut(data, wire), stream=False, **request))) == expected
    assert essence(read(rewrite(cut(data, at_once), **request))) == expected


SHAPES = [
    *(b'data: {"choices":[{"delta":{"content":"%%b"}}],"created":100000000%d}\n\n' % second for second in (1, 2)),
    b'data: {"choices":[{"delta":{"content":"%b"}}],"x":{"created":1000000003}}\n\n',
    b'data: {"choices":[{"index":0,"delta":{"content":"%b"}}],"id":"1"}\n\n',
    b'data: {"choices":[{"index":0,"delta":{"content":"%b"}}],"id":"1","x":2}\n',
    b'data: {"choices":[{"delta":{"reasoning_content":"%b"}}]}\r\n\r\n',
    b'data: {"choices":[{"delta":{"reasoning_content":"r","content":"%b"}}]}\n\n',
    b'data: {"x":{"content":"%b"},"choices":[{"delta":{"content":"c"}}]}\n\n',
    b'data: {"choices":[{"delta":{"content":"%b"},"finish_reason":"length"}]}\n\n',
    b'data: {"choices":[{"delta":{"content":"%b"}}],"usage":{"prompt_tokens":1}}\n\n',
    b'event: ping\ndata: {"choices":[{"index":0,"delta":{"content":"%b"}}],"id":"1"}\n\n',
]
SPELLINGS = [
    *(b"a", b"b ", b"<think>", b"</think>", b"<", b"GO", b"END", b"\\n", b"\\u00e9", "é".encode(), b'\\"', b"\\\\"),
    *(b"", b"\t", b"\\ud83d", b"\\ude00", b'a","reasoning":"b', b'a",\n"b', b'","', b"\\", b"\xff"),
]


@given(
    st.lists(st.tuples(st.sampled_from(SHAPES), st.lists(st.sampled_from(SPELLINGS), max_size=6))), requests, st.data()
)
def test_the_fast_path_equals_the_plain_one(runs, request, data):
    events = [chunk({}), *(shape % text for shape, texts in runs for text in texts), DONE]
    assert_fast_equals_plain(events, request)
    assert_fast_equals_plain(cut(data, b"".join(events)), request)


@given(st.lists(st.sampled_from([*TAGS, *CALLS, *PLAIN, *PLAIN, "</", "think", ">", "E", "ND"]), max_size=20), requests)
def test_token_by_token_the_fast_path_equals_the_plain_one(tokens, request):
    for lead in ([], ["<think>"], ["GO"]):
        assert_fast_equals_plain(stream(*lead, "x", "y", *tokens), request)


@pytest.mark.parametrize("tokens", [["</", "think", ">"], ["E", "E", "ND"], ["<", "<", "tool_call>read</tool_call>"]])
def test_the_fast_path_waits_out_half_a_marker(tokens):
    assert_fast_equals_plain(stream("x", "y", *tokens), {"stop": "END", "tools": [READ_TOOL]})


def assert_fast_equals_plain(parts, request):
    def outcome():
        got = read(rewrite(parts, tally=(tally := Tally()), **request))
        return essence(got), got.usage, tally.unopened_tag, tally.characters["reasoning"], tally.characters["answer"]

    fast = outcome()
    with mock.patch.object(Pattern, "read", return_value=None):
        assert outcome() == fast


def test_many_small_events_before_a_large_one():
    assert read(rewrite([b": a\n\n" * 5000 + chunk("x" * 50_000) + DONE])).content == "x" * 50_000


def test_the_fast_path_is_taken_and_keeps_every_event():
    tokens = [chunk(text, created=10**9 + number // 3) for number, text in enumerate(["<think>", *"abcdefgh"])]
    parts = [chunk({}), *tokens, chunk({}, "stop"), DONE]
    with mock.patch.object(apis.CHAT, "read", wraps=apis.CHAT.read) as plain_read:
        fast = rewrite(parts)
    assert plain_read.call_count == 4  # the role, the tag, the pattern's check and the finish
    with mock.patch.object(Pattern, "read", return_value=None):
        assert fast == rewrite(parts)
