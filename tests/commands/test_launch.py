"""`launch` with a script in the agent's place. tests/live/test_launch.py runs the real agents."""

import json
import os
import signal
import sys
import tomllib
from pathlib import Path

import pytest

from tests.launching import LAUNCH, Terminal, processes_of, user_environment
from tests.support import free_port, run, until

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it uses /proc and pseudo-terminals")

AGENT = """\
import json, os, signal, subprocess, sys, time, urllib.request

def chat(**headers):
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
    _, variables = json.loads((await launch("copilot", COPILOT_PROVIDER_WIRE_MODEL="x", no_proxy="a, b")).stdout)
    assert "COPILOT_PROVIDER_WIRE_MODEL" not in variables
    assert variables["NO_PROXY"] == variables["no_proxy"] == "a,b,127.0.0.1"


@pytest.mark.parametrize("form", [["--settings", "mine.json"], ["--settings=mine.json"], ["--settings", None]])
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
        await user.shows("using second")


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


@pytest.mark.parametrize(
    ("agent", "file", "before", "after", "left"),
    [
        ("claude", ".claude/settings.json", '{"model":"opus"}', '{"model": "m"}', '{"model":"opus"}'),
        ("claude", ".claude/settings.json", "{}", '{"model": "m", "a": 1}', '{\n  "a": 1\n}\n'),
        ("claude", ".claude/settings.json", "{}", '{"model": "opus"}', '{"model": "opus"}'),
        (
            "codex",
            ".codex/config.toml",
            'model = "gpt"  # mine\n[a]\nmodel_reasoning_effort = "high"\n',
            'model = "m"\nmodel_reasoning_effort = "none"\n[a]\nmodel_reasoning_effort = "high"\n[b]\n',
            'model = "gpt"  # mine\n[a]\nmodel_reasoning_effort = "high"\n[b]\n',
        ),
    ],
)
async def test_a_local_model_does_not_stay_the_users_default(launch, home, agent, file, before, after, left):
    (home / file).parent.mkdir()
    (home / file).write_text(before)
    await launch(agent, DO=f"open({file!r}, 'w').write({after!r})")
    assert (home / file).read_text() == left
