import pytest

from proxy.observe.log import log
from tests.support import DONE, STREAM, chat, chunk

REPLY = [chunk("Hi"), chunk({}, "stop", usage={"prompt_tokens": 7, "completion_tokens": 1}), DONE]
ALICE_IN_COPILOT = {"X-Api-Key": "A", "X-Initiator": "user"}


@pytest.mark.parametrize(
    ("listed", "asked", "served"),
    [
        pytest.param(["a", "b"], ["fast", "b"], "b", id="behind an alias"),
        pytest.param(["a", "b:latest"], ["b", "b:latest"], "b:latest", id="in Ollama's two spellings"),
        pytest.param(["a"], ["gpt-9", "anything"], "a", id="on a server with one model"),
        pytest.param(["a", "b"], ["made-up", "another"], None, id="made-up names make no label"),
    ],
)
async def test_tokens_are_counted_by_profile_and_real_model(serve, upstream, monkeypatch, listed, asked, served):
    lines = []
    monkeypatch.setattr(log, "put", lambda level, event, fields: event == "request" and lines.append(fields))
    upstream.pages["/v1/models"] = {"data": [{"id": name} for name in listed]}
    upstream.script = REPLY
    alias = {"match": {"model": "fast"}, "request": {"set": {"model": "b"}}}
    client = await serve(routes=[alias], profiles={"alice": {"api_keys": "A"}})
    for name in asked:
        await chat(client, STREAM | {"model": name}, headers=ALICE_IN_COPILOT)
    metrics = (await (await client.get("/_proxy/metrics")).text()).splitlines()
    assert [line for line in metrics if line.startswith('think_proxy_tokens_total{kind="prompt"')] == [
        f'think_proxy_tokens_total{{kind="prompt",model="{served or ""}",profile="alice",upstream="main"}} 14.0'
    ]
    logged = [(line["model"], line["served_model"], line["profile"], line["client_profile"]) for line in lines]
    assert logged == [(name, served, "alice", "copilot") for name in asked]
