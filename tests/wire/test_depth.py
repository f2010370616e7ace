"""A request's depth is limited, though from Python 3.14 on the decoder sets no limit of its own."""

import json

import pytest

from proxy.failure import Failure
from proxy.jsonio import is_deeper_than
from proxy.wire import body


@pytest.mark.parametrize(
    ("data", "is_deeper"),
    [
        pytest.param(b"[" * 10 + b"]" * 10, False, id="at the limit"),
        pytest.param(b"[" * 20 + b"]" * 20, True, id="lists"),
        pytest.param(b'{"]}":' * 20 + b"0" + b"}" * 20, True, id="objects with brackets in their keys"),
        pytest.param(json.dumps([[{"a": []}]] * 99).encode(), False, id="wide"),
        pytest.param(json.dumps(["\\", '"' + "[" * 99]).encode(), False, id="brackets in a string"),
    ],
)
def test_depth(data, is_deeper):
    assert is_deeper_than(data, 10) is is_deeper


def test_a_body_that_the_decoder_would_take_is_refused(monkeypatch):
    monkeypatch.setattr(body, "_DECODER_LIMITS_DEPTH", False)
    monkeypatch.setattr(body, "_MOST_LEVELS", 10)
    with pytest.raises(Failure) as refusal:
        body.Body(b'{"a":' + b"[" * 20 + b"]" * 20 + b"}")
    assert "nested too deeply" in refusal.value.message
