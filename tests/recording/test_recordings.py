"""Recording through the proxy, and replaying what it wrote."""

import asyncio
import errno
import json
import os
import threading
from pathlib import Path
from unittest.mock import Mock

import aiohttp
import pytest
from aiohttp import web

from proxy.recording import folder as folder_module
from proxy.recording.format import decode
from proxy.recording.replay import replay
from tests.apis.reading import QUESTIONS, TOOLS
from tests.server.test_process import posix
from tests.support import (
    CHAT,
    HI,
    READ_TOOL,
    STREAM,
    chat,
    chunk,
    config_of,
    event,
    free_port,
    stream,
    think_proxy,
    until,
)

VERSION_1 = Path(__file__).parent / "version-1.json"
CALL = '<tool_call>{"name": "read", "arguments": {"path": "a"}}</tool_call>'
WRONG_CALL = CALL.replace("read", "open")


def refusal(status=400):
    return web.json_response({"error": {"message": "Roles must alternate"}}, status=status)


# What the upstream answers to one request after another.
SCRIPTS = {
    "a thought and a call": lambda: [stream("<think>é</think>", CALL)],
    "a mend": lambda: [refusal(), stream("Hi")],
    "a further try": lambda: [stream(WRONG_CALL), stream(CALL)],
    "a further try that breaks off": lambda: [stream("Look.", WRONG_CALL), [chunk("Half"), 0.05, "cut"]],
    "an error that a further try does not make good": lambda: [
        [chunk("Look."), event({"error": {"code": 500, "message": "Failed to parse input at pos 3"}})],
        refusal(409),
    ],
    "a cut thought": lambda: [stream("<think>", *["and so on "] * 600), stream("Hi")],
    "a refusal": lambda: [refusal(409)],
    "an error in the middle": lambda: [[chunk("Half"), event({"error": "crashed"})]],
    "a cut stream": lambda: [[chunk("Half"), 0.05, "cut"]],
    "bytes that are no text": lambda: [[b"data: \xff\xfe\n\n"]],
}


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "recordings"


async def recordings(folder, count=1):
    await until(lambda: len(list(folder.glob("think-proxy-*.json"))) == count)
    return sorted(folder.glob("think-proxy-*.json"))


async def replayed(file, **config):
    return await replay(decode(file.read_bytes()), config_of(config))


@pytest.mark.parametrize("is_streamed", [pytest.param(True, id="streamed"), pytest.param(False, id="whole")])
@pytest.mark.parametrize("path", QUESTIONS)
@pytest.mark.parametrize("script", SCRIPTS)
async def test_a_replay_under_the_same_rules_gives_the_same(serve, upstream, folder, script, path, is_streamed):
    answers = SCRIPTS[script]()
    count, upstream.script = len(answers), lambda body: answers.pop(0) if "messages" in body else refusal(404)
    turns = {"input": HI["messages"] * 2, "store": False} if "responses" in path else {"messages": HI["messages"] * 2}
    body = {"model": "m", "stream": is_streamed, "tools": TOOLS[path], **turns}
    sent = await (await (await serve(record=str(folder))).post(path, json=body)).text()
    (file,) = await recordings(folder)
    then, now = decode(file.read_bytes()), await replayed(file)
    assert (json.loads(then.request.body), then.response) == (body, sent)
    assert [json.loads(one.request) for one in then.attempts[0].exchanges] == upstream.bodies[-count:]
    assert (now.got, now.why, now.caveats) == (then.got, then.why, [])


async def test_a_replay_knows_what_the_probe_had_found_and_follows_a_failover(serve, upstream, folder):
    config = {
        "upstreams": {"down": f"127.0.0.1:{free_port()}", "up": upstream.url},
        "routes": [{"upstream": ["down", "up"]}],
    }
    upstream.script = upstream.probe_script = stream("plan", "</think>Hi")
    await chat(await serve(record=str(folder), **config))
    (choice,) = (await replayed((await recordings(folder))[0], **config)).got.choices
    assert (choice.reasoning, choice.answer) == ("plan", "Hi")


async def test_a_reply_that_the_client_left_is_kept_as_far_as_it_came(serve, upstream, folder):
    upstream.script = [chunk("Half"), asyncio.Event()]
    (await (await serve(record=str(folder))).post(CHAT, json=STREAM)).close()
    (file,) = await recordings(folder)
    now = await replayed(file)
    assert (now.got.choices[0].answer, now.got.choices[0].finish) == ("Half", None) and "client left" in now.why[0]
    assert now.got == decode(file.read_bytes()).got


@posix
async def test_the_command_records_and_a_setting_can_be_tried(command, upstream, folder, tmp_path):
    proxy, upstream.script = command("--upstream", upstream.url, "--record", folder), stream("plan</think>Hi\x1b[2J")
    async with aiohttp.ClientSession(proxy.url) as client:
        await chat(client)
    (file,) = await recordings(folder)
    assert await until(lambda: proxy.log("recording is on"))
    assert (file.stat().st_mode & 0o777, folder.stat().st_mode & 0o777) == (0o600, 0o700)
    same = (await think_proxy("replay", file)).stdout
    assert "the same as it got then" in same and "that nothing opened" in same and "\x1b" not in same
    (config := tmp_path / "try.yaml").write_text("defaults: {think: {opened: true}, reasoning: on}")
    other = (await think_proxy("replay", file, "--config", config)).stdout
    assert "-  plan</think>Hi" in other and "+  Hi" in other and "would differ in chat_template_kwargs" in other


async def test_no_key_is_kept(serve, upstream, folder):
    keys = ["proxy-key-0123", "upstream-key-0123", "clients-own-key-0123"]
    upstream.script = stream(keys[1], keys[2])
    config = {"upstreams": {"u": {"url": upstream.url, "api_key": keys[1]}}, "auth": {"api_keys": keys[0]}}
    client, headers = await serve(record=str(folder), **config), {"X-Api-Key": keys[0], "Authorization": keys[2]}
    await chat(client, STREAM | {"user": keys[0]}, f"{CHAT}?key=in-the-query", headers=headers)
    text = (await recordings(folder))[0].read_text()
    assert [key for key in (*keys, "in-the-query") if key in text] == []


async def test_a_key_that_is_spread_over_events_is_not_kept(serve, upstream, folder, capsys):
    client, upstream.script = await serve(record=str(folder)), stream("a-long-", "key-0123")
    await chat(client, headers={"X-Api-Key": "a-long-key-0123"})
    await until(lambda: not client.proxy.open_requests)
    await client.proxy.aclose()
    assert not folder.exists() and "wrote a key" in capsys.readouterr().out


async def test_a_short_key_is_masked_only_in_errors(serve, upstream, folder):
    upstream.script, body = [chunk("none"), event({"error": "bad key none"})], STREAM | {"error": "none"}
    await chat(await serve(record=str(folder)), body, headers={"Authorization": "Bearer none"})
    then = decode((await recordings(folder))[0].read_bytes())
    reply = then.attempts[0].exchanges[0].reply
    assert json.loads(then.request.body) == body and '"none"' in reply and "bad key ****" in reply


@posix
async def test_the_home_of_no_user_fails_no_request(serve, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert (await chat(await serve(record="~no-such-user"), HI)).content == "Hi"
    await recordings(tmp_path / "~no-such-user")


async def test_only_its_own_oldest_recordings_make_room(serve, folder):
    folder.mkdir()
    (others := folder / "a-bug.json").write_text("x" * 50_000)
    client, ids = await serve(record=str(folder), limits={"recorded_bytes": 10_000}), []
    for _ in range(8):
        ids.append((await chat(client)).headers["X-Request-Id"])
        await until(lambda: list(folder.glob(f"*{ids[-1]}.json")))
    kept = sorted(folder.glob("think-proxy-*"))
    assert 1 < len(kept) < 8 and [file.stem[-12:] for file in kept] == ids[-len(kept) :]
    assert sum(file.stat().st_size for file in kept) <= 10_000 and others.exists()


async def test_a_stalled_and_then_full_disk_costs_only_a_warning(serve, folder, monkeypatch, capsys):
    def write(file, data):
        goes_on.wait()
        raise OSError(errno.ENOSPC, "No space left on device")

    goes_on, client = threading.Event(), await serve(record=str(folder))
    monkeypatch.setattr(folder_module, "_write_for_its_owner", write)
    try:
        assert [(await chat(client)).content for _ in range(3)] == ["Hi"] * 3
    finally:
        goes_on.set()
    await client.proxy.aclose()
    assert capsys.readouterr().out.count("No space left") == 3


@pytest.mark.parametrize("file", sorted(VERSION_1.parent.glob("belief-*.json")), ids=lambda file: file.stem)
async def test_a_file_with_a_belief_and_no_finding_replays_to_its_answer(file):
    then, now = decode(file.read_bytes()).got, (await replayed(file)).got
    assert now.choices[0].answer.endswith(then.choices[0].answer)


async def test_version_1_is_read():
    now = await replayed(VERSION_1)
    assert (now.got.choices[0].reasoning, now.got.choices[0].calls) == ("plan", [("read", '{"path": "a"}')])
    assert "There is no tool `open`" in " ".join(now.why)


@pytest.mark.parametrize(
    ("damage", "named"),
    [
        pytest.param(lambda text: text[:200], "damaged", id="cut off"),
        pytest.param(lambda text: "[]", "no recording", id="a list"),
        pytest.param(
            lambda text: text.replace('"version": 1', '"version": 2'), "a later think-proxy", id="a later version"
        ),
        pytest.param(
            lambda text: text.replace('"status": 200', '"status": "ok"'), "exchanges[1].status", id="a wrong type"
        ),
        pytest.param(lambda text: text.replace(CHAT, "/api/embed"), "no generation", id="another endpoint"),
    ],
)
async def test_a_damaged_file_gets_a_clear_error(tmp_path, damage, named):
    (file := tmp_path / "file.json").write_text(damage(VERSION_1.read_text()))
    result = await think_proxy("replay", file)
    assert result.returncode == 2 and named in result.stderr and "Traceback" not in result.stderr


@pytest.mark.parametrize(
    ("script", "fields", "rules", "why"),
    [
        pytest.param(
            stream(CALL), {"tools": []}, {}, "left as text, since the request declares no tools", id="no tools"
        ),
        pytest.param(stream(CALL), {}, {"recover_tool_calls": False}, "`recover_tool_calls` is off", id="recovery off"),
        pytest.param(stream(CALL[:30], finish="length"), {}, {}, "cut before the call was complete", id="a cut call"),
        pytest.param(stream(f"See {CALL} for one."), {}, {}, "amid prose", id="a call amid prose"),
        pytest.param(stream(f"See {CALL} for", finish="length"), {}, {}, "amid prose", id="a call amid cut prose"),
        pytest.param(
            stream("<function=read><parameter=path>a</parameter>"),
            {"stop": "Z"},
            {},
            "a stop string may have cut it",
            id="a stop string",
        ),
        pytest.param(
            stream(f"<think>I will {CALL} soon</think>Done."),
            {},
            {},
            "stayed in the thought",
            id="a call in the thought",
        ),
        pytest.param(stream("<think>a</think>"), {"tools": []}, {}, "no answer. `promote_reasoning", id="no answer"),
        pytest.param(stream(f"Like so:\n```\n{CALL}\n```"), {}, {}, "stands in code", id="a call in code"),
        pytest.param(
            stream(WRONG_CALL),
            {},
            {},
            "asked again, since a call was not valid. There is no tool `open`",
            id="asked again",
        ),
        pytest.param(stream(WRONG_CALL), {}, {}, "No further try did better", id="no better try"),
        pytest.param(
            stream(CALL.replace("read", "READ")), {}, {}, "repaired, since its tool's name", id="a repaired name"
        ),
        pytest.param(stream(CALL), {}, {"tools_as_text": "always"}, "went to the model as text", id="tools as text"),
    ],
)
async def test_the_inspector_says_why(serve, upstream, script, fields, rules, why):
    client, upstream.script = await serve(inspector=True, defaults=rules), script
    await chat(client, STREAM | {"tools": [READ_TOOL]} | fields)
    assert why in " ".join((await (await client.get("/_proxy/inspect/requests")).json())["chosen"]["why"])


async def test_another_sites_refused_request_is_not_recorded(serve, upstream, folder):
    client, upstream.script = await serve(record=str(folder)), lambda body: refusal(403)
    await chat(client, headers={"Origin": "https://site.example"})
    own = (await chat(client)).headers["X-Request-Id"]
    await until(lambda: list(folder.glob(f"*{own}.json")))
    assert len(list(folder.iterdir())) == 1


@pytest.mark.parametrize("key", ["SECRET", "KEY"])
@pytest.mark.parametrize(
    "error",
    [
        pytest.param('data: {"id": "c", "error": {"message": "bad:\\n%s"}}', id="after an escaped line break"),
        pytest.param('data: {"choices": [{"error": {"message": "bad %s"}}]}', id="in a choice"),
        pytest.param('data: {"object": "error", "message": "bad %s"}', id="an error object"),
        pytest.param('event: error\ndata: {"message": "bad %s"}', id="an error event"),
    ],
)
async def test_a_short_key_is_masked_in_any_error_within_a_stream(serve, upstream, folder, key, error):
    upstream.script = [chunk("a"), f"{error % key}\n\n".encode()]
    await chat(await serve(record=str(folder), upstreams={"u": {"url": upstream.url, "api_key": key}}))
    assert key not in (await recordings(folder))[0].read_text()


async def test_a_key_that_only_a_first_try_spreads_over_events_is_not_kept(serve, upstream, folder, capsys):
    replies = [stream(*WRONG_CALL.replace('"a"', '"a-long-key-0123"')), stream(CALL)]
    client = await serve(record=str(folder), upstreams={"u": {"url": upstream.url, "api_key": "a-long-key-0123"}})
    upstream.script = lambda body: replies.pop(0)
    assert (await chat(client, STREAM | {"tools": [READ_TOOL]})).calls == [["read", '{"path": "a"}']]
    await until(lambda: not client.proxy.open_requests)
    await client.proxy.aclose()
    assert not folder.exists() and "wrote a key" in capsys.readouterr().out


async def test_the_folder_is_read_again_only_after_someone_else_changed_it(serve, folder, monkeypatch):
    async def record():
        own = (await chat(client)).headers["X-Request-Id"]
        await until(lambda: any(own in name for name in os.listdir(folder) if name.endswith("json")))
        await asyncio.sleep(0.05)

    folder.mkdir()
    client, scan = await serve(record=str(folder)), Mock(wraps=os.scandir)
    monkeypatch.setattr(os, "scandir", scan)
    for _ in range(3):
        await record()
    assert scan.call_count == 1
    (folder / os.listdir(folder)[0]).unlink()
    await record()
    assert scan.call_count == 2


async def test_a_key_that_one_of_several_choices_spreads_is_not_kept(serve, upstream, folder):
    client = await serve(record=str(folder))
    upstream.script = [chunk("a-long-"), chunk("other", "stop", index=1), chunk("key-0123", "stop")]
    await (await client.post(CHAT, json=STREAM | {"n": 2}, headers={"X-Api-Key": "a-long-key-0123"})).read()
    await until(lambda: not client.proxy.open_requests)
    await client.proxy.aclose()
    assert not folder.exists()
