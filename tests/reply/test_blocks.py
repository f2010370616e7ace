"""The order of events that every writer may rely on."""

import json
import re

from hypothesis import given
from hypothesis import strategies as st

from proxy.wire.events import BlockEnd, BlockStart, Text
from tests.rewriting import chat, requests, rewrite
from tests.strategies import cut, replies
from tests.support import chunk, stream

ORDER = re.compile(r"Start (Aside |BlockStart (Text |Aside )*BlockEnd )*Finish Usage ")


class Recorder(list):
    def __bool__(self):
        return True

    def write(self, event):
        self.append(event)
        return b""

    def end(self, failure):
        return b""

    def blocks(self):
        assert ORDER.fullmatch("".join(f"{type(event).__name__} " for event in self))
        blocks = []
        for event in self:
            if isinstance(event, BlockStart):
                blocks.append([event.kind, event.call and event.call.name, ""])
            elif isinstance(event, Text | BlockEnd):
                assert event.kind == blocks[-1][0]
                blocks[-1][2] += getattr(event, "text", "")
        return blocks


def fragment(index, arguments, name=None):
    return {"tool_calls": [{"index": index, "function": {"arguments": arguments} | ({"name": name} if name else {})}]}


@given(replies, requests, st.booleans(), st.data())
def test_blocks_never_overlap_even_in_a_reply_that_fails(text, request, fails, data):
    parts = stream(*cut(data, text))
    rewrite(parts[:-2] if fails else parts, body_complete=False, writer=(seen := Recorder()), **request)
    assert all(text for *_, text in seen.blocks())


@given(st.lists(st.sampled_from([{}, {"a": {"b": 1}, "c": "}"}, {"a": [{}, {}]}]), min_size=1, max_size=3), st.data())
def test_interleaved_calls_and_text_come_out_one_after_another(arguments, data):
    texts = [json.dumps(value) for value in arguments]
    queues = [[fragment(n, part) for part in cut(data, text)] for n, text in enumerate(texts)] + [["x", "y"]]
    deltas = [fragment(n, "", f"f{n}") for n in range(len(texts))]
    while queues := [queue for queue in queues if queue]:
        deltas.append(data.draw(st.sampled_from(queues)).pop(0))
    rewrite(stream(*deltas), writer=(seen := Recorder()))
    assert [block for block in seen.blocks() if block[1]] == [["call", f"f{n}", text] for n, text in enumerate(texts)]
    assert "".join(text for kind, _, text in seen.blocks() if kind == "answer") == "xy"


def test_calls_that_follow_each_other_stream_fragment_by_fragment():
    deltas = [fragment(0, "", "f"), fragment(0, "{"), fragment(0, "}"), "\n", fragment(1, "{", "g"), fragment(1, "}")]
    rewrite(stream(*deltas), writer=(seen := Recorder()))
    assert [event.text for event in seen if isinstance(event, Text)] == ["{", "}", "\n", "{", "}"]


def test_what_waits_behind_a_call_is_limited():
    got = chat([chunk(fragment(0, "{", "f")), *[chunk("x" * 100)] * 20], limits={"reply_bytes": 1000})
    assert "reply_bytes" in got.error


def test_text_does_not_wait_behind_a_call_without_arguments():
    rewrite(stream(fragment(0, "", "f"), "a", "b"), writer=(seen := Recorder()))
    assert [event.text for event in seen if isinstance(event, Text)] == ["a", "b", "", "{}"]


def test_a_streamed_call_may_be_larger_than_what_is_kept_of_it():
    deltas = [fragment(0, "{", "f"), *[fragment(0, " " * 100)] * 20, fragment(0, "}")]
    assert chat(stream(*deltas), limits={"reply_bytes": 1000}).calls == [["f", "{" + " " * 2000 + "}"]]


def test_unknown_fields_around_a_call_survive():
    late = {"tool_calls": [{"index": 0, "function": {"arguments": "{}"}, "signature": "s"}]}
    _, first, second, _ = chat(stream(fragment(0, "", "f") | {"x_message": 1}, late)).events
    assert first["choices"][0]["delta"]["x_message"] == 1
    assert second["choices"][0]["delta"] == late
