"""What upstreams send, in every shape, as a client then sees it."""

from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

from proxy.failure import Failure
from proxy.reply.stats import Stats
from proxy.wire import dialects, reader
from tests.rewriting import chat, essence, requests, rewrite
from tests.strategies import CALLS, PLAIN, TAGS, cut
from tests.support import DONE, READ_TOOL, call, chunk, event, events_of, read, stream


@pytest.mark.parametrize(
    "wire",
    [
        pytest.param(
            b'data:{"choices":[{"delta":{"content":"a\tb"}}]}\n\ndata:[DONE]',
            id="no space, a raw tab and no last line break",
        ),
        pytest.param(
            b'\xef\xbb\xbfdata: {"choices":[{"delta":{"content":"a\\tb"}}]}\r\r: hello\r\r' + DONE,
            id="a byte order mark, and CR alone",
        ),
        pytest.param(
            b'id: 1\r\nevent: message\r\ndata: {"choices":\r\n:\r\ndata: [{"delta":{"content":"a\\tb"}}]}\r\n\r\n'
            + DONE,
            id="data over several lines",
        ),
        pytest.param(
            b'data: {"choices":[{"delta":{"content":"a"}}]}\ndata: {"choices":[{"delta":{"content":"\\tb"}}]}\n' + DONE,
            id="no blank lines",
        ),
        pytest.param(
            b"event: ping\ndata: on\n\ndata:\n\n"
            + b'data: {"choices":[{"index":7,"delta":{"content":"a\\tb"}}],"error":null}\n'
            + DONE,
            id="a ping, empty data, an odd index and a null error",
        ),
        pytest.param(
            b'{\n  "choices": [\n\n    {"message": {"content": "a\\tb", "tool_calls": []}}\n  ]\n}\n',
            id="bare JSON over several lines",
        ),
        pytest.param(
            chunk("a", "stop") + chunk("\tb", "UNKNOWN") + chunk({}) + chunk({}, "stop") + DONE, id="several finishes"
        ),
        pytest.param(
            event({"choices": [{"delta": {"content": "a\tb"}, "message": {"content": "a\tb"}}]}) + DONE + chunk("late"),
            id="text in both delta and message, and after DONE",
        ),
    ],
)
@pytest.mark.parametrize("streamed", [True, False])
def test_odd_streams_are_repaired(wire, streamed):
    assert essence(chat([wire], stream=streamed)) == ("", "a\tb", [], "stop", None)


@pytest.mark.parametrize(
    ("wire", "status"),
    [
        pytest.param(event({"error": {"message": "no room", "code": 400}}), 400, id="error.code"),
        pytest.param(
            b": ping\n\n" + event({"error": {"message": "no room", "status_code": 503, "code": "full"}}),
            503,
            id="error.status_code after a ping",
        ),
        pytest.param(b'{"error": "no room", "code": 429}', 429, id="bare JSON with a code"),
        pytest.param(b'{\n"error": "no room"\n}', 502, id="bare JSON over several lines"),
        pytest.param(b'{"detail": "no room"}', 502, id="a bare detail"),
        pytest.param(event({"detail": "no room", "code": 500}) + DONE, 500, id="a detail in an event"),
        pytest.param(b'data: {"message": "no room"}\nevent: error\n\n', 502, id="the event's name after its data"),
        pytest.param(
            event({"choices": [{"error": {"message": "no room", "code": 402}, "finish_reason": "error"}]}),
            402,
            id="an error in a choice",
        ),
        pytest.param(b"error: no room\n\n", 502, id="an error field"),
        pytest.param(
            event({"object": "error", "message": "no room", "choices": []}), 502, id="an object of type error"
        ),
        pytest.param(
            b'event: error\ndata: {"message": "no room", "code": 200}\n\n', 502, id="an error event with code 200"
        ),
        pytest.param(
            chunk({}, "error") + event({"error": {"message": "no room"}}) + DONE,
            502,
            id="a failed finish before the error",
        ),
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
        pytest.param(b"data: {broken\n\n", id="broken JSON"),
        pytest.param(b"data: [1]\n\n", id="a list"),
        pytest.param(b"<html>Bad Gateway</html>\n", id="HTML"),
        pytest.param(b'data: {"choices":[{"delta":{"content":"\xff"}}]}\n\n', id="not UTF-8"),
        pytest.param(b"data: " + b"[" * 20_000 + b"\n\n", id="nested too deeply"),
        pytest.param(event({"choices": "x"}), id="choices is a string"),
        pytest.param(chunk({"content": 5}), id="content is a number"),
        pytest.param(chunk({"tool_calls": [{"function": "x"}]}), id="function is a string"),
        pytest.param(chunk({}, "cancel"), id="a cancelled finish"),
    ],
)
def test_what_cannot_be_read_ends_the_reply_with_an_error(wire):
    got = chat([chunk("a"), wire, DONE])
    assert (got.content, got.finish) == ("a", "error") and got.error


def test_an_event_without_choices_starts_the_reply():
    got = chat([event({"id": name, "choices": []}) for name in "ab"] + [event({"error": "no room"})])
    assert (got.events[0]["id"], got.error) == ("a", "no room")


def test_a_cut_stream_never_looks_finished():
    assert chat([chunk("a")], body_complete=False).finish == "error"
    assert "broke off" in chat([chunk("a"), chunk("b")[:30]], body_complete=False).error
    assert chat([chunk("a", "null")], body_complete=False).finish == "error"
    assert chat([b'{"choices":[{"delta":{"content":"a"},"message":{"content":"a"}}]}\n'], body_complete=False).error
    assert "no room" in chat([chunk("a"), b'{"error":"no room"}' + DONE]).error
    assert chat([chunk("a")], body_complete=True).finish == "error"
    assert chat([chunk("a", "length"), b"data: {"], body_complete=False).finish == "length"
    assert chat([chunk("a"), chunk("b", "stop")], body_complete=False, n=1).content == "ab"
    with pytest.raises(Failure, match="no reply"):
        rewrite([b": ping\n\n"])


@pytest.mark.parametrize(
    "endless",
    [pytest.param(b"x" * 100, id="one endless line"), pytest.param(b"data: x\n" * 20, id="endless lines of data")],
)
def test_an_event_past_the_limit_is_an_error(endless):
    assert "reply_bytes" in chat([chunk("a"), b"data: {", *[endless] * 30], limits={"reply_bytes": 1000}).error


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
    b'data: {"choices":[{"delta":{"tool_calls":[{"index":0,"function":{"arguments":"%b"}}]}}]}\n\n',
    b'data: {"choices":[{"index":"0","logprobs":null,"delta":{"content":"%b"}}],"timings":{"a":1.5}}\n\n',
]
SPELLINGS = [
    *(b"a", b"b ", b"<think>", b"</think>", b"<", b"GO", b"END", b"\\n", b"\\u00e9", "é".encode(), b'\\"', b"\\\\"),
    *(b"", b"\t", b"\\ud83d", b"\\ude00", b'a","reasoning":"b', b'a",\n"b', b'","', b"\\", b"\xff"),
]


@given(
    st.lists(st.tuples(st.sampled_from(SHAPES), st.lists(st.sampled_from(SPELLINGS), max_size=6))), requests, st.data()
)
def test_the_typed_decode_equals_the_tolerant_one(runs, request, data):
    events = [chunk({}), *(shape % text for shape, texts in runs for text in texts), DONE]
    assert_typed_equals_tolerant(events, request)
    assert_typed_equals_tolerant(cut(data, b"".join(events)), request)


@given(st.lists(st.sampled_from([*TAGS, *CALLS, *PLAIN, *PLAIN, "</", "think", ">", "E", "ND"]), max_size=20), requests)
def test_token_by_token_the_typed_decode_equals_the_tolerant_one(tokens, request):
    for lead in ([], ["<think>"], ["GO"]):
        assert_typed_equals_tolerant(stream(*lead, "x", "y", *tokens), request)


@pytest.mark.parametrize(
    "tokens",
    [
        pytest.param(["</", "think", ">"], id="a closing tag"),
        pytest.param(["E", "E", "ND"], id="a stop string"),
        pytest.param(["<", "<", "tool_call>read</tool_call>"], id="a call's tag"),
    ],
)
def test_half_a_marker_is_waited_out(tokens):
    assert_typed_equals_tolerant(stream("x", "y", *tokens), {"stop": "END", "tools": [READ_TOOL]})


def assert_typed_equals_tolerant(parts, request):
    def outcome():
        got = read(rewrite(parts, stats=(stats := Stats()), **request))
        return essence(got), got.usage, stats.unopened_tag, stats.characters["reasoning"], stats.characters["answer"]

    typed = outcome()
    with without_typed_decode():
        assert outcome() == typed


def without_typed_decode():
    return mock.patch.object(reader, "read_token", return_value=None)


def test_many_small_events_before_a_large_one():
    assert read(rewrite([b": a\n\n" * 5000 + chunk("x" * 50_000) + DONE])).content == "x" * 50_000


@pytest.mark.parametrize(
    "more",
    [
        pytest.param({}, id="plain"),
        pytest.param({"timings": {"predicted_n": 1}}, id="with timings"),
        pytest.param({"system_fingerprint": "b1"}, id="with a fingerprint"),
        pytest.param({"usage": None}, id="with null usage"),
    ],
)
def test_every_kind_of_token_takes_the_typed_decode_and_keeps_its_event(more):
    arguments = [{"tool_calls": [{"index": 0, "function": {"arguments": part}}]} for part in ('"a"', ":1", "}")]
    deltas = [{"reasoning_content": "r"}, *"abc", call(arguments="{"), *arguments]
    parts = [chunk({}), *(chunk(delta, **more) for delta in deltas), chunk({}, "stop"), DONE]
    with mock.patch.object(dialects.CHAT, "_take_text", wraps=dialects.CHAT._take_text) as tolerant:
        typed = events_of(rewrite(parts))
    assert tolerant.call_count == 4  # the role, the first text, the call's name, and the finish
    assert len(typed) == len(deltas) + 2
    with without_typed_decode():
        assert typed == events_of(rewrite(parts))
