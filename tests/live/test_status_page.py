"""The status page in Chromium."""

import pytest
from playwright.async_api import expect

from tests.live.contrast import assert_readable
from tests.support import free_port


@pytest.mark.parametrize("scheme", ["light", "dark"])
async def test_it_is_readable_on_a_phone_and_a_models_name_stays_text(command, upstream, page, scheme):
    name = "<img src=x onerror=alert(1)>"
    upstream.pages["/v1/models"] = {"data": [{"id": name}]}
    proxy = command(config={"upstreams": {"a": upstream.url, "b": f"127.0.0.1:{free_port()}"}})
    await page.set_viewport_size({"width": 390, "height": 800})
    await page.emulate_media(color_scheme=scheme)
    await page.goto(proxy.url)
    await expect(page.locator("main")).to_contain_text("down: Cannot reach the upstream")
    await assert_readable(page)
    assert await page.locator("img").count() == 0
    await expect(page.locator("main")).to_contain_text(name)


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
    await expect(page.locator("main")).to_contain_text("Long" * 45)
    assert await page.evaluate("document.documentElement.scrollWidth") <= 1280
    assert min(await page.locator("td").evaluate_all("cells => cells.map(cell => cell.offsetWidth)")) > 200
