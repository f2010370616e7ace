"""The proxy reads on for a moment before it hangs up on Ollama, which a sudden hang-up can block for good."""

import asyncio

import pytest

from tests.support import STREAM, chat, until
from tests.upstream.test_ollama import line, lines, loaded  # noqa: F401 (a fixture)

pytestmark = pytest.mark.usefixtures("loaded")


class End(asyncio.Event):
    """A script's step before its last line. It pauses, and notes whether the proxy was still there afterwards."""

    def __init__(self, pause=0.1):
        super().__init__()
        self._pause = pause
        self.was_reached = False

    async def wait(self):
        await asyncio.sleep(self._pause)
        self.was_reached = True


def ending_late(end, *messages):
    """A script that goes on after these messages, with one more token and then its end."""
    *first, last = lines(*messages)
    return [*first, 0.05, line({"content": "LATE"}), end, last]


async def test_a_probe_that_has_its_finding_may_end(serve, upstream, long_hang_up_delay):
    upstream.probe_script = ending_late(end := End(), "Hm", "</think>")
    upstream.script = lines("Hm", "</think>", "Paris")
    got = await chat(await serve(), STREAM | {"reasoning_effort": "none"})
    assert got.content == "Paris" and end.was_reached


@pytest.mark.slow
async def test_the_time_limit_of_a_probe_does_not_undo_its_finding(serve, upstream, long_hang_up_delay, capsys):
    upstream.probe_script = ending_late(End(pause=4), "Hm", "</think>")
    await chat(await serve(timeouts={"idle": 3}), STREAM | {"reasoning_effort": "none"})
    assert "'finding': 'opened'" in capsys.readouterr().out


async def test_a_thought_past_its_budget_may_end_and_the_rest_is_discarded(serve, upstream, long_hang_up_delay):
    answers = [ending_late(end := End(), {"thinking": "Paris? Or Lyon?"}), lines("Paris")]
    upstream.script = lambda body: answers.pop(0)
    got = await chat(await serve(defaults={"reasoning_budget": 2}), STREAM)
    assert (got.reasoning, got.content) == ("Paris? Or Lyon?", "Paris") and end.was_reached


async def test_a_reply_may_end_after_a_stop_string(serve, upstream, long_hang_up_delay):
    upstream.script = ending_late(end := End(), "Paris. And")
    got = await chat(await serve(defaults={"stop_scope": "answer"}), STREAM | {"stop": "."})
    assert got.content == "Paris" and end.was_reached


async def test_a_reply_may_end_after_its_client_has_left(serve, upstream, long_hang_up_delay):
    client_has_left = asyncio.Event()
    first, *rest = ending_late(end := End(), "Paris")
    upstream.script = [first, client_has_left, *rest]
    response = await (await serve()).post("/v1/chat/completions", json=STREAM)
    response.close()
    client_has_left.set()
    await until(lambda: not upstream.open)
    assert end.was_reached


async def test_a_reply_that_goes_on_is_hung_up_on(serve, upstream):
    upstream.script = ending_late(asyncio.Event(), "Paris. And")
    got = await chat(await serve(defaults={"stop_scope": "answer"}), STREAM | {"stop": "."})
    assert got.content == "Paris"
    await until(lambda: not upstream.open)
