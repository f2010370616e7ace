import json

import pytest

from tests.rewriting import chat, whole
from tests.support import READ_TOOL, call, stream

PATH = '{"path":"a"}'


@pytest.mark.parametrize("streams", [True, False])
@pytest.mark.parametrize(
    ("name", "arguments", "finish", "expected"),
    [
        pytest.param("read", "", "tool_calls", ["read", "{}"], id="no arguments"),
        pytest.param("read", " ", "stop", ["read", "{}"], id="blank arguments"),
        pytest.param("read", "", "length", ["read", ""], id="cut before the arguments"),
        pytest.param("read", json.dumps(PATH), "tool_calls", ["read", PATH], id="encoded twice"),
        pytest.param(
            "read",
            json.dumps(json.dumps(PATH)),
            "tool_calls",
            ["read", json.dumps(json.dumps(PATH))],
            id="encoded three times",
        ),
        pytest.param("read", '"a.py"', "tool_calls", ["read", '"a.py"'], id="a string that is no object"),
        pytest.param("read", '"{', "length", ["read", '"{'], id="a cut string"),
        pytest.param("read<|channel|>commentary", PATH, "tool_calls", ["read", PATH], id="a marker on the name"),
        pytest.param("rm<|channel|>", PATH, "tool_calls", ["rm<|channel|>", PATH], id="a marker on an unknown name"),
    ],
)
def test_what_is_repaired(name, arguments, finish, expected, streams):
    fragments = [{"tool_calls": [{"index": 0, "function": {"arguments": part}}]} for part in arguments]
    for parts in (stream(call(name, ""), *fragments, finish=finish), [whole(call(name, arguments), finish)]):
        got = chat(parts, tools=[READ_TOOL], stream=streams, rules={"recover_tool_calls": False})
        assert got.calls == [expected]


def test_calls_after_a_repaired_one_keep_their_order():
    deltas = [call("f", json.dumps(PATH)), call("g", "", index=1, id="c2"), call("h", PATH, index=2, id="c3")]
    assert chat(stream(*deltas)).calls == [["f", PATH], ["g", "{}"], ["h", PATH]]


def test_vllms_finishes():
    assert chat(stream("a", finish="repetition")).finish == "length"
    assert "abort" in chat(stream("a", finish="abort")).error
