"""`system_prompt`, `match.profile`, and dotted names in `request.remove`."""

import pytest

from tests.apis.reading import QUESTIONS
from tests.commands.test_check import check
from tests.support import CHAT, HI, STREAM, chat

USER = HI["messages"][0]
PART = {"type": "text", "text": "a"}


@pytest.mark.parametrize(
    ("first", "expected"),
    [
        pytest.param([], {"role": "system", "content": "P"}, id="no system message"),
        pytest.param([{"role": "system", "content": "a"}], {"role": "system", "content": "a\n\nP"}, id="text"),
        pytest.param(
            [{"role": "system", "content": "\ud83d"}],
            {"role": "system", "content": "\ud83d\n\nP"},
            id="a lone surrogate",
        ),
        pytest.param(
            [{"role": "developer", "content": [PART]}],
            {"role": "developer", "content": [PART, PART | {"text": "P"}]},
            id="a developer's parts",
        ),
    ],
)
async def test_a_system_prompt_ends_the_first_system_message(serve, upstream, first, expected):
    await chat(await serve(defaults={"system_prompt": "P"}), STREAM | {"messages": [*first, USER]})
    assert upstream.bodies[0]["messages"] == [expected, USER]


@pytest.mark.parametrize("path", QUESTIONS)
async def test_a_system_prompt_holds_on_every_api_until_a_profile_lifts_it(serve, upstream, path):
    client = await serve(defaults={"system_prompt": "P"}, profiles={"bare": {"system_prompt": "none"}})
    for prefix in ("", "/p/bare"):
        await (await client.post(prefix + path, json=QUESTIONS[path] | {"store": False})).read()
    assert [body["messages"][0]["content"] for body in upstream.bodies] == ["P", "Hi"]


async def test_a_route_may_depend_on_the_profile(serve, upstream):
    client = await serve(routes=[{"match": {"profile": "cop*", "model": "fast"}, "request": {"set": {"model": "m"}}}])
    for prefix in ("/p/copilot", "/p/answer-only", ""):
        await chat(client, STREAM | {"model": "fast"}, prefix + CHAT)
        assert ("fast" in await (await client.get(f"{prefix}/api/tags")).text()) == (prefix == "/p/copilot")
    assert [body["model"] for body in upstream.bodies] == ["m", "fast", "fast"]


@pytest.mark.parametrize(
    ("fields", "left"),
    [
        pytest.param({"a": {"b": {"c": 1, "d": 2}}}, {"a": {"b": {"d": 2}}}, id="nested"),
        pytest.param({"a.b.c": 1, "a": {"b": {"c": 1}}}, {"a": {"b": {"c": 1}}}, id="the whole name wins"),
        pytest.param({"a": {"b.c": 1}}, {"a": {}}, id="a dotted name inside"),
        pytest.param({"a": 5}, {"a": 5}, id="no object on the way"),
    ],
)
async def test_a_dotted_name_reaches_a_nested_field_unless_one_has_that_name(serve, upstream, fields, left):
    await chat(await serve(defaults={"request": {"remove": "a.b.c"}}), STREAM | fields)
    assert upstream.bodies == [STREAM | left]


async def test_a_removed_nested_field_is_never_added(serve, upstream):
    await chat(await serve(defaults={"reasoning": "off", "request": {"remove": "chat_template_kwargs.thinking"}}))
    assert upstream.bodies[0]["chat_template_kwargs"] == {"enable_thinking": False}


@pytest.mark.parametrize(
    ("routes", "named"),
    [
        pytest.param([{"request": {"set": {"messages": []}}}], "use `system_prompt`", id="messages are set"),
        pytest.param([{"match": {"path": "/p/copilot/*"}}], "Use `match.profile`", id="a profile as a path"),
        pytest.param([{"match": {"profile": "copilto"}}], "matches no profile", id="a misspelt profile"),
        pytest.param([{"match": {"profile": "copilot"}}, {}], None, id="nothing wrong"),
    ],
)
async def test_check_warns_and_names_the_right_key(tmp_path, upstream, routes, named):
    result = await check(tmp_path, {"upstreams": {"u": upstream.url}, "routes": routes})
    remarks = [row for row in result.rows if row.startswith(("Warning: routes", "Note"))]
    assert result.returncode == 0 and [named in warning for warning in remarks] == [True] * bool(named)
