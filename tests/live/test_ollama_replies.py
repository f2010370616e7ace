"""What a request holds reaches real Ollama in its own API, and its reply comes back under the rules."""

import json

import aiohttp
import pytest

from tests.apis.reading import QUESTIONS, RESPONSES, TOOLS, essence
from tests.live.ollama_server import BARE, QWEN
from tests.live.projector import TOKENS_OF_AN_IMAGE, write_projector
from tests.live.recital import WIDTH
from tests.support import HI, READ_TOOL, chat

THOUGHT = ["SEC", "RET", "</think>"]
CALL = ["<tool_call>", "\n<function=read>\n", "<parameter=path>\n", "a.txt", "\n</parameter>", "\n</function>\n"]
# A model must linger after this. If its next token comes before Ollama has hung up, Ollama 0.24 never answers again.
BROKEN_CALL = ["<tool_call>\n<function=read>\n<parameter=path>\na.txt\n</function>", "</tool_call>"]
PNG = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mNk+M9QDwADhgGAWjR9awAAAABJRU5ErkJggg=="
IMAGE = {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{PNG}"}}
STREAMED_AND_WHOLE = (True, False)  # in a loop, since an Ollama for each would take twice as long


@pytest.fixture
async def client(ollama, command):
    async with aiohttp.ClientSession(command().url) as session:
        yield session


async def reply(client, path, profile="", **fields):
    async with client.post(profile + path, json=QUESTIONS[path] | fields) as response:
        return essence(path, await response.read())


async def test_every_api_gets_a_thought_an_answer_and_a_call(ollama, client):
    await ollama.create_reciting("m", [*THOUGHT, "Look.", *CALL, "</tool_call>"])
    for streams in STREAMED_AND_WHOLE:
        for path in QUESTIONS:
            got = await reply(client, path, stream=streams, tools=TOOLS[path])
            assert got == ("SECRET", "Look.", [["read", {"path": "a.txt"}]], None), (path, streams)


async def test_a_call_that_ollama_cannot_parse_is_asked_for_again(ollama, client):
    """The model writes a good call only after the retry's note, which ends in a full stop."""
    mended = ["\n</think>", *CALL, "\n</tool_call>"]
    await ollama.create_reciting("m", [*THOUGHT, "Look.", *BROKEN_CALL], BARE, after_a_full_stop=mended, lingers=True)
    for streams in STREAMED_AND_WHOLE:
        for path in QUESTIONS:
            _, _, calls, error = await reply(client, path, stream=streams, tools=TOOLS[path])
            assert (calls, error) == ([["read", {"path": "a.txt"}]], None), (path, streams)


async def test_a_call_that_ollama_can_never_parse_has_no_normal_finish(ollama, client):
    with_room_for_the_notes = f"{QWEN}\nPARAMETER num_ctx 3072"
    await ollama.create_reciting("m", [*THOUGHT, "Look.", *BROKEN_CALL], with_room_for_the_notes, lingers=True)
    for streams in STREAMED_AND_WHOLE:
        got = await chat(client, HI | {"stream": streams, "tools": [READ_TOOL]})
        assert "XML syntax error" in got.error and got.finish != "stop" and not got.calls


async def test_a_response_that_may_be_stored_is_under_the_rules(ollama, command):
    await ollama.create_reciting("m", [*THOUGHT, "Paris"])
    async with aiohttp.ClientSession(command().url) as client:
        for streams in STREAMED_AND_WHOLE:
            assert await reply(client, RESPONSES, stream=streams) == ("SECRET", "Paris", [], None)
            assert await reply(client, RESPONSES, "/p/answer-only", stream=streams) == ("", "Paris", [], None)


async def test_an_earlier_thought_its_call_and_the_result_are_in_the_prompt(ollama, client):
    async def tokens(streams, thought="t", path="p", result="r"):
        call = {"id": "c", "type": "function", "function": {"name": "read", "arguments": json.dumps({"path": path})}}
        loop = [
            {"role": "assistant", "content": None, "reasoning_content": thought, "tool_calls": [call]},
            {"role": "tool", "tool_call_id": "c", "content": result},
        ]
        got = await chat(client, HI | {"messages": HI["messages"] + loop, "tools": [READ_TOOL], "stream": streams})
        return got.usage["prompt_tokens"]

    await ollama.create_reciting("m", [*THOUGHT, "Paris"])
    for streams in STREAMED_AND_WHOLE:
        least = await tokens(streams)
        for part in ("thought", "path", "result"):
            assert await tokens(streams, **{part: "x" * 51}) == least + 50, (part, streams)


async def test_an_image_reaches_a_model_that_sees_and_is_a_note_for_another(ollama, client, tmp_path):
    async def tokens(model, streams, *images):
        messages = [{"role": "user", "content": [{"type": "text", "text": "See"}, *images]}]
        got = await chat(client, {"model": model, "messages": messages, "stream": streams})
        assert got.content == "Red", got.error
        return got.usage["prompt_tokens"]

    write_projector(tmp_path / "projector.gguf", WIDTH)
    await ollama.create_reciting("seeing", ["Red"], "FROM ./projector.gguf")
    await ollama.create_reciting("blind", ["Red"], "")
    for streams in STREAMED_AND_WHOLE:
        more = await tokens("seeing", streams, IMAGE) - await tokens("seeing", streams)
        assert more == TOKENS_OF_AN_IMAGE + 1  # the text after it is read apart, with a space before
    for streams in STREAMED_AND_WHOLE:  # Ollama alone would leave only its own placeholder in the prompt
        assert await tokens("blind", streams, IMAGE) > await tokens("blind", streams) + len(" [img-0]")


async def test_a_json_schema_is_enforced(client):
    schema = {"type": "object", "properties": {"z": {"const": 1}, "a": {"enum": ["b"]}}, "required": ["z", "a"]}
    fields = {"response_format": {"type": "json_schema", "json_schema": {"name": "s", "schema": schema}}}
    for streams in STREAMED_AND_WHOLE:
        got = await chat(client, HI | fields | {"model": "tiny", "stream": streams, "max_tokens": 200, "seed": 1})
        assert list(json.loads(got.content).items()) == [("z", 1), ("a", "b")]


async def test_stop_strings_a_limit_and_usage(ollama, client):
    await ollama.create_reciting("m", [*THOUGHT, "One", " two", " three"])
    for streams in STREAMED_AND_WHOLE:
        question = HI | {"stream": streams}
        whole, longer = [
            await chat(client, question | {"messages": [{"role": "user", "content": words}]}) for words in ("a", "abc")
        ]
        assert (whole.content, whole.finish, whole.usage["completion_tokens"]) == ("One two three", "stop", 7)
        assert longer.usage["total_tokens"] == whole.usage["prompt_tokens"] + 2 + 7
        stopped = await chat(client, question | {"stop": "o th"})
        assert (stopped.content, stopped.finish) == ("One tw", "stop")
        limited = await chat(client, question | {"max_completion_tokens": 4})
        assert (limited.content, limited.finish) == ("One", "length")


async def test_sampling(client):
    async def text(**fields):
        return (await chat(client, HI | {"model": "tiny", "max_tokens": 12} | fields)).content

    for streams in STREAMED_AND_WHOLE:
        first, again, other = [await text(stream=streams, temperature=2, seed=seed) for seed in (1, 1, 2)]
        assert first == again != other
        greedy = await text(stream=streams, temperature=0, seed=1)
        assert greedy == await text(stream=streams, temperature=2, top_k=1, seed=2) != first


async def test_every_effort_is_taken(ollama, client):
    await ollama.create_reciting("m", [*THOUGHT, "Paris"])
    for effort in ("minimal", "low", "xhigh", "max"):
        got = await chat(client, HI | {"reasoning_effort": effort})
        assert (got.reasoning, got.content) == ("SECRET", "Paris"), got.error
