import json
import shlex
import tomllib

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
