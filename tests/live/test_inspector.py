"""The inspector in Chromium. SCREENSHOT=docs/inspector.png renews the README's picture."""

import asyncio
import os
import re

import aiohttp
import pytest
from aiohttp import web
from playwright.async_api import expect

from tests.live.contrast import assert_readable
from tests.live.llama import always
from tests.reply.test_asking_again import INVALID, WITH_TOOLS
from tests.support import CHAT, HI, READ_TOOL, STREAM, chat, chunk, event, stream


@pytest.fixture
async def inspected(command, upstream, page):
    """Starts the proxy with the inspector open, and gives a client of it."""
    sessions = []

    async def start(**config):
        proxy = command("--inspector", "--upstream", upstream.url, config=config or None)
        await page.goto(f"{proxy.url}/_proxy/inspect")
        sessions.append(aiohttp.ClientSession(proxy.url))
        return sessions[-1]

    yield start
    for session in sessions:
        await session.close()


async def ask_more(client, page, count=1):
    for _ in range(count):
        got = await chat(client, STREAM | {"model": "later"})
    await expect(page.locator("#rows")).to_contain_text(got.headers["X-Request-Id"])


async def log_in(page, key):
    await page.get_by_label("Key").fill(key)
    await page.keyboard.press("Enter")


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


async def test_refused_and_relayed_requests_get_a_row_with_the_reason(inspected, page):
    client, key = await inspected(auth={"api_keys": "KEY"}), {"X-Api-Key": "KEY"}
    await log_in(page, "KEY")
    for method, path, options, shown in [
        ("POST", f"/p/nobody{CHAT}", {"json": HI, "headers": key}, "400.*There is no profile"),
        ("POST", CHAT, {"json": HI}, "401.*key is missing or wrong"),
        ("POST", CHAT, {"data": "{", "headers": key}, "400.*not valid JSON"),
        ("POST", "/v1/embeddings", {"json": HI, "headers": key}, "200.*Relayed"),
        ("GET", "/nothing", {"headers": key}, "404.*File Not Found"),
    ]:
        await (await client.request(method, path, **options)).read()
        await expect(page.locator("#rows tr").first).to_contain_text(re.compile(shown))


async def test_a_refusals_words_stand_above_the_panes(inspected, upstream, page):
    upstream.script = lambda body: web.json_response({"error": {"message": "Roles must alternate"}}, status=500)
    await chat(await inspected())
    await expect(page.locator("#notes")).to_have_text("The upstream said: Roles must alternate")
    await expect(page.locator("#notes")).to_be_in_viewport()
    await expect(page.locator("#upstream")).to_have_text("Roles must alternate")


async def test_the_client_pane_is_what_a_failed_request_got(inspected, upstream, page):
    client, upstream.script = await inspected(), [chunk("Half"), event({"error": "crashed"})]
    for body, pieces in [(STREAM, ["Half", "crashed"]), (HI, ["crashed"])]:
        got = await chat(client, body)
        assert [got.content, got.error][-len(pieces) :] == pieces
        await expect(page.locator("#client span")).to_have_text(pieces)


async def test_held_text_stays_when_the_client_leaves(inspected, upstream, page):
    upstream.script = [chunk("waiting"), asyncio.Event()]
    (await (await inspected()).post(CHAT, json=STREAM | {"start_strings": "GO"})).close()
    await expect(page.locator("#rows tr")).to_contain_text("499 client left")
    await expect(page.locator("#upstream .held")).to_have_text("waiting")


async def test_a_queued_request_says_why_it_is_late(inspected, upstream, page):
    client, go = await inspected(upstreams={"npu": {"max_concurrent": 1}}), asyncio.Event()
    upstream.script = [chunk("a"), go, *stream("b")]
    async with client.post(CHAT, json=STREAM):
        late = asyncio.create_task(chat(client))
        await expect(page.locator("#notes")).to_contain_text('Waiting in the queue of "npu"')
        go.set()
        await late
    await expect(page.locator("#steps")).to_contain_text('In the queue of "npu"')


async def test_a_pinned_request_stays(inspected, upstream, page):
    client = await inspected()
    await chat(client)
    await page.locator("#rows tr").click()
    await expect(page.locator("#state")).to_contain_text("pinned")
    upstream.script = stream("Other")
    await ask_more(client, page, 60)
    await expect(page.locator("#rows tr")).to_have_count(51)
    await expect(page.locator("#client")).to_have_text("Hi")
    await expect(page.locator("#state")).to_have_text(re.compile("^pinned"))


async def test_a_click_and_a_selection_outlive_new_requests(inspected, page):
    client = await inspected()
    request_id = (await chat(client)).headers["X-Request-Id"]
    cell = page.locator("#rows td", has_text=request_id)
    await cell.hover()
    await page.mouse.down()
    await chat(client)
    await asyncio.sleep(1.2)
    await page.mouse.up()
    await expect(page.locator("#state")).to_contain_text("pinned")
    await expect(page.locator("#facts")).to_contain_text(request_id)
    await expect(page.locator("#rows tr")).to_have_count(2)
    await cell.dblclick(position={"x": 20, "y": 14})  # a short id ends before the middle of its cell
    await ask_more(client, page, 60)
    assert (await page.evaluate("getSelection().toString()")).strip() == request_id


async def test_focus_outlives_new_requests_and_reaches_the_panes(inspected, page):
    client = await inspected()
    await ask_more(client, page, 2)
    first = await page.locator("#rows tr").first.element_handle()
    await first.focus()
    await ask_more(client, page)
    assert await first.evaluate("row => row === document.activeElement")
    for _ in range(5):
        await page.keyboard.press("Tab")
        await ask_more(client, page)
    await expect(page.locator("#client")).to_be_focused()


async def test_rows_have_a_time_and_an_id_and_can_be_filtered(inspected, upstream, page):
    client = await inspected()
    upstream.script = web.Response(body=b"".join(stream("a")), headers={"X-Request-Id": "theirs-7"})
    await chat(client, STREAM | {"model": "wanted"}, headers={"X-Request-Id": "mine-1"})
    upstream.script = stream("b")
    await ask_more(client, page, 2)
    for words in ("mine-1", "theirs-7", "WANTED 200"):
        await page.get_by_label("Filter").fill(words)
        await expect(page.locator("#rows tr:visible")).to_have_text(
            [re.compile(r"\d\d:\d\d:\d\d.*[0-9a-f]{12}.*wanted")]
        )
        await expect(page.locator("#client")).to_have_text("a")
    await page.get_by_label("Filter").fill("nothing")
    await expect(page.locator("#state")).to_have_text("no request matches the filter")


@pytest.mark.parametrize("wrong", ["other", "ключ"])
async def test_a_wrong_key_gets_a_message_at_the_field(inspected, page, wrong):
    await inspected(auth={"api_keys": "KEY"})
    await log_in(page, wrong)
    await expect(page.get_by_label("Key")).to_have_accessible_description("That key is wrong.")
    await log_in(page, "KEY")
    await expect(page.locator("#login")).to_be_hidden()


@pytest.mark.parametrize("scheme", ["light", "dark"])
async def test_a_narrow_screen_and_both_colour_schemes(inspected, upstream, page, scheme):
    await page.set_viewport_size({"width": 390, "height": 800})
    await page.emulate_media(color_scheme=scheme)
    client, upstream.script = await inspected(), [chunk("<think>a</think>b"), event({"error": "crashed " * 50})]
    await chat(client, STREAM | {"model": "long" * 40})
    await expect(page.locator("#rows").get_by_text("200 error")).to_be_in_viewport(ratio=1)
    await assert_readable(page)


async def test_it_shows_the_api_the_belief_the_mends_and_a_cut_thought(inspected, upstream, page):
    answers = [web.Response(status=400, text="no"), stream("<think>", "x" * 99), stream("Hi")]
    upstream.script = lambda body: answers.pop(0)
    client = await inspected(defaults={"reasoning_budget": 1})
    await client.post("/api/chat", json=HI | {"messages": HI["messages"] * 2, "stream": False})
    await expect(page.locator("#facts")).to_contain_text(re.compile("ollama.*plain.*joined_turns.*budget"))
    await expect(page.locator("#notes")).to_have_text("To one of the requests, the upstream said: no")
    await expect(page.locator(".failed:visible")).to_have_count(0)
    await expect(page.locator("#why")).to_contain_text("The thought passed its budget")
    await expect(page.locator("#upstream")).to_contain_text(re.compile("x\\s*Try 2, after this note.*\\s*Hi"))


async def test_neither_lookups_nor_later_requests_end_a_selection_in_a_pane(inspected, upstream, page):
    client = await inspected()
    await chat(client)
    for _ in range(60):
        await (await client.get("/api/version")).read()
    await expect(page.locator("#rows tr")).to_have_count(50)
    await page.locator("#client span").dblclick()
    upstream.script = stream("Other")
    await ask_more(client, page)
    assert await page.evaluate("getSelection().toString()") == "Hi"
    await page.keyboard.press("Escape")
    await expect(page.locator("#client")).to_have_text("Other")


async def test_an_unreadable_event_is_shown(inspected, upstream, page):
    upstream.script = [b"data: {garbage\n\n"]
    await chat(await inspected())
    await expect(page.locator("#upstream")).to_have_text("{garbage")


async def test_the_filter_searches_replies_and_labels_and_takes_the_place_of_a_pin(inspected, upstream, page):
    client, upstream.script = await inspected(), stream("Zürich")
    await chat(client, STREAM | {"start_strings": "GO"})
    upstream.script = stream("Other")
    await ask_more(client, page)
    await page.locator("#rows tr").first.click()
    for words in ("zürich", "start string"):
        await page.get_by_label("Filter").fill(words)
        await ask_more(client, page)
        await expect(page.locator("#rows tr:visible")).to_have_count(1)
        await expect(page.locator("#client")).to_have_text("Zürich")
    await expect(page.locator("#why")).to_contain_text("No start string ever matched")


@pytest.mark.parametrize("place", ["#notes", "#facts dd"])
async def test_a_selection_in_the_error_or_the_id_stays(inspected, upstream, page, place):
    client, upstream.script = await inspected(), lambda body: web.Response(status=404, text="Gone")
    await chat(client)
    await expect(page.locator("#notes")).to_contain_text("Gone")
    await page.locator(place).first.select_text()
    selected, upstream.script = await page.evaluate("getSelection().toString()"), stream("Other")
    await ask_more(client, page)
    assert await page.evaluate("getSelection().toString()") == selected != ""


async def test_each_pane_is_copied_by_keyboard_and_its_parts_are_named(inspected, upstream, page):
    await page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    client, upstream.script = await inspected(), stream("<think>a</think>b")
    await chat(client)
    await expect(page.locator("#client")).to_have_text("ab")
    for number, text in enumerate(["<think>a</think>b", "[reasoning]\na\n\n[answer]\nb"]):
        button = page.get_by_role("button", name="Cop").nth(number)
        await button.press("Enter")
        await expect(button).to_have_text("Copied")
        assert await page.evaluate("navigator.clipboard.readText()") == text
    labels = "spans => spans.map(span => getComputedStyle(span, '::before').content)"
    assert await page.locator("#client span").evaluate_all(labels) == ['"reasoning"', '"answer"']


async def test_a_reply_that_no_retry_mended_is_marked_in_the_list(inspected, upstream, page):
    upstream.script = stream('<tool_call>{"name": "open", "arguments": {}}</tool_call>')
    await chat(await inspected(), STREAM | {"tools": [READ_TOOL]})
    await expect(page.locator("#rows .failed")).to_contain_text("still has a fault: a call was not valid")
    await expect(page.locator("#why")).to_contain_text(re.compile("Try 1: .*Try 2: .*Try 3: .*got the first reply"))


async def test_the_right_arrow_opens_the_row_in_focus(inspected, upstream, page):
    client = await inspected()
    await chat(client)
    upstream.script = stream("Later")
    await ask_more(client, page)
    await page.locator("#rows tr").last.focus()
    await page.keyboard.press("ArrowRight")
    await expect(page.locator("#upstream")).to_be_focused()
    await expect(page.locator("#upstream")).to_have_text("Hi")


async def test_a_fault_that_is_left_makes_the_row_red_and_a_running_request_shows_its_time(inspected, upstream, page):
    client, upstream.script = await inspected(defaults={"ask_again": 0}), [goes_on := asyncio.Event(), *stream(INVALID)]
    asking = asyncio.create_task(chat(client, STREAM | WITH_TOOLS))
    await expect(page.locator("#rows tr").first).to_contain_text(re.compile(r"running.*\d\.\d s"))
    await expect(page.locator("#steps tbody tr").last).to_contain_text(re.compile(r"Try 1.*\d\.\d s.*running"))
    goes_on.set()
    await asking
    await expect(page.locator("#rows tr.failed")).to_contain_text("a call was not valid")


async def test_a_retry_on_llama_server_shows_each_trys_own_tokens(command, splitting, page):
    proxy = command("--inspector", "--upstream", splitting.url, config=always("<think>Hm.</think>"))
    question = {"role": "user", "content": f"{os.urandom(8).hex()} {'word ' * 400}"}
    async with aiohttp.ClientSession(proxy.url) as client:
        await chat(client, STREAM | {"messages": [question]})
    await page.goto(f"{proxy.url}/_proxy/inspect")
    counts = []
    for name in ("Try 1", "Try 2"):
        await expect(row := page.locator("#steps tr", has_text=name)).to_be_visible()
        cells = await row.locator("td").all_text_contents()
        counts.append([int(cell.replace(",", "")) for cell in cells[4:6]])
    (first_prompt, first_cached), (second_prompt, second_cached) = counts
    assert first_cached < 50 < 2000 < first_prompt < second_prompt and second_cached > 2000
