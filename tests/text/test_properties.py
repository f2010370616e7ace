import sys
from itertools import groupby

import pytest
from hypothesis import given
from hypothesis import strategies as st

from proxy.config.schema import DEFAULT_TAGS
from proxy.text.calls.tools import DeclaredTools
from proxy.text.chain import Chain, TextRules
from proxy.text.endings import END_TOKENS
from proxy.text.pieces import Piece
from proxy.text.scanner import Markers, Scanner
from proxy.text.think import Opening
from tests.strategies import CALLS, PLAIN, cut, markers, replies, texts
from tests.support import bytes_allocated, sizes

TOOLS = {"read": {}}
reply_starts = st.sampled_from(["plain", "unsure", "opened"])


def labelled(parts, start="plain", limit=10**6, starts=(), stops=(), tools=False, json_answer=False):
    chain = Chain(
        TextRules(
            DEFAULT_TAGS,
            limit,
            tuple(starts),
            tuple(stops),
            DeclaredTools(TOOLS.copy) if tools else None,
            json_answer,
            END_TOKENS,
        ),
        Opening(start, hides_leading_tag=lambda tag: True),
    )
    pieces = [piece for part in parts for piece in chain.feed(Piece("answer", part))] + chain.flush()
    runs = groupby((piece for piece in pieces if piece.text), key=lambda piece: (piece.kind, piece.call))
    return [(*label, "".join(piece.text for piece in run)) for label, run in runs]


@given(st.text("ab", max_size=20), st.lists(st.text("ab", min_size=1, max_size=5), min_size=1, max_size=4), st.data())
def test_the_scanner_finds_the_marker_that_ends_first(text, strings, data):
    ends = [(text.find(s) + len(s), -len(s), s) for s in strings if s in text]
    scanner, before, found = Scanner(Markers(tuple(strings))), "", None
    for part in cut(data, text):
        clear, found, _ = scanner.feed(part)
        before += clear
        if found:
            break
    if ends:
        assert (found, before + found) == (min(ends)[2], text[: min(ends)[0]])
    else:
        held = scanner.flush()
        assert before + held == text and any(string.startswith(held) for string in strings)


@given(replies, reply_starts, markers, markers, st.booleans(), st.data())
def test_any_cutting_gives_the_same_labels(text, start, starts, stops, tools, data):
    rules = {"start": start, "starts": starts, "stops": stops, "tools": tools}
    assert labelled(cut(data, text), **rules) == labelled(text, **rules) == labelled([text] if text else [], **rules)


@given(replies, reply_starts, markers, markers, st.data())
def test_the_pieces_join_to_the_input(text, start, starts, stops, data):
    pieces = labelled(cut(data, text), start=start, starts=starts, stops=stops)
    assert "".join(part for *_, part in pieces) == text


@given(replies, reply_starts, markers, st.booleans(), st.data())
def test_a_missed_start_string_equals_none(text, start, stops, tools, data):
    rules = {"start": start, "stops": stops, "tools": tools}
    assert labelled(cut(data, text), starts=["GO?", "<thinz"], **rules) == labelled(text, **rules)


@given(replies, reply_starts, st.sampled_from([12, 10**6]), st.data())
def test_a_wait_and_a_json_fence_are_the_same_for_any_cutting_and_lose_nothing(text, start, limit, data):
    rules = {"start": start, "json_answer": True}
    pieces = labelled(cut(data, text), **rules)
    assert pieces == labelled(text, **rules) and "".join(part for *_, part in pieces) == text
    reasonings = [
        "".join(part for kind, _, part in labelled(parts, "unsure", limit) if kind == "reasoning")
        for parts in (cut(data, f"x{text}"), f"x{text}")
    ]
    assert reasonings[0] == reasonings[1]


@given(texts(CALLS, CALLS, PLAIN), st.sampled_from([40, 100, 10**6]), st.data())
def test_recovery_is_the_same_for_any_cutting_and_loses_nothing(text, limit, data):
    pieces = labelled(cut(data, text), tools=True, limit=limit)
    assert (
        pieces == labelled(text, tools=True, limit=limit) == labelled([text] if text else [], tools=True, limit=limit)
    )
    assert "".join(part for *_, part in pieces) == text
    assert all(call.name == "read" and "read" in part for _, call, part in pieces if call and not call.is_unreadable)


def steps(work):
    """Lines of Python run: a count of work that no clock disturbs."""
    count, previous = 0, sys.gettrace()

    def trace(*_):
        nonlocal count
        count += 1
        return trace

    sys.settrace(trace)
    try:
        work()
    finally:
        sys.settrace(previous)
    return count


@pytest.mark.parametrize("size", [3, 10**7])
@pytest.mark.parametrize(
    ("lead", "repeated"),
    [
        pytest.param("", " ", id="spaces"),
        pytest.param("", "<think>", id="openers"),
        pytest.param("<think>", "</thin", id="unfinished closers"),
        pytest.param("<think></think>", "<think></think>", id="empty blocks"),
        pytest.param("x", "<|im_end|> ", id="end tokens"),
        pytest.param("<|channel|>final<|message|>", "<|channel|>x<|end|>", id="false headers"),
        pytest.param("", '<tool_call>{"', id="unfinished JSON calls"),
        pytest.param("", "<tool_call>read</tool_call>", id="whole calls"),
        pytest.param("", "<tool_call><function=read>", id="unfinished functions"),
        pytest.param('<tool_call>{"name":"read","arguments":{"a":[', '"x",', id="endless list"),
        pytest.param(
            "<tool_call><function=read><parameter=a>", "</function></tool_call>x", id="closing tags in a value"
        ),
    ],
)
@sizes("short", 2_000, 4_000)
def test_the_work_is_linear_in_the_text(lead, repeated, size, short):
    def parts(count):
        text = lead + repeated * (count // len(repeated))
        return [text[at : at + size] for at in range(0, len(text), size)]

    rules = {"stops": ["END"], "tools": True}
    assert steps(lambda: labelled(parts(10 * short), **rules)) < 12 * steps(lambda: labelled(parts(short), **rules))
    for more in ({}, {"starts": ["GO"]}, {"start": "unsure"}):
        assert bytes_allocated(labelled, parts(10 * short), **rules, **more) < 15 * bytes_allocated(
            labelled, parts(short), **rules, **more
        )
