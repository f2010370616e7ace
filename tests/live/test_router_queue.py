"""The queue in front of real llama-server's router, which has room for one of its two models."""

import asyncio
import shutil

import aiohttp

from tests.live.llama import Llama, saying
from tests.support import STREAM, chat


async def test_alternating_requests_load_each_model_once(models, tmp_path, command):
    """No order takes fewer than two loads, so the router alone cannot do better."""
    for name in "ab":
        shutil.copy(models / "tiny.gguf", tmp_path / f"{name}.gguf")
    with Llama(tmp_path, "--models-max", 1, router=True, context=512) as router:
        proxy = command(config={"upstreams": {"router": {"url": router.url, "max_concurrent": 1}}})
        async with aiohttp.ClientSession(proxy.url) as client:
            bodies = [STREAM | saying("Paris") | {"model": model} for model in "abababab"]
            replies = await asyncio.gather(*(chat(client, body) for body in bodies))
    assert [reply.content for reply in replies] == ["Paris"] * 8
    log = (tmp_path / f"{router.url.rpartition(':')[2]}.log").read_text()
    assert 2 <= log.count("spawning server instance with name") <= 3
