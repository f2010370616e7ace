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
    """Returns the reasoning and the answer, which must be the same for both ways of feeding."""
    pieces = [Piece("answer", part) if isinstance(part, str) else part for part in parts]
    single = [Piece(piece.kind, character, piece.call) for piece in pieces for character in piece.text or [""]]
    results = []
    for feed in (pieces, single):
        chain = Chain(
            TextRules(**{"tags": DEFAULT_TAGS, "limit": 1000} | rules), Opening("opened" if opened else "plain")
        )
        out = [piece for fed in feed for piece in chain.feed(fed)] + chain.flush(
            "finished" if complete else "broken_off"
        )
        results.append(
            tuple("".join(piece.text for piece in out if piece.kind == kind) for kind in ("reasoning", "answer"))
        )
    assert results[0] == results[1]
    return results[0]


@pytest.mark.parametrize(
    ("parts", "reasoning", "answer"),
    [
        pytest.param([" \n<think>\n a \n</think>\n\nb"], "a \n", "b", id="whitespace around tags"),
        pytest.param(["<think>a</think> \r\n\r\n\tb"], "a", "\tb", id="indent of the answer"),
        pytest.param(["<think>a</think>  b"], "a", "b", id="spaces after the tag"),
        pytest.param(["<think>a</think>\n  "], "a", "", id="blank answer"),
        pytest.param(["<think>a</think>\u3000b"], "a", "\u3000b", id="wide space is text"),
        pytest.param(["<think><think>a<think>b</think>c</think>"], "a<think>b", "c</think>", id="tags out of place"),
        pytest.param(["[THINK]a</think>b[/THINK]c"], "a</think>b", "c", id="another pair's closer"),
        pytest.param([" x<think>a</think>"], "", " x<think>a</think>", id="tag after text"),
        pytest.param(["\n "], "", "\n ", id="only whitespace"),
        pytest.param([" <thin"], "", " <thin", id="unfinished opener"),
        pytest.param(["<think><thi"], "<thi", "", id="unfinished second opener"),
        pytest.param(["<think>a</thi"], "a</thi", "", id="unfinished closer"),
        pytest.param(["<think>a <", CALL, "\nb"], "a <", "b", id="call ends the block"),
        pytest.param(["\n", split(" a"), "\n\n  b"], " a", "  b", id="split reasoning"),
        pytest.param([split("a"), "<think>b</think>c"], "ab", "c", id="split, then tagged"),
        pytest.param(["x", split("a"), "\n\ny"], "a", "x\n\ny", id="split amid the answer"),
        pytest.param(
            ["<think>\ud83d", "\ude00</think>\ud83d", "\ude00\ud83d"], "😀", "😀\ud83d", id="surrogates in two events"
        ),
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
        pytest.param(["<think></think>\n<think>\na</think>b"], "a", "b", id="second block"),
        pytest.param(["<think>a</think><think> is a tag"], "a", "<think> is a tag", id="opener as a word"),
        pytest.param(["<think>a</think>\n</think>\n\n b"], "a", " b", id="doubled closer"),
        pytest.param(["<think>a</think><think>"], "a", "", id="opener at the end"),
        pytest.param(["<think>a</think></thi"], "a", "</thi", id="unfinished second closer"),
        pytest.param([split("a"), "</think>\n\nb"], "a", "b", id="closer after split reasoning"),
        pytest.param([f"{ANALYSIS}a<|end|>b"], "a", "b", id="analysis channel"),
        pytest.param(
            [f"{ANALYSIS}a{NEXT}commentary<|message|>b{NEXT}analysis<|message|>c{NEXT}final<|message|>d<|end|>"],
            "ac",
            "bd",
            id="channels in turn",
        ),
        pytest.param([f"{ANALYSIS}a{NEXT}fin"], "a", "", id="unfinished header"),
        pytest.param(["<|channel|>final<|message|>b<|return|>"], "", "b", id="final channel only"),
        pytest.param(
            ["<|channel|> is gpt-oss's, as is <|end|>."],
            "",
            "<|channel|> is gpt-oss's, as is <|end|>.",
            id="prose about channels",
        ),
        pytest.param(["<think>a<|end|>b</think>c"], "a<|end|>b", "c", id="end token in a thought"),
        pytest.param(["a<|im_end|>\n<|endoftext|> "], "", "a", id="two end tokens"),
        pytest.param(["a<|im_end|> b<|im_"], "", "a<|im_end|> b<|im_", id="end token amid text"),
        pytest.param(["<think>a<|eot_id|>"], "a", "", id="end token ends a thought"),
    ],
)
def test_further_markup(parts, reasoning, answer):
    assert result(parts, end_tokens=END_TOKENS) == (reasoning, answer)


@pytest.mark.parametrize(
    ("text", "answer"),
    [
        pytest.param("\n```json\r\n{}\r\n\r\n```\n<|im_end|>", "{}", id="CRLF and an end token"),
        pytest.param('```\n{"a": "```",\n "b": 1}\n```', '{"a": "```",\n "b": 1}', id="backticks in a value"),
        pytest.param("```json\n{}\n", "{}\n", id="never closed"),
        pytest.param("{}\n```", "{}\n```", id="never opened"),
        pytest.param("```json {}```", "```json {}```", id="on one line"),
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
        pytest.param(["A:"], ["x A: y A: z"], "", " y A: z", id="first match"),
        pytest.param(["abcd", "bc"], ["abcde"], "", "de", id="the one that ends first"),
        pytest.param(["A:"], ["<think>A: no</think>A:yes"], "", "yes", id="not in a thought"),
        pytest.param(["><"], ["<think>a</think>b"], "a", "b", id="not across a thought"),
        pytest.param(["</think>"], ["[THINK]a[/THINK]\nb"], "", "b", id="closer matches any pair"),
        pytest.param(["</think>"], [split("a"), "b"], "", "b", id="closer matches split reasoning"),
        pytest.param(["</think>"], [split("a"), CALL], "", "", id="closer matches at a call"),
        pytest.param(["</think>"], [split("a")], "a", "", id="block never ends"),
        pytest.param(["</think>"], ["a</think>\n\n b<think>"], "", " b<think>", id="closer with no opener"),
        pytest.param(["<think>"], ["<think>a</think>b"], "a", "b", id="opener"),
        pytest.param(["go"], ["x go <think>a</think>b"], "a", "b", id="block after the match"),
        pytest.param(["go"], ["x</think>go<think>a</think>b"], "", "<think>a</think>b", id="no block after a closer"),
        pytest.param(["go"], ["x", CALL, "go y"], "", "xgo y", id="call before the match"),
        pytest.param(["<t"], ["<thi"], "", "hi", id="inside an unfinished tag"),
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
        pytest.param("a</think>b", "</think>", id="between words"),
        pytest.param("use <think> and </think>", None, id="after an opener"),
        pytest.param("<think></think></think>", None, id="after an empty block"),
        pytest.param("a </think>b", "</think>", id="word follows"),
        pytest.param("a '</think>\n", "</think>", id="line break follows"),
        pytest.param("a </think> b", None, id="between spaces"),
        pytest.param("a `</think>`", None, id="in backticks"),
        pytest.param("a </think>", None, id="after a space at the end"),
        pytest.param("```\n</think>\n```", None, id="in a fence"),
        pytest.param("```\n```\n</think>", "</think>", id="after a fence"),
        pytest.param("`</think>`\n</think>", "</think>", id="after a quoted one"),
        pytest.param("a<|end|>b", None, id="end token"),
    ],
)
def test_a_closing_tag_that_nothing_opened_is_noticed(text, tag):
    chain = Chain(TextRules(DEFAULT_TAGS, 100), Opening())
    for character in text:
        chain.feed(Piece("answer", character))
    assert chain.parser.unopened.tag == tag


@pytest.mark.parametrize(
    "parts",
    [
        pytest.param(["```", "python\n"], id="language in the next part"),
        pytest.param(["```python\n```\nDone\n</think>"], id="closing tag later"),
    ],
)
def test_a_fence_that_is_also_a_closing_tag_begins_the_answer_at_once(parts):
    rules = TextRules((("```thinking", "```"), ("<think>", "</think>")), 100)
    chain = Chain(rules, Opening(hides_leading_tag=lambda tag: True))
    assert [piece for part in parts for piece in chain.feed(Piece("answer", part))] == [Piece("answer", "".join(parts))]


@pytest.mark.parametrize(
    "lead", [pytest.param("", id="at the start"), pytest.param("<think>a</think>\n", id="after a block")]
)
def test_whitespace_is_not_held_past_the_limit(lead):
    chain = Chain(TextRules(DEFAULT_TAGS, 10), Opening())
    out = [piece for character in lead + " " * 11 for piece in chain.feed(Piece("answer", character))]
    assert out[-1] == Piece("answer", " " * 11)
