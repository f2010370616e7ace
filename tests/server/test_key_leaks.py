"""No upstream's key reaches a client, a page or the log, wherever the upstream quotes it."""

import gzip
import json

import aiohttp
import pytest
from aiohttp import web

from proxy.upstream.masking import key_mask
from tests.apis.reading import QUESTIONS
from tests.support import CHAT, HI, STREAM, chat, chunk, event, stream, think_proxy, until

GETS = ["/api/tags", "/v1/models", "/props", "/_proxy/models", "/_proxy/", "/_proxy/inspect/requests"]


def quoting(key):
    error = {"error": {"message": f"Wrong key {key}", "seen": [key], "code": 401}}
    text = json.dumps(error).replace("/", "\\/").replace("+", "\\u002B")
    return {
        "refusal": lambda: web.Response(status=401, text=text, headers={"WWW-Authenticate": f"Bearer {key}"}),
        "packed": lambda: web.Response(
            status=401, body=gzip.compress(text.encode()), headers={"Content-Encoding": "gzip"}
        ),
        "under 200": lambda: web.Response(text=text),
        "in a stream": lambda: web.Response(body=chunk("a") + event(error)),
    }


@pytest.mark.parametrize("key", ["SECRET", "sk/a+long-SECRET"])
@pytest.mark.parametrize("how", quoting(""))
async def test_an_error_that_quotes_the_key(command, upstream, key, how):
    async def answer(request):
        return quoting(key)[how]()

    upstream.pages = dict.fromkeys(["/v1/models", "/props", "/v1/embeddings", *QUESTIONS], answer)
    proxy = command(config={"upstreams": {"u": {"url": upstream.url, "api_key": key}}, "inspector": True})
    posts = [(path, body | {"stream": s}) for path, body in QUESTIONS.items() for s in (True, False)]
    posts += [("/v1/embeddings", HI), ("/api/embed", HI | {"input": "a"})]
    async with aiohttp.ClientSession(proxy.url) as client:
        responses = [await client.post(path, json=body) for path, body in posts] + [await client.get(p) for p in GETS]
        shown = "".join([f"{response.headers}{await response.text()}" for response in responses])
    await until(lambda: len(proxy.log("request")) >= len(posts))
    shown += proxy.output.read_text() + (await think_proxy("check", "--config", proxy.file)).stdout
    assert "Wrong key ***" in shown and "SECRET" not in shown


async def test_a_long_key_is_masked_in_any_relayed_body_however_it_is_cut(serve, upstream):
    upstream.script = [b"args: sk-a-lo", 0.05, b"ng-key, s", 0.05, b"k-a"]
    client = await serve(upstreams={"u": {"url": upstream.url, "api_key": "sk-a-long-key"}})
    assert await (await client.post("/v1/other", json=HI)).read() == b"args: *************, sk-a"


async def test_a_placeholder_key_spoils_no_text(serve, upstream):
    client = await serve(upstreams={"u": {"url": upstream.url, "api_key": "x"}})
    upstream.script = stream("x = 1")
    assert (await chat(client, STREAM, CHAT)).content == "x = 1"
    assert b"x = 1" in await (await client.post("/v1/other", json=HI)).read()
    upstream.script = web.Response(status=400, text="no context for x")
    assert (await chat(client)).error == "no context for *"


@pytest.mark.parametrize("spelled", [rb"sk\/a\u002Blong-key", b"sk%2Fa%2blong-key"], ids=["for JSON", "for a URL"])
def test_an_escaped_key_is_masked_wherever_it_is_cut(spelled):
    mask = key_mask("sk/a+long-key")
    for place in range(len(spelled)):
        sent, undecided = mask.split_undecided(b"is " + spelled[:place])
        assert sent + b"".join(mask.split_undecided(undecided + spelled[place:])) == b"is " + b"*" * len(spelled)
