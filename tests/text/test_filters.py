"""The rules by example. Each is fed as written, and character by character."""

import pytest

from proxy.config.schema import DEFAULT_TAGS
from proxy.text.chain import Chain, TextRules
from proxy.text.endings import END_TOKENS
from proxy.text.pieces import Call, Piece
from proxy.text.think import Opening

CALL = Piece("call", "", Call("read"))


def split(text):
    return Piece("reasoning", text)


def result(parts, opened=False, complete=True, **rules):
    """Reasoning and answer."""
    pieces = [Piece("answer", part) if isinstance(part, str) else part for part in parts]
    single = [Piece(p.kind, c, p.call) for p in pieces for c in p.text or [""]]
    results = []
    for feed in (pieces, single):
        chain = Chain(
            TextRules(**{"tags": DEFAULT_TAGS, "limit": 1000} | rules), Opening("opened" if opened else "plain")
        )
        out = [piece for one in feed for piece in chain.feed(one)] + chain.flush(
            "finished" if complete else "broken_off"
        )
        results.append(tuple("".join(p.text for p in out if p.kind == kind) for kind in ("reasoning", "answer")))
    assert results[0] == results[1]
    return results[0]


@pytest.mark.parametrize(
    ("parts", "reasoning", "answer"),
    [
        ([" \n<think>\n a \n</think>\n\nb"], "a \n", "b"),
        (["<think>a</think> \r\n\r\n\tb"], "a", "\tb"),
        (["<think>a</think>  b"], "a", "b"),
        (["<think>a</think>\n  "], "a", ""),
        (["<think>a</think>\u3000b"], "a", "\u3000b"),
        (["<think><think>a<think>b</think>c</think>"], "a<think>b", "c</think>"),
        (["[THINK]a</think>b[/THINK]c"], "a</think>b", "c"),
        ([" x<think>a</think>"], "", " x<think>a</think>"),
        (["\n "], "", "\n "),
        ([" <thin"], "", " <thin"),
        (["<think><thi"], "<thi", ""),
        (["<think>a</thi"], "a</thi", ""),
        (["<think>a <", CALL, "\nb"], "a <", "b"),
        (["\n", split(" a"), "\n\n  b"], " a", "  b"),
        ([split("a"), "<think>b</think>c"], "ab", "c"),
        (["x", split("a"), "\n\ny"], "a", "x\n\ny"),
        (["<think>\ud83d", "\ude00</think>\ud83d", "\ude00\ud83d"], "😀", "😀\ud83d"),
    ],
)
def test_blocks(parts, reasoning, answer):
    assert result(parts) == (reasoning, answer)


@pytest.mark.parametrize(("opening", "closing"), DEFAULT_TAGS)
def test_every_default_pair_of_tags(opening, closing):
    assert result([f"{opening}\na{closing}b"]) == result([f"a{closing}b"], opened=True) == ("a", "b")


ANALYSIS, NEXT = "<|channel|>analysis<|message|>", "<|end|><|start|>assistant<|channel|>"


@pytest.mark.parametrize(
    ("parts", "reasoning", "answer"),
    [
        (["<think></think>\n<think>\na</think>b"], "a", "b"),
        (["<think>a</think><think> is a tag"], "a", "<think> is a tag"),
        (["<think>a</think>\n</think>\n\n b"], "a", " b"),
        (["<think>a</think><think>"], "a", ""),
        (["<think>a</think></thi"], "a", "</thi"),
        ([split("a"), "</think>\n\nb"], "a", "b"),
        ([f"{ANALYSIS}a<|end|>b"], "a", "b"),
        (
            [f"{ANALYSIS}a{NEXT}commentary<|message|>b{NEXT}analysis<|message|>c{NEXT}final<|message|>d<|end|>"],
            "ac",
            "bd",
        ),
        ([f"{ANALYSIS}a{NEXT}fin"], "a", ""),
        (["<|channel|>final<|message|>b<|return|>"], "", "b"),
        (["<|channel|> is gpt-oss's, as is <|end|>."], "", "<|channel|> is gpt-oss's, as is <|end|>."),
        (["<think>a<|end|>b</think>c"], "a<|end|>b", "c"),
        (["a<|im_end|>\n<|endoftext|> "], "", "a"),
        (["a<|im_end|> b<|im_"], "", "a<|im_end|> b<|im_"),
        (["<think>a<|eot_id|>"], "a", ""),
    ],
)
def test_further_markup(parts, reasoning, answer):
    assert result(parts, end_tokens=END_TOKENS) == (reasoning, answer)


@pytest.mark.parametrize(
    ("text", "answer"),
    [
        ("\n```json\r\n{}\r\n\r\n```\n<|im_end|>", "{}"),
        ('```\n{"a": "```",\n "b": 1}\n```', '{"a": "```",\n "b": 1}'),
        ("```json\n{}\n", "{}\n"),
        ("{}\n```", "{}\n```"),
        ("```json {}```", "```json {}```"),
    ],
)
def test_a_fence_around_json(text, answer):
    assert result([text], json_answer=True, end_tokens=END_TOKENS) == ("", answer)


def test_opened():
    assert result(["\n<think>\n<think>a[/THINK]b"], opened=True) == ("a", "b")
    assert result(["<thi"], opened=True) == ("<thi", "")
    assert result([split("a"), "b"], opened=True) == ("a", "b")
    assert result([' {"a":"</think>"}'], opened=True, json_answer=True) == ("", ' {"a":"</think>"}')
    assert result(["a</think>{}"], opened=True, json_answer=True) == ("a", "{}")


@pytest.mark.parametrize(
    ("starts", "parts", "reasoning", "answer"),
    [
        (["A:"], ["x A: y A: z"], "", " y A: z"),
        (["abcd", "bc"], ["abcde"], "", "de"),
        (["A:"], ["<think>A: no</think>A:yes"], "", "yes"),
        (["><"], ["<think>a</think>b"], "a", "b"),
        (["</think>"], ["[THINK]a[/THINK]\nb"], "", "b"),
        (["</think>"], [split("a"), "b"], "", "b"),
        (["</think>"], [split("a"), CALL], "", ""),
        (["</think>"], [split("a")], "a", ""),
        (["</think>"], ["a</think>\n\n b<think>"], "", " b<think>"),
        (["<think>"], ["<think>a</think>b"], "a", "b"),
        (["go"], ["x go <think>a</think>b"], "a", "b"),
        (["go"], ["x</think>go<think>a</think>b"], "", "<think>a</think>b"),
        (["go"], ["x", CALL, "go y"], "", "xgo y"),
        (["<t"], ["<thi"], "", "hi"),
    ],
)
def test_start_strings(starts, parts, reasoning, answer):
    assert result(parts, starts=tuple(starts)) == (reasoning, answer)


def test_a_start_string_waits_only_up_to_the_limit():
    assert result(["éééégo!"], starts=("go",), limit=10) == ("", "!")
    assert result(["ééééxgo!"], starts=("go",), limit=10) == ("", "ééééxgo!")


def test_a_broken_reply_releases_all_but_what_a_start_string_holds():
    assert result(["draft"], starts=("go",), complete=False) == ("", "")
    assert result(["go a EN"], starts=("go",), stops=("END",), complete=False) == ("", " a EN")


def test_stop_strings_end_only_the_answer():
    assert result(["<think>END</think>a END b"], stops=("END",)) == ("END", "a ")
    assert result(["xabcd"], stops=("abcd", "bc", "c")) == ("", "xa")
    assert result(["a EN"], stops=("END",)) == ("", "a EN")
    assert result(["a\ud83d", "\ude00b"], stops=("😀",)) == ("", "a")


@pytest.mark.parametrize(
    ("text", "tag"),
    [
        ("a</think>b", "</think>"),
        ("use <think> and </think>", None),
        ("<think></think></think>", None),
        ("a </think>b", "</think>"),
        ("a '</think>\n", "</think>"),
        ("a </think> b", None),
        ("a `</think>`", None),
        ("a </think>", None),
        ("```\n</think>\n```", None),
        ("```\n```\n</think>", "</think>"),
        ("`</think>`\n</think>", "</think>"),
        ("a<|end|>b", None),
    ],
)
def test_a_closing_tag_that_nothing_opened_is_noticed(text, tag):
    chain = Chain(TextRules(DEFAULT_TAGS, 100), Opening())
    for character in text:
        chain.feed(Piece("answer", character))
    assert chain.parser.unopened.tag == tag


@pytest.mark.parametrize("parts", [["```", "python\n"], ["```python\n```\nDone\n</think>"]])
def test_a_fence_that_is_also_a_closing_tag_begins_the_answer_at_once(parts):
    rules = TextRules((("```thinking", "```"), ("<think>", "</think>")), 100)
    chain = Chain(rules, Opening(hides_leading_tag=lambda tag: True))
    assert [piece for part in parts for piece in chain.feed(Piece("answer", part))] == [Piece("answer", "".join(parts))]


@pytest.mark.parametrize("lead", ["", "<think>a</think>\n"])
def test_whitespace_is_not_held_past_the_limit(lead):
    chain = Chain(TextRules(DEFAULT_TAGS, 10), Opening())
    out = [piece for character in lead + " " * 11 for piece in chain.feed(Piece("answer", character))]
    assert out[-1] == Piece("answer", " " * 11)
