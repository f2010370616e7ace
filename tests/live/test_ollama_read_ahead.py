"""Reading ahead on real Ollama. It reports no cached tokens, so the counts are from its own log."""

import re

import aiohttp

from tests.live.ollama_server import QWEN
from tests.support import HI, READ_TOOL, chat, until

FILE_SIZE = 1000
CALL = {"id": "c", "type": "function", "function": {"name": "read", "arguments": "{}"}}


async def test_the_second_turn_does_not_read_the_tool_loop_again(ollama, command, tmp_path):
    async def read_at_second_turn(question, *, read_ahead):
        proxy = command(config={"defaults": {"read_ahead": read_ahead}})
        loop = [
            {"role": "user", "content": question},
            {"role": "assistant", "content": "", "reasoning_content": "Look first", "tool_calls": [CALL]},
            {"role": "tool", "tool_call_id": "c", "content": "x" * FILE_SIZE},
        ]
        async with aiohttp.ClientSession(proxy.url) as client:
            first = await chat(client, HI | {"tools": [READ_TOOL], "messages": loop})
            if read_ahead:
                assert (await until(lambda: proxy.log("read ahead"), seconds=60))[0]["result"] == "read"
            answer = {"role": "assistant", "content": first.content, "reasoning_content": first.reasoning}
            messages = [*loop, answer, {"role": "user", "content": "Next"}]
            assert (await chat(client, HI | {"tools": [READ_TOOL], "messages": messages})).content == "Paris"
        return int(re.findall(r"loading cache slot.* remaining=(\d+)", (tmp_path / "ollama.log").read_text())[-1])

    ollama.stop()
    ollama.start(context=4096, OLLAMA_DEBUG="1")
    await ollama.create_reciting("m", ["SEC", "RET", "</think>", "Paris"], QWEN)
    without, with_it = await read_at_second_turn("A", read_ahead=False), await read_at_second_turn("B", read_ahead=True)
    print(f"{without} tokens without reading ahead, and {with_it} with it")
    assert without > FILE_SIZE and with_it < 60
