import asyncio
import re
import socket

import aiohttp
import pytest
from aiohttp import web

from tests.server.test_process import posix
from tests.support import (
    ROOT,
    STREAM,
    chat,
    environment,
    program,
    read,
    require_isolation,
    run,
    stream,
    think_proxy,
    until,
)


async def test_flags_beat_the_environment_which_beats_the_file(command, upstream):
    upstream.script = stream("a GO b END c")
    config = {"listen": {"host": "nowhere.invalid"}, "upstreams": {"u": "127.0.0.1:1"}, "defaults": {"stop": "b"}}
    env = {"THINK_PROXY_HOST": "127.0.0.1", "THINK_PROXY_UPSTREAM": upstream.url, "THINK_PROXY_PORT": "no port"}
    proxy = command("--start-string", "never", "--start-string", "GO", "--stop", "END", config=config, env=env)
    async with aiohttp.ClientSession(proxy.url) as client:
        assert (await chat(client)).content == " b "


@pytest.mark.parametrize("port", [8080, 9931, 11434])
@pytest.mark.parametrize("flags", [[], ["--config", str(ROOT / "config.example.yaml")]], ids=["bare", "example"])
async def test_the_default_upstreams(command, new_upstream, port, flags):
    require_isolation()
    await new_upstream(port)
    proxy = command(*flags, env={} if port == 8080 else {"LLAMA_URL": f"127.0.0.1:{port}"})
    async with aiohttp.ClientSession(proxy.url) as client:
        assert (await chat(client)).content == "Hi"
        assert (await (await client.get("/api/tags")).json())["models"][0]["model"] == "m"


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        pytest.param(["--config", "missing.yaml"], "missing.yaml: cannot be read", id="a missing file"),
        pytest.param(
            ["--config", "bad.yaml"],
            "bad.yaml:2: defaults.stopp: unknown key; did you mean `stop`?",
            id="a typo in a key",
        ),
        pytest.param(["check", "--config", "bad.yaml"], "bad.yaml:2:", id="the same under check"),
        pytest.param(["--config", "bad.yaml", "setup", "vscode"], "bad.yaml:2:", id="the same under setup"),
        pytest.param(
            ["--reasoning-format", "dorp"],
            "--reasoning-format: unknown value; did you mean `drop`?",
            id="a typo in a flag's value",
        ),
        pytest.param(["--port", "TAKEN"], "Choose another with --host or --port", id="a port in use"),
        pytest.param(["--demo", "--port", "TAKEN"], "cannot listen on 127.0.0.1", id="the same under demo"),
        pytest.param(["setup", "emacs"], "invalid choice", id="an unknown client"),
    ],
)
async def test_a_mistake_is_exit_2_with_no_traceback(tmp_path, flags, named):
    (tmp_path / "bad.yaml").write_text("defaults:\n  stopp: a\n")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        flags = [taken.getsockname()[1] if flag == "TAKEN" else flag for flag in flags]
        result = await think_proxy(*flags, cwd=tmp_path)
    assert result.returncode == 2 and named in result.stderr and "Traceback" not in result.stderr


async def test_a_warning_beyond_loopback_without_keys(command):
    require_isolation()
    for config, warnings in [({}, 1), ({"auth": {"api_keys": "k"}}, 0)]:
        proxy = command("--host", "0.0.0.0", config=config)
        async with aiohttp.ClientSession(proxy.url) as client:
            await client.get("/_proxy/health")
        await proxy.stop()
        assert len(proxy.log("listening beyond loopback")) == warnings


@posix
async def test_the_demos_curl_lines_work_as_printed(command):
    program("curl")
    proxy = command("--demo")
    await until(lambda: "See what happened" in proxy.output.read_text())  # the last line
    lines = re.findall(r"curl .*", proxy.output.read_text())
    results = await asyncio.gather(*(run(line, shell=True, text=False, env=environment()) for line in lines))
    raw, split, cut = (read(result.stdout) for result in results)
    assert raw.content == f"<think>\n{split.reasoning}</think>\n\n{split.content}" and "scripted" in split.content
    assert (cut.reasoning, cut.content) == ("", "Paris.")


async def test_beside_llama_server_ollama_gets_the_models_that_it_lists(command, new_upstream):
    require_isolation()
    llama, ollama = await new_upstream(8080), await new_upstream(11434)
    ollama.pages["/v1/models"], ollama.script = {"data": [{"id": "qwen3:latest"}]}, stream("Ollama")
    async with aiohttp.ClientSession(command().url) as client:
        answers = [(await chat(client, STREAM | {"model": name})).content for name in ("qwen3", "m", "other")]
        assert answers == ["Ollama", "Hi", "Hi"]
        llama.script = web.Response(status=503, text="Loading model")
        assert "Loading model" in (await chat(client, STREAM | {"model": "other"})).error


@pytest.mark.parametrize(
    ("level", "logged"),
    [
        pytest.param("info", {"info", "warning"}, id="info"),
        pytest.param("WARNING", {"warning"}, id="warning, in capitals"),
        pytest.param("error", set(), id="error"),
    ],
)
@posix
async def test_the_log_level(command, level, logged):
    proxy = command("--log-level", level, "--upstream", "127.0.0.1:1")
    async with aiohttp.ClientSession(proxy.url) as client:
        assert (await chat(client)).status == 502
    await proxy.stop()
    assert {line["level"] for line in proxy.log()} == logged
