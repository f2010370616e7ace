import pytest
from aiohttp import web

from proxy.commands.client_settings import CLIENTS
from tests.support import CHAT, STREAM, chat, free_port, stream, until

BROWSER = {"Accept": "text/html,*/*;q=0.8"}


@pytest.mark.parametrize("path", ["/", "/v1", "/v1/"])
@pytest.mark.parametrize(("is_down", "api_status"), [(False, 404), (True, 502)])
async def test_only_a_browser_gets_the_status_page_in_place_of_an_error(serve, upstream, path, is_down, api_status):
    client = await serve()
    if is_down:
        await upstream.stop()
    text = await (await client.get(path, headers=BROWSER, raise_for_status=True)).text()
    assert f"http://127.0.0.1:{client.port}/v1" in text and all(f"setup {name}" in text for name in CLIENTS)
    response = await client.get(path)
    assert response.status == api_status and "error" in await response.json()


@pytest.mark.parametrize("status", [200, 503])
async def test_the_upstreams_own_page_comes_first(serve, upstream, status):
    async def own(request):
        return web.Response(status=status, text="theirs", content_type="text/html")

    upstream.pages["/"] = own
    assert await (await (await serve()).get("/", headers=BROWSER)).text() == "theirs"


@pytest.mark.parametrize(("key", "sees_all"), [("", False), ("wrong", False), ("OWN", False), ("MAIN", True)])
@pytest.mark.parametrize("path", ["/", "/_proxy/"])
async def test_a_stranger_learns_nothing_new(serve, upstream, key, sees_all, path):
    profiles = {"team": {"api_keys": "OWN", "system_prompt": "Be brief"}}
    client = await serve(upstreams={"box": upstream.url}, auth={"api_keys": "MAIN"}, profiles=profiles)
    upstream.script = stream("a</think>b")
    await chat(client, STREAM | {"model": "private"}, headers={"X-Api-Key": "MAIN"})
    text = await (await client.get(path, headers=BROWSER | {"X-Api-Key": key})).text()
    assert [word in text for word in (">box<", upstream.url, "team", "Be brief", "private")] == [sees_all] * 5
    assert "<code>m</code>" in text and "MAIN" not in text and "OWN" not in text


async def test_the_log_says_when_no_upstream_answers(command, upstream):
    working, url = command("--upstream", upstream.url), f"http://127.0.0.1:{free_port()}"
    broken = command("--upstream", url)
    (line,) = await until(lambda: broken.log("no upstream answers"))
    assert "--upstream" in line["event"] and url in line["problems"][0] and not working.log("no upstream")


async def test_the_fix_covers_a_route_that_only_a_profile_takes(serve, upstream):
    client, upstream.script = await serve(routes=[{"match": {"profile": "copilot"}}]), stream("a</think>b")
    await chat(client, path=f"/p/copilot{CHAT}")
    assert "to routes[0]" in await (await client.get("/_proxy/")).text()
