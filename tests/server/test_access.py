import pytest

from tests.support import CHAT, HI, READ_TOOL, STREAM, chat, raw, stream

KEYS = {"auth": {"api_keys": ["MAIN"]}, "profiles": {"quiet": {"api_keys": ["QUIET"], "reasoning_format": "drop"}}}


def bearer(key):
    return {"Authorization": f"Bearer {key}"}


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        pytest.param({}, 401, id="no key"),
        pytest.param(bearer(""), 401, id="an empty key"),
        pytest.param(bearer("MAIN2"), 401, id="a key that only begins right"),
        pytest.param(bearer("é"), 401, id="a key that is not ASCII"),
        pytest.param(bearer("MAIN"), 200, id="the owner's key"),
        pytest.param({"Authorization": "bearer  MAIN"}, 200, id="in lower case, with two spaces"),
        pytest.param({"X-Api-Key": "QUIET"}, 200, id="a profile's key, in Anthropic's header"),
        pytest.param(bearer("MAIN") | {"X-Proxy-Profile": "quiet"}, 403, id="a profile that has keys of its own"),
        pytest.param(bearer("QUIET") | {"X-Proxy-Profile": "copilot"}, 200, id="a profile that has none"),
        pytest.param(bearer("MAIN") | {"X-Proxy-Profile": "nobody"}, 400, id="an unknown profile"),
    ],
)
async def test_keys(serve, upstream, headers, status):
    assert (await chat(await serve(**KEYS), headers=headers)).status == status
    assert len(upstream.posts) == (status == 200)
    assert not any({"Authorization", "X-Api-Key"} & {*sent.headers} for sent in upstream.requests)


@pytest.mark.parametrize(
    ("path", "headers"), [(CHAT, {"X-Initiator": "user"}), (f"/p/copilot{CHAT}", {})], ids=["by header", "by URL"]
)
async def test_a_keys_profile_lies_on_top_of_the_clients(serve, upstream, path, headers):
    upstream.script = stream("<think>a</think>b")
    earlier = {"role": "assistant", "content": "c", "cot_id": "1", "cot_summary": "an earlier thought"}
    body = {"model": "m", "stream": True, "messages": [*HI["messages"], earlier, *HI["messages"]]}
    got = await chat(await serve(**KEYS), body, path, headers=bearer("QUIET") | headers)
    assert (got.reasoning, got.content) == ("", "b")
    assert upstream.bodies[0]["messages"][1]["reasoning_content"] == "an earlier thought"


@pytest.mark.parametrize(
    ("own", "sent"),
    [
        pytest.param({}, "Bearer THEIRS", id="the upstream has no key"),
        pytest.param({"api_key": "UP"}, "Bearer UP", id="it has one"),
    ],
)
async def test_the_upstreams_key_replaces_the_clients(serve, upstream, own, sent):
    await chat(await serve(upstreams={"u": {"url": upstream.url} | own}), headers=bearer("THEIRS"))
    assert upstream.requests[0].headers["Authorization"] == sent


async def post(client, target, more=""):
    head = f"POST {target} HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n{more}Content-Length: 2"
    return await raw(client.port, f"{head}\r\n\r\n{{}}")


SPELLINGS = ["/{}", "//{}", "/%2e/{}", "/p/copilot//{}/", "/api/tags/%2e%2e/../{}", "/_proxy/health/../../{}"]


@pytest.mark.parametrize(
    "spelling", [*SPELLINGS, "http://localhost/{}", "/{}?/api/tags", "/{}/..%2f..%2f../api/version"]
)
async def test_no_spelling_of_a_path_gets_around_the_keys(serve, upstream, spelling):
    client = await serve(**KEYS)
    for path in ("v1/chat/completions", "props", "api/chat", "api/ps", "_proxy/metrics"):
        answer = await post(client, spelling.format(path))
        assert answer.startswith(b"HTTP/1.1 401") or b'{"version"' in answer
    assert not upstream.requests


@pytest.mark.parametrize("spelling", SPELLINGS)
async def test_no_spelling_gets_around_the_rules(serve, upstream, spelling):
    upstream.script = stream("<think>secret</think>b")
    client = await serve(defaults={"reasoning_format": "drop"})
    for path in ("v1/stream", "v1/stream/1", "v1/%73tream"):
        assert (await post(client, spelling.format(path))).startswith(b"HTTP/1.1 404")
    answer = await post(client, spelling.format("v1/chat/%63ompletions"))
    assert b'"content":"b"' in answer and b"secret" not in answer and len(upstream.posts) == 1


async def test_what_needs_no_key(serve):
    client = await serve(**KEYS)
    for path in ("/_proxy/health", "/_proxy/ready", "/api/version", "/api/tags"):
        assert (await client.get(path)).status == 200
    assert (await client.post("/api/show", json=HI)).status == 200


@pytest.mark.parametrize(
    ("host", "status"),
    [("rebound.example", 403), ("ai.example:1", 200), ("think-proxy:8081", 200), ("[::1]:1", 200), ("a.local", 200)],
)
async def test_unknown_host_names_are_refused(serve, host, status):
    client = await serve(auth={"allowed_hosts": "ai.*"})
    assert (await chat(client, headers={"Host": host})).status == status


async def test_a_foreign_origin_stays_foreign_and_is_lent_no_key(serve, upstream):
    client = await serve(upstreams={"u": {"url": upstream.url, "api_key": "UP"}})
    for origin in (f"http://127.0.0.1:{client.port}", "https://site.example", upstream.url + ".example"):
        await chat(client, STREAM, headers={"Origin": origin})
    seen = [(sent.headers.get("Origin"), sent.headers.get("Authorization")) for sent in upstream.posts]
    assert seen == [(None, "Bearer UP"), ("https://site.example", None), (upstream.url + ".example", None)]


async def test_a_preflight_needs_no_key_and_gets_no_body(serve, upstream):
    upstream.pages["/props"] = {"private": 1}
    headers = {"Origin": "https://site.example", "Access-Control-Request-Method": "POST"}
    response = await (await serve(**KEYS)).options("/props", headers=headers)
    assert (response.status, await response.read()) == (200, b"")


async def test_all_that_is_sent_for_another_sites_page_has_its_origin_and_no_key(serve, upstream):
    upstream.pages |= {"/api/ps": {"models": []}, "/api/show": {"capabilities": ["completion", "tools"]}}
    client, page = await serve(upstreams={"u": {"url": upstream.url, "api_key": "UP"}}), "https://site.example"
    messages = [{"role": "user", "content": "a b " * 2000}]
    await chat(client, STREAM | {"tools": [READ_TOOL], "messages": messages}, headers={"Origin": page})
    for path in ("/_proxy/ready", "/_proxy/models", "/_proxy/", "/api/tags"):
        await client.get(path, headers={"Origin": page})
    sent = [*upstream.requests, *upstream.probes]
    assert upstream.probes and {"/api/show", "/api/chat"} <= {request.target for request in sent}
    assert {(*request.headers.getall("Origin"), request.headers.get("Authorization")) for request in sent} == {
        (page, None)
    }


@pytest.mark.parametrize(
    ("headers", "key"),
    [
        pytest.param({"Sec-Fetch-Site": "cross-site"}, None, id="marked as cross-site"),
        pytest.param({"Referer": "https://site.example/page"}, None, id="referred by another site"),
        pytest.param({"Sec-Fetch-Site": "none"}, "Bearer UP", id="typed into the browser"),
        pytest.param(
            {"Sec-Fetch-Site": "cross-site", "Origin": "vscode-file://vscode-app"}, "Bearer UP", id="a desktop app"
        ),
        pytest.param(
            {"Sec-Fetch-Site": "cross-site", "Referer": "http://localhost:3000/"},
            "Bearer UP",
            id="a page on this machine",
        ),
    ],
)
async def test_a_cross_site_get_is_lent_no_key(serve, upstream, headers, key):
    await (await serve(upstreams={"u": {"url": upstream.url, "api_key": "UP"}})).get("/slots", headers=headers)
    assert upstream.requests[-1].headers.get("Authorization") == key
