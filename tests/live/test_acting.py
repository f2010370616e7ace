"""Real clients on a server that refuses tools, and a demanded call on real llama-server."""

import json

import aiohttp
import pytest
from aiohttp import web

from tests.live.llama import Llama
from tests.live.test_agents import claude_code, codex
from tests.live.test_clients import copilot
from tests.support import HI, STREAM, chat, stream


async def copilot_cli(proxy, home):
    result = await copilot(proxy, home)
    assert result.returncode == 0, result.stderr
    return result.answers[-1]


@pytest.mark.parametrize(
    ("client", "tool", "key", "value"),
    [
        (claude_code, "Read", "file_path", "note.txt"),
        (codex, "exec_command", "cmd", "cat note.txt"),
        (copilot_cli, "view", "path", "HOME/note.txt"),
    ],
)
async def test_a_tool_loop_whose_first_call_is_invalid(command, upstream, home, client, tool, key, value):
    def model(body):
        last = body["messages"][-1]["content"]
        if "tools" in body or any(one["role"] == "tool" or "tool_calls" in one for one in body["messages"]):
            return web.json_response({"error": {"message": "m does not support tools"}}, status=400)
        if "<tool_response>" in last and "FILE-TEXT" in last:
            return stream("Done.")
        assert f'{{"name": "{tool}"' in body["messages"][0]["content"]
        arguments = {key: value.replace("HOME", str(home))} if f"`{key}` is missing" in last else {}
        return stream(*f"<tool_call>{json.dumps({'name': tool, 'arguments': arguments})}</tool_call>")

    upstream.script, proxy = model, command("--upstream", upstream.url)
    assert await client(proxy, home) == "Done."
    await proxy.stop()
    with_tools = [line for line in proxy.log("request") if line["tools_as_text"]]
    assert [line["asked_again"] for line in with_tools] == [["invalid_call"], None] and len(upstream.bodies) == 4


@pytest.mark.parametrize("streams", [True, False])
async def test_random_weights_make_a_valid_call_under_a_template_without_tools(command, models, tmp_path, streams):
    template = tmp_path / "plain.jinja"
    template.write_text(
        "{% for message in messages %}{{ message.role }}: {{ message.content }}\n{% endfor %}assistant:"
    )
    schema = {"properties": {"on": {"$ref": "#/$defs/flag"}}, "required": ["on"], "additionalProperties": False}
    schema |= {"type": "object", "$defs": {"flag": {"type": "boolean"}}}
    tools = [{"type": "function", "function": {"name": name, "parameters": schema}} for name in ("lamp", "fan")]
    with Llama(models, "--chat-template-file", template) as server:
        async with aiohttp.ClientSession(command("--upstream", server.url).url) as client:
            got = await chat(
                client, (STREAM if streams else HI) | {"tools": tools, "tool_choice": "required", "seed": 1}
            )
    ((name, arguments),) = got.calls
    assert name in ("lamp", "fan") and json.loads(arguments) in ({"on": True}, {"on": False}) and not got.content
