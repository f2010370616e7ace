"""A local model that an agent saves under `launch` does not stay the user's default.

The agent is a script that waits, and the tests write the settings in its place.
"""

import asyncio
import contextlib
import json
import sys

import pytest

from proxy.commands.settings_file import replace_if_unchanged
from tests.launching import LAUNCH, Terminal, processes_of, user_environment
from tests.support import run, until

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(sys.platform != "linux", reason="it uses /proc and pseudo-terminals"),
]

OWN = '{"model":"opus"}'
PROMISED_SECONDS = 1


@pytest.fixture
def home(tmp_path):
    for folder in ("bin", ".claude", ".codex"):
        (tmp_path / folder).mkdir()
    for name in ("claude", "codex"):
        (tmp_path / "bin" / name).write_text('#!/bin/sh\neval "$DO"')
        (tmp_path / "bin" / name).chmod(0o755)
    return tmp_path


@pytest.fixture
def settings(home):
    file = home / ".claude/settings.json"
    file.write_text(OWN)
    return file


@pytest.fixture
async def launch(home, new_upstream):
    """Starts Claude Code on a server that has only that model."""
    with contextlib.ExitStack() as terminals:

        async def start(model, do="echo ready; read line"):
            upstream = await new_upstream()
            upstream.pages["/v1/models"] = {"data": [{"id": model}]}
            command = [*LAUNCH, "claude", "--upstream", upstream.url]
            user = terminals.enter_context(Terminal(command, env=user_environment(home, DO=do), cwd=home))
            await user.shows("ready")
            return user

        yield start


async def end(user):
    user.type("\n")
    assert await user.status() == 0


async def saved_then_read(file, text):
    file.write_text(text)
    await asyncio.sleep(PROMISED_SECONDS)
    return file.read_text()


@pytest.mark.parametrize(
    ("command", "file", "before", "after", "left"),
    [
        pytest.param(["claude"], ".claude/settings.json", OWN, '{"model": "m"}', OWN, id="byte for byte"),
        pytest.param(
            ["claude"], ".claude/settings.json", None, '{"model": "m", "a": 1}', '{\n  "a": 1\n}\n', id="a new file"
        ),
        pytest.param(["claude"], ".claude/settings.json", "{}", OWN, OWN, id="a model that is not local"),
        pytest.param(
            ["claude"], ".claude/settings.json", '{"model":"m"}', '{"model": "m"}', '{"model": "m"}', id="local before"
        ),
        pytest.param(["claude"], ".claude/settings.json", OWN, '{"model": "m",', '{"model": "m",', id="not JSON"),
        pytest.param(
            ["codex"],
            ".codex/config.toml",
            'model = "gpt"  # mine\n[a]\nmodel_reasoning_effort = "high"\n',
            'model = "m"  # mine\nmodel_reasoning_effort = "none"\n[a]\nmodel_reasoning_effort = "high"\n[b]\n',
            'model = "gpt"  # mine\n[a]\nmodel_reasoning_effort = "high"\n[b]\n',
            id="the effort that came with it, and no other line",
        ),
        pytest.param(
            ["codex"],
            ".codex/config.toml",
            'notes = """\n[a]\n"""\n"model" = "gpt"\n',
            'notes = """\n[a]\n"""\n"model" = "m"\nb = 1\n',
            'notes = """\n[a]\n"""\n"model" = "gpt"\nb = 1\n',
            id="unusual TOML",
        ),
        pytest.param(
            ["codex", "--", "--profile=work"],
            ".codex/work.config.toml",
            'model = "gpt"\n',
            'model = "m"\n',
            'model = "gpt"\n',
            id="a profile",
        ),
    ],
)
async def test_what_is_left_of_a_choice_that_is_saved_last(home, upstream, command, file, before, after, left):
    if before is not None:
        (home / file).write_text(before)
    environment = user_environment(home, DO=f'printf %s "$AFTER" > {file}', AFTER=after)
    await run(*LAUNCH, "--upstream", upstream.url, *command, env=environment, cwd=home)
    assert (home / file).read_text() == left


async def test_the_users_latest_default_is_back_while_the_agent_runs(launch, settings):
    await launch("a")
    assert await saved_then_read(settings, '{"model": "a"}') == OWN
    assert await saved_then_read(settings, '{"model": "haiku"}') == '{"model": "haiku"}'
    assert json.loads(await saved_then_read(settings, '{"model": "a", "b": "ä"}')) == {"model": "haiku", "b": "ä"}


async def test_a_choice_that_is_saved_after_the_launcher_was_killed(launch, settings, home):
    save = """printf '{"model": "a"}' > .claude/settings.json; exit"""
    (home / "save").write_text(save)
    user = await launch("a", "trap '' HUP; trap '. ./save' TERM; echo ready; while :; do sleep 0.1; done")
    written = settings.stat().st_mtime_ns
    user.process.kill()
    await until(lambda: settings.stat().st_mtime_ns != written)
    await asyncio.sleep(PROMISED_SECONDS)
    assert settings.read_text() == OWN
    await until(lambda: not processes_of(home))


async def test_launches_that_overlap_do_not_take_each_others_model_for_the_users(launch, settings):
    first = await launch("a")
    settings.write_text('{"model": "a"}')
    second = await launch("b")
    for model in ("b", "a", "b"):
        assert await saved_then_read(settings, json.dumps({"model": model})) == OWN
    await end(first)
    assert await saved_then_read(settings, '{"model": "b"}') == OWN
    await end(second)
    assert settings.read_text() == OWN


async def test_a_launch_whose_processes_all_died_has_no_say_later(launch, settings, home):
    await launch("a")
    await run("kill", "-KILL", *processes_of(home))
    await until(lambda: not processes_of(home))
    settings.write_text('{"model":"a"}')
    await launch("b")
    assert await saved_then_read(settings, '{"model": "b"}') == '{"model":"a"}'


async def test_the_file_is_replaced_whole_behind_its_link_and_keeps_its_mode(launch, settings, home):
    target = settings.rename(home / "dotfile.json")
    target.chmod(0o640)
    settings.symlink_to(target)
    await launch("a")
    with target.open() as reader:
        assert await saved_then_read(settings, '{"model": "a"}') == OWN
        assert reader.read() == '{"model": "a"}'  # so nobody can have read half a file
    assert settings.is_symlink()
    assert target.stat().st_mode & 0o777 == 0o640


def test_an_edit_that_comes_while_the_default_is_put_back_stays(settings):
    replace_if_unchanged(settings, b'{"model": "a"}', b"{}")
    assert settings.read_text() == OWN
    assert list(settings.parent.iterdir()) == [settings]
