import json
import shlex
import tomllib

import pytest

from tests.launching import user_environment
from tests.support import free_port, think_proxy


async def test_it_prints_live_names_and_limits_and_writes_no_file(upstream, tmp_path):
    upstream.pages["/props"] = {"default_generation_settings": {"n_ctx": 40000}, "modalities": {"vision": True}}
    result = await think_proxy("setup", "vscode", "--upstream", upstream.url, "--port", 7, cwd=tmp_path)
    model, _for_titles = json.loads(result.stdout)[0]["models"]
    assert (model["id"], model["url"], model["vision"]) == ("m", "http://127.0.0.1:7/v1/chat/completions", True)
    assert (model["maxInputTokens"], model["maxOutputTokens"]) == (30000, 10000) and not list(tmp_path.iterdir())


async def test_a_models_name_stays_text_and_an_assumed_limit_is_said(command, upstream):
    name = "a'; $(b) \"c"
    upstream.pages["/v1/models"] = {"data": [{"id": "an-embedder"}, {"id": name}]}
    result = await think_proxy("setup", "copilot-cli", "--port", command("--upstream", upstream.url).port)
    assert f"COPILOT_MODEL={name}" in shlex.split(result.stdout) and "32768 is assumed" in result.stderr


async def test_an_upstream_that_is_down():
    result = await think_proxy("setup", "opencode", "--upstream", f"127.0.0.1:{free_port()}")
    assert (result.returncode, result.stdout) == (1, "") and "Cannot reach the upstream" in result.stderr


async def test_the_model_can_be_chosen(upstream):
    name = 'b "\\ 🙂\x7f'
    upstream.pages["/v1/models"] = {"data": [{"id": "a"}, {"id": name}]}
    chosen, unknown = [
        await think_proxy("setup", "codex", "--upstream", upstream.url, "--model", n) for n in (name, "c")
    ]
    assert tomllib.loads(chosen.stdout)["model"] == name
    assert unknown.returncode == 1 and 'no model "c"' in unknown.stderr


@pytest.mark.parametrize(
    ("client", "context", "warning"),
    [
        ("codex", 8192, "a context of 8,192 tokens, too small for Codex"),
        ("codex", 32768, None),
        ("claude-code", 32768, "a context of 32,768 tokens, too small for Claude Code"),
        ("claude-code", None, "an assumed context of 32,768 tokens, too small for Claude Code"),
        ("claude-code", 65536, None),
    ],
)
async def test_setup_and_check_warn_of_a_context_that_is_too_small(upstream, client, context, warning):
    upstream.pages["/props"] = {"default_generation_settings": {"n_ctx": context}}
    notes = (await think_proxy("setup", client, "--upstream", upstream.url)).stderr
    assert warning in notes and "--ctx-size 65536" in notes if warning else "Warning" not in notes
    checked = await think_proxy("check", "--upstream", upstream.url)
    assert checked.returncode == 0 and ("--ctx-size 65536" in checked.stdout) == (context != 65536)


@pytest.mark.parametrize(
    ("client", "main", "side"),
    [
        ("claude-code", "ANTHROPIC_MODEL=big", "ANTHROPIC_DEFAULT_HAIKU_MODEL=little"),
        ("codex", 'model = "big"', 'http_headers = { X-Proxy-Small-Model = "little" }'),
        ("opencode", '"model": "think-proxy/big"', '"small_model": "think-proxy/little"'),
        ("vscode", '"id": "big"', '"chat.utilityModel": "customendpoint/little+no-thinking"'),
        ("copilot-cli", "COPILOT_MODEL=big", "no setting for a small model"),
    ],
)
async def test_a_small_model(upstream, client, main, side):
    upstream.pages["/v1/models"] = {"data": [{"id": "little"}, {"id": "big"}]}
    result = await think_proxy("setup", client, "--upstream", upstream.url, "--small-model", "little")
    assert main in result.stdout and side in result.stdout + result.stderr


@pytest.mark.parametrize(("short", "long"), [("claude", "claude-code"), ("copilot", "copilot-cli")])
async def test_both_names_of_an_agent(upstream, short, long):
    first, second = [(await think_proxy("setup", name, "--upstream", upstream.url)).stdout for name in (short, long)]
    assert first == second and "127.0.0.1:8081" in first


async def test_what_would_beat_the_printed_lines_is_undone_or_named(upstream, tmp_path):
    (tmp_path / ".claude").mkdir()
    settings = {"env": {"ANTHROPIC_BASE_URL": "http://other", "EDITOR": "vi"}, "apiKeyHelper": "echo SECRET"}
    (tmp_path / ".claude/settings.json").write_text(json.dumps(settings))
    variables = user_environment(tmp_path, HTTP_PROXY="http://other", COPILOT_PROVIDER_API_KEY="SECRET")
    claude, copilot, opencode = [
        await think_proxy("setup", name, "--upstream", upstream.url, env=variables)
        for name in ("claude", "copilot", "opencode")
    ]
    assert "settings.json sets ANTHROPIC_BASE_URL, apiKeyHelper, and beats" in claude.stderr
    assert {"export ANTHROPIC_API_KEY=''", "export NO_PROXY=127.0.0.1"} <= set(claude.stdout.splitlines())
    assert {"unset COPILOT_PROVIDER_API_KEY", "export no_proxy=127.0.0.1"} <= set(copilot.stdout.splitlines())
    assert "HTTP_PROXY would send opencode's prompts elsewhere" in opencode.stderr
    assert "SECRET" not in claude.stdout + claude.stderr + copilot.stdout + copilot.stderr
