"""`setup vscode --write`, and what the editor then sends and is shown."""

import json
from pathlib import Path
from urllib.parse import urlsplit

import json5
import pytest
from aiohttp import web
from hypothesis import given
from hypothesis import strategies as st

from proxy.agents.vscode import user_folder
from proxy.commands.vscode.jsonc import with_value
from tests.support import CHAT, STREAM, chat, think_proxy

VS_CODE = {"User-Agent": "GitHubCopilotChat/0.79.0"}


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "User").mkdir()
    return tmp_path / "User"


@pytest.fixture
def write(upstream, folder):
    upstream.pages["/v1/models"] = {"data": [{"id": name, "context_length": 65536} for name in ("m", "other")]}
    flags = ["--write", "--user-data-dir", folder.parent, "--upstream", upstream.url]
    return lambda *more: think_proxy("setup", "vscode", *flags, *more)


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


def value_in(file):
    return json5.loads(file.read_text("utf-8-sig"))


async def test_titles_go_to_the_same_model_with_thinking_off(write, folder, serve, upstream):
    folder.rmdir()
    assert "Manage Language Models" in (await write()).stdout
    settings, (provider,) = value_in(folder / "settings.json"), value_in(folder / "chatLanguageModels.json")
    entries = {f"{provider['vendor']}/{model['id']}": model for model in provider["models"]}
    for_titles = entries[settings["chat.utilityModel"]]
    await chat(await serve(), STREAM | {"model": for_titles["id"]}, urlsplit(for_titles["url"]).path, headers=VS_CODE)
    sent = upstream.bodies[-1]
    assert (settings["chat.defaultModel"], sent["model"], sent["enable_thinking"]) == ("m", "m", False)


@pytest.mark.parametrize(
    "text",
    [
        pytest.param('{\n\t"a": 1 // one\n}\n', id="a comment after the last value"),
        pytest.param('\ufeff{\r\n  "a": 1,\r\n  /* "b": }, */\r\n}', id="a BOM, CRLF and a trailing comma"),
        pytest.param('{"a": 1, "url": "http://x/*}"}', id="one line, with a comment's marks in a string"),
        pytest.param("// nothing yet", id="only a comment"),
    ],
)
async def test_every_character_of_the_users_stays_and_a_second_run_changes_nothing(write, folder, text):
    (file := folder / "settings.json").write_bytes(text.encode())
    assert (await write()).returncode == 0
    after = file.read_bytes().decode()
    remaining = iter(after)
    assert all(character in remaining for character in text)
    assert value_in(file)["chat.defaultModel"] == "m"
    assert after.count("\r\n") == (after.count("\n") if "\r" in text else 0)
    first = contents(folder)
    assert (await write()).stdout.count("nothing to change") == 2 and contents(folder) == first


async def test_other_providers_and_the_users_edits_of_ours_stay(write, folder):
    ours = '{"name": "think-proxy", "vendor": "customendpoint", "apiKey": "${input:k}", "models": [\n'
    ours += '{"id": "m", "name": "Mine", /* small */ "maxInputTokens": 1}]}'
    (file := folder / "chatLanguageModels.json").write_text(f'[{{"name": "Cloud", "vendor": "x"}}, {ours}]')
    await write()
    cloud, provider = value_in(file)
    assert (cloud, provider["apiKey"]) == ({"name": "Cloud", "vendor": "x"}, "${input:k}")
    assert [model["name"] for model in provider["models"]] == ["Mine", "other", "m (no thinking)"]
    assert provider["models"][0]["maxInputTokens"] == 49152 and "/* small */" in file.read_text()


async def test_the_users_settings_stay_and_those_that_hide_the_model_are_named(write, folder):
    own = {"chat.defaultModel": "cloud", "chat.defaultToCopilotHarness": True, "chat.disableAIFeatures": True}
    (file := folder / "settings.json").write_text(json.dumps(own))
    said = (await write("--model", "other")).stdout
    assert value_in(file).items() >= own.items()
    assert [key for key in own if f"Warning: Your {key} stays" not in said] == []


@pytest.mark.parametrize(
    ("runs", "default", "for_titles"),
    [
        pytest.param([[], ["--model", "other"]], "other", "other", id="titles follow a new default"),
        pytest.param([["--model", "other"], []], "other", "other", id="a run with no flag keeps both"),
        pytest.param([["--model", "other"], ["--small-model", "tiny"]], "other", "tiny", id="the default stays"),
        pytest.param([["--small-model", "tiny"], ["--model", "other"]], "other", "tiny", id="the small model stays"),
    ],
)
async def test_a_flag_changes_only_its_own_choice(write, folder, upstream, runs, default, for_titles):
    upstream.pages["/v1/models"]["data"].append({"id": "tiny", "context_length": 65536})
    for flags in runs:
        assert "Warning" not in (await write(*flags)).stdout
    settings = value_in(folder / "settings.json")
    assert settings["chat.defaultModel"] == default
    assert settings["chat.utilityModel"] == f"customendpoint/{for_titles}+no-thinking"


async def test_the_settings_follow_a_server_that_now_has_another_model(write, folder, upstream):
    await write()
    upstream.pages["/v1/models"] = {"data": [{"id": "new", "context_length": 65536}]}
    said = (await write()).stdout
    settings = value_in(folder / "settings.json")
    assert (settings["chat.defaultModel"], settings["chat.utilityModel"]) == ("new", "customendpoint/new+no-thinking")
    assert 'until you remove them: ["m", "other", "m+no-thinking"]' in said


async def test_every_entry_follows_a_new_port(write, folder):
    for flags in ([], ["--small-model", "other"], ["--port", "8099"]):
        await write(*flags)
    (provider,) = value_in(folder / "chatLanguageModels.json")
    assert [urlsplit(model["url"]).port for model in provider["models"]] == [8099] * 4


async def test_nested_settings_are_the_users_too(write, folder):
    (file := folder / "settings.json").write_text('{"chat": {"defaultModel": "cloud", "agent": {"enabled": false}}}')
    said = (await write()).stdout
    assert "chat.defaultModel" not in value_in(file)
    assert "Your chat.defaultModel stays" in said and "Your chat.agent.enabled stays" in said


async def test_a_read_only_file_leaves_both_as_they_are(write, folder):
    (file := folder / "settings.json").write_text("{}")
    file.chmod(0o444)
    result = await write()
    assert (result.returncode, contents(folder)) == (1, {"settings.json": b"{}"}) and "read-only" in result.stderr


async def test_the_flag_may_name_the_folder_of_the_settings_and_a_new_one_is_pointed_out(write, folder, tmp_path):
    (file := folder / "settings.json").write_text("{}")
    assert "is new" not in (await write("--user-data-dir", folder)).stdout
    assert value_in(file)["chat.defaultModel"] == "m"
    assert "is new" in (await write("--user-data-dir", tmp_path / "typo")).stdout


@pytest.mark.parametrize(
    ("content", "cause"),
    [(b'{\n"a": 1\n"b": 2}', "line 3"), (b"[]", "an object"), (b'{\n"a": "\xe9"}', "line 2: it is not UTF-8")],
    ids=["a missing comma", "a list", "Latin-1"],
)
async def test_a_file_that_cannot_be_read_leaves_both_as_they_are(write, folder, content, cause):
    (folder / "settings.json").write_bytes(content)
    result = await write()
    assert (result.returncode, contents(folder)) == (1, {"settings.json": content})
    assert "settings.json cannot be read" in result.stderr and cause in result.stderr


async def test_a_link_is_followed(write, folder, tmp_path):
    (real := tmp_path / "dotfiles.json").write_text("{}")
    (folder / "settings.json").symlink_to(real)
    await write()
    assert (folder / "settings.json").is_symlink() and value_in(real)["chat.defaultModel"] == "m"


@pytest.mark.parametrize(
    ("platform", "variables", "expected"),
    [
        pytest.param("linux", {}, Path.home() / ".config/Code/User", id="Linux"),
        pytest.param("linux", {"XDG_CONFIG_HOME": "/c"}, Path("/c/Code/User"), id="Linux, moved by XDG"),
        pytest.param("darwin", {}, Path.home() / "Library/Application Support/Code/User", id="macOS"),
        pytest.param("win32", {"APPDATA": "/a"}, Path("/a/Code/User"), id="Windows"),
        pytest.param("win32", {"VSCODE_PORTABLE": "/p"}, Path("/p/user-data/User"), id="a portable install"),
    ],
)
def test_where_the_editor_keeps_its_files(platform, variables, expected, monkeypatch):
    monkeypatch.setattr(Path, "is_dir", lambda path: False)
    assert user_folder(variables, platform) == expected


def test_insiders_is_taken_only_where_it_is_alone(tmp_path):
    found = []
    for name in ("Code - Insiders", "Code"):
        (tmp_path / name / "User").mkdir(parents=True)
        found.append(user_folder({"XDG_CONFIG_HOME": str(tmp_path)}, "linux").parent.name)
    assert found == ["Code - Insiders", "Code"]


words = st.text('a"/*\\{},: ', max_size=4)
values = st.recursive(words | st.integers(0, 9), lambda inner: st.lists(inner, max_size=2), max_leaves=3)


@given(st.dictionaries(words, values, max_size=3), words, values, st.sampled_from([None, 2]))
def test_setting_a_value_changes_no_other(document, key, value, indent):
    text = with_value(json.dumps(document, indent=indent), [key], value)
    assert json.loads(text) == document | {key: value}


async def test_only_vs_code_gets_a_servers_failure_as_plain_words_under_the_status_that_it_shows(serve, upstream):
    upstream.script = lambda body: web.json_response({"error": {"message": "Loading model"}}, status=503)
    client = await serve()
    response = await client.post(CHAT, json=STREAM, headers=VS_CODE)
    assert (response.status, response.content_type, await response.text()) == (424, "text/plain", "Loading model")
    got = await chat(client)
    assert (got.status, got.error) == (503, "Loading model")


@pytest.mark.parametrize(("context", "warns"), [(24576, True), (32768, False)])
async def test_it_warns_of_a_context_in_which_the_editor_would_summarise(write, upstream, context, warns):
    upstream.pages["/v1/models"] = {"data": [{"id": "m", "context_length": context}]}
    assert ("too small for Copilot in VS Code" in (await write()).stdout) == warns
