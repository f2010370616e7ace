"""On Messages, a request for a title does not think."""

import pytest

from tests.support import HI


@pytest.mark.parametrize(
    ("fields", "rules", "thinks"),
    [
        pytest.param({}, {}, False, id="a title"),
        pytest.param({}, {"reasoning_format": "drop"}, False, id="a title whose thought nobody would see"),
        pytest.param({"tools": [{"name": "read"}]}, {}, None, id="tools"),
        pytest.param({"thinking": {"type": "adaptive"}}, {}, None, id="thinking"),
        pytest.param({}, {"reasoning": "on"}, True, id="the config wants thinking"),
        pytest.param({}, {"reasoning_format": "deepseek"}, None, id="the config wants the thought shown"),
    ],
)
async def test_thinking_is_off_with_neither_thinking_nor_tools(serve, upstream, fields, rules, thinks):
    await (await serve(defaults=rules)).post("/v1/messages", json=HI | {"max_tokens": 99} | fields)
    assert upstream.bodies[0].get("chat_template_kwargs", {}).get("enable_thinking") is thinks
