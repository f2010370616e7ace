"""The status page in Chromium."""

import asyncio

import aiohttp
import pytest
from playwright.async_api import expect

from tests.live.contrast import assert_readable
from tests.support import CHAT, HI, free_port, stream, until


@pytest.mark.parametrize("scheme", ["light", "dark"])
async def test_it_is_readable_on_a_phone_and_a_models_name_stays_text(command, upstream, page, scheme):
    name = "<img src=x onerror=alert(1)>"
    upstream.pages["/v1/models"] = {"data": [{"id": name}]}
    proxy = command(config={"upstreams": {"a": upstream.url, "b": f"127.0.0.1:{free_port()}"}})
    await page.set_viewport_size({"width": 390, "height": 800})
    await page.emulate_media(color_scheme=scheme)
    await page.goto(proxy.url)
    await reload_until(page, "main", name)
    await expect(page.locator("main")).to_contain_text("down: Cannot reach the upstream")
    await assert_readable(page)
    assert await page.locator("img").count() == 0


async def test_without_javascript_a_key_opens_the_rest(command, upstream, page):
    proxy = command("--inspector", config={"upstreams": {"gpu-box": upstream.url}, "auth": {"api_keys": "KEY"}})
    page = await page.context.browser.new_page(java_script_enabled=False)
    await page.goto(f"{proxy.url}/v1")
    await expect(page.locator("#url")).to_have_text(f"{proxy.url}/v1")
    for key, shown in [("wrong", "That is not one of the keys"), ("KEY", "gpu-box")]:
        assert "gpu-box" not in await page.content()
        await page.get_by_label("Key").fill(key)
        await page.keyboard.press("Enter")
        await expect(page.locator("main")).to_contain_text(shown)
    await page.get_by_role("link", name="inspector").click()
    await expect(page).to_have_title("think-proxy inspector")


async def test_the_key_is_typed_once_and_back_works(command, upstream, page):
    proxy = command("--inspector", config={"upstreams": {"gpu-box": upstream.url}, "auth": {"api_keys": "KEY"}})
    await page.goto(proxy.url)
    await page.get_by_label("Key").fill("KEY")
    await page.keyboard.press("Enter")
    await page.get_by_role("link", name="inspector").click()
    await expect(page.locator("#state")).to_contain_text("live")
    await page.go_back()
    await expect(page.locator("main")).to_contain_text("gpu-box")
    await page.goto(proxy.url)
    await expect(page.locator("main")).to_contain_text("gpu-box")


async def test_a_long_model_name_leaves_the_tables_whole(command, upstream, page):
    proxy, upstream.pages["/v1/models"] = command("--upstream", upstream.url), {"data": [{"id": "Long" * 45}]}
    await page.set_viewport_size({"width": 1280, "height": 800})
    await page.goto(proxy.url)
    await reload_until(page, "main", "Long" * 45)
    assert await page.evaluate("document.documentElement.scrollWidth") <= 1280
    assert min(await page.locator("td").evaluate_all("cells => cells.map(cell => cell.offsetWidth)")) > 200


async def reload_until(page, selector, text):
    """The page has no script, so only loading it again shows a change."""
    async with asyncio.timeout(30):
        while text not in " ".join(await page.locator(selector).all_inner_texts()):
            await page.reload()


async def test_a_refused_edit_shows_until_it_is_mended(command, upstream, page):
    config = {"upstreams": {"a": upstream.url}}
    proxy = command(config=config)
    await page.goto(proxy.url)
    await expect(page.locator("#config")).to_contain_text(f"{proxy.file} is in force")
    proxy.write(config | {"auth": {"api_kyes": "S3CRET"}})
    await reload_until(page, "#config", "did you mean `api_keys`?")
    assert "S3CRET" not in await page.content()
    await assert_readable(page)
    proxy.write(config)
    await until(lambda: proxy.log("config reloaded"))
    await page.reload()
    await expect(page.locator("#config")).not_to_contain_text("was refused")


async def test_the_form_shows_what_a_client_gets(command, upstream, page):
    route = {"match": {"model": "fast"}, "request": {"set": {"model": "m", "top_k": 1}}}
    alice = {"api_keys": "HERS", "models": ["fast", "m"], "request": {"set": {"top_k": 2}}}
    config = {"upstreams": {"a": upstream.url}, "routes": [route], "profiles": {"alice": alice}}
    await page.goto(command(config=config | {"auth": {"api_keys": "KEY"}}).url)
    await page.get_by_label("Key").fill("KEY")
    await page.keyboard.press("Enter")
    await page.get_by_label("Client's profile").select_option("copilot")
    await page.get_by_label("Key's profile").select_option("alice")
    await page.get_by_label("Model").fill("fast")
    await page.get_by_role("button", name="Show").click()
    for rule, origin in [("top_k", "profiles.alice"), ("set.model", "routes[0]"), ("reasoning_id", "(built in)")]:
        await expect(page.locator("#rules tr", has_text=rule)).to_contain_text(origin)
    await expect(page.get_by_label("Key's profile")).to_have_value("alice")
    await expect(page.locator("#aliases")).to_contain_text("fast")


async def test_it_shows_what_runs_and_what_waits(command, upstream, page):
    proxy = command(config={"upstreams": {"a": {"url": upstream.url, "max_concurrent": 1}}})
    release = asyncio.Event()
    upstream.script = [release, *stream("Hi")]
    async with aiohttp.ClientSession(proxy.url) as session:
        replies = asyncio.gather(*(session.post(f"/p/copilot{CHAT}", json=HI) for _ in range(2)))
        await until(lambda: upstream.posts)
        await page.goto(proxy.url)
        await reload_until(page, "#requests", "waits in the queue")
        await expect(page.locator("#requests tbody tr")).to_contain_text(["runs copilot m", "queue copilot m"])
        release.set()
        await replies
    await reload_until(page, "main", "Nothing runs")


async def test_a_stranger_reads_each_name_literally_beside_a_slow_upstream(command, upstream, new_upstream, page):
    slow = await new_upstream()
    slow.pages["/v1/models"] = lambda _: asyncio.Event().wait()
    upstream.pages["/v1/models"] = {"data": [{"id": name} for name in ("a  b", "c, d", "e\u202efg")]}
    await page.goto(command(config={"upstreams": {"a": slow.url, "b": upstream.url}, "auth": {"api_keys": "KEY"}}).url)
    await reload_until(page, "#models", "c, d")
    assert (await page.locator("#models").inner_text()).splitlines() == ["a  b", "c, d", "e\\u202efg"]


async def test_thirty_models_share_one_warning(command, upstream, page):
    upstream.pages["/v1/models"] = {"data": [{"id": f"m{number}"} for number in range(30)]}
    await page.goto(command("--upstream", upstream.url).url)
    await reload_until(page, ".warning", "The 30 models")
    await expect(page.locator(".warning")).to_have_count(1)
    await page.get_by_text("The 30 models").click()
    await expect(page.locator(".warning").get_by_text("m29")).to_be_visible()
