"""Every model's form of a call, and the text that only looks like one."""

import json
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from proxy.config.schema import DEFAULT_TAGS
from proxy.text.calls.tools import DeclaredTools
from proxy.text.chain import Chain, TextRules
from proxy.text.endings import END_TOKENS
from proxy.text.pieces import Piece
from proxy.text.think import Opening
from tests.strategies import cut
from tests.support import examples, sizes
from tests.text.call_writers import AFTER_PROSE, WHOLE_ANSWERS, WRITERS
from tests.text.test_calls import is_call
from tests.text.test_properties import steps

TYPES = {"city": "string", "n": "number", "on": "boolean", "more": "object"}
TOOLS = {
    "get": {"type": "object", "properties": {key: {"type": kind} for key, kind in TYPES.items()}, "required": ["city"]},
    "my-now": None,
}
OSLO = [("get", {"city": "Oslo"})]
words = st.text("ab \n\"'\\<>/{}[]()=,:|é🙂`\x01", max_size=12).filter(
    lambda word: '<|"|>' not in word
)  # Gemma's quote
values = st.recursive(st.none() | st.booleans() | st.integers() | words, lambda inner: st.lists(inner, max_size=2))
arguments = st.fixed_dictionaries(
    {"city": words},
    optional={"n": st.floats(-1e20, 1e20), "on": st.booleans(), "more": st.fixed_dictionaries({"k": values})},
)
calls = st.lists(st.tuples(st.just("get"), arguments) | st.just(("my-now", {})), min_size=1, max_size=3)


def new_chain(**rules):
    return Chain(
        TextRules(DEFAULT_TAGS, 2**25, tools=DeclaredTools(lambda: TOOLS), end_tokens=END_TOKENS, **rules), Opening()
    )


def pieces_of(parts, cut_short=False, **rules):
    chain = new_chain(**rules)
    return [out for part in parts for out in chain.feed(Piece("answer", part))] + chain.flush(
        "cut_short" if cut_short else "finished"
    )


def recovered(parts, **options):
    pieces = pieces_of(parts, **options)
    assert sum(len(piece.text) for piece in pieces) == sum(map(len, parts))
    found = [(piece.call.name, json.loads(piece.call.arguments)) for piece in pieces if is_call(piece)]
    return "".join(piece.text for piece in pieces if piece.kind in ("answer", "call") and not is_call(piece)), found


def calls_in(text, **options):
    assert recovered([text], **options) == recovered(text, **options)
    return recovered([text], **options)[1]


@pytest.mark.parametrize("form", WRITERS)
@examples(0.15)
@given(calls, st.sampled_from(["", "<|im_end|>"]), st.data())
def test_a_call_in_any_form_and_cut_anywhere_comes_back_equal(form, calls, ending, data):
    before = "I will look.\n" if form in AFTER_PROSE else ""
    assert recovered(cut(data, f"<think>a</think>{before}{WRITERS[form](calls)}{ending}")) == (before, calls)


@pytest.mark.parametrize("form", WRITERS)
def test_examples_undeclared_tools_and_unfinished_calls_stay_text(form):
    text = WRITERS[form](OSLO)
    assert calls_in(text) == OSLO
    for other in (
        f"See {text} is how it looks.",
        f"Like so:\n```\n{text}\n```",
        WRITERS[form]([("rm", {"city": "a"})]),
    ):
        assert calls_in(other) == []
    for end in range(text.index("Oslo") + 5):
        assert recovered([text[:end]])[1] == []


@pytest.mark.parametrize("form", WHOLE_ANSWERS)
def test_json_counts_only_as_the_whole_answer_and_where_none_was_asked_for(form):
    text = WRITERS[form](OSLO)
    assert calls_in(f"Send {text}") == calls_in(f"<think>{text}") == calls_in(text, json_answer=True) == []


@pytest.mark.parametrize(
    ("form", "missing"),
    [
        *((form, "") for form in [*WHOLE_ANSWERS, "no opening tag"]),
        *((form, "</tool_call>") for form in ("hermes", "qwen-coder", "glm")),
        ("gemma", "<tool_call|>"),
        ("kimi", "<|tool_calls_section_end|>"),
    ],
)
def test_a_doubtful_call_needs_its_arguments_and_an_ordinary_end(form, missing):
    text, partial = (WRITERS[form](written).replace(missing, "") for written in (OSLO, [("get", {"n": 1})]))
    assert calls_in(text) == OSLO
    assert calls_in(partial) == calls_in(text, cut_short=True) == calls_in(text, stops=("END",)) == []


@pytest.mark.parametrize("form", [form for form in AFTER_PROSE if "opening tag" not in form])
@pytest.mark.parametrize("gap", [pytest.param(" ", id="space"), pytest.param("\n\n", id="blank line")])
def test_calls_that_begin_the_answer_count_before_prose(form, gap):
    text = f"\n{WRITERS[form](OSLO * 2).rstrip()}{gap}I will report back."
    assert recovered([text]) == recovered(text) == ("I will report back.", OSLO * 2)


@pytest.mark.parametrize("form", WRITERS)
def test_a_made_up_result_or_a_loop_ends_the_reply(form):
    assert recovered(f"{WRITERS[form](OSLO)}\n<tool_response>It is cold.</tool_response> So") == ("", OSLO)
    assert recovered(f"{WRITERS[form](OSLO) * 34} and so on") == ("", OSLO * 33)


@pytest.mark.parametrize("tag", ["<tool_call>", "</tool_response>"])
def test_a_call_that_ends_on_the_wrong_tag_counts_as_one_that_lacks_its_tag(tag):
    """SmolLM3-3B writes both."""
    right = WRITERS["hermes"](OSLO)
    wrong = right.replace("</tool_call>", tag)
    for text, count in [(wrong, 1), (f"{right}\n{wrong}\n", 2), (f"{wrong}\n{right}", 2)]:
        assert recovered([text]) == recovered(text) == ("", OSLO * count)
    assert calls_in(wrong, cut_short=True) == calls_in(f"{wrong} is how it looks.") == []


@pytest.mark.parametrize("tag", ["<tool_call>", "</tool_response>"])
def test_a_call_to_an_unknown_tool_that_ends_on_the_wrong_tag_is_one_to_ask_about(tag):
    text = f'<tool_call>{{"name": "other", "arguments": {{}}}}\n{tag}\n'
    for parts in ([text], text):
        assert [(piece.text, piece.call and piece.call.is_unreadable) for piece in pieces_of(parts)] == [(text, True)]


def test_a_made_up_result_in_code_ends_nothing():
    text = f"Like so:\n```\n{WRITERS['hermes'](OSLO)}<tool_response>cold</tool_response>\n```"
    assert recovered(text) == (text, [])


@pytest.mark.parametrize(
    ("inner", "city"),
    [
        pytest.param(
            """{'name': 'get', 'arguments': {'city': 'it\\'s "a"', 'on': True}}""", 'it\'s "a"', id="Python's literals"
        ),
        pytest.param('{"arguments": {"city": "a\\/b",}, "name": "get",}', "a/b", id="last commas"),
        pytest.param('{"name": "get", "arguments": {"city": "it\\\'s"}}', None, id="escape that JSON lacks"),
        pytest.param('{"name": "get", "arguments": {"city": "is\nhere"}}', "is\nhere", id="raw line break"),
        pytest.param("{'name': 'get', 'arguments': {'city': '\\d+'}}", "\\d+", id="pattern in Python's quotes"),
        *(
            pytest.param(f"{{'name': 'get', 'arguments': {{'city': '{path}'}}}}", None, id=f"ambiguous {path}")
            for path in (r"C:\new\dir", r"C:\bin", r"a\"b")
        ),
        pytest.param(
            "<function=get>\n<parameter=city>\na</parameter>\n</parameter>\n</function>",
            "a</parameter>",
            id="end tag as the last word",
        ),
        pytest.param(
            "<function=get>\n<parameter=city>\na\nb\n</parameter>\n</parameter>\n</function>",
            None,
            id="doubled end tag after two lines",
        ),
        pytest.param(
            "<function=get>\n<parameter=city>\na\nb\n<parameter=n>\n1\n</parameter>\n</function>",
            None,
            id="missing end tag after two lines",
        ),
        pytest.param(
            '{"type": "function", "function": {"name": "get", "arguments": "{\\"city\\": \\"a\\"}"}}',
            "a",
            id="wrapped and encoded twice",
        ),
        pytest.param('{"name": "get", "arguments": {"city": "a"}\n', "a", id="missing last brace"),
        pytest.param(
            "<function=get>\n<parameter=city>\na\n</parameter>\n</parameter>\n</function>",
            "a",
            id="doubled last end tag",
        ),
        pytest.param(
            "<function=get>\n<parameter=city>\na\n</parameter>\n</parameter>\n<parameter=n>1</parameter></function>",
            "a",
            id="doubled end tag before a key",
        ),
        pytest.param(
            "<function=get>\n<parameter=city>\na\n<parameter=n>\n1\n</parameter>\n</function>",
            "a",
            id="missing end tag before a key",
        ),
        pytest.param("<function=get>\n<parameter=city>\na\n</function>", "a", id="missing last end tag"),
        pytest.param('{"name": "get", "arguments": {"city": "C:\\new\\dir"}}', None, id="path with bare backslashes"),
        pytest.param('{"name": "get", "arguments": {"city": "a"', None, id="two missing braces"),
        pytest.param('{"name": "get", "arguments": {"city": "a", "more": [1}}', None, id="unclosed list"),
        pytest.param('{"name": "get", "arguments": {city: "a"}}', None, id="bare key"),
        *(
            pytest.param(f"<function=get>\n<parameter=city>\na\n{ending}\n</function>", None, id=shows)
            for shows, ending in {
                "misspelled end tag": "</city>",
                "stray tag after the end tag": "</parameter>\n</city>",
                "tripled end tag": "</parameter>\n" * 3,
                "missing end tag before an undeclared key": "<parameter=x>\n1\n</parameter>",
            }.items()
        ),
        pytest.param(json.dumps({"name": "get", "parameters": TOOLS["get"]}), None, id="the tool's own declaration"),
    ],
)
def test_what_is_nearly_right_is_read_and_nothing_is_guessed(inner, city):
    assert [arguments["city"] for _, arguments in calls_in(f"<tool_call>{inner}</tool_call>")] == [city] * bool(city)


@pytest.mark.parametrize(
    ("last", "cut_short", "count"),
    [
        pytest.param('"a"', False, 1, id="after a string"),
        pytest.param('"a"', True, 0, id="cut short"),
        pytest.param('"a", "n": 3', False, 0, id="after a number"),
    ],
)
def test_a_last_brace_is_added_only_where_nothing_can_have_been_cut(last, cut_short, count):
    assert len(calls_in(f'[TOOL_CALLS]get[ARGS]{{"city": {last}', cut_short=cut_short)) == count


def in_the_text(value, text):
    if isinstance(value, dict):
        return all(in_the_text(inner, text) for inner in value.values())
    return all(in_the_text(inner, text) for inner in value) if isinstance(value, list) else str(value) in text


@examples(3.75)
@given(st.sampled_from(sorted(WRITERS)), st.booleans(), st.data())
def test_no_damage_to_a_call_gives_values_that_were_not_written(form, cut_short, data):
    """A stretch is left out, or the text ends early. In the second case, a value must be whole."""
    text = WRITERS[form]([("get", {"n": 365, "city": "New York"}), ("get", {"city": "Oslo", "n": 1207})])
    start = data.draw(st.integers(0, len(text)))
    end = data.draw(st.just(len(text)) | st.integers(start, start + 15))
    damaged = text[:start] + text[end:]
    found = calls_in(damaged, cut_short=cut_short)
    assert all(in_the_text(arguments, damaged) for _, arguments in found)
    if end >= len(text):
        assert {value for _, arguments in found for value in arguments.values()} <= {365, 1207, "New York", "Oslo"}


def test_a_bare_function_is_no_call_in_a_thought():
    assert calls_in("<think>" + WRITERS["no opening tag"](OSLO)) == []


@pytest.mark.parametrize("cut_short", [True, False])
@pytest.mark.parametrize(
    "outer",
    [
        pytest.param("<tool_call><function=get><parameter=city>", id="in a tagged value"),
        pytest.param('[TOOL_CALLS]get[ARGS]{"city": "', id="in a JSON string"),
    ],
)
def test_a_call_that_is_quoted_in_an_unfinished_one_stays_text(outer, cut_short):
    assert calls_in(outer + WRITERS["qwen-coder"](OSLO), cut_short=cut_short) == []


@pytest.mark.parametrize(
    ("before", "found"),
    [
        pytest.param("Never run:\n```xml\n", [], id="open fence"),
        pytest.param("Write `", [], id="open backtick"),
        pytest.param("Using `get`: ", OSLO, id="closed backticks"),
    ],
)
def test_a_doubtful_call_in_open_code_stays_text(before, found):
    assert calls_in(before + WRITERS["no opening tag"](OSLO)) == found


@pytest.mark.parametrize("form", ["qwen-coder", "glm", "minimax"])
def test_neither_a_missing_end_tag_nor_later_prose_gets_into_a_value(form):
    text = WRITERS[form]([("get", {"city": "Oslo", "n": 1})])
    assert calls_in(re.sub(r"\n?</parameter>\n|</arg_value>", "", text, count=1)) == []
    assert calls_in(f"{text}\nIt ends in {text.rpartition('1')[2]}") == []


@pytest.mark.parametrize(
    "value",
    ["__import__('os').getcwd()", "1+1", "f'{1}'", "Oslo", "01", "[" * 5000 + "]" * 5000],
    ids=lambda value: value[:9],
)
def test_nothing_is_evaluated_or_guessed(value):
    assert calls_in(f"<|tool_call_start|>[get(city={value})]<|tool_call_end|>") == []
    assert calls_in(f'[TOOL_CALLS]get[ARGS]{{"city": {value}}}') == []


def test_mistrals_own_id_is_kept_since_its_template_takes_no_other():
    for form in ("mistral", "mistral, with ids"):
        assert pieces_of([WRITERS[form](OSLO)])[-1].call.id == "abcDEF123"


@pytest.mark.parametrize(
    "text",
    [
        pytest.param('{"name": "Ada", "born": 1815', id="JSON with another name"),
        pytest.param('{"name": "get", "born": 1815', id="JSON with another key"),
        pytest.param("```python\nprint(1)", id="fenced Python"),
        pytest.param("functools.partial is", id="Phi's marker as a word"),
        pytest.param(
            "So: `<tool_call><function=get><parameter=city>a</parameter></function></tool_call>\n` is",
            id="whole call in backticks",
        ),
        pytest.param("a[0] < b[1] and <div>x", id="brackets and HTML"),
        pytest.param("[TOOL_CALLS] is a token", id="Mistral's marker in prose"),
        pytest.param(
            "So <|tool_call_start|>[get(city=oh no)]<|tool_call_end|> is wrong", id="unreadable call in prose"
        ),
        pytest.param('Some data:\n{"version": 2', id="JSON after prose"),
        pytest.param("[read this](https://example.org)", id="Markdown link"),
        pytest.param(
            "So `<function=get><parameter=city>a</parameter></function>\n` is the form", id="bare function in backticks"
        ),
    ],
)
def test_what_cannot_be_a_call_streams(text):
    chain = new_chain()
    assert "".join(out.text for character in text for out in chain.feed(Piece("answer", character))) == text


FRAGMENTS = sorted({part for write in WRITERS.values() for part in write(OSLO).replace(">", "> ").split()})


@given(st.lists(st.sampled_from([*FRAGMENTS, " ", "\n", "x"]), max_size=12).map("".join), st.booleans(), st.data())
def test_any_jumble_of_markup_is_the_same_for_any_cutting(text, cut_short, data):
    assert recovered(cut(data, text), cut_short=cut_short) == recovered(text, cut_short=cut_short)


@given(st.lists(st.sampled_from([part for part in FRAGMENTS if "get" not in part]) | words).map("".join), st.data())
def test_text_that_names_no_tool_is_never_a_call_and_never_lost(text, data):
    pieces = pieces_of(cut(data, text))
    assert "".join(piece.text for piece in pieces if not is_call(piece)) == text


@pytest.mark.parametrize("form", WRITERS)
@sizes("scale", 20, 100)
def test_a_huge_argument_and_unfinished_calls_without_end_take_linear_work(form, scale):
    def parts(text):
        return [text[at : at + 50_000] for at in range(0, len(text), 50_000)]

    huge = [("get", {"city": "x" * 1000 * scale**2})]
    assert recovered(parts(WRITERS[form](huge)))[1] == huge
    unfinished = WRITERS[form](OSLO).partition("Oslo")[0]
    assert steps(lambda: pieces_of([unfinished * 10 * scale])) < 14 * steps(lambda: pieces_of([unfinished * scale]))
