"""A long text that comes in one piece, as a whole reply or an earlier turn does, takes linear work."""

import sys
import tracemalloc

import pytest

from proxy.reply.blocks import Blocks
from proxy.wire.delta import NO_EXTRAS
from tests.rewriting import rewrite, whole
from tests.support import bytes_allocated, read


def bytes_copied(work):
    """The sum of how far memory rose in each line that ran."""
    total = before = 0

    def trace(*_):
        nonlocal total, before
        total += max(0, tracemalloc.get_traced_memory()[1] - before - 1000)  # a line's small objects are no copies
        tracemalloc.reset_peak()
        before = tracemalloc.get_traced_memory()[0]
        return trace

    previous = sys.gettrace()
    tracemalloc.start()
    sys.settrace(trace)
    try:
        work()
    finally:
        sys.settrace(previous)
        tracemalloc.stop()
    return total


def as_a_reply(text):
    return rewrite([whole({"content": text})], stream=False, finding="failed")


def after_a_start_string(text):
    return rewrite(
        [whole({"content": f"GO{text}"})], stream=False, start_strings=["GO"], rules={"think": {"opened": False}}
    )


def in_an_earlier_turn(text):
    messages = [{"role": "assistant", "content": text}, {"role": "user", "content": "Hi"}]
    return rewrite([whole({"content": "Hi"})], stream=False, messages=messages, rules={"history_reasoning": "restore"})


@pytest.mark.parametrize(
    ("rewritten", "repeated"),
    [
        (as_a_reply, "~~~\n"),
        (as_a_reply, "<think>a</think>"),
        (after_a_start_string, "<think>a</think>"),
        (in_an_earlier_turn, "<think>a</think>"),
    ],
)
def test_five_times_the_markers_take_about_five_times_the_copying(rewritten, repeated):
    def cost(size):
        return bytes_copied(lambda: rewritten(repeated * (size // len(repeated))))

    assert cost(20_000) < 10 * cost(4_000)


def test_the_pieces_of_one_event_are_joined_without_copying_all_for_each():
    """Not under a trace function, with which Python copies in any case."""
    events = []
    blocks = Blocks(0, events, 10**9, dict)

    def add_all(texts):
        for text in texts:
            blocks.add_text("answer", text, NO_EXTRAS)

    copied = bytes_allocated(add_all, ["a" * 100] * 2000)
    assert len(events[-1].text) == 200_000 and copied < 2_000_000


@pytest.mark.parametrize("length", range(4080, 4100))
def test_a_closing_tag_is_found_wherever_it_lies_in_a_long_text(length):
    got = read(as_a_reply("a" * length + "</think>" + "b" * 5000))
    assert (got.reasoning, got.content) == ("a" * length, "b" * 5000)


def test_a_long_thought_after_a_start_string_is_reasoning():
    got = read(after_a_start_string(f"<think>{'a' * 10_000}</think>Hi"))
    assert (got.reasoning, got.content) == ("a" * 10_000, "Hi")
