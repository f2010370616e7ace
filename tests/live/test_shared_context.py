"""Requests that each fit in the context that real llama-server's slots share, but not together."""

import asyncio

import pytest

from tests.live.llama import Llama, saying
from tests.support import chat

CONTEXT = 8192


@pytest.mark.parametrize("streamed", [True, False], ids=["streamed", "whole"])
async def test_all_three_get_an_answer(models, serve, streamed):
    """A stream that had begun when the context ran full cannot be sent again. Its client is told to try again."""
    flags = ["--parallel", 4, "--kv-unified", "--flash-attn", "off"]
    with Llama(models, *flags, context=CONTEXT) as llama:
        client = await serve(upstreams={"main": llama.url})

        async def ask(letter):
            messages = [{"role": "user", "content": letter * 5000}]
            body = {"model": "tiny", "messages": messages, "stream": streamed} | saying(letter * 200)
            while (reply := await chat(client, body)).error:
                assert streamed and reply.content and "overloaded" in reply.error
            return reply.content

        assert await asyncio.gather(*map(ask, "abc")) == [letter * 200 for letter in "abc"]
    assert "Context size has been exceeded" in (models / f"{llama.url.rpartition(':')[2]}.log").read_text()
