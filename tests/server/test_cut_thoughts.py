"""Text that was cut before any tag is the answer only if the model is known to begin with its answer."""

import asyncio
import json

import pytest
from aiohttp import web
from hypothesis import given
from hypothesis import strategies as st

from proxy.server import probing
from proxy.server.probe_exchange import run_probe
from proxy.upstream import findings
from tests.support import CHAT, DONE, STREAM, chat, chunk, event, examples, free_port, stream

TITLE = STREAM | {"max_tokens": 20}
NO_THINK = {"messages": [{"role": "user", "content": "A title /no_think"}]}


class Model:
    """It writes `length` words, which are a thought if it thinks, and obeys the output limit and stop strings."""

    def __init__(self, *, thinks, length=3, says_stop=False, obeys_no_think=False):
        self.thinks = thinks
        self.length = length
        self.says_stop = says_stop  # at its limit too
        self.obeys_no_think = obeys_no_think

    def __call__(self, body):
        thinks = self.thinks and not (self.obeys_no_think and "/no_think" in json.dumps(body["messages"]))
        words = [*["SECRET "] * self.length, "\n\n", "</think>", "Paris"] if thinks else ["Paris "] * self.length
        if "\n\n" in body.get("stop", ()) and thinks:
            words = words[: self.length]
        written = words[: body.get("max_tokens")]
        finish = "length" if written != words and not self.says_stop else "stop"
        usage = event({"choices": [], "usage": {"completion_tokens": len(written)}})
        return [b"".join([*map(chunk, written), chunk({}, finish), usage, DONE])]


def limits_of(upstream):
    return [json.loads(probe.body)["max_tokens"] for probe in upstream.probes]


def failing_once(status, then):
    answers = [web.Response(status=status)]
    return lambda body: answers.pop() if answers else then(body)


@pytest.fixture
def client_of(serve, upstream):
    async def start(model, **config):
        upstream.script = upstream.probe_script = model
        return await serve(**{"defaults": {"ask_again": 0}} | config)

    return start


@pytest.mark.parametrize("thinks", [True, False], ids=["a thinker", "a plain model"])
@pytest.mark.parametrize("says_stop", [False, True], ids=["length", "stop at the limit"])
@pytest.mark.parametrize("first_probe", ["refused", "unclear"])
async def test_a_long_probe_tells_a_cut_thought_from_a_cut_answer(client_of, upstream, thinks, says_stop, first_probe):
    client = await client_of(model := Model(thinks=thinks, length=100, says_stop=says_stop))
    if first_probe == "refused":
        upstream.probe_script = failing_once(429, model)
    for _ in range(2):
        got = await chat(client, TITLE)
        assert got.content == ("" if thinks else "Paris " * 20)
        assert got.finish == "length" or not thinks
    assert limits_of(upstream) == [64, 2048]


async def test_without_usage_the_events_show_that_the_limit_was_reached(client_of, upstream):
    client = await client_of(Model(thinks=True))
    upstream.script = stream(*["SECRET "] * 20)
    got = await chat(client, TITLE)
    assert (got.content, got.finish) == ("", "length")


async def test_a_long_probe_that_shows_nothing_comes_once_a_minute_for_each_key(client_of, upstream):
    client = await client_of(Model(thinks=True, length=3000))
    for key in ("a", "a", "b"):
        assert (await chat(client, TITLE, headers={"Authorization": f"Bearer {key}"})).content == ""
    assert limits_of(upstream) == [64, 2048, 2048]


@pytest.mark.parametrize("obeys", [True, False], ids=["obeyed", "ignored"])
async def test_whether_no_think_works_is_found_out_when_it_matters(client_of, upstream, obeys):
    client = await client_of(Model(thinks=True, length=30, obeys_no_think=obeys))
    assert (await chat(client, TITLE | NO_THINK)).content == ("Paris " * 20 if obeys else "")
    assert [b"/no_think" in probe.body for probe in upstream.probes] == [False, True]


async def test_a_guess_never_replaces_a_finding(client_of, upstream):
    client = await client_of(Model(thinks=False))
    upstream.script = stream("It ends with:\n</think>")
    await chat(client)
    upstream.script = upstream.probe_script = Model(thinks=False, length=3000)
    got = await chat(client, TITLE)
    assert (got.reasoning, got.content, limits_of(upstream)) == ("", "Paris " * 20, [64, 2048])


async def test_a_probe_waits_for_a_model_as_long_as_a_request_would(client_of, upstream, monkeypatch):
    waits, timeout = [], asyncio.timeout
    monkeypatch.setattr(asyncio, "timeout", lambda seconds: waits.append(seconds) or timeout(seconds))
    await chat(await client_of(Model(thinks=True), timeouts={"idle": 777}))
    assert 777 in waits


@pytest.mark.parametrize("sign", ["closed", "loading", "a broken stream", "a relayed request"])
async def test_an_upstream_that_was_seen_down_is_probed_again(serve, new_upstream, sign):
    upstream = await new_upstream(port := free_port())
    upstream.script = upstream.probe_script = Model(thinks=False)
    client = await serve(upstreams={"u": upstream.url}, defaults={"ask_again": 0})
    await chat(client)
    upstream.script = [chunk("Par"), 0.02, "cut"] if sign == "a broken stream" else lambda _: web.Response(status=503)
    if sign == "closed":
        await upstream.stop()
    await (await client.post("/tokenize" if sign == "a relayed request" else CHAT, json=STREAM)).read()
    upstream = await new_upstream(port) if sign == "closed" else upstream
    upstream.script = upstream.probe_script = Model(thinks=True, length=30)
    assert (await chat(client, TITLE)).content == ""


async def test_a_server_that_is_stated_to_split_is_probed_with_thinking_off(serve, upstream):
    def splits_only_with_thinking_on(body):
        if body.get("think") is False:
            return Model(thinks=True, length=30)(body)
        return stream({"reasoning": "SECRET"}, finish="length")

    upstream.script = upstream.probe_script = splits_only_with_thinking_on
    got = await chat(await serve(upstreams={"u": {"url": upstream.url, "splits_reasoning": True}}), TITLE)
    assert (got.content, got.finish, len(upstream.bodies), len(upstream.probes)) == ("", "length", 2, 1)


models = st.builds(
    Model,
    thinks=st.booleans(),
    length=st.sampled_from([3, 30, 100]),
    says_stop=st.booleans(),
    obeys_no_think=st.booleans(),
)
requests = st.builds(
    lambda *parts: {key: value for part in parts for key, value in part.items()},
    st.sampled_from([{}, {"max_tokens": 20}]),
    st.sampled_from([{}, {"stream": False}]),
    st.sampled_from([{}, NO_THINK, {"reasoning_effort": "none"}, {"stop": "\n\n"}]),
)
PROBE_FAULTS = {
    "refused": lambda: web.Response(status=400),
    "busy": lambda: web.Response(status=429),
    "slow": lambda: [asyncio.Event()],
    "unclear": lambda: stream("hm", finish="length"),
    "broken": lambda: [chunk("hm")],
}
probe_faults = st.lists(st.sampled_from(sorted(PROBE_FAULTS)), max_size=3)
sessions = st.lists(st.tuples(models, st.lists(st.tuples(requests, probe_faults), min_size=1, max_size=2)), max_size=2)


@examples(0.6)
@given(sessions)
async def test_whatever_happens_to_probes_no_thought_is_an_answer(serve, upstream, monkeypatch, sessions):
    """Each session is a model, after a restart that the proxy sees. Its requests' first probes may have faults."""

    def probed(body):
        return PROBE_FAULTS[faults.pop(0)]() if faults else model(body)

    def impatient_with_a_slow_one(plan, capabilities, post, patience):
        """A short `timeouts.idle` would end the clients' own requests too, whenever this process pauses."""
        return run_probe(plan, capabilities, post, 0.4 if "slow" in faults else patience)

    faults = []
    monkeypatch.setattr(findings, "PAUSE_SECONDS", 0)  # so that a probe can succeed for each request
    monkeypatch.setattr(probing, "run_probe", impatient_with_a_slow_one)
    client = await serve()
    for model, exchanges in sessions:
        upstream.script = upstream.probe_script = lambda body: web.Response(status=503)
        await chat(client)
        upstream.script = model
        upstream.probe_script = probed
        for fields, planned_faults in exchanges:
            faults = list(planned_faults)
            got = await chat(client, STREAM | fields)
            assert got.status == 200 and "SECRET" not in got.content
            assert "Paris" in got.content or model.thinks or len(planned_faults) > 1
