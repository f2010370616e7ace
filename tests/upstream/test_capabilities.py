"""What a model can do is asked for once, and remembered within bounds."""

import asyncio

import pytest
from aiohttp import web

from proxy.failure import Failure
from proxy.upstream import capabilities, recent

IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "iVBO"}}


async def sees(client, upstream, model="m"):
    body = {"model": model, "messages": [{"role": "user", "content": [IMAGE]}]}
    await client.post("/v1/messages", json=body, raise_for_status=True)
    return "image_url" in str(upstream.bodies[-1])


def times_asked(upstream):
    return sum(request.target == "/props" for request in upstream.requests)


async def test_requests_share_one_answer(serve, upstream):
    upstream.pages["/props"] = {"modalities": {"vision": False}}
    client = await serve()
    assert not any(await asyncio.gather(*(sees(client, upstream) for _ in range(5))))
    assert not await sees(client, upstream) and times_asked(upstream) == 1


async def test_stale_capabilities_are_renewed_and_serve_while_the_upstream_is_busy(serve, upstream, monkeypatch):
    async def busy(request):
        await asyncio.Event().wait()

    monkeypatch.setattr(capabilities, "FRESH_SECONDS", 0)
    monkeypatch.setattr(capabilities, "_WAIT_SECONDS", 1)
    client = await serve()
    for page, expected in (({"modalities": {"vision": True}}, True), ({"modalities": {"vision": False}}, False)):
        upstream.pages["/props"] = page
        assert await sees(client, upstream) is expected
    upstream.pages["/props"] = busy
    assert not await sees(client, upstream)


async def test_an_upstream_that_was_loading_is_asked_again_at_once(serve, upstream):
    async def loading(request):
        return web.Response(status=503)

    client, upstream.pages["/props"] = await serve(), loading
    assert await sees(client, upstream)
    upstream.pages["/props"] = {"modalities": {"vision": False}}
    assert not await sees(client, upstream)


async def test_only_the_latest_names_are_kept(serve, upstream, monkeypatch):
    monkeypatch.setattr(recent, "MOST_ENTRIES", 2)
    client = await serve()
    for name in "abccba":
        await sees(client, upstream, name)
    assert times_asked(upstream) == 4


async def test_a_slow_answer_that_is_no_list_is_not_called_one(serve, upstream):
    upstream.script = [asyncio.Event()]
    proxy = (await serve()).proxy
    with pytest.raises(Failure, match=r"did not answer within 0\.05 s"):
        await proxy.upstreams.inquirer.get(proxy.router.config.servers["main"], "/api/chat", {}, {}, patience=0.05)
