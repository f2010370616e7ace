import json
import shlex
import tomllib

import pytest

from tests.support import free_port, think_proxy


async def test_it_prints_live_names_and_limits_and_writes_no_file(upstream, tmp_path):
    upstream.pages["/props"] = {"default_generation_settings": {"n_ctx": 40000}, "modalities": {"vision": True}}
    result = await think_proxy("setup", "vscode", "--upstream", upstream.url, "--port", 7, cwd=tmp_path)
    (model,) = json.loads(result.stdout)[0]["models"]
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
        ("vscode", '"id": "big"', "'little' as chat.utilityModel"),
        ("copilot-cli", "COPILOT_MODEL=big", "no setting for a small model"),
    ],
)
async def test_a_small_model(upstream, client, main, side):
    upstream.pages["/v1/models"] = {"data": [{"id": "little"}, {"id": "big"}]}
    result = await think_proxy("setup", client, "--upstream", upstream.url, "--small-model", "little")
    assert main in result.stdout and side in result.stdout + result.stderr
