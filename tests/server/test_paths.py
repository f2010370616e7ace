"""No spelling of a path skips the rules, and a model's other names hold wherever it is named."""

import aiohttp
import pytest
from aiohttp import web

from tests.server.test_access import post
from tests.support import CHAT, HI, STREAM, chat, stream, until


@pytest.mark.parametrize(
    ("base", "asked", "sent"),
    [
        pytest.param("/v3", "/v3/chat/completions", "/v3/chat/completions", id="the upstream's own base"),
        pytest.param("/v3", "/v1/../v3/chat/completions", "/v3/chat/completions", id="dots that lead to the base"),
        pytest.param(
            "/v3",
            "/p/copilot/v3/chat/completions?a=%2f#b",
            "/v3/chat/completions?a=%2f",
            id="a profile, a query and a fragment",
        ),
        pytest.param("/api/v1", "/api/v1/chat/completions", "/api/v1/chat/completions", id="a base of two segments"),
        pytest.param(
            "/api/v1", "/chat/completions", "/api/v1/chat/completions", id="no base, though the upstream has one"
        ),
        pytest.param("/llama", "/llama/v1/chat/completions", "/llama/v1/chat/completions", id="a prefix before v1"),
        pytest.param("", f"{CHAT}#x", CHAT, id="a fragment"),
        pytest.param("", "/v1/Chat/Completions", CHAT, id="capital letters"),
        pytest.param("", "/chat/completions", "/chat/completions", id="no version"),
        pytest.param("", "/v3/chat/completions", "/v3/chat/completions", id="another version"),
        pytest.param("", "/api/v0/chat/completions", "/api/v0/chat/completions", id="another base"),
    ],
)
async def test_every_way_to_chat_meets_its_route(serve, upstream, base, asked, sent):
    upstream.script = stream("<think>secret</think>b")
    routes = [{"match": {"path": CHAT}, "reasoning_format": "drop"}]
    answer = await post(await serve(upstreams={"u": upstream.url + base}, routes=routes), asked)
    assert b'"content":"b"' in answer and b"secret" not in answer
    assert [request.target for request in upstream.posts] == [sent]


@pytest.mark.parametrize(
    ("asked", "sent"),
    [
        pytest.param("/api/v1/a%2fb", "/api/v1/a%2fb", id="an escaped slash stays"),
        pytest.param("/v1/x/%2e%2e/../../a b#c".replace(" ", "%20"), "/api/a%20b", id="dots are resolved"),
        pytest.param("/%761/a", "/api/v1/a", id="an escaped v1"),
    ],
)
async def test_a_relayed_path_is_sent_as_it_was_judged(serve, upstream, asked, sent):
    await post(await serve(upstreams={"u": f"{upstream.url}/api/v1"}), asked)
    assert upstream.requests[0].target == sent


@pytest.fixture
async def renaming(serve, upstream):
    upstream.script = lambda body: web.json_response({})
    return await serve(
        upstreams={"u": {"url": upstream.url, "models": {"nomic": "embed"}}},
        routes=[{"match": {"model": "short"}, "request": {"set": {"model": "nomic"}}}],
        profiles={"chatty": {"request": {"set": {"model": "m"}}}},
    )


@pytest.mark.parametrize(("asked", "sent"), [("nomic", "embed"), ("short", "embed"), ("other", "other")])
async def test_renames_and_aliases_hold_on_relayed_routes(renaming, upstream, asked, sent):
    upstream.pages |= {"/props": {}, "/v1/audio/transcriptions": {}}
    text = "x" * 100_000
    await renaming.post("/p/chatty/v1/embeddings", json={"model": asked, "input": text})
    assert upstream.bodies == [{"model": sent, "input": text}]
    await renaming.get(f"/props?a=%26&model={asked}")
    assert upstream.requests[-1].target == f"/props?a=%26&model={sent}"
    form = aiohttp.FormData({"model": asked})
    form.add_field("file", b"sound", filename="a.wav")
    await renaming.post("/v1/audio/transcriptions", data=form)
    assert f"\r\n\r\n{sent}\r\n--".encode() in upstream.requests[-1].body


async def test_an_alias_holds_for_a_response_that_is_relayed(serve, upstream):
    alias = {"match": {"model": "short"}, "request": {"set": {"model": "embed"}}}
    client = await serve(upstreams={"main": {"url": upstream.url, "translate": "never"}}, routes=[alias])
    await client.post("/v1/responses", json={"model": "short", "input": "Hi"})
    assert upstream.bodies == [{"model": "embed", "input": "Hi"}]


async def test_each_listed_model_has_its_own_page(renaming):
    for entry in (await (await renaming.get("/v1/models")).json())["data"]:
        assert await (await renaming.get(f"/v1/models/{entry['id']}")).json() == entry
    assert (await renaming.get("/v1/models/none")).status == 404


async def test_a_servers_own_aliases_count_and_an_unlisted_model_is_logged_once(command, upstream, new_upstream):
    second = await new_upstream()
    second.pages["/v1/models"], second.script = {"data": [{"id": "big", "aliases": ["smart"]}]}, stream("second")
    proxy = command(config={"upstreams": {"a": upstream.url, "b": second.url}})
    async with aiohttp.ClientSession(proxy.url) as client:
        answers = [(await chat(client, STREAM | {"model": model})).content for model in ("smart", "x", "x", "m")]
        assert (await client.post("/api/show", json=HI | {"model": "smart"})).status == 200
    await until(lambda: len(proxy.log("request")) == 5)
    assert answers == ["second", "Hi", "Hi", "Hi"]
    assert [(line["model"], line["upstream"]) for line in proxy.log("no upstream lists")] == [("x", "a")]


@pytest.mark.parametrize(
    "model_comes_first", [pytest.param(True, id="the model first"), pytest.param(False, id="the file first")]
)
async def test_a_large_form_goes_to_its_models_upstream(serve, upstream, new_upstream, model_comes_first):
    second, form = await new_upstream(), aiohttp.FormData()
    second.pages["/v1/audio/transcriptions"] = {}
    client = await serve(upstreams={"a": upstream.url, "b": {"url": second.url, "models": {"ear": "whisper"}}})
    for name in ("model", "file")[:: 1 if model_comes_first else -1]:
        form.add_field(name, "ear") if name == "model" else form.add_field(name, b"x" * 900_000, filename="a.wav")
    await client.post("/v1/audio/transcriptions", data=form)
    body = second.requests[-1].body
    assert b"\r\nwhisper\r\n" in body and b"x" * 900_000 in body and body.endswith(b"--\r\n")
