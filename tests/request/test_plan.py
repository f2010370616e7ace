import json

import pytest

from proxy.config.routing import Profiles, Router
from proxy.config.schema import Upstream
from proxy.failure import Failure
from proxy.reply.start import start_of, stated_finding
from proxy.request.plan import make_plan
from proxy.request.refusals import Mender
from proxy.wire.body import Body
from proxy.wire.dialects import CHAT, UNTRANSLATED
from proxy.wire.models import Capabilities
from tests.support import HI, READ_TOOL, config_of


def plan(request=None, profile=None, **settings):
    router = Router(config_of({"upstreams": {"u": "http://u"}} | settings))
    body = Body(request if isinstance(request, bytes) else json.dumps(HI | (request or {})).encode())
    return make_plan(
        CHAT,
        body,
        UNTRANSLATED,
        router.resolve(body.model, Profiles(profile), "/v1/chat/completions").rules,
        router.config.limits,
    )


def sent(*arguments, **settings):
    return json.loads(first_body(plan(*arguments, **settings)))


def first_body(made):
    return Mender(made, Capabilities(made.model)).build().take_body()


def reply_start(made, **upstream):
    """None where it takes a probe."""
    ask = Mender(made, Capabilities("m")).build()
    finding = stated_finding(made, ask, Upstream(url="u", **upstream))
    return finding and start_of(made, ask, finding, 0).start


def test_precedence_is_key_by_key_and_mappings_merge():
    settings = {
        "defaults": {"stop": "d", "start_strings": "d", "request": {"set": {"a": {"x": 1, "y": 1}}}},
        "routes": [
            {"match": {"model": "other"}, "stop": "no"},
            {"match": {"model": ["x", "M*"]}, "stop": "r", "start_strings": [""], "request": {"set": {"a": {"y": 2}}}},
            {"stop": "too late"},
        ],
        "profiles": {"p": {"stop": ["p"]}, "off": {"start_strings": []}},
    }
    assert (plan(**settings).text.stops, plan(**settings).text.starts) == (("r",), ("d",))
    assert plan(None, "p", **settings).text.stops == ("p",)
    assert plan({"stop": "own"}, "p", **settings).text.stops == ("own",)
    assert plan(None, "off", **settings).text.starts == ()
    assert sent({"a": {"y": 0, "z": 0}}, **settings)["a"] == {"x": 1, "y": 2, "z": 0}


def test_edits_come_before_the_other_rules():
    edits = {"remove": ["stop", "seed"], "default": {"seed": 1, "top_k": 2}, "set": {"reasoning_format": "drop"}}
    request = {"stop": "x", "seed": 9, "top_k": 9, "reasoning_format": "none"}
    assert sent(request, defaults={"request": edits}) == HI | {"seed": 1, "top_k": 9}


def test_an_untouched_body_keeps_its_bytes():
    raw = b'{ "model":"m", "stop":["a"], "seed":1.0, "messages":[{"content":"\\ud83d"}] }'
    assert first_body(plan(raw)) is raw


def test_an_edited_body_keeps_its_other_values():
    assert b"1.10" in first_body(plan(b'{"stop":"","temperature":1.10}'))
    assert sent({"stop": "", "messages": [{"content": "\ud83d"}]})["messages"] == [{"content": "\ud83d"}]


@pytest.mark.parametrize(
    ("request_", "named"),
    [
        pytest.param(b"", "not valid JSON", id="empty"),
        pytest.param(b'{"model": "m",}', "not valid JSON", id="a trailing comma"),
        pytest.param(b'{"x": "\xff"}', "UTF-8", id="not UTF-8"),
        pytest.param(b"[]", "JSON object", id="a list"),
        pytest.param(b'{"x":' + b"[" * 200_000 + b"]" * 200_000 + b"}", "nested", id="nested too deeply"),
        pytest.param({"stop": 5}, "`stop`", id="stop is a number"),
        pytest.param({"stop": ["x"] * 129}, "`stop` has more than 128", id="too many stop strings"),
        pytest.param({"stop": [[]] * 500_000}, "`stop` is too large", id="stop is huge"),
        pytest.param(
            {"start_strings": "x" * 1025}, "`start_strings` has a string of more than 1024", id="a long start string"
        ),
        pytest.param({"reasoning_format": ["none"]}, "`reasoning_format`", id="reasoning_format is a list"),
        pytest.param({"stream": "yes"}, "`stream`", id="stream is a string"),
        pytest.param({"model": 1}, "`model`", id="model is a number"),
    ],
)
def test_a_bad_request_names_its_cause(request_, named):
    with pytest.raises(Failure, match=named) as raised:
        plan(request_)
    assert raised.value.status == 400


@pytest.mark.parametrize(
    ("opened", "request_", "expected"),
    [
        pytest.param(True, {}, "opened", id="nothing"),
        pytest.param(True, {"enable_thinking": False}, None, id="thinking off"),
        pytest.param(True, {"reasoning_effort": "none"}, None, id="no effort"),
        pytest.param("always", {"reasoning_effort": "none"}, "opened", id="always holds with no effort"),
        pytest.param(
            "always", {"messages": [{"role": "assistant", "content": "The"}]}, "unsure", id="always yields to a prefill"
        ),
    ],
)
def test_what_cancels_opened(opened, request_, expected):
    assert reply_start(plan(request_, defaults={"think": {"opened": opened}})) == expected


def test_an_upstream_that_splits_cancels_opened():
    made = plan(defaults={"think": {"opened": "always"}})
    assert [reply_start(made, splits_reasoning=splits) for splits in (False, True)] == ["opened", "plain"]


def test_calls_are_recovered_only_where_tools_may_be_called():
    assert list(plan({"tools": [READ_TOOL, 5]}).text.tools.schemas) == ["read"]
    assert not plan({"tools": []}).text.tools
    assert not plan({"tools": [READ_TOOL], "tool_choice": "none"}).text.tools
    assert not plan({"tools": [READ_TOOL]}, defaults={"recover_tool_calls": False}).text.tools


def test_history():
    def assistant(**fields):
        return {"role": "assistant", "content": "a"} | fields

    parts = [{"type": "text", "text": "<think>r</think>a"}]
    history = [
        assistant(cot_id="1", cot_summary="r"),
        assistant(reasoning_content="r", reasoning_text="loses"),
        assistant(content="<think>r</think>\n\na"),
        assistant(content=parts),
        assistant(content="\n"),
        assistant(content="<think>prefill", cot_id="2"),
    ]
    kept = [assistant(), assistant(), assistant(), assistant(content=[{"type": "text", "text": "a"}])]
    restored = [message | {"reasoning_content": "r"} for message in kept]
    assert sent({"messages": history}, "copilot")["messages"] == restored + history[-2:]
    assert sent({"messages": history}, defaults={"history_reasoning": "drop"})["messages"] == kept + history[-2:]
