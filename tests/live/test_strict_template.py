"""Real llama-server, with a template that refuses what Qwen's and Mistral's do."""

import json

import aiohttp
import pytest
from aiohttp import web

from tests.live.llama import Llama, saying
from tests.live.test_clients import copilot
from tests.support import CHAT, STREAM, call, chat, stream

TOKEN_A = 3 + ord("a")  # the model's bytes follow three special tokens
CHECKS = """
{%- set state = namespace(due='user', has_user=false) %}
{%- if reasoning_effort is defined %}{{ raise_exception('Unexpected reasoning effort') }}{% endif %}
{%- for message in messages %}
  {%- if message.role == 'system' and loop.index0 > 0 %}{{ raise_exception('A system message is late') }}{% endif %}
  {%- if message.role in ['user', 'assistant'] and not message.tool_calls %}
    {%- if message.role != state.due %}{{ raise_exception('It is not this turn') }}{% endif %}
    {%- if message.role == 'assistant' and not message.content %}
      {{- raise_exception('Assistant message must have a string or tool calls') }}
    {%- endif %}
    {%- set state.due = 'assistant' if message.role == 'user' else 'user' %}{% set state.has_user = true %}
  {%- endif %}
{%- endfor %}
{%- if not state.has_user %}{{ raise_exception('Nobody asked') }}{% endif %}
"""


def said(*roles):
    return [{"role": role, "content": role} for role in roles]


def used_a_tool(arguments="{}"):
    asked = {"id": "c", "type": "function", "function": {"name": "read", "arguments": arguments}}
    return [{"role": "assistant", "tool_calls": [asked]}, {"role": "tool", "tool_call_id": "c", "content": "x"}]


def with_schema(schema):
    parameters = {"type": "object", "properties": {"value": schema}}
    return {"tools": [{"type": "function", "function": {"name": "read", "parameters": parameters}}]}


REFUSED = {
    "two instructions": {"messages": said("system", "developer", "user")},
    "a late reminder": {"messages": said("user", "assistant", "system", "user")},
    "two user turns": {"messages": said("user", "user")},
    "two assistant turns": {"messages": said("user", "assistant", "assistant", "user")},
    "a greeting first": {"messages": said("assistant", "user")},
    "no user turn": {"messages": said("system") + used_a_tool()},
    "a user after a result": {"messages": said("user") + used_a_tool() + said("user")},
    "a broken call": {"messages": said("user") + used_a_tool('{"pa')},
    "no content": {"messages": [*said("user"), {"role": "assistant"}, *said("user")]},
    "a thinking part": {
        "messages": [
            *said("user"),
            {"role": "assistant", "content": [{"type": "thinking", "thinking": "a"}]},
            *said("user"),
        ]
    },
    "an image": {"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}]},
    "an effort": {"chat_template_kwargs": {"reasoning_effort": "max"}},
    "a loose pattern": with_schema({"type": "string", "pattern": "[a-z]+"}),
    "a reference to nothing": with_schema({"$ref": "#/$defs/gone"}),
    "true as a schema": with_schema(True),
    "a limit of 2,000": with_schema({"type": "string", "maxLength": 2000}),
}


@pytest.fixture(scope="module")
def strict(models):
    with Llama(models, checks=CHECKS) as server:
        yield server


@pytest.mark.parametrize("kind", REFUSED)
async def test_a_refused_request_gets_an_answer(serve, strict, kind):
    body = (
        STREAM
        | REFUSED[kind]
        | ({"max_tokens": 2, "logit_bias": [[TOKEN_A, 99]]} if "tools" in REFUSED[kind] else saying("Paris"))
    )
    async with aiohttp.request("POST", strict.url + CHAT, json=body) as direct:
        assert direct.status in (400, 500) or kind in ("a loose pattern", "a limit of 2,000")  # some builds take these
    got = await chat(await serve(upstreams={"u": strict.url}), body)
    assert (got.status, got.error) == (200, None) and got.content == ("aa" if "tools" in body else "Paris")


async def test_copilot_cli_compacts_at_a_full_context_and_goes_on(command, models, upstream, home):
    """The second request is too long for the server. Only its refusal is the server's; the replies are scripted."""
    (home / "note.txt").write_text("A long line of the note, which goes on and on.\n" * 300)
    refusals = []

    async def steered(request):
        body = await request.json()
        if (
            any(message["role"] == "tool" and "A long line" in str(message["content"]) for message in body["messages"])
            and not refusals
        ):
            async with aiohttp.request("POST", small.url + CHAT, json=body) as answer:
                refusals.append(await answer.json())
                return web.json_response(refusals[0], status=answer.status)
        reply = "Done." if refusals else call("view", json.dumps({"path": str(home / "note.txt")}))
        return web.Response(body=b"".join(stream(reply)), content_type="text/event-stream")

    upstream.pages[CHAT] = steered
    with Llama(models, context=32768) as small:
        result = await copilot(command("--upstream", upstream.url), home)
    assert refusals[0]["error"]["type"] == "exceed_context_size_error"
    assert (result.returncode, result.answers[-1]) == (0, "Done."), result.stdout[-2000:]
    assert "compaction" in result.stdout
