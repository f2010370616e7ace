import asyncio
import json

import pytest
from aiohttp import web

from proxy.agents import CLIENTS
from tests.support import free_port, think_proxy, until

BROWSER = {"Accept": "text/html,*/*;q=0.8"}


@pytest.mark.parametrize("path", ["/", "/v1", "/v1/"])
@pytest.mark.parametrize(
    ("is_down", "api_status"),
    [pytest.param(False, 404, id="the upstream has no page"), pytest.param(True, 502, id="the upstream is down")],
)
async def test_only_a_browser_gets_the_status_page_in_place_of_an_error(serve, upstream, path, is_down, api_status):
    client = await serve()
    if is_down:
        await upstream.stop()
    text = await (await client.get(path, headers=BROWSER, raise_for_status=True)).text()
    assert f"http://127.0.0.1:{client.port}/v1" in text and all(f"setup {agent.name}" in text for agent in CLIENTS)
    response = await client.get(path)
    assert response.status == api_status and "error" in await response.json()


@pytest.mark.parametrize(
    ("status", "kind", "hangs", "is_theirs"),
    [
        pytest.param(200, "text/html", False, True, id="a prompt page"),
        pytest.param(200, "text/html", True, False, id="a page that hangs"),
        pytest.param(503, "text/html", False, False, id="an error page"),
        pytest.param(200, "text/plain", False, False, id="plain text"),
        pytest.param(200, "application/json", False, False, id="JSON"),
    ],
)
async def test_only_a_prompt_page_of_the_upstreams_comes_first(serve, upstream, status, kind, hangs, is_theirs):
    async def own(request):
        if hangs:
            await asyncio.Event().wait()
        return web.Response(status=status, text="theirs", content_type=kind)

    upstream.pages["/"] = upstream.pages["/v1/models"] = own
    text = await (await (await serve()).get("/", headers=BROWSER, raise_for_status=True)).text()
    assert text == "theirs" if is_theirs else "Give your client this URL" in text


async def test_the_page_and_check_agree_on_a_refused_key_and_on_models(serve, upstream, new_upstream, tmp_path):
    async def refuse(request):
        return web.Response(status=401, text="Invalid API Key")

    locked = await new_upstream()
    locked.pages |= {"/props": refuse, "/v1/models": {"data": [{"id": "other"}]}}
    upstream.pages["/props"] = {
        "default_generation_settings": {"n_ctx": 4096},
        "chat_template_caps": {"supports_tools": False},
    }
    config = {"upstreams": {"a": upstream.url, "b": {"url": locked.url, "api_key": "wrong"}}}
    (file := tmp_path / "config.yaml").write_text(json.dumps(config))
    checked = (await think_proxy("check", "--config", file)).stdout
    page = await (await (await serve(**config)).get("/_proxy/")).text()
    for words in (f"FAILED: {locked.url}/props answered 401", "a context of 4,096 tokens, too small", "them as text"):
        assert words in checked and words in page


async def test_the_setup_commands_reach_the_proxy_as_the_browser_did(serve):
    page = await (await (await serve()).get("/_proxy/", headers={"Host": "192.168.1.9:9000"})).text()
    assert "think-proxy setup codex --proxy http://192.168.1.9:9000" in page
    assert "without the end: <code>http://192.168.1.9:9000</code>" in page


async def test_the_pages_cookie_opens_nothing_else(serve):
    client = await serve(inspector=True, auth={"api_keys": "MAIN"})
    origin = {"Origin": f"http://127.0.0.1:{client.port}"}
    response = await client.post("/_proxy/", data={"key": "MAIN"}, headers=origin, allow_redirects=False)
    cookie = {"Cookie": response.headers["Set-Cookie"].partition(";")[0]}
    paths = ("/_proxy/inspect/requests", "/_proxy/metrics", "/v1/models")
    assert [(await client.get(path, headers=cookie)).status for path in paths] == [200, 401, 401]
    assert "MAIN" not in cookie["Cookie"]
    client.session.cookie_jar.clear()
    assert (await client.get(paths[0], headers={"Cookie": cookie["Cookie"] + "0"})).status == 401


async def test_the_link_to_an_inspector_that_is_off_says_how_to_switch_it_on(serve):
    response = await (await serve()).get("/_proxy/inspect", headers=BROWSER)
    assert response.content_type == "text/html" and "--inspector" in await response.text()


@pytest.mark.parametrize(
    ("key", "sees_all"),
    [
        pytest.param("", False, id="no key"),
        pytest.param("wrong", False, id="a wrong key"),
        pytest.param("OWN", False, id="a profile's key"),
        pytest.param("MAIN", True, id="the owner's key"),
    ],
)
@pytest.mark.parametrize("path", ["/", "/_proxy/"])
async def test_a_stranger_learns_nothing_new(serve, upstream, key, sees_all, path):
    profiles = {"team": {"api_keys": "OWN", "system_prompt": "Be brief"}}
    client = await serve(upstreams={"box": upstream.url}, auth={"api_keys": "MAIN"}, profiles=profiles)
    text = await (await client.get(path, headers=BROWSER | {"X-Api-Key": key})).text()
    assert [word in text for word in (">box<", upstream.url, "team", "Be brief")] == [sees_all] * 4
    assert "<code>m</code>" in text and "MAIN" not in text and "OWN" not in text


async def test_the_log_says_when_no_upstream_answers(command, upstream):
    url = f"http://127.0.0.1:{free_port()}"
    broken = command("--upstream", url)
    working = command("--upstream", upstream.url)  # last, since starting a command keeps the upstream from answering
    await until(lambda: upstream.requests)
    (line,) = await until(lambda: broken.log("no upstream answers"))
    assert "--upstream" in line["event"] and url in line["problems"][0] and not working.log("no upstream")


@pytest.mark.parametrize(
    ("context", "trained", "stated", "advice"),
    [
        pytest.param(
            4096, 32768, {}, "--ctx-size 32768, which is all that it was trained for.", id="the server's flag"
        ),
        pytest.param(
            32768,
            32768,
            {},
            "all that the model was trained for, so choose one with a longer context.",
            id="the model's own limit",
        ),
        pytest.param(
            131072, 131072, {"context": 8192}, "set this model&#39;s `context` to 65536.", id="the config's context"
        ),
    ],
)
async def test_the_advice_names_the_setting_that_holds(serve, upstream, context, trained, stated, advice):
    upstream.pages["/v1/models"] = {"data": [{"id": "m", "meta": {"n_ctx": context, "n_ctx_train": trained}}]}
    client = await serve(upstreams={"u": {"url": upstream.url, "models": {"m": stated}}})
    assert advice in await (await client.get("/_proxy/")).text()


async def test_a_slow_upstream_hides_no_warning_about_another(serve, upstream, new_upstream):
    slow = await new_upstream()
    slow.pages |= {"/v1/models": {"data": [{"id": "other"}]}, "/props": lambda _: asyncio.Event().wait()}
    upstream.pages["/props"] = {"default_generation_settings": {"n_ctx": 4096}}
    page = await (await (await serve(upstreams={"a": upstream.url, "b": slow.url})).get("/_proxy/")).text()
    assert "m has a context of 4,096 tokens, too small for Copilot" in page and "opencode (it needs 16,384)" in page
