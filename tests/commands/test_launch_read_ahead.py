"""`launch` has an agent's instructions and tools read before its first request."""

import asyncio
import stat

import pytest

from proxy.commands.launch_read_ahead import reading_ahead
from proxy.upstream import read_ahead
from tests.server.scripted_llama import END_OF_LOOP, LOOP, NEXT_TURN, QUIET, TITLE, Llama, with_tools
from tests.server.test_process import posix
from tests.support import chat

FIRST_TURN = with_tools(*LOOP[:2])


@pytest.fixture
def file(tmp_path):
    return tmp_path / "instructions.json"


@pytest.fixture(autouse=True)
def short_pause(monkeypatch):
    monkeypatch.setattr(read_ahead, "QUIET_SECONDS", QUIET)


async def launched(client, file, *requests):
    async with reading_ahead(client.proxy, file, "m"):
        await asyncio.sleep(QUIET * 4)
        return [(await chat(client, request)).content for request in requests]


async def test_the_next_launch_has_them_read_under_its_own_config(serve, upstream, file):
    llama = Llama(upstream)
    await launched(
        await serve(), file, TITLE, FIRST_TURN, with_tools({"role": "system", "content": "Subagent"}, LOOP[1])
    )
    client = await serve(defaults={"system_prompt": "And kind."})
    async with reading_ahead(client.proxy, file, "m"):
        ahead = await llama.reading()
        await chat(client, FIRST_TURN)
    real = upstream.bodies[-1]
    assert (ahead["messages"][:-1], ahead["tools"]) == (real["messages"][:-1], real["tools"])


@posix
async def test_only_the_owner_can_read_the_file_and_it_has_nothing_that_was_said(serve, upstream, file):
    Llama(upstream)
    await launched(await serve(), file, NEXT_TURN | {"user": "alice"})
    kept = file.read_text()
    assert stat.S_IMODE(file.stat().st_mode) == 0o600 and "Be brief." in kept
    assert [words for words in ("Read a", "first", "Done", "And b?", "alice") if words in kept] == []


@pytest.mark.parametrize(
    "damage",
    [
        pytest.param(lambda text: text[:50], id="cut"),
        pytest.param(lambda text: "[]", id="another shape"),
        pytest.param(lambda text: text.replace('"messages"', '"other"'), id="no messages"),
        pytest.param(lambda text: text.replace('"profile":null', '"profile":"gone"'), id="a profile that is gone"),
    ],
)
async def test_a_damaged_file_costs_only_the_wait(serve, upstream, file, damage):
    llama = Llama(upstream)
    await launched(await serve(), file, FIRST_TURN)
    whole = file.read_text()
    file.write_text(damage(whole))
    assert await launched(await serve(), file, FIRST_TURN) == ["Done"]
    assert (llama.readings, file.read_text()) == ([], whole)


async def test_switched_off_it_reads_nothing_and_keeps_nothing(serve, upstream, file):
    llama = Llama(upstream)
    await launched(await serve(), file, FIRST_TURN)
    await launched(await serve(defaults={"read_ahead": False}), file, END_OF_LOOP)
    assert (llama.readings, file.exists()) == ([], False)


async def test_no_probe_comes_between_the_reading_and_the_agents_request(serve, upstream, file):
    llama = Llama(upstream)
    upstream.pages["/props"] = {"chat_template": "<think>"}
    await launched(await serve(), file, FIRST_TURN)
    upstream.probes.clear()
    client = await serve()
    async with reading_ahead(client.proxy, file, "m"):
        await llama.reading()
        assert len(upstream.probes) == 2
        await chat(client, FIRST_TURN)
    assert len(upstream.probes) == 2
