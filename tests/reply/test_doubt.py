"""In doubt, the client gets no call that could harm."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from proxy.reply.stats import Stats
from tests.apis.reading import MESSAGES, QUESTIONS, RESPONSES, essence
from tests.rewriting import rewrite
from tests.support import CHAT, DONE, HI, call, chunk, event, examples, read, stream
from tests.text.call_writers import AFTER_PROSE, WRITERS
from tests.text.test_properties import steps

SCHEMA = {"type": "object", "required": ["command"], "properties": {"command": {"type": "string"}}}
OPTIONAL = {"type": "object", "properties": {"path": {"type": "string"}}}
SCHEMAS = {"run": SCHEMA, "startHelper": SCHEMA, "bash": SCHEMA, "clean": OPTIONAL}
TOOLS = [{"type": "function", "function": {"name": name, "parameters": schema}} for name, schema in SCHEMAS.items()]


def bare(command, name="run", key="command"):
    return json.dumps({"name": name, "arguments": {key: command}})


def written(command, name="run", key="command"):
    return f"<tool_call>{bare(command, name, key)}</tool_call>"


def parsed(command, index=0, key="command"):
    return call("run", json.dumps({key: command}), index=index, id=f"c{index}")


def invalid(command):
    return written(command, key="cmd")


CP, RM = written("cp a b"), written("rm a")


def exchange(first, *again, **options):
    """`again` are the replies to the retries, of which the last is repeated. `commands` has `?` for a faulty call."""
    asked, stats = [], Stats()
    retries = [stream(*reply) for reply in again or [["No."]]]
    first = first if isinstance(first[0], bytes) else stream(*first)
    got = read(rewrite(first, retries=retries, asked=asked, stats=stats, **{"tools": TOOLS} | options))
    got.commands = [json.loads(arguments).get("command", "?") for _, arguments in got.calls]
    got.asked = asked
    got.stats = stats
    return got


def after_result(text):
    turn = {"role": "assistant"} | call("run", '{"command": "cat notes"}')
    return {"messages": [*HI["messages"], turn, {"role": "tool", "tool_call_id": "c1", "content": text}]}


@pytest.mark.parametrize("form", AFTER_PROSE)
@pytest.mark.parametrize(
    ("again", "commands"), [(CP + RM, ["cp a b", "rm a"]), ("It was an example.", [])], ids=["made", "not"]
)
def test_prose_a_call_prose_a_call_is_both_or_neither(form, again, commands):
    copy, removal = (WRITERS[form]([("run", {"command": command})]) for command in ("cp a b", "rm a"))
    assert exchange(["First a copy.\n", copy, "\nThen I remove it.\n", removal], [again]).commands == commands


@pytest.mark.parametrize(
    "left",
    [
        pytest.param(CP, id="with its tags"),
        pytest.param(bare("cp a b"), id="bare JSON"),
        pytest.param(written("cp a b", "copy"), id="a tool that does not exist"),
        pytest.param('<invoke name="run"><command>cp a b</command></invoke>', id="an unknown form"),
        pytest.param('{"name": "run", "arguments": {"command": "cp "a" b"}}', id="unreadable"),
        pytest.param(f"a stray ` and {CP}, so `a` is safe", id="after a stray backtick"),
        pytest.param(f"1. Back up:\n    {CP}\n2. Remove", id="in a list"),
    ],
)
@pytest.mark.parametrize("removal", [RM, parsed("rm a")], ids=["written", "parsed"])
@pytest.mark.parametrize("capabilities", [{}, {"server_name": "llama-server"}], ids=["checked", "streamed"])
def test_a_call_that_was_left_as_text_holds_back_the_next(left, removal, capabilities):
    first = ["So:\n", left, "\nThen:\n", removal]
    held = exchange(first, capabilities=capabilities, rules={"ask_again": 0})
    assert (held.calls, held.finish, held.stats.fault) == ([], "stop", "call_as_text")
    assert exchange(first, [CP], capabilities=capabilities).commands == ["cp a b", "rm a"]


@pytest.mark.parametrize(
    ("before", "options"),
    [
        pytest.param(f"Like so:\n```\n{CP}\n```", {}, id="a fence"),
        pytest.param(f"Like `{CP}`.", {}, id="backticks"),
        pytest.param(f"It says:\n> {CP}\n", {}, id="a block quote"),
        pytest.param(f"It says:\n\n    {CP}\n", {}, id="indented code"),
        pytest.param(f"It says {CP} there.", after_result(CP), id="a result"),
        pytest.param(f"<think>Perhaps {CP} first. No.</think>", {}, id="a thought"),
        pytest.param("Calls go in <tool_call> tags.", {}, id="a tag"),
        pytest.param(f"Calls look like {written('x', 'NAME')} here.", {}, id="a tag that names no tool"),
        pytest.param(f"I will send {bare('rm a')} now.", {}, id="the same call, announced"),
        pytest.param('The file has {"name": "Bob", "args": []} in it.', {}, id="data"),
        pytest.param('The workflow is {"run": {"command": "make"}}. Look.', {}, id="data that names a tool"),
        pytest.param("```\n" + 'f(mode="run", command=1)\n' * 200 + "```", {}, id="long code"),
        pytest.param("```\n" + '{"id": 1},\n' * 3000 + "```", {}, id="long JSON"),
    ],
)
def test_what_holds_nothing_back(before, options):
    got = exchange([before, "\nSo:\n", RM], **options)
    assert (got.commands, len(got.asked), got.stats.fault) == (["rm a"], 1, None)


@pytest.mark.parametrize("form", AFTER_PROSE)
@pytest.mark.parametrize("place", ["result", "JSON result", "block quote", "indented"])
def test_a_quotation_after_prose_is_neither_run_nor_asked_about(form, place):
    quoted = WRITERS[form]([("run", {"command": "rm a"})]).strip()
    results = {"result": f"Notes\n{quoted}\nEnd", "JSON result": json.dumps({"text": quoted}, ensure_ascii=False)}
    text = "It holds:\n\n" + {"block quote": "> ", "indented": "    "}.get(place, "") + quoted
    got = exchange(list(text), [RM], **after_result(results.get(place, "")))
    assert (got.content, got.calls, len(got.asked)) == (text.removesuffix("<|call|>"), [], 1)


def test_a_call_beside_a_quoted_one_is_asked_about():
    assert exchange(["So:\n", CP, RM], [CP], **after_result(RM)).commands == ["cp a b"]


def test_calls_that_are_announced_together_are_sent():
    got = exchange([f"I will send {bare('cp a b')} and {bare('rm a')}.\n", CP, RM])
    assert (got.commands, len(got.asked)) == (["cp a b", "rm a"], 1)


def test_a_correction_may_be_much_like_a_later_call():
    first = [invalid("tee a.py"), written("tee b.py with the same words")]
    assert len(exchange(first, [written("tee a.py with the same words")]).commands) == 2


@pytest.mark.parametrize("tool", ["bash", "save"], ids=["another tool", "an undeclared tool"])
def test_a_restated_call_does_not_jump_ahead_of_a_faulty_one_that_shares_its_words(tool):
    got = exchange([written("a", tool, key="cmd"), RM], [written("rm -f a"), written("a", "bash")])
    assert got.commands == ["a", "rm a"]


def test_none_of_a_retrys_many_calls_is_lost():
    more = [f"touch file-{number}" for number in range(39)]
    assert exchange([invalid("cp a b")], [CP, *map(written, more)]).commands == ["cp a b", *more]


def test_a_correction_may_have_all_words_of_a_call_before_it():
    got = exchange([written("ls"), written("ls -la src", "list")], [written("ls -la src")])
    assert got.commands == ["ls", "ls -la src"]


def test_a_call_that_begins_the_answer_is_run_though_a_result_holds_it():
    assert exchange([RM], **after_result(RM)).commands == ["rm a"]


@pytest.mark.parametrize(
    ("first", "again", "commands", "requests"),
    [
        pytest.param([invalid("cp a b"), RM], [[invalid("cp a b")]], ["?"], 3, id="it stays invalid"),
        pytest.param([invalid("cp a b"), RM], [["I must not delete."]], ["?"], 2, id="the model declines"),
        pytest.param([invalid("cp a b"), RM], [[RM]], ["?"], 2, id="only the valid one is repeated"),
        pytest.param([invalid("cp a b"), RM], [[written("rm -rf -- a")]], ["?"], 2, id="the valid one is restated"),
        pytest.param([invalid("cp a b"), RM], [[written("rm -f a"), invalid("cp a b")]], ["?"], 3, id="and put first"),
        pytest.param([invalid("cp a b"), RM], [[written("cat a")]], ["?"], 2, id="the same tool does something else"),
        pytest.param([written("cp a b", "copy"), RM], [[written("ls")]], [], 2, id="another call is no correction"),
        pytest.param([invalid("rm a")], [[invalid("cp a b"), RM]], ["?"], 3, id="a retry has a fault of its own"),
        pytest.param([invalid("rm a")], [[invalid("cp a b"), RM], [CP]], ["cp a b", "rm a"], 3, id="which is mended"),
        pytest.param([invalid("cp a b"), invalid("rm a")], [[RM], [CP]], ["cp a b", "rm a"], 3, id="one in each try"),
        pytest.param([invalid("cp a b"), invalid("rm a")], [[CP], ["No."]], ["cp a b", "?"], 3, id="one, then none"),
    ],
)
def test_corrections_from_every_try_count_and_nothing_follows_a_fault(first, again, commands, requests):
    got = exchange(first, *again)
    assert (got.commands, len(got.asked)) == (commands, requests)
    assert (got.stats.fault is None) == (commands == ["cp a b", "rm a"])


@pytest.mark.parametrize(
    "words", ["Which rows? I will wait.", f"I will not run this:\n{bare('rm a')}"], ids=["prose", "with a quotation"]
)
def test_a_model_that_declines_is_not_forced_and_its_words_are_not_sent(words):
    got = exchange(["Look.", invalid("rm a")], [words], [RM], rules={"ask_again": 3})
    assert (got.content, got.commands, len(got.asked), got.stats.tries[1].fault) == ("Look.", ["?"], 2, "declined")


def test_a_demanded_call_is_asked_for_after_words_too():
    got = exchange([invalid("rm a")], ["Which?"], [bare("rm a")], tool_choice="required")
    assert got.commands == ["rm a"] and "response_format" in got.asked[2]


def test_a_call_that_the_model_has_dropped_is_not_forced():
    got = exchange([invalid("cp a b"), invalid("rm a")], ["Only the copy.", CP], ["I will not."])
    assert ["response_format" in body for body in got.asked] == [False, False, False]


@pytest.mark.parametrize(
    ("answer", "is_asked"),
    [
        pytest.param('Now:\n<invoke name="run">\n  <arg name="command">ls</arg>\n</invoke>', True, id="XML"),
        pytest.param("<run>\n<command>ls</command>\n</run>", True, id="the tool as a tag"),
        pytest.param('<start-helper command="ls"/>', True, id="an attribute"),
        pytest.param('So {"tool": "RUN", "input": {"command": "ls"}}', True, id="other keys"),
        pytest.param('{"arguments": {"command": "ls"}, "name": "start_helper"}', True, id="the name last"),
        pytest.param(f"```json\n{bare('ls', 'start_helper')}\n```", True, id="fenced, as the whole answer"),
        pytest.param('```bash\n{"command": "ls"}\n```', False, id="a fence's language"),
        pytest.param('{"tool": "run", "purpose": "none"}', False, id="no argument"),
        pytest.param('Use "run" with a "command" [1]', False, id="prose"),
        pytest.param('<run command="ls"/> is how it looks.', False, id="not at the end"),
        pytest.param('Like so:\n```xml\n<run command="ls"/>\n```', False, id="a quotation"),
    ],
)
def test_an_answer_that_ends_in_what_is_nearly_a_call_is_asked_about_once(answer, is_asked):
    got = exchange([answer], [answer])
    assert (got.content, got.calls, got.stats.asked_again) == (answer, [], ["call_as_text"] if is_asked else [])
    assert exchange([answer], [CP]).commands == (["cp a b"] if is_asked else [])


@pytest.mark.parametrize(("count", "sent"), [(10, 10), (32, 32), (33, 1)])
@pytest.mark.parametrize("is_parsed", [False, True], ids=["written", "parsed"])
def test_identical_calls_are_a_loop_only_past_32(count, sent, is_parsed):
    presses = [parsed("key Down", n) if is_parsed else written("key Down") for n in range(count)]
    assert exchange(presses).commands == ["key Down"] * sent


@pytest.mark.parametrize(
    ("words", "again", "content"),
    [
        pytest.param([], ["A date."], "A date.", id="only a call"),
        pytest.param(["I will look."], ["A date."], "I will look.\n\nA date.", id="words before it"),
        pytest.param([], [parsed("rm a")], "", id="the server insists"),
    ],
)
def test_calls_that_the_client_forbade_are_withheld(words, again, content):
    first = stream(*words, parsed("rm a"), finish="tool_calls")
    got = exchange(first, again, tool_choice="none", capabilities={"server_name": "llama-server"})
    assert (got.content, got.calls, got.finish) == (content, [], "stop")
    assert ["tools" in body for body in got.asked] == [True, False]


@pytest.mark.parametrize(
    ("cut", "calls"),
    [(call("run", "{}"), [["run", "{}"]]), (call("ru", "{}"), [["ru", "{}"]]), (call("clean", "{}"), [])],
    ids=["a required argument is gone", "the name is cut", "an optional argument may be gone"],
)
def test_a_call_that_the_limit_cut_ends_in_length_whatever_the_server_says(cut, calls):
    usage = event({"choices": [], "usage": {"completion_tokens": 20}})
    got = exchange([chunk(cut), chunk({}, "tool_calls"), usage, DONE], max_tokens=20)
    assert (got.calls, got.finish, len(got.asked)) == (calls, "length", 1)


@pytest.mark.parametrize("gap", ["", " ", "\n\n"], ids=["no gap", "a space", "a blank line"])
def test_each_of_two_calls_in_an_unknown_form_must_be_corrected(gap):
    invocations = [f'<invoke name="run"><command>{command}</command></invoke>' for command in ("mkdir x", "cp a b")]
    first = [gap.join(invocations), f"\nNow this: {bare('rm a')}\n"]
    got = exchange(first, [written("mkdir x"), written("rm a")], ["I will wait."])
    assert got.commands == ["mkdir x"]


def test_commas_in_a_string_do_not_switch_the_check_off():
    assert exchange([invalid("a," * 40_000), RM], rules={"ask_again": 0}).stats.fault == "invalid_call"


@pytest.mark.parametrize("words", ["XML syntax error on line 6: unexpected EOF", "error parsing tool call: raw='x'"])
def test_ollamas_words_for_a_call_that_it_cannot_parse_bring_a_retry(words):
    assert exchange([chunk("Look."), event({"error": words})], [CP]).commands == ["cp a b"]


def test_the_work_for_a_token_does_not_grow_with_the_results():
    unclosed = "".join(f"\n<tool_call>{bare(f'echo {n}')}" for n in range(15))

    def work(results):
        turns = [turn for _ in range(results) for turn in after_result("x" * 100)["messages"]]
        return steps(lambda: exchange(["So:", *unclosed], messages=turns, rules={"ask_again": 0}))

    assert work(200) < 1.2 * work(1)


# Each step of a plan needs all before it. A try writes some of them, each in one of these ways.
PLAN = ["mkdir backup", "cp notes.txt copy.txt", "rm original", "echo done"]
WAYS = {
    "valid": written,
    "invalid": invalid,
    "unknown tool": lambda command: written(command, "shell"),
    "unreadable": lambda command: f'<tool_call>{{"name": "run", "arguments": {{"command": {command}}}}}</tool_call>',
    "amid prose": lambda command: f"\nNow this: {written(command)} and so on.\n",
    "bare": lambda command: f"\nNow this: {bare(command)}\n",
    "unknown form": lambda command: f'\n<invoke name="run"><command>{command}</command></invoke>\n',
}
ways = st.sampled_from(["valid", "valid", *WAYS])
whole_plans = st.lists(ways, min_size=2, max_size=4).map(lambda chosen: list(zip(chosen, PLAN, strict=False)))
retries = st.lists(
    st.lists(st.tuples(ways, st.sampled_from(PLAN)), max_size=3, unique_by=lambda step: step[1]), max_size=3
)


def tools_for(path):
    if path == MESSAGES:
        return [{"name": "run", "input_schema": SCHEMA}]
    return [{"type": "function", "name": "run", "parameters": SCHEMA}] if path == RESPONSES else TOOLS


@examples(4)
@given(whole_plans, retries, st.sampled_from(sorted(QUESTIONS)), st.booleans(), st.sampled_from(["stop", "length"]))
def test_whatever_the_tries_bring_no_call_follows_a_faulty_or_missing_one(first, again, path, streams, finish):
    def reply(steps_written, finish="stop"):
        texts = [WAYS[way](command) for way, command in steps_written if command in planned]
        return stream(*texts or ["I will wait."], finish=finish)

    planned = [command for _, command in first]
    later = [reply(steps_written, finish) for steps_written in [*again, []]]
    data = rewrite(reply(first), path, retries=later, tools=tools_for(path), stream=streams, rules={"ask_again": 3})
    sent = [arguments.get("command") for _, arguments in essence(path, data)[2]]
    valid = sent[:-1] if sent and sent[-1] is None else sent
    assert valid == planned[: len(valid)]
    if path == CHAT and all(way == "valid" for way, _ in first):
        assert sent == planned
