"""Calls in the three commonest forms: their values, their types, and where they count."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from proxy.config.schema import DEFAULT_TAGS
from proxy.text.calls.tools import DeclaredTools
from proxy.text.chain import Chain, TextRules
from proxy.text.pieces import Piece
from proxy.text.think import Opening

PROPERTIES = {
    "text": {"type": "string"},
    "number": {"type": "number"},
    "flag": {"type": "boolean"},
    "maybe": {"anyOf": [{"type": "string"}, {"type": "null"}]},
    "list": {"$ref": "#/$defs/list"},
}
TOOLS = {"f": {"properties": PROPERTIES, "$defs": {"list": {"type": "array"}}}, "g": None}


def as_json(name="f", **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def as_function(name="f", **arguments):
    values = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in arguments.items())
    return f"<tool_call>\n<function={name}>\n{values}</function>\n</tool_call>"


def as_pairs(name="f", **arguments):
    values = "".join(f"<arg_key>{k}</arg_key>\n<arg_value>{value}</arg_value>\n" for k, value in arguments.items())
    return f"<tool_call>{name}\n{values}</tool_call>"


FORMS = [as_json, as_function, as_pairs]


def new_chain(limit=10**6):
    return Chain(TextRules(DEFAULT_TAGS, limit, tools=DeclaredTools(lambda: TOOLS)), Opening())


def is_call(piece):
    return piece.call and not piece.call.is_unreadable


def recover(text, **options):
    """Returns the text that is left and the calls, which must be the same whole and character by character."""
    results = []
    for parts in ([text], text):
        chain = new_chain(**options)
        out = [piece for part in parts for piece in chain.feed(Piece("answer", part))] + chain.flush()
        functions = [piece.call for piece in out if is_call(piece)]
        calls = [(function.name, json.loads(function.arguments)) for function in functions]
        results.append(("".join(piece.text for piece in out if not is_call(piece)), calls))
    assert results[0] == results[1]
    return results[0]


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    "value",
    [
        pytest.param("", id="empty"),
        pytest.param("\n  two\nlines \n", id="outer whitespace"),
        pytest.param('quotes " and \\" and \\', id="quotes and backslashes"),
        pytest.param("<think>a</think>", id="think block"),
        pytest.param("<tool_call>", id="opening tag"),
        pytest.param("a </tool_call> b", id="closing tag"),
        pytest.param("</parameter> and </function> and </arg_value> end things", id="end tags in prose"),
        pytest.param(
            "x</parameter>\n</function>\n</tool_call> y </arg_value></tool_call> z", id="whole endings in mid-line"
        ),
        pytest.param("<tool_call><function=other> is how one starts", id="start of a call"),
        *(
            pytest.param(
                f"Like so:\n{form('f', text='a', number=1)}\nand so: {form('unknown', a='b')}",
                id=f"quoted calls {form.__name__}",
            )
            for form in FORMS
        ),
    ],
)
def test_arguments_are_kept_exactly(form, value):
    text = f"Sure. {form(text=value)}\n{form('g')}\n"
    assert recover(text) == ("Sure. ", [("f", {"text": value}), ("g", {})])


@pytest.mark.parametrize("form", FORMS[1:])
def test_the_schema_gives_the_types(form):
    text = form(text="1", number="1.50", flag="True", maybe="null", list="[1]")
    typed = {"text": "1", "number": 1.5, "flag": True, "maybe": None, "list": [1]}
    assert recover(text)[1] == [("f", typed)]
    assert recover(form(other="2"))[1] == [("f", {"other": "2"})] and recover(form(text="a", other="2"))[1] == []
    assert recover(form(maybe="None", list="['a', None]"))[1] == [("f", {"maybe": "None", "list": ["a", None]})]
    assert recover(form(number="NaN", list="[1"))[1] == [("f", {"number": "NaN", "list": "[1"})]


def test_json_arguments_keep_their_spelling():
    arguments = '{"number": 1.10, "n": 123456789012345678901234567890}'
    chain = new_chain()
    chain.feed(Piece("answer", f'<tool_call>{{"name": "f", "arguments": {arguments}}}</tool_call>'))
    assert chain.flush()[0].call.arguments == arguments


def test_json_slips_are_read():
    assert recover('<tool_call>{"name":"f","arguments":{"text":"a\nb"}}</tool_call>')[1] == [("f", {"text": "a\nb"})]
    assert recover('<tool_call>{"name":"f","arguments":"{\\"a\\":1}"}</tool_call>')[1] == [("f", {"a": 1})]


@pytest.mark.parametrize("form", FORMS)
def test_only_the_calls_that_end_the_reply(form):
    call, unknown = form(text="a"), form("unknown", text="a")
    for text in (f"So {call} and so on", unknown, f"So {call}<tool_", f"<think>{call}</think>No.", call[:25] + call):
        assert recover(text) == (text, [])
    for before in (f"So {call} or ", unknown, "<tool_call> it is: ", f"<think>{call}</think>"):
        assert recover(before + call) == (before, [("f", {"text": "a"})])


@pytest.mark.parametrize(
    "inner",
    [
        pytest.param('{"name": "f", "text": "flattened"}', id="flattened arguments"),
        pytest.param('{"name": "f", "arguments": [1]}', id="arguments as a list"),
        pytest.param('{"name": ["f"]}', id="name as a list"),
        pytest.param("<function=f>stray words</function>", id="words outside a parameter"),
        pytest.param("<function=f><parameter=a>1</parameter><parameter=a>2</parameter></function>", id="repeated key"),
        pytest.param("", id="empty"),
    ],
)
def test_a_malformed_call_stays_text(inner):
    assert recover(f"<tool_call>{inner}</tool_call>") == (f"<tool_call>{inner}</tool_call>", [])


@pytest.mark.parametrize("ending", [pytest.param("", id="open block"), pytest.param("</think>\n", id="closed block")])
def test_from_the_reasoning_when_no_answer_follows(ending):
    assert recover(f"<think>a{as_function(text='b')}{ending}") == (f"<think>a{ending}", [("f", {"text": "b"})])


@pytest.mark.parametrize(
    "text",
    [
        pytest.param("a < b", id="less than"),
        pytest.param("<tool_call> is a tag", id="tag in prose"),
        pytest.param("<tool_call>{ opens it", id="tag and brace in prose"),
        pytest.param(f"So {as_json()} Then", id="call amid prose"),
        pytest.param(f"So {as_json('unknown')} Then", id="unknown call amid prose"),
    ],
)
def test_what_cannot_be_a_call_is_not_held(text):
    chain = new_chain()
    assert "".join(piece.text for character in text for piece in chain.feed(Piece("answer", character))) == text


def test_a_call_past_the_limit_stays_text():
    text = as_json(text="x" * 100)
    assert recover(text, limit=len(text) - 1) == (text, [])
    assert recover(text, limit=len(text))[0] == ""


@given(st.sampled_from(FORMS), st.text('ab \n"\\<>/{}é', max_size=30))
def test_any_value_makes_the_round_trip(form, value):
    assert recover(form(text=value, maybe="x")) == ("", [("f", {"text": value, "maybe": "x"})])
