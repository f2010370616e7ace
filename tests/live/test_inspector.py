"""The inspector in Chromium. SCREENSHOT=docs/inspector.png renews the README's picture."""

import asyncio
import os

import aiohttp
from playwright.async_api import expect

from tests.support import CHAT, HI, STREAM, chat, chunk, stream


async def test_the_demo_shows_both_sides_live(command, page):
    proxy, fetched = command("--demo"), []
    page.on("request", lambda request: fetched.append(request.url))
    await page.goto(f"{proxy.url}/_proxy/inspect")
    await expect(page.locator("#state")).to_have_text("no requests yet")
    async with aiohttp.ClientSession(proxy.url) as client:
        await chat(client, HI | {"model": "scripted-demo", "start_strings": "Answer: "})
        await expect(page.locator("#client")).to_have_text("Paris.")
        await expect(page.locator("#upstream .discarded")).to_contain_text("no model ran. Answer:")
        await chat(client, STREAM | {"model": "scripted-demo"}, f"/p/answer-only{CHAT}")
        await chat(client, STREAM | {"model": "scripted-demo", "stop": " Answer:"}, headers={"X-Initiator": "user"})
    await expect(page.locator("#upstream .discarded")).to_have_text(" Answer:")
    await expect(page.locator("#client .reasoning")).to_contain_text("The user asks")
    await expect(page.locator("#rows tr").first).to_contain_text("200 stop")
    if path := os.environ.get("SCREENSHOT"):
        await page.screenshot(path=path)
    await page.locator("#rows tr").last.click()
    await expect(page.locator("#client")).to_have_text("Paris.")
    assert all(url.startswith(proxy.url) for url in fetched)


async def test_it_asks_for_the_key_and_text_stays_text(command, upstream, page):
    markup = "</pre><img src=x onerror=alert(1)>"
    proxy = command("--upstream", upstream.url, config={"inspector": True, "auth": {"api_keys": "KEY"}})
    await page.goto(f"{proxy.url}/_proxy/inspect")
    await page.get_by_label("Key").fill("KEY")
    await page.keyboard.press("Enter")
    async with aiohttp.ClientSession(proxy.url, headers={"X-Api-Key": "KEY"}) as client:
        upstream.script = stream(markup)
        await chat(client, STREAM | {"model": markup})
        await expect(page.locator("#client")).to_have_text(markup)
        await expect(page.locator("#rows")).to_contain_text(markup)
        upstream.script = [chunk("waiting"), asyncio.Event()]
        async with client.post(CHAT, json=STREAM | {"start_strings": "GO"}):
            await expect(page.locator("#upstream .held")).to_have_text("waiting")
    assert await page.locator("img").count() == 0
