import random

import pytest

from proxy.text.runaway import ThoughtMeter


def noise(size):
    return random.Random(size).randbytes(size).hex()[:size]


def verdict(text, budget=None):
    meter = ThoughtMeter(budget, find_loops=True)
    for at in range(0, len(text), 4):
        meter.add(text[at : at + 4])
    return meter.runaway


@pytest.mark.parametrize(
    ("stretch", "copies", "expected"),
    [
        pytest.param(8, 700, "loop", id="short stretch"),
        pytest.param(8, 500, None, id="under 4 KiB in all"),
        pytest.param(785, 8, "loop", id="middling stretch"),
        pytest.param(2048, 5, "loop", id="longest stretch"),
        pytest.param(2048, 3, None, id="too few copies"),
        pytest.param(2049, 9, None, id="stretch too long"),
    ],
)
def test_loops(stretch, copies, expected):
    assert verdict(noise(3000) + noise(stretch) * copies) == expected


def test_the_budget_is_six_bytes_a_token():
    assert [verdict(text, 1000) for text in (noise(6000), noise(6001), noise(5999) + "é")] == [None, "budget", "budget"]
