"""The log and the inspector tell what each try cost and brought, and where the time went."""

import asyncio

import pytest
from aiohttp import web

from tests.reply.test_asking_again import scripted
from tests.reply.test_doubt import CP, RM, TOOLS, bare, invalid
from tests.support import CHAT, DONE, STREAM, chat, event, metric, stream, until

WITH_TOOLS = STREAM | {"tools": TOOLS}
SLOW = 0.3


def with_usage(reply, prompt, cached):
    usage = {"prompt_tokens": prompt, "completion_tokens": 9, "prompt_tokens_details": {"cached_tokens": cached}}
    return [*reply[:-1], event({"choices": [], "usage": usage}), DONE]


async def inspected(client):
    shown = await (await client.get("/_proxy/inspect/requests")).json()
    return shown["requests"][0], shown["chosen"]


async def test_each_try_has_its_own_tokens_and_the_request_has_their_sum(serve, upstream):
    scripted(upstream, with_usage(stream(invalid("cp a b")), 20_000, 0), with_usage(stream(CP), 20_040, 20_000))
    await chat(client := await serve(inspector=True), WITH_TOOLS)
    row, chosen = await inspected(client)
    for tries in (row["tries"], chosen["steps"][-2:]):
        counts = [(step["prompt_tokens"], step["cached_tokens"], step["fault"]) for step in tries]
        assert counts == [(20_000, 0, "invalid_call"), (20_040, 20_000, None)]
    assert (row["prompt_tokens"], row["cached_tokens"], row["output_tokens"]) == (40_040, 20_000, 18)
    assert await metric(client, 'tokens_total{kind="prompt",model="m",profile="",upstream="main"}') == 40_040


@pytest.mark.parametrize("slow_step", ["Try 1", "Try 2", 'Probe of "b"', 'Failover from "a"'])
async def test_the_time_is_shown_at_the_step_that_took_it(serve, upstream, new_upstream, slow_step):
    async def refusing(request):
        await asyncio.sleep(delay('Failover from "a"'))
        return web.Response(status=504)

    def delay(step):
        return SLOW if step == slow_step else 0

    first = await new_upstream()
    first.pages[CHAT] = refusing
    upstream.probe_script = [delay('Probe of "b"'), *stream("2")]
    scripted(upstream, [delay("Try 1"), *stream(invalid("cp a b"))], [delay("Try 2"), *stream(CP)])
    config = {"upstreams": {"a": first.url, "b": upstream.url}, "routes": [{"upstream": ["a", "b"]}]}
    await chat(client := await serve(inspector=True, **config), WITH_TOOLS)
    row, chosen = await inspected(client)
    assert next(step for step in chosen["steps"] if step["name"] == slow_step)["duration_ms"] >= SLOW * 990
    logged = {"Try 1": row["tries"][0]["ttft_ms"], "Try 2": row["tries"][1]["ttft_ms"]}
    logged |= {'Probe of "b"': row["probe_ms"], 'Failover from "a"': row["failover_ms"]}
    assert logged[slow_step] >= SLOW * 990


@pytest.mark.parametrize("ask_again", [pytest.param(2, id="after retries"), pytest.param(0, id="with no retry")])
async def test_a_fault_that_is_left_is_named(serve, upstream, ask_again):
    scripted(upstream, stream(invalid("cp a b"), RM), stream(RM))
    await chat(client := await serve(inspector=True, defaults={"ask_again": ask_again}), WITH_TOOLS)
    row, chosen = await inspected(client)
    why = " ".join(chosen["why"])
    assert row["fault"] == "invalid_call" and "not valid" in row["reason"]
    assert "`command` is missing" in why and "held back" in why and "brought" not in why


@pytest.mark.parametrize(
    ("reply", "reason"),
    [
        pytest.param(stream(bare('echo "hi"').replace("\\", "")), "cannot be read", id="unescaped quotes"),
        pytest.param(stream(bare("ls", "shell")), "names no tool", id="an undeclared tool"),
        pytest.param(stream(f"So:\n```\n{bare('ls')}\n```\nAnd", finish="length"), "in a fence", id="cut later"),
        pytest.param(stream(bare("ls")[:-4], finish="length"), "cut before", id="cut inside"),
        pytest.param(stream(bare("ls"), finish="length"), "the reply was cut", id="cut right after"),
        pytest.param(stream(f"So:\n> {CP}"), "block quote", id="a block quote"),
        pytest.param(stream('<run command="ls"/>'), "form is not one that is known", id="an unknown form"),
    ],
)
async def test_the_true_reason_is_given_for_a_call_that_stayed_text(serve, upstream, reply, reason):
    upstream.script = reply
    await chat(client := await serve(inspector=True, defaults={"ask_again": 0}), WITH_TOOLS)
    (told,) = [sentence for sentence in (await inspected(client))[1]["why"] if "left as text" in sentence]
    assert reason in told


async def test_a_queued_and_a_running_request_show_how_long_they_have_taken(serve, upstream):
    client = await serve(inspector=True, upstreams={"u": {"url": upstream.url, "max_concurrent": 1}})
    upstream.script = [goes_on := asyncio.Event(), *stream("Hi")]
    chats = asyncio.gather(chat(client), chat(client))
    await until(lambda: upstream.bodies and len(client.proxy.open_requests) == 2)
    await asyncio.sleep(0.1)
    rows = (await (await client.get("/_proxy/inspect/requests")).json())["requests"]
    goes_on.set()
    await chats
    assert {row["waits_for"] for row in rows} == {"queue", None} and all(row["elapsed_ms"] >= 99 for row in rows)
