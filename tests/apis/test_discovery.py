import asyncio
import json

import pytest
from aiohttp import web

from proxy.upstream import inquirer
from tests.support import free_port, think_proxy

PROPS = {
    "default_generation_settings": {"n_ctx": 4096},
    "modalities": {"vision": True},
    "chat_template_caps": {"supports_tools": False},
}


async def names(client, path="/api/tags"):
    listed = await (await client.get(path, raise_for_status=True)).json()
    return [model.get("model") or model["id"] for model in listed.get("models") or listed["data"]]


async def show(client, model):
    shown = await (await client.post("/api/show", json={"model": model}, raise_for_status=True)).json()
    info = shown["model_info"]
    return info[f"{info['general.architecture']}.context_length"], {"tools", "vision"} & {*shown["capabilities"]}


@pytest.mark.parametrize("prefix", ["", "/p/copilot", "/p/copilot/"])
async def test_ollamas_calls(serve, upstream, prefix):
    upstream.pages["/props"] = PROPS
    client = await serve(defaults={"tools_as_text": "never"})
    assert await names(client, f"{prefix}/api/tags") == await names(client, f"{prefix}/api/ps") == ["m"]
    assert (await (await client.get(f"{prefix}/api/version")).json())["version"]
    assert await show(client, "m") == await show(client, "m:latest") == (4096, {"vision"})


async def test_the_config_states_what_a_backend_does_not(serve, upstream):
    del upstream.pages["/v1/models"]
    client = await serve(upstreams={"u": {"url": upstream.url, "models": {"q": {"context": 9, "vision": True}}}})
    assert await names(client) == await names(client, "/v1/models") == ["q"]
    assert await show(client, "q") == (9, {"tools", "vision"})


async def test_lists_merge_upstreams_and_aliases_and_survive_one_being_down(serve, upstream, new_upstream):
    second = await new_upstream()
    second.pages["/v1/models"] = {"data": [{"id": "m"}, {"id": "big", "max_model_len": 7}]}
    upstreams = {"down": f"127.0.0.1:{free_port()}", "a": upstream.url, "b": second.url}
    alias = {"match": {"model": "smart"}, "request": {"set": {"model": "big"}}}
    client = await serve(upstreams=upstreams, routes=[alias])
    assert await names(client) == await names(client, "/v1/models") == ["m", "big", "smart"]
    assert await show(client, "smart") == (7, {"tools"})
    assert (await client.get("/_proxy/ready")).status == 200


async def test_a_busy_upstream_is_answered_for_from_memory(serve, upstream, monkeypatch):
    async def busy(request):
        await asyncio.Event().wait()

    monkeypatch.setattr(inquirer, "PATIENCE", 0.3)
    upstream.pages["/props"] = PROPS
    client = await serve()
    before = await show(client, "m")
    upstream.pages = dict.fromkeys(upstream.pages, busy)
    assert await names(client) == ["m"] and await show(client, "m") == before
    assert (await client.get("/_proxy/ready")).status == 200


async def test_errors_have_ollamas_shape_and_say_what_to_do(serve, upstream):
    async def error(method, path, **options):
        response = await client.request(method, path, **options)
        return f"{response.status} " + (await response.json())["error"]

    async def loading(request):
        return web.json_response({"error": {"message": "Loading model"}}, status=503)

    client = await serve()
    for path in ("/api/show", "/api/chat"):
        assert (await error("POST", path, json={"model": "x"})).startswith("404 model 'x' not found. Use one of")
        assert (await error("POST", path, json={})).startswith("400 `model` is required")
    assert (await error("POST", "/api/pull", json={})).startswith("501 think-proxy does not manage models")
    upstream.pages["/v1/models"] = loading
    message = await error("GET", "/api/tags")
    assert message.startswith("503") and "Loading model" in message and "try again" in message
    assert [(await client.get(f"/_proxy/{page}")).status for page in ("health", "ready")] == [200, 503]
    await upstream.stop()
    assert (await error("GET", "/api/tags")).startswith(f"502 Cannot reach the upstream at {upstream.url}")


@pytest.mark.parametrize(
    ("more", "context"),
    [([], 1024), (["--kv-unified"], 4096), (["-kvu", "--kv-unified-per-slot", "2048"], 2048)],
    ids=["divided among the slots", "unified cache", "unified with a limit per slot"],
)
async def test_an_unloaded_router_models_context_is_one_slots(serve, upstream, more, context):
    status = {"value": "unloaded", "args": ["--ctx-size", "4096", "--parallel", "4", *more]}
    upstream.pages["/v1/models"] = {"data": [{"id": "m", "status": status}]}
    assert (await show(await serve(), "m"))[0] == context


async def test_lemonades_labels(serve, upstream):
    labels = {"draws": ["image"], "plain": [], "able": ["vision", "tool-calling", "reasoning"], "finds": ["embeddings"]}
    upstream.pages["/v1/models"] = {"data": [{"id": name, "labels": one} for name, one in labels.items()]}
    client = await serve(defaults={"tools_as_text": "never"})
    shown = [(await (await client.post("/api/show", json={"model": name})).json())["capabilities"] for name in labels]
    assert shown == [[], ["completion", "thinking"], ["completion", "tools", "vision", "thinking"], ["embedding"]]
    settings = json.loads((await think_proxy("setup", "vscode", "--upstream", upstream.url)).stdout)
    assert [model["id"] for model in settings[0]["models"]] == ["able", "plain", "able+no-thinking"]
    await think_proxy("check", "--probe", "--upstream", upstream.url)
    assert {json.loads(probe.body)["model"] for probe in upstream.probes} == {"able", "plain"}


async def test_nothing_from_fastflowlms_catalogue_is_chosen_unasked(serve, upstream):
    upstream.pages["/v1/models"] = {"data": [{"id": name, "owned_by": "FastFlowLM"} for name in ("a", "b")]}
    for arguments in (["check", "--probe"], ["setup", "codex"]):
        result = await think_proxy(*arguments, "--upstream", upstream.url)
        assert "download" in result.stdout + result.stderr and not upstream.bodies
    assert await names(await serve(upstreams={"u": {"url": upstream.url, "models": {"b": {}}}})) == ["b"]


@pytest.mark.parametrize("path", ["/_proxy/models", "/api/tags", "/api/ps"])
async def test_a_stranger_is_not_told_an_upstreams_address(serve, path):
    client = await serve(upstreams={"u": f"127.0.0.1:{(port := free_port())}"}, auth={"api_keys": "K"})
    texts = [await (await client.get(path, headers=headers)).text() for headers in ({}, {"X-Api-Key": "K"})]
    assert [str(port) in text for text in texts] == [False, True]
