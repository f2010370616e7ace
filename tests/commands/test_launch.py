"""`launch` with a script in the agent's place. tests/live/test_launch.py runs the real agents."""

import json
import os
import re
import signal
import sys
import tomllib
from pathlib import Path

import aiohttp
import pytest

from tests.launching import AWKWARD_ARGUMENTS, LAUNCH, Terminal, npm_shim, processes_of, user_environment
from tests.support import CHAT, HI, free_port, run, until

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it uses /proc and pseudo-terminals")

AGENT = """\
import json, os, signal, subprocess, sys, time, urllib.request

def chat(**headers):
    headers.setdefault("Authorization", "Bearer " + os.environ["COPILOT_PROVIDER_API_KEY"])
    body = json.dumps({"model": "m", "messages": [{"role": "user", "content": "Hi"}]}).encode()
    request = urllib.request.Request(os.environ["COPILOT_PROVIDER_BASE_URL"] + "/chat/completions", body, headers)
    return json.load(urllib.request.urlopen(request))["choices"][0]["message"]["content"]

exec(os.environ.get("DO") or "print(json.dumps([sys.argv[1:], dict(os.environ)]))")
"""


@pytest.fixture
def home(tmp_path, upstream):
    upstream.pages["/props"] = {"default_generation_settings": {"n_ctx": 65536}}
    (tmp_path / "bin").mkdir()
    for name in ("claude", "codex", "copilot", "opencode"):
        (tmp_path / "bin" / name).write_text(f"#!{sys.executable}\n{AGENT}")
        (tmp_path / "bin" / name).chmod(0o755)
    return tmp_path


@pytest.fixture
def launch(home, upstream):
    def start(agent, *arguments, **variables):
        environment = user_environment(home, **variables)
        return run(*LAUNCH, agent, "--upstream", upstream.url, *arguments, env=environment, cwd=home)

    return start


@pytest.fixture
def terminal(home, upstream):
    return lambda do: Terminal([*LAUNCH, "copilot", "--upstream", upstream.url], env=user_environment(home, DO=do))


async def test_one_line_the_agents_status_and_a_log_in_a_file(launch, home):
    result = await launch("copilot-cli", "--", "-p", "--", "a b", DO="print(sys.argv[1:], chat()); sys.exit(7)")
    (log,) = home.glob(".local/state/think-proxy/*/proxy.log")
    assert (result.returncode, result.stdout) == (7, "['-p', '--', 'a b'] Hi\n")
    assert result.stderr == f"think-proxy: Copilot gets m, with a context of 65,536 tokens. Log: {log}\n"
    assert json.loads(log.read_text().splitlines()[-1])["status"] == 200 and log.parent.stat().st_mode & 0o077 == 0


async def test_an_agent_behind_an_npm_shim_gets_its_arguments_exactly(home, upstream):
    (home / "bin/copilot").rename(home / "bin/copilot.exe")
    (shim := home / "bin/copilot.cmd").write_bytes(npm_shim("copilot.exe"))
    finding_the_shim = f"import shutil; shutil.which = lambda _: {str(shim)!r}; from proxy.cli import main; main()"
    command = [sys.executable, "-c", finding_the_shim, "launch", "copilot", "--upstream", upstream.url]
    result = await run(*command, "--", *AWKWARD_ARGUMENTS, env=user_environment(home))
    assert json.loads(result.stdout)[0] == AWKWARD_ARGUMENTS


@pytest.mark.parametrize(
    ("config", "sent"),
    [("{}", None), ("{auth: {api_keys: K}, listen: {host: 192.0.2.1}, upstreams: {a: {api_key: U}}}", "Bearer U")],
)
async def test_no_key_reaches_the_server_and_no_prompt_the_users_proxy(launch, home, upstream, config, sent):
    (home / "config.yaml").write_text(config)
    do = "chat(**{'X-Api-Key': 'SECRET', 'Authorization': 'Bearer ' + os.environ['COPILOT_PROVIDER_API_KEY']})"
    result = await launch("copilot", "--config", "config.yaml", DO=do, http_proxy=f"http://127.0.0.1:{free_port()}")
    assert result.returncode == 0, result.stderr
    assert [upstream.posts[0].headers.get(name) for name in ("Authorization", "X-Api-Key")] == [sent, None]


async def test_stale_variables_go_and_the_users_no_proxy_stays(launch):
    _, variables = json.loads((await launch("copilot", COPILOT_PROVIDER_TYPE="azure", no_proxy="a, b")).stdout)
    assert "COPILOT_PROVIDER_TYPE" not in variables
    assert variables["NO_PROXY"] == variables["no_proxy"] == "a,b,127.0.0.1"


@pytest.mark.parametrize(
    "form",
    [
        pytest.param(["--settings", "mine.json"], id="a file"),
        pytest.param(["--settings=mine.json"], id="a file, with an equals sign"),
        pytest.param(["--settings", None], id="JSON in the argument"),
    ],
)
async def test_the_users_own_settings_for_claude_code_are_merged_under_ours(launch, home, form):
    mine = json.dumps({"env": {"A": "1", "ANTHROPIC_MODEL": "x"}, "permissions": {"deny": ["Bash"]}, "theme": "dark"})
    (home / "mine.json").write_text(mine, "utf-8-sig")
    (flag, file, *others), _ = json.loads((await launch("claude", "--", *(w or mine for w in form), "-c")).stdout)
    settings = json.loads(Path(file).read_text())
    assert (flag, others, settings["theme"], settings["env"]["A"]) == ("--settings", ["-c"], "dark", "1")
    assert (settings["env"]["ANTHROPIC_MODEL"], settings["permissions"]["deny"]) == ("m", ["Bash", "WebSearch"])
    assert settings["modelPicker"]["options"] == [{"model": "m", "label": "m (65,536 tokens)"}]


async def test_codex_gets_a_catalog_of_all_models_with_the_chosen_one_first(launch, upstream):
    name = 'b "\\ 🙂'
    upstream.pages["/v1/models"] = {"data": [{"id": "a"}, {"id": name}]}
    arguments, _ = json.loads((await launch("codex", "--model", name)).stdout)
    settings = tomllib.loads("\n".join(arguments[1::2]))
    models = json.loads(Path(settings["model_catalog_json"]).read_text())["models"]
    assert settings["model"] == name
    assert [(model["slug"], model["context_window"]) for model in models] == [(name, 65536), ("a", 65536)]


async def test_what_stops_a_launch_is_said_with_its_remedy(launch, upstream):
    async def refusal(*arguments, **variables):
        result = await launch(*arguments, **variables)
        assert result.returncode and not result.stdout and "Traceback" not in result.stderr
        return result.stderr

    assert "npm install -g @anthropic-ai/claude-code" in await refusal("claude", PATH="/nowhere")
    assert "think-proxy setup vscode" in await refusal("vscode")
    assert "go after --" in await refusal("claude", "--resume")
    assert "--settings cannot be read" in await refusal("claude", "--", "--settings", "absent.json")
    assert "No model server answers" in await refusal("claude", "--upstream", f"127.0.0.1:{free_port()}")
    upstream.pages["/props"] = {"default_generation_settings": {"n_ctx": 8192}}
    assert "--ctx-size 65536" in await refusal("claude")
    upstream.pages["/v1/models"] = {"data": [{"id": "a"}, {"id": "b"}]}
    assert "--model NAME: a, b" in await refusal("claude")


async def test_the_user_picks_a_model(terminal, upstream):
    upstream.pages["/v1/models"] = {"data": [{"id": "first"}, {"id": "second"}]}
    with terminal("print('using', os.environ['COPILOT_MODEL'])") as user:
        await user.shows("1 first 2 second Which model?")
        user.type("9\n2\n")
        await user.shows("using think-proxy/second")


async def test_ctrl_c_reaches_the_agent_and_spares_the_proxy(terminal):
    do = "try: print('ready'); time.sleep(60)\nexcept KeyboardInterrupt: time.sleep(0.3); print('then', chat())"
    with terminal(do) as user:
        await user.shows("ready")
        user.type("\x03")
        await user.shows("then Hi")
        assert await user.status() == 0


@pytest.mark.parametrize(
    ("ending", "status"),
    [("ctrl-c", 130), ("closed terminal", 129), ("terminate", 143), ("kill the launcher", -9), ("kill the agent", 137)],
)
async def test_no_process_is_left(terminal, home, ending, status):
    child = "subprocess.Popen(['nohup', 'sleep', '60'], stdout=-3); "
    with terminal(
        f"{child}open({str(home / 'pid')!r}, 'w').write(str(os.getpid())); print('ready'); time.sleep(60)"
    ) as user:
        await user.shows("ready")
        {
            "ctrl-c": lambda: user.type("\x03"),
            "closed terminal": user.close,
            "terminate": user.process.terminate,
            "kill the launcher": user.process.kill,
            "kill the agent": lambda: os.kill(int((home / "pid").read_text()), signal.SIGKILL),
        }[ending]()
        assert await user.status() == status
        await until(lambda: not processes_of(home))


@pytest.fixture
async def running(home, upstream):
    """A launch that waits, with an upstream's key to spend. Gives a client without a key, and the user's terminal."""
    config = {"upstreams": {"u": {"url": upstream.url, "api_key": "U"}}, "inspector": True}
    (home / "config.yaml").write_text(json.dumps(config | {"auth": {"allowed_hosts": ["mine.example"]}}))
    port = free_port()
    command = [*LAUNCH, "copilot", "--config", home / "config.yaml", "--port", port]
    with Terminal(command, env=user_environment(home, DO="print('ready'); time.sleep(60)")) as user:
        await user.shows("ready")
        async with aiohttp.ClientSession(
            f"http://127.0.0.1:{port}", cookie_jar=aiohttp.CookieJar(unsafe=True)
        ) as client:
            yield client, user


async def test_another_user_gets_nothing_from_the_upstream_or_the_inspector(running, upstream):
    client, _ = running
    upstream.requests.clear()
    posts = [CHAT, "/v1/embeddings", "/api/show", "/_proxy/", "/_proxy/inspect/../../v1/embeddings"]
    gets = ["/", "/props", "/api/tags", "/_proxy/", "/_proxy/models", "/_proxy/ready", "/_proxy/inspect/requests"]
    for headers in ({}, {"Authorization": "Bearer wrong"}):
        responses = [await client.post(path, json=HI, headers=headers) for path in posts]
        responses += [await client.get(path, headers=headers) for path in gets]
        assert [response.status for response in responses] == [401] * len(responses)
    assert not upstream.requests
    assert (await client.get("/_proxy/health")).status == 200


async def test_the_owner_opens_the_inspector_with_a_key_that_only_a_private_file_shows(running, home):
    client, user = running
    key_file = Path(re.search(r"keyin(.*?)\)", user.text)[1])
    key = key_file.read_text().strip()
    assert key_file.stat().st_mode & 0o077 == 0
    headers = {"Authorization": f"Bearer {key}", "Host": "mine.example"}
    assert (await client.get("/_proxy/inspect/requests", headers=headers)).status == 200

    response = await client.get("/_proxy/inspect/requests", headers={"Authorization": f"Bearer {key}"})
    assert list(response.cookies) == [f"think_proxy_{response.url.port}"]  # or two launches would share one
    assert "Upstreams" in await (await client.get("/_proxy/")).text()
    assert (await client.post(CHAT, json=HI)).status == 401  # the cookie opens only the pages

    command_lines = [Path(f"/proc/{number}/cmdline").read_text() for number in processes_of(home)]
    assert key not in "".join([user.text, key_file.with_name("proxy.log").read_text(), *command_lines])


async def test_the_configs_own_key_opens_the_proxy_too(launch, home, upstream):
    (home / "config.yaml").write_text("auth: {api_keys: K}")
    result = await launch("copilot", "--config", "config.yaml", DO="print(chat(Authorization='Bearer K'))")
    assert result.stdout == "Hi\n"
    assert "Authorization" not in upstream.posts[0].headers


async def test_the_users_inline_config_for_opencode_is_merged_under_ours(launch):
    mine = """{
        // the last rule that matches wins
        "permission": {"bash": {"git *": "allow", "*": {env:VERDICT}, "cat *": "ask"},},
        "model": "other/x", "username": "{file:~/näme} {env:UNSET}",
        "provider": {"think-proxy": {"options": {"timeout": 5, "baseURL": "elsewhere"}}}, /* a comma follows */
    }"""
    _, variables = json.loads((await launch("opencode", OPENCODE_CONFIG_CONTENT=mine, VERDICT='"deny"')).stdout)
    merged = json.loads(variables["OPENCODE_CONFIG_CONTENT"])
    assert list(merged["permission"]["bash"].items()) == [("git *", "allow"), ("*", "deny"), ("cat *", "ask")]
    assert "{file:~/näme} {env:UNSET}" in variables["OPENCODE_CONFIG_CONTENT"]
    options = merged["provider"]["think-proxy"]["options"]
    assert (merged["model"], options["timeout"]) == ("think-proxy/m", 5)
    assert options["baseURL"].startswith("http://127.0.0.1:")


@pytest.mark.parametrize(
    ("mine", "cause"),
    [
        pytest.param('{"key": "SECRET",\n"a" 1}', 'line 2 Unexpected "1" at column 5', id="a missing colon"),
        pytest.param('["SECRET"]', "must be a JSON object", id="a list"),
    ],
)
async def test_an_inline_config_that_cannot_be_read_stops_opencode(launch, mine, cause):
    result = await launch("opencode", OPENCODE_CONFIG_CONTENT=mine)
    assert (result.returncode, result.stdout) == (1, "")
    assert "OPENCODE_CONFIG_CONTENT" in result.stderr and cause in result.stderr
    assert "SECRET" not in result.stderr


async def test_paths_in_the_users_settings_for_claude_code_keep_their_meaning(launch, home):
    rules = ["Read(/a/**)", "Edit(//b)", "Read(./c)", "Bash(/bin/rm *)"]
    mine = {"permissions": {"ask": rules}, "sandbox": {"filesystem": {"denyRead": ["./a", "/b", "~/c"]}}}
    mine["sandbox"]["credentials"] = {"files": [{"path": "token", "mode": "deny"}]}
    (home / "mine.json").write_text(json.dumps(mine))
    (_, file), _ = json.loads((await launch("claude", "--", "--settings", "mine.json")).stdout)
    settings = json.loads(Path(file).read_text())
    assert settings["permissions"]["ask"] == [f"Read(/{home}/a/**)", *rules[1:]]
    assert settings["sandbox"]["filesystem"]["denyRead"] == [f"{home}/a", "/b", "~/c"]
    assert settings["sandbox"]["credentials"]["files"] == [{"path": f"{home}/token", "mode": "deny"}]


async def test_hosts_that_claude_codes_settings_keep_from_a_proxy_stay_so(launch, home):
    (home / ".claude").mkdir()
    (home / ".claude/settings.json").write_text('{"env": {"NO_PROXY": "in-file"}}')
    result = await launch("claude", "--", "--settings", '{"env": {"no_proxy": "in-flag"}}', NO_PROXY="in-shell")
    (_, file), _ = json.loads(result.stdout)
    hosts = json.loads(Path(file).read_text())["env"]["NO_PROXY"].split(",")
    assert set(hosts) == {"in-shell", "in-file", "in-flag", "127.0.0.1"}
