import json
import os
import subprocess

import pytest
from aiohttp import web

from tests.support import CHAT, STREAM, chat, environment, free_port, stream, think_proxy


async def check(tmp_path, config, *flags):
    (tmp_path / "config.yaml").write_text(json.dumps(config))
    result = await think_proxy("check", "--config", tmp_path / "config.yaml", *flags)
    result.rows = [" ".join(line.split()) for line in result.stdout.splitlines()]
    return result


async def test_the_tables(tmp_path, upstream):
    config = {
        "upstreams": {"gpu": {"url": upstream.url, "api_key": "SECRET"}},
        "defaults": {"stop": "END"},
        "routes": [{"match": {"model": "q*"}, "think": False}],
        "profiles": {"mine": {"api_keys": "SECRET", "stop": "X"}},
    }
    result = await check(tmp_path, config)
    assert result.returncode == 0 and "SECRET" not in result.stdout
    assert {
        f"gpu {upstream.url} m ok",
        'routes[0] model: ["q*"] gpu stop: ["END"]',
        "think: false",
        'mine /p/mine/ stop: ["X"]',
    } <= {*result.rows}


async def test_an_upstream_that_is_down_or_lacks_a_stated_model_is_a_problem(tmp_path, upstream):
    result = await check(tmp_path, {"upstreams": {"a": upstream.url, "b": f"127.0.0.1:{free_port()}"}})
    assert result.returncode == 1 and "FAILED: Cannot reach" in result.stdout
    result = await check(tmp_path, {"upstreams": {"a": {"url": upstream.url, "models": {"q": "typo"}}}})
    assert result.returncode == 1 and "does not list ['q']" in result.stdout


@pytest.mark.parametrize(
    ("script", "status", "finding"),
    [
        pytest.param(stream({"reasoning": "a"}), 0, "split:", id="a field of its own"),
        pytest.param(stream("\n<th", "ink>"), 0, "inline:", id="an opening tag"),
        pytest.param(stream("a</th", "ink>b"), 0, "opened by the template", id="only a closing tag"),
        pytest.param(stream("5"), 0, "no reasoning", id="no thought"),
        pytest.param(stream("a", finish="length"), 0, "unclear:", id="cut before any tag"),
        pytest.param(web.Response(status=500, text="out of memory"), 1, "FAILED: out of memory", id="an error"),
    ],
)
async def test_the_probe(tmp_path, upstream, script, status, finding):
    upstream.probe_script, upstream.pages["/v1/models"] = script, {"data": [{"id": "m[1]\x1b"}]}
    result = await check(tmp_path, {"upstreams": {"u": upstream.url}}, "--probe")
    assert result.returncode == status and finding in result.stdout
    assert "(1 of 1)" in result.stderr and "\x1b" not in result.stdout + result.stderr


async def test_it_is_the_probe_that_the_proxy_sends(tmp_path, upstream, serve):
    await chat(await serve())
    await check(tmp_path, {"upstreams": {"u": upstream.url}}, "--probe")
    assert upstream.probes[0].body == upstream.probes[1].body


@pytest.mark.parametrize(
    ("splits", "think", "status", "advice"),
    [
        pytest.param(True, {"opened": True}, 1, "PROBLEM: remove `splits_reasoning`", id="said to split"),
        pytest.param(False, {"opened": False}, 1, "PROBLEM: remove `opened: false`", id="said not to be opened"),
        pytest.param(False, False, 1, "PROBLEM: remove `think: false`", id="no think blocks"),
        pytest.param(False, {"opened": True}, 0, "The proxy handles", id="a true setting"),
    ],
)
async def test_a_setting_that_would_leak_the_thought_is_a_problem(tmp_path, upstream, splits, think, status, advice):
    upstream.probe_script = stream("a</think>b")
    config = {"upstreams": {"u": {"url": upstream.url, "splits_reasoning": splits}}, "defaults": {"think": think}}
    result = await check(tmp_path, config, "--probe")
    assert result.returncode == status and advice in result.stdout


async def test_a_refused_key_a_dead_route_and_a_dangling_alias(tmp_path, upstream):
    async def locked(request):
        return web.Response(status=401)

    alias = {"match": {"model": "fast"}, "request": {"set": {"model": "gone"}}}
    routes = [{"match": {"path": "/infill"}}, alias, {"match": {"model": "q*"}}, {"match": {"model": "qwen*"}}, {}]
    config = {"upstreams": {"u": {"url": upstream.url, "api_key": "k"}}, "routes": routes}
    notes = [row for row in (await check(tmp_path, config)).rows if row.startswith("Note")]
    assert len(notes) == 2 and "routes[3] is never reached" in notes[0] and "`gone`" in notes[1]
    upstream.pages["/props"] = locked
    result = await check(tmp_path, config)
    assert result.returncode == 1 and "check its `api_key`" in result.stdout


async def test_a_closed_pipe_brings_no_traceback(upstream):
    reading, writing = os.pipe()
    os.close(reading)
    options = {"capture_output": False, "stdout": writing, "stderr": subprocess.PIPE}
    result = await think_proxy("check", "--upstream", upstream.url, env=environment(PYTHONUNBUFFERED=""), **options)
    os.close(writing)
    assert result.stderr == ""


TO_REAL = {"request": {"set": {"model": "real"}}}


@pytest.mark.parametrize(
    ("config", "prefix"),
    [({"routes": [{"match": {"model": "fast"}, **TO_REAL}]}, ""), ({"routes": [], "profiles": {"p": TO_REAL}}, "/p/p")],
    ids=["alias", "profile"],
)
async def test_the_model_behind_an_alias_is_probed(tmp_path, upstream, serve, config, prefix):
    """The upstream lists `m`, but like llama-server it takes any name."""
    upstream.script = stream("a</think>b")
    upstream.probe_script = lambda body: stream("a</think>2" if body["model"] == "real" else "2")
    assert (await chat(await serve(**config), STREAM | {"model": "fast"}, prefix + CHAT)).content == "b"
    rows = (await check(tmp_path, config | {"upstreams": {"u": upstream.url}}, "--probe")).rows
    assert any("-> real opened by the template" in row for row in rows)


async def test_the_probe_tries_thinking_off_and_takes_one_model(tmp_path, upstream):
    upstream.pages["/v1/models"] = {"data": [{"id": "m"}, {"id": "other"}]}
    upstream.probe_script = lambda body: stream("a</think>b" if body.get("think") is False else "5")
    result = await check(tmp_path, {"upstreams": {"u": upstream.url}}, "--probe", "--model", "m")
    assert "with thinking off, opened" in result.stdout and [
        json.loads(one.body)["model"] for one in upstream.probes
    ] == ["m", "m"]
    assert (await check(tmp_path, {"upstreams": {"u": upstream.url}}, "--probe", "--model", "typo")).returncode == 1
