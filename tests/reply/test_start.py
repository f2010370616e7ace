"""How a reply is read, given what the probe has found."""

import json

import pytest

from proxy.reply.stats import Stats
from tests.rewriting import rewrite, whole
from tests.support import call, events_of, read, stream

THINKS, ANSWERS = stream("plan\n</think>\n\nParis"), stream("Hi")
OFF = {"reasoning_effort": "none"}
PREFILL = {"messages": [{"role": "user", "content": "Go"}, {"role": "assistant", "content": "1,"}]}
NO_THINK = {"messages": [{"role": "user", "content": [{"type": "text", "text": "Go /no_think"}]}]}
ECHO = {"messages": [{"role": "user", "content": "Repeat: </think>"}]}
JSON = {"response_format": {"type": "json_object"}}
OWN_TEMPLATE = {"chat_template": "<think>"}
SHAPINGS = {"a prefill": PREFILL, "no_think": NO_THINK, "its own template": OWN_TEMPLATE}


def reply(finding, parts, opened="auto", **request):
    got = read(
        rewrite(
            parts,
            rules={"think": {"opened": opened}, "ask_again": 0},
            finding=finding,
            stats=(stats := Stats()),
            **request,
        )
    )
    got.start = stats.reply_start
    return got


@pytest.mark.parametrize(
    ("opened", "finding", "request_", "start"),
    [
        *(pytest.param("auto", finding, {}, "plain", id=f"found {finding}") for finding in ("none", "inline", "split")),
        *(pytest.param("auto", finding, {}, "opened", id=f"found {finding}") for finding in ("opened", "unclear")),
        pytest.param("auto", "failed", {}, "unsure", id="the probe failed"),
        *(
            pytest.param("auto", "opened", shaping, "unsure", id=f"found opened, {name}")
            for name, shaping in SHAPINGS.items()
        ),
        *(
            pytest.param("auto", "none", shaping, "plain", id=f"found none, {name}")
            for name, shaping in SHAPINGS.items()
        ),
        pytest.param("auto", "opened", OFF, "opened", id="found opened, thinking off"),
        pytest.param("auto", "failed", {"reasoning_format": "none"}, "plain", id="all is content"),
        pytest.param(False, "opened", {}, "plain", id="stated false"),
        pytest.param(True, "none", {}, "opened", id="stated true"),
        pytest.param(True, "none", OFF, "plain", id="stated true, thinking off"),
        pytest.param(
            True, "none", {"chat_template_kwargs": {"thinking_budget": 0}}, "plain", id="stated true, a budget of 0"
        ),
        pytest.param(True, "none", NO_THINK, "unsure", id="stated true, no_think"),
        pytest.param("always", "none", OFF, "opened", id="stated always, thinking off"),
    ],
)
def test_how_a_reply_is_taken_to_start(opened, finding, request_, start):
    assert reply(finding, ANSWERS, opened, **request_).start == start


@pytest.mark.parametrize(
    ("parts", "request_", "reasoning", "content"),
    [
        pytest.param(THINKS, OFF, "plan\n", "Paris", id="a closing tag"),
        pytest.param(ANSWERS, OFF, "", "Hi", id="a normal end"),
        pytest.param(stream("Look.", call()), {}, "", "Look.", id="a call"),
        pytest.param(stream("So", finish="length"), {}, "So", "", id="cut"),
        pytest.param(stream("So", finish="content_filter"), {}, "So", "", id="filtered"),
        pytest.param(stream("Use ``` here\n</think>Rome"), OFF, "Use ``` here\n", "Rome", id="a tag after backticks"),
        pytest.param(
            stream("It ends at `</think>`.\n</think>Rome"),
            OFF,
            "It ends at `</think>`.\n",
            "Rome",
            id="a quoted tag, then a real one",
        ),
        pytest.param(stream("```\n</think>\n```"), OFF, "", "```\n</think>\n```", id="a tag in a fence"),
        pytest.param(stream("So", finish="length"), OFF, "So", "", id="cut with thinking off"),
        pytest.param(
            stream("So", " then", finish=None), {"max_tokens": 2}, "So then", "", id="the limit with no finish"
        ),
        pytest.param(stream(" 2", finish="length"), PREFILL, "", " 2", id="cut after a prefill"),
        pytest.param(stream('{"a":"x</think>"}'), JSON | OFF, "", '{"a":"x</think>"}', id="a tag in JSON"),
        pytest.param(stream("So")[:-2], {"body_complete": False}, "So", "", id="broken off"),
        pytest.param(THINKS, OFF | {"limits": {"held_bytes": 12}}, "", "plan\n</think>\n\nParis", id="past held_bytes"),
        pytest.param(THINKS, OFF | {"limits": {"held_bytes": 13}}, "plan\n", "Paris", id="just within held_bytes"),
    ],
)
def test_how_a_wait_ends(parts, request_, reasoning, content):
    got = reply("failed", parts, **request_)
    assert (got.start, got.reasoning, got.content) == ("unsure", reasoning, content)


@pytest.mark.parametrize(("finding", "content"), [("opened", "b"), ("failed", "b"), ("none", "a</think>b")])
def test_a_whole_reply_is_read_as_a_streamed_one(finding, content):
    assert reply(finding, [whole({"content": "a</think>b"})], stream=False).content == content
    assert reply(finding, stream("a</think>b")).content == content


@pytest.mark.parametrize(
    ("opened", "request_", "text", "content"),
    [
        pytest.param("auto", {}, "\n</think>\n\nParis", "Paris", id="after a line break"),
        pytest.param("auto", OFF, " </think>Paris", "Paris", id="after a space"),
        pytest.param("auto", OFF, "[/THINK]Paris", "Paris", id="Mistral's tag"),
        pytest.param("auto", {}, " </think> ends a block.", " </think> ends a block.", id="a sentence about the tag"),
        pytest.param("auto", {}, "</thing>", "</thing>", id="another tag"),
        pytest.param("auto", {}, "</thi", "</thi", id="half a tag"),
        pytest.param("auto", ECHO, "</think>", "</think>", id="the client wrote it"),
        pytest.param(False, {}, "</think>Paris", "</think>Paris", id="opened is false"),
        pytest.param("auto", PREFILL, "</think>Paris", "</think>Paris", id="a prefill"),
        pytest.param("auto", OWN_TEMPLATE, "</think>Paris", "</think>Paris", id="the client's template"),
    ],
)
def test_a_closing_tag_that_begins_a_reply_is_hidden(opened, request_, text, content):
    for parts, streams in ((stream(text), True), (stream(*text), True), ([whole({"content": text})], False)):
        got = reply("none", parts, opened, stream=streams, **request_)
        assert (got.start, got.reasoning, got.content) == ("plain", "", content)


@pytest.mark.parametrize(
    ("opened", "parts", "content"),
    [
        pytest.param(True, ANSWERS, "Hi", id="an answer"),
        pytest.param("always", ANSWERS, "", id="opened is always"),
        pytest.param(True, stream("<think>a"), "", id="an opening tag"),
        pytest.param(True, stream("a</think>"), "", id="a closing tag"),
    ],
)
def test_a_reply_that_was_wrongly_taken_for_a_thought_loses_no_answer(opened, parts, content):
    assert reply("none", parts, opened).content == content


@pytest.mark.parametrize(
    ("text", "reasoning", "content"),
    [
        ("See `</think>` here</think>Yes", "See `</think>` here", "Yes"),
        ("Use `x`</think>Yes", "Use `x`", "Yes"),
        ("Use x</think>`x`", "Use x", "`x`"),
        ("Use `x`</think>", "Use `x`", ""),
        ('It seeks "</think>" here</think>Yes', 'It seeks "</think>" here', "Yes"),
        ("So split('</think>') it</think>Yes", "So split('</think>') it", "Yes"),
        ('Try r"</think>" or \u201c</think>\u201d</think>Yes', 'Try r"</think>" or \u201c</think>\u201d', "Yes"),
        ("Use `x`</think>`x` is it", "Use `x`", "`x` is it"),
        ('Say "Hi"</think>"Hi"', 'Say "Hi"', '"Hi"'),
        ("```\nx\n```</think>```\nx\n```", "```\nx\n```", "```\nx\n```"),
        ("A city. </think> Paris", "A city. ", "Paris"),
        ("It is\n<think>\nthen</think>Hi", "It is\n<think>\nthen", "Hi"),
        ("So\n```py\nx\n</think>Hi\n```py\ny\n```\n", "So\n```py\nx\n", "Hi\n```py\ny\n```\n"),
        ('Say "</think>Hi', 'Say "', "Hi"),
        ("So:\n```\nx\n</think>\nHi", "So:\n```\nx\n", "Hi"),
    ],
)
@pytest.mark.parametrize("finding", ["opened", "failed"])
def test_only_a_tag_in_quotes_is_part_of_the_thought(text, reasoning, content, finding):
    for parts in (stream(text), stream(*text)):
        got = reply(finding, parts)
        assert (got.reasoning, got.content) == (reasoning, content)


@pytest.mark.parametrize("text", ['["a"]', '[THINK]a[/THINK]["a"]', '[/THINK]["a"]'])
def test_a_json_list_is_the_answer(text):
    assert reply("opened", stream(*text), "always", **JSON).content == '["a"]'


def test_a_promoted_answer_loses_its_json_fence():
    assert reply("opened", stream("``` json\n{}\n```"), **JSON).content == "{}"


def test_a_thought_that_waited_counts_once_against_the_budget():
    parts = stream("a" * 100, "</think><think>", "b", "</think>Hi")
    assert reply("opened", parts, **OWN_TEMPLATE, thinking_budget_tokens=20).content == "Hi"


def test_an_answer_after_a_cut_may_repeat_itself():
    request = {"thinking_budget_tokens": 1, "stream": False, "again": stream(*["0,0,0,0\n"] * 1000)}
    assert reply("none", stream("<think>", "a long thought"), **request).content == "0,0,0,0\n" * 1000


@pytest.mark.parametrize(
    ("path", "request_", "rules", "keeps_block"),
    [
        pytest.param("/infill", {}, {}, False, id="infill"),
        pytest.param("/v1/completions", {"suffix": "):"}, {}, False, id="a suffix"),
        *(
            pytest.param("/completion", {"prompt": f"def f({marker}"}, {}, False, id=marker)
            for marker in ("<|fim_middle|>", "<fim_middle>", "<｜fim▁end｜>", " <MID>", "[SUFFIX]")
        ),
        pytest.param("/v1/completions", {}, {}, True, id="a plain completion"),
        pytest.param("/infill", {"reasoning_format": "none"}, {}, True, id="the request keeps it"),
        pytest.param("/infill", {}, {"reasoning_format": "none"}, True, id="the rules keep it"),
    ],
)
def test_a_completion_in_the_middle_of_a_file_loses_its_think_block(path, request_, rules, keeps_block):
    text = "<think>\n\n</think>\n\na, b"
    upstream = json.dumps({"choices": [{"text": text}]} if "v1" in path else {"content": text}).encode()
    events = events_of(rewrite([upstream], path, rules=rules, **{"prompt": "def f("} | request_))
    got = "".join(sent["choices"][0]["text"] if "v1" in path else sent["content"] for sent in events)
    assert got == (text if keeps_block else "a, b")
