"""What is repaired in a call, and what makes it invalid."""

import json

import pytest

from proxy.reply.call_check import CallCheck
from proxy.text.calls.tools import DeclaredTools
from proxy.text.pieces import Call
from tests.rewriting import chat, rewrite
from tests.support import READ_TOOL, call, read, stream
from tests.text.test_properties import steps

TODO = {"type": "object", "required": ["done"], "properties": {"done": {"type": "boolean"}}}
PROPERTIES = {
    "s": {"type": "string", "pattern": "^never$"},
    "n": {"type": "integer"},
    "either": {"anyOf": [{"type": "integer"}, {"type": "string"}]},
    "open": {"anyOf": [{"type": "integer"}, {}]},
    "maybe": {"anyOf": [{"$ref": "#/$defs/todo"}, {"type": "null"}]},
    "mode": {"enum": ["a", 1]},
    "todos": {"type": "array", "items": {"$ref": "#/$defs/todo"}},
    "far": {"$ref": "http://127.0.0.1:1/schema"},
    "odd": {"type": "money", "enum": 5, "items": 3},
    "round": {"$ref": "#/properties/round"},
}
SCHEMAS = {"f": {"properties": PROPERTIES, "$defs": {"todo": TODO}}, "Twin": None, "twin": None}


def checked(arguments, name="f", end="finished", schemas=SCHEMAS):
    text = arguments if isinstance(arguments, str) else json.dumps(arguments)
    return CallCheck(DeclaredTools(lambda: schemas), None, end).check(Call(name, text), "")


@pytest.mark.parametrize(
    "arguments",
    ['{"s": "5",  "n": 3.0, "x": 1.10}', '{"either": "5", "maybe": null}', '{"far": 1, "odd": [2], "round": {}}'],
)
def test_a_valid_call_keeps_its_spelling(arguments):
    (result,) = checked(arguments)
    assert (result.call.arguments, result.problem, result.repairs) == (arguments, None, [])


@pytest.mark.parametrize(
    ("written", "meant", "repair"),
    [
        pytest.param(
            {"n": "5", "either": "5", "open": "5"},
            [{"n": 5, "either": "5", "open": "5"}],
            "quoted_value",
            id="a quoted number",
        ),
        pytest.param(
            {"todos": '[{"done": "true"}]'}, [{"todos": [{"done": True}]}], "quoted_value", id="a quoted list"
        ),
        pytest.param(
            {"maybe": {"done": "false"}}, [{"maybe": {"done": False}}], "quoted_value", id="quoted in an alternative"
        ),
        pytest.param({"n": None, "maybe": None}, [{"maybe": None}], "null_argument", id="an optional null"),
        pytest.param('{"n": 1}\n{"n": 2}', [{"n": 1}, {"n": 2}], "glued_calls", id="two objects"),
        pytest.param("{'s': 'a', 'maybe': None,}", [{"s": "a", "maybe": None}], "syntax", id="Python's syntax"),
        pytest.param('{"s": "a\nb"', [{"s": "a\nb"}], "syntax", id="a line break and no brace"),
        pytest.param("{'s': 'a'", [{"s": "a"}], "syntax", id="single quotes and no brace"),
    ],
)
def test_what_is_repaired(written, meant, repair):
    calls = checked(written)
    assert [json.loads(result.call.arguments) for result in calls] == meant
    assert all(result.problem is None and set(result.repairs) == {repair} for result in calls)


@pytest.mark.parametrize(("name", "found"), [("F", "f"), ("functions.f", "f"), ("twin", "twin"), ("TWIN", None)])
def test_a_name_is_repaired_only_if_one_tool_fits(name, found):
    (result,) = checked({}, name)
    assert (None if result.problem else result.call.name) == found


@pytest.mark.parametrize(
    ("written", "words"),
    [
        ({"n": "five"}, "`n` must be of type integer"),
        ({"n": True}, "`n` must be of type integer"),
        ({"n": "1.5"}, "`n` must be of type integer"),
        ({"s": 5}, "`s` must be of type string"),
        ({"mode": True}, '`mode` must be one of ["a",1]'),
        ({"todos": [{"done": True}, {}]}, "`todos[1].done` is missing"),
        ({"maybe": {"done": None}}, "`maybe.done` must be of type boolean"),
        *((text, "cannot be read") for text in ('{"n": 3', '{"s": "a', '{"s": "a",', '{"todos": [', "[1]", "{} and")),
    ],
    ids=str,
)
def test_a_problem_is_named(written, words):
    (result,) = checked(written)
    assert words in result.problem and result.tool == "f"


@pytest.mark.parametrize("end", ["cut_short", "unexplained", "broken_off"])
def test_no_brace_is_added_without_a_proper_finish(end):
    assert checked('{"s": "a"', end=end)[0].problem


def wide_schema(count):
    references = {"anyOf": [{"$ref": "#/$defs/all"}] * count}
    objects = {"anyOf": [{"type": "object", "required": [f"k{n}"]} for n in range(count)]}
    return {"properties": {"a": references, "b": {"items": objects}}, "$defs": {"all": references | {"type": "array"}}}


def test_hostile_schemas_take_linear_work():
    def work(count):
        tool = {"type": "function", "function": {"name": "f", "parameters": wide_schema(count)}}
        items = json.dumps([{f"k{count - 1}": 1}] * count)
        text = (
            f"<tool_call><function=f><parameter=b>{items}</parameter><parameter=a>[]</parameter></function></tool_call>"
        )
        assert read(rewrite(stream(text), tools=[tool])).calls

    assert steps(lambda: work(1000)) < 12 * steps(lambda: work(100))


@pytest.mark.parametrize("as_text", [True, False])
def test_more_calls_than_the_limit_are_refused_early_and_none_is_sent(as_text):
    def reply(count):
        arguments = [json.dumps({"path": str(n)}) for n in range(count)]
        if as_text:
            deltas = [f'<tool_call>{{"name": "read", "arguments": {text}}}</tool_call>' for text in arguments]
        else:
            deltas = [call(arguments=text, index=n, id=f"c{n}") for n, text in enumerate(arguments)]
        taken = iter(stream(*deltas))
        return read(rewrite(taken, tools=[READ_TOOL])), len(list(taken))

    assert len(reply(1024)[0].calls) == 1024
    got, unread = reply(10_000)
    assert "more than 1,024 tool calls" in got.error and not got.calls and unread > 8000


@pytest.mark.parametrize(
    "deltas",
    [[call(arguments="", index=n, id=f"c{n}") for n in range(40)], [call(arguments="{}" * 40)]],
    ids=["blank", "glued"],
)
def test_a_loop_of_blank_or_glued_calls(deltas):
    assert chat(stream(*deltas), tools=[READ_TOOL]).calls == [["read", "{}"]]


@pytest.mark.parametrize(
    ("capabilities", "sent"),
    [
        pytest.param({}, 1, id="held, so one is left"),
        pytest.param({"server_name": "llama-server"}, 33, id="llama-server's are sent as they come"),
    ],
)
def test_a_parsed_call_that_loops_is_hung_up_on(capabilities, sent):
    parts = stream(*(call(index=n, id=f"c{n}") for n in range(241)))
    got = chat(parts, tools=[READ_TOOL], capabilities=capabilities)
    assert (len(got.calls), got.finish) == (sent, "tool_calls")


@pytest.mark.parametrize(
    ("rule", "is_llama_server", "name"),
    [("auto", False, "read"), ("auto", True, "READ"), ("always", True, "read"), ("never", False, "READ")],
)
def test_which_parsed_calls_are_checked(rule, is_llama_server, name):
    options = {
        "rules": {"check_calls": rule},
        "capabilities": {"server_name": "llama-server" if is_llama_server else "other"},
    }
    assert chat(stream(call("READ")), tools=[READ_TOOL], **options).calls[0][0] == name


@pytest.mark.parametrize(
    ("limit", "name"),
    [
        pytest.param({"maxLength": 524288}, "read", id="a long maxLength"),
        pytest.param({"items": {"maxItems": 50}}, "read", id="a nested maxItems"),
        pytest.param({"pattern": r"^\d+$"}, "read", id="a pattern"),
        pytest.param(
            {"minLength": 1, "properties": {"pattern": {}}, "description": '"maxLength":99'},
            "READ",
            id="words that only look like limits",
        ),
    ],
)
def test_llama_servers_calls_are_checked_where_it_may_have_dropped_its_grammar(limit, name):
    other = {"type": "function", "function": {"name": "other", "parameters": {"properties": {"script": limit}}}}
    got = chat(stream(call("READ")), tools=[READ_TOOL, other], capabilities={"server_name": "llama-server"})
    assert got.calls[0][0] == name
