"""Claude Code and Codex, each set up with what `think-proxy setup` prints, finish a tool loop."""

import json
import shlex

import aiohttp
import anthropic
import ollama
import pytest
from aiohttp import web

from tests.live.llama import Llama, saying
from tests.live.running_clients import installed, scratch, settings
from tests.support import CHAT, HI, run, stream

CALLS = {"Read": {"file_path": "note.txt"}, "exec_command": {"cmd": "cat note.txt"}}


async def claude_code(proxy, home):
    start = [
        str(installed("@anthropic-ai/claude-code-*/claude")),
        "-p",
        "Read note.txt",
        "--permission-mode",
        "default",
    ]
    script = f"{await settings('claude-code', proxy)}\n{shlex.join(start)} --output-format json"
    result = await run("sh", "-c", script, **scratch(home, CLAUDE_CODE_MAX_RETRIES="0"))
    assert result.returncode == 0, result.stdout + result.stderr
    return json.loads(result.stdout)["result"]


async def codex(proxy, home):
    (home / ".codex").mkdir()
    (home / ".codex/config.toml").write_text(await settings("codex", proxy))
    flags = ["--skip-git-repo-check", "-s", "read-only", "-c", "analytics.enabled=false"]
    result = await run(
        installed("@openai/codex-*/vendor/*/bin/codex"), "exec", *flags, "Read note.txt", **scratch(home)
    )
    assert result.returncode == 0, result.stderr
    return result.stdout.strip()


def model_text(body):
    """Thoughts and calls as text, as a server that parses neither sends them."""
    if any(message["role"] == "tool" and "FILE-TEXT" in message["content"] for message in body["messages"]):
        return "<think>\nI have it\n</think>\n\nDone."
    name = next(tool["function"]["name"] for tool in body["tools"] if tool["function"]["name"] in CALLS)
    call = json.dumps({"name": name, "arguments": CALLS[name]})
    return f"<think>\nI must read it\n</think>\n\n<tool_call>\n{call}\n</tool_call>"


def assert_the_second_request_continues_the_first(upstream):
    first, second = (body for body in upstream.bodies if "messages" in body)
    assert second["messages"][: len(first["messages"])] == first["messages"] and second["tools"] == first["tools"]
    assert second["messages"][len(first["messages"])]["reasoning_content"] == "I must read it\n"
    assert "billing" not in first["messages"][0]["content"]


@pytest.mark.parametrize("client", [claude_code, codex])
async def test_on_a_chat_only_server(command, upstream, home, client):
    upstream.script = lambda body: stream(*model_text(body))
    assert await client(command("--upstream", upstream.url, config={"auth": {"api_keys": "KEY"}}), home) == "Done."
    assert_the_second_request_continues_the_first(upstream)


@pytest.mark.parametrize("client", [claude_code, codex])
async def test_on_llama_server_with_a_cache_hit(command, inline, upstream, home, client):
    async def steered(request):
        """Adds the grammar that makes the model say what the test needs."""
        body = await request.json()
        body |= saying(model_text(body)) | {"tool_choice": "none"}
        async with aiohttp.request("POST", inline.url + CHAT, json=body) as answer:
            data = await answer.read()
        usages.append(json.loads(data.split(b"data: ")[-2])["usage"])
        return web.Response(body=data, content_type=answer.content_type)

    usages, upstream.pages[CHAT] = [], steered
    upstream.pages["/props"] = {
        "default_generation_settings": {"n_ctx": 200_000}
    }  # a token of this model is one letter
    assert await client(command("--upstream", upstream.url), home) == "Done."
    assert_the_second_request_continues_the_first(upstream)
    assert usages[1]["prompt_tokens_details"]["cached_tokens"] >= usages[0]["prompt_tokens"]


async def test_what_llama_servers_own_routes_give_is_kept(command, splitting):
    ours, theirs = (
        anthropic.AsyncAnthropic(base_url=server.url, api_key="none")
        for server in (command("--upstream", splitting.url), splitting)
    )
    assert await ours.messages.count_tokens(**HI) == await theirs.messages.count_tokens(**HI)
    adding = command("--upstream", splitting.url, config={"defaults": {"system_prompt": "Be brief."}})
    with_rules = anthropic.AsyncAnthropic(base_url=adding.url, api_key="none").messages
    used = (await with_rules.create(**HI, max_tokens=1, extra_body=saying("a"))).usage
    assert (await with_rules.count_tokens(**HI)).input_tokens == used.input_tokens + used.cache_read_input_tokens
    for _ in range(2):
        message = await ours.messages.create(
            **HI, max_tokens=99, stop_sequences=["X", "END"], extra_body=saying("a END b")
        )
    assert (message.content[0].text, message.stop_reason, message.stop_sequence) == ("a ", "stop_sequence", "END")
    assert message.usage.cache_read_input_tokens > message.usage.input_tokens
    async with aiohttp.request(
        "POST", f"{ours.base_url.join('/v1/responses')}", json={"input": "Hi"} | saying("<think>a</think>b")
    ) as response:
        assert (await response.json())["output"][0]["summary"][0]["text"] == "a"  # so it was translated


async def test_ollamas_generate_and_embed(command, models, inline):
    client = ollama.AsyncClient(
        command("--upstream", inline.url, config={"defaults": {"request": {"set": saying("<think>a</think>b")}}}).url
    )
    replies = [await client.generate("tiny", "Hi", raw=raw) for raw in (False, True)]
    assert [(reply.thinking, reply.response) for reply in replies] == [("a", "b"), (None, "<think>a</think>b")]
    with Llama(models, "--embeddings", "--pooling", "mean") as server:
        vectors = (await ollama.AsyncClient(command("--upstream", server.url).url).embed("tiny", ["a", "b"])).embeddings
    assert [len(vector) for vector in vectors] == [64, 64]


@pytest.mark.parametrize("raw", [False, True])
async def test_ollamas_format_is_enforced(command, splitting, raw):
    client = ollama.AsyncClient(command("--upstream", splitting.url).url)
    reply = await client.generate("tiny", "Hi", raw=raw, format="json", options={"num_predict": 40, "seed": 1})
    assert reply.response.lstrip().removeprefix("```json").lstrip().startswith("{")


async def test_a_named_tool_choice_is_enforced(command, splitting):
    client = anthropic.AsyncAnthropic(base_url=command("--upstream", splitting.url).url, api_key="none")
    message = await client.messages.create(
        **HI,
        max_tokens=5,
        tools=[{"name": "read", "input_schema": {"type": "object"}}],
        tool_choice={"type": "tool", "name": "read"},
        extra_body={"logit_bias": [[2, 50]]},  # for the end of text, which only a forced call forbids
    )
    assert message.stop_reason == "max_tokens"
