"""A key whose profile has `models`. The upstream lists `small` and `big`, and the key is for `small*`."""

import asyncio
import gzip
import json

import aiohttp
import pytest
from aiohttp import web
from yarl import URL

from proxy.config.load import ConfigError, Source
from tests.support import CHAT, HI, chat, config_of, stream, think_proxy, until

KEY = {"Authorization": "Bearer SCRIPT"}
KEYS = {"auth": {"api_keys": "OWNER"}, "profiles": {"script": {"api_keys": "SCRIPT", "models": "small*"}}}
ALIASES = [
    {"match": {"model": "small-in-name"}, "request": {"set": {"model": "big"}}},
    {"match": {"model": "quick"}, "request": {"set": {"model": "small"}}},
]
EVERY_FIELD = HI | {"prompt": "Hi", "input": "Hi", "content": "Hi", "max_tokens": 9, "stream": False}
PATHS = [
    *(CHAT, "/chat/completions", "/v1/completions", "/completion", "/infill", "/p/no-thinking" + CHAT),
    *("/v1/messages", "/v1/messages/count_tokens", "/v1/responses", "/responses"),
    *("/api/chat", "/api/generate", "/api/embed", "/api/embeddings", "/api/show"),
    *("/v1/embeddings", "/v1/rerank", "/tokenize", "/apply-template", "//v1/x/../%65mbeddings"),
]


def answer(body):
    if "messages" in body and "input" not in body:
        return stream("Hi")
    choice = {"message": {"content": "Hi"}, "text": "Hi", "finish_reason": "stop"}
    return web.json_response({"choices": [choice], "content": "Hi", "stop": True, "data": [{"embedding": [1]}]})


@pytest.fixture
def start(serve, upstream):
    upstream.pages["/v1/models"] = {"data": [{"id": "small"}, {"id": "big", "aliases": ["small-on-the-server"]}]}
    upstream.script = answer

    def with_settings(**of_the_upstream):
        main = {"url": upstream.url, "models": {"small-in-the-config": "big"}} | of_the_upstream
        return serve(**KEYS, routes=ALIASES, upstreams={"main": main})

    return with_settings


@pytest.fixture
async def client(start):
    return await start()


async def status_of(client, method, path, **options):
    options["headers"] = KEY | options.get("headers", {})
    url = URL(str(client.make_url("")) + path, encoded=True)
    async with client.session.request(method, url, **options) as response:
        return response.status


@pytest.mark.parametrize("translate", ["auto", "never"])
@pytest.mark.parametrize("path", PATHS)
async def test_every_route_serves_its_model_and_no_other(start, upstream, path, translate):
    client = await start(translate=translate)
    fields = {"input": "Hi"} if path.endswith("responses") else EVERY_FIELD
    others = ["big", "BIG", "big:latest", "big+no-thinking", "small-unlisted"]
    for model in [*others, "small-in-name", "small-in-the-config", "small-on-the-server"]:
        assert await status_of(client, "POST", path, json=fields | {"model": model}) == 403, model
    assert not upstream.posts and not upstream.probes
    for model in ("small", "quick"):
        assert await status_of(client, "POST", path, json=fields | {"model": model}) == 200, model
    assert {body["model"] for body in upstream.bodies} <= {"small"}


@pytest.mark.parametrize(
    ("method", "path"),
    [
        ("POST", "/models/unload"),
        ("POST", "/v1/models/load"),
        ("POST", "/api/v1/unload"),
        ("POST", "/slots/0?action=erase"),
        ("POST", "/props"),
        ("POST", "/lora-adapters"),
        ("POST", "/upstream/big/v1/chat/completions"),
        ("POST", "/v1/embeddings/../../models/unload"),
        ("POST", "/v1/embeddings%2F..%2F..%2Fmodels%2Funload"),
        ("DELETE", "/v1/models/small"),
        ("GET", "/slots"),
        ("GET", "/unload"),
        ("GET", "/models/sse"),
        ("GET", "/v1/realtime?model=small"),
        ("GET", "/v1/models/big"),
        ("GET", "/props?model=big"),
        ("GET", "/_proxy/metrics"),
    ],
)
async def test_nothing_else_is_open(client, upstream, method, path):
    assert await status_of(client, method, path, json=EVERY_FIELD | {"model": "small"}) == 403
    assert {request.target for request in upstream.requests} <= {"/v1/models"}


async def test_ollamas_clients_can_load_the_model_but_neither_unload_nor_pin_it(client, upstream):
    assert await status_of(client, "POST", "/api/generate", json={"model": "small", "keep_alive": "10m"}) == 200
    assert await status_of(client, "POST", "/api/generate", json={"model": "small", "keep_alive": "0s"}) == 403
    assert await status_of(client, "POST", CHAT, json=HI | {"model": "small", "keep_alive": -1}) == 200
    assert "keep_alive" not in upstream.bodies[-1]


async def test_it_can_see_that_the_server_is_up_but_opens_no_websocket(client, upstream):
    upstream.pages["/health"] = {"status": "ok"}
    assert await status_of(client, "GET", "/health") == 200
    assert await status_of(client, "GET", "/health", headers={"Upgrade": "websocket"}) == 403


@pytest.mark.parametrize("edits", [{"remove": "model"}, {"set": {"model": "big"}}], ids=["removed", "replaced"])
async def test_a_name_that_a_rule_takes_away_is_neither_served_nor_listed(serve, client, upstream, edits):
    client = await serve(**KEYS, defaults={"request": edits})
    assert (await chat(client, HI | {"model": "small"}, headers=KEY)).status == 403
    assert (await (await client.get("/v1/models", headers=KEY)).json())["data"] == []


async def test_the_model_is_judged_again_after_the_queue(start, upstream):
    client = await start(max_concurrent=1)
    free = asyncio.Event()
    upstream.script = [free, *stream("Hi")]
    owners = asyncio.create_task(chat(client, headers={"X-Api-Key": "OWNER"}))
    await until(lambda: upstream.open)
    waiting = asyncio.create_task(chat(client, HI | {"model": "small"}, headers=KEY))
    await until(lambda: any(record.waits_for == "queue" for record in client.proxy.open_requests))
    upstream.pages["/v1/models"] = {"data": [{"id": "big"}]}
    await client.get("/api/tags")
    free.set()
    assert [(await owners).status, (await waiting).status] == [200, 403]
    assert (await chat(client, headers={"X-Api-Key": "OWNER"})).status == 200  # so its slot came back


async def test_check_says_that_the_key_is_not_for_a_model(client, upstream, tmp_path):
    (file := tmp_path / "config.yaml").write_text(json.dumps(KEYS | {"upstreams": {"main": upstream.url}}))
    result = await think_proxy("check", "--config", file, "--profile", "script", "--model", "big")
    assert result.returncode == 1 and "is not for the model `big`" in result.stdout


@pytest.mark.parametrize("path", [CHAT, "/v1/embeddings"], ids=["rewritten", "relayed"])
@pytest.mark.parametrize(
    ("query", "fields", "status"),
    [
        pytest.param("", '"model": "big", "model": "small"', 200, id="a repeated field goes once"),
        pytest.param("", '"\\u006dodel": "big", "model": "small"', 200, id="even with an escape"),
        pytest.param("?model=big", '"model": "small"', 200, id="the query is dropped"),
        pytest.param("?model=small", '"x": 1', 403, id="so it names no model"),
        pytest.param("", '"model": "small", "Model": "big"', 403, id="the field in another case"),
        pytest.param("", '"model": "small", "draft_model": "big"', 403, id="a second model"),
        pytest.param("", '"model": ["big"]', 400, id="a list"),
    ],
)
@pytest.mark.parametrize("encoding", ["identity", "gzip"])
async def test_no_second_name_reaches_the_upstream(client, upstream, path, query, fields, status, encoding):
    data = f'{{{fields}, "input": "Hi", "messages": {json.dumps(HI["messages"])}}}'.encode()
    headers = {"Content-Encoding": encoding, "Content-Type": "multipart/form-data; boundary=x"}
    data = gzip.compress(data) if encoding == "gzip" else data
    assert await status_of(client, "POST", path + query, data=data, headers=headers) == status
    assert [json.loads(request.body)["model"] for request in upstream.posts] == ["small"] * (status == 200)
    for request in upstream.posts:
        assert "big" not in f"{request.target} {request.body}" and "Content-Encoding" not in request.headers
        assert request.headers["Content-Type"] == "application/json"


FAKE_FIELD = b'\r\nContent-Disposition: form-data; name="model"\r\n\r\nsmall\r\n--'


@pytest.mark.parametrize(
    ("fields", "status"),
    [
        pytest.param([("file", b"sound"), ("model", "small")], 200, id="its own model"),
        pytest.param([("file", b"sound"), ("model", "big")], 403, id="another"),
        pytest.param([("file", b"sound"), ("model", "small"), ("model", "big")], 403, id="both"),
        pytest.param([("file", FAKE_FIELD), ("model", "big")], 403, id="its own, inside the file"),
        pytest.param([("file", FAKE_FIELD)], 403, id="none but that"),
    ],
)
async def test_a_form(client, upstream, fields, status):
    upstream.pages["/v1/audio/transcriptions"] = {"text": "Hi"}
    form = aiohttp.FormData()
    for name, value in fields:
        form.add_field(name, value, filename="a.wav" if name == "file" else None)
    assert await status_of(client, "POST", "/v1/audio/transcriptions", data=form) == status
    assert len(upstream.posts) == (status == 200)


@pytest.mark.parametrize(
    ("path", "entries", "name"),
    [
        ("/v1/models", "data", "id"),
        ("/models", "data", "id"),
        ("/api/tags", "models", "name"),
        ("/api/ps", "models", "name"),
        ("/_proxy/models", "models", "name"),
    ],
)
async def test_only_its_own_models_are_listed(client, path, entries, name):
    listed = (await (await client.get(path, headers=KEY)).json())[entries]
    assert sorted(entry[name] for entry in listed) == ["quick", "small"]


async def test_the_owners_key_is_not_limited(client):
    got = await chat(client, HI | {"model": "big"}, headers={"Authorization": "Bearer OWNER"})
    assert got.content == "Hi"


@pytest.mark.parametrize(("served", "status"), [("small", 200), ("big", 403)], ids=["its model", "another"])
async def test_a_request_with_no_model_goes_only_where_all_are_allowed(client, upstream, served, status):
    upstream.pages["/v1/models"] = {"data": [{"id": served}]}
    assert await status_of(client, "POST", "/tokenize", json={"content": "Hi"}) == status


async def test_a_relayed_chat_is_judged_by_the_model_that_it_is_relayed_with(serve, upstream):
    """The rule that sets the model holds only for a translated request."""
    upstream.pages["/v1/models"] = {"data": [{"id": "small"}, {"id": "big"}]}
    upstreams = {"relayed": {"url": upstream.url, "translate": "never"}, "translated": upstream.url}
    client = await serve(**KEYS, upstreams=upstreams, defaults={"request": {"set": {"model": "small"}}})
    assert await status_of(client, "POST", "/v1/messages", json=EVERY_FIELD | {"model": "big"}) == 403
    assert not upstream.posts


async def test_no_failover_to_a_server_that_would_run_another_model(serve, upstream, new_upstream):
    other = await new_upstream()
    upstream.pages["/v1/models"] = {"data": [{"id": "small"}]}
    upstream.script = lambda body: web.Response(status=503)
    client = await serve(**KEYS, upstreams={"a": upstream.url, "b": other.url}, routes=[{"upstream": ["a", "b"]}])
    assert (await chat(client, HI | {"model": "small"}, headers=KEY)).status == 503
    assert not other.posts


async def test_a_server_that_is_down_is_no_refusal_and_may_come_back_with_another_model(serve, upstream, new_upstream):
    client = await serve(**KEYS)
    upstream.pages["/v1/models"] = {"data": [{"id": "small"}]}
    statuses = [(await chat(client, HI | {"model": "small"}, headers=KEY)).status]
    await upstream.stop()
    statuses.append((await chat(client, HI | {"model": "small"}, headers=KEY)).status)
    await new_upstream(URL(upstream.url).port)
    statuses.append((await chat(client, HI | {"model": "small"}, headers=KEY)).status)
    assert statuses == [200, 502, 403]


async def test_a_server_with_no_list_has_the_models_that_the_config_states(serve, upstream):
    del upstream.pages["/v1/models"]
    client = await serve(**KEYS, upstreams={"u": {"url": upstream.url, "models": {"small": {}}}})
    statuses = [(await chat(client, HI | {"model": name}, headers=KEY)).status for name in ("small", "small-2")]
    assert statuses == [200, 403]


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        pytest.param("profiles: {p: {api_keys: K, models: a}}", "needs `auth.api_keys`", id="an open proxy"),
        pytest.param("auth: {api_keys: O}\nprofiles: {p: {models: a}}", "needs `api_keys`", id="a profile with no key"),
        pytest.param("auth: {api_keys: O}\nprofiles: {p: {api_keys: K, models: }}", "not be empty", id="no value"),
        pytest.param("auth: {api_keys: O}\nprofiles: {p: {api_keys: K, models:a}}", "a space", id="no space"),
    ],
)
def test_a_limit_that_would_lock_nothing_is_a_mistake(text, problem):
    with pytest.raises(ConfigError, match=f"profiles.p.models.*{problem}"):
        Source().load(text.encode())


async def test_an_empty_list_allows_no_model(client, upstream):
    profiles = {"script": {"api_keys": "SCRIPT", "models": []}}
    client.proxy.configure(config_of(KEYS | {"profiles": profiles, "upstreams": {"main": upstream.url}}))
    assert (await chat(client, HI | {"model": "small"}, headers=KEY)).status == 403
