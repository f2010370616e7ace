"""A turn whose prompt was read again says why."""

import pytest

from tests.server.scripted_llama import ANSWER, END_OF_LOOP, LOOP, NEXT_TURN, QUESTION, Llama, with_tools
from tests.support import DONE, READ_TOOL, chat, chunk, config_of, think_proxy

FIRST_TURN = with_tools(*LOOP[:2])
WRITE_TOOL = {"type": "function", "function": {"name": "write"}}
FLAGS = "--parallel 1 --slot-prompt-similarity 0"  # the second alone makes the default four slots read more
LONG = "Be brief. " * 500


def system(text):
    return {"role": "system", "content": text}


@pytest.fixture
async def ask(serve, upstream):
    """Sends a request, for which the server reports these counts. Gives the fields of its line in the log."""
    llama, client = Llama(upstream), await serve(defaults={"read_ahead": False}, inspector=True)
    lines = []
    count = client.proxy.upstreams.metrics.count
    client.proxy.upstreams.metrics.count = lambda record: (count(record), lines.append(record.summary()))

    async def send(body, prompt, cached):
        timings = {"prompt_n": prompt - cached, "cache_n": cached, "predicted_n": 1}
        llama.reply = [chunk("Done", "stop", timings=timings), DONE]
        await chat(client, body)
        return lines[-1]["cache_miss"], lines[-1]["cache_miss_detail"]

    send.client = client
    return send


@pytest.mark.parametrize(
    ("second", "cached", "cause", "where"),
    [
        pytest.param(NEXT_TURN | {"tools": [WRITE_TOOL, READ_TOOL]}, 0, "tools_changed", "`write`", id="a new tool"),
        pytest.param(NEXT_TURN | {"tools": []}, 0, "tools_changed", "Tool 1", id="a tool is gone"),
        pytest.param(with_tools(system("Be brief.\nSECRET"), *LOOP[1:]), 0, "system_changed", "Line 2", id="a line"),
        pytest.param(
            with_tools(*LOOP[:3], LOOP[3] | {"content": "SECRET"}), 0, "history_changed", "Message 4", id="a result"
        ),
        pytest.param(NEXT_TURN, 4900, "history_changed", "thoughts from message 3", id="the loop's thoughts"),
        pytest.param(NEXT_TURN, 0, "lost_by_server", "--cache-ram", id="nothing"),
    ],
)
async def test_the_log_names_what_changed(ask, second, cached, cause, where):
    assert await ask(FIRST_TURN, 5000, 0) == (None, None)
    assert await ask(END_OF_LOOP, 9000, 5000) == (None, None)
    found, detail = await ask(second, 9100, cached)
    assert (found, where in detail, "SECRET" in detail) == (cause, True, False)


async def test_a_moved_line_that_changes_within_a_conversation_is_a_miss(ask, upstream):
    rules = {"read_ahead": False, "late_lines": "Time is *"}
    ask.client.proxy.configure(config_of({"upstreams": {"main": upstream.url}, "defaults": rules}))
    await ask(with_tools(system("Time is 1\nBe brief."), LOOP[1]), 20_000, 0)
    second = with_tools(system("Time is 2\nBe brief."), LOOP[1], ANSWER, QUESTION)
    assert await ask(second, 20_100, 5000) == ("history_changed", "Message 2 is not what it was.")


async def test_much_that_is_new_is_no_miss(ask):
    await ask(FIRST_TURN, 5000, 0)
    assert await ask(END_OF_LOOP, 50_000, 4500) == (None, None)


@pytest.mark.parametrize(("date", "cause"), [("Tuesday", "system_changed"), ("Monday", None)])
async def test_a_new_conversation_is_judged_only_by_its_instructions(ask, date, cause):
    await ask(with_tools(system(f"Monday\n{LONG}"), LOOP[1]), 5000, 0)
    assert (await ask(with_tools(system(f"{date}\n{LONG}"), QUESTION), 5000, 0))[0] == cause


async def test_the_status_page_gives_the_flag_once_conversations_take_each_others_cache(ask):
    async def page():
        return await (await ask.client.get("/_proxy/")).text()

    await ask(FIRST_TURN, 5000, 0)
    await ask(with_tools(LOOP[0], QUESTION), 5000, 3000)
    assert FLAGS not in await page()
    cause, advice = await ask(with_tools(*LOOP[:2], ANSWER, QUESTION), 5100, 3000)
    assert (cause, FLAGS in advice) == ("lost_by_server", True)
    assert FLAGS in await page()
    assert "lost_by_server" in await (await ask.client.get("/_proxy/inspect/requests")).text()


async def test_check_gives_the_flag_for_llama_server_alone(upstream):
    assert "--slot-prompt-similarity" not in (await think_proxy("check", "--upstream", upstream.url)).stdout
    Llama(upstream)
    assert FLAGS in (await think_proxy("check", "--upstream", upstream.url)).stdout
