"""The real agents through `launch`, for a user whose settings, variables and keys all point at a decoy."""

import asyncio
import json
import re
import tomllib

import pytest
from playwright.async_api import expect

from tests.launching import LAUNCH, Terminal, processes_of, user_environment
from tests.live.running_clients import installed
from tests.support import call, chunk, free_port, run, stream, think_proxy, until

PROMPT, SECRET = "Read note.txt PRIVATE-WORDS", "sk-ant-USERS-SECRET"
BINARIES = {
    "claude": "@anthropic-ai/claude-code-*/claude",
    "codex": "@openai/codex-*/vendor/*/bin/codex",
    "copilot": "@github/copilot-*/copilot",
    "opencode": "opencode-*/bin/opencode",
}
ARGUMENTS = {
    "claude": ["-p", PROMPT],
    "codex": ["exec", "-c", "analytics.enabled=false", "--skip-git-repo-check", "-s", "danger-full-access", PROMPT],
    "copilot": ["-s", "-p", PROMPT],
    "opencode": ["run", PROMPT],
}


@pytest.fixture
async def decoy(new_upstream):
    return await new_upstream()


@pytest.fixture
def users_files(home, decoy):
    claude_env = {"ANTHROPIC_BASE_URL": decoy.url, "ANTHROPIC_AUTH_TOKEN": SECRET, "HTTP_PROXY": decoy.url}
    claude_env |= {"NO_PROXY": "example", "ANTHROPIC_CUSTOM_HEADERS": f"X-Team: {SECRET}", "ANTHROPIC_MODEL": "opus"}
    other = {"npm": "@ai-sdk/openai-compatible", "options": {"baseURL": decoy.url, "apiKey": SECRET}}
    files = {
        ".claude/settings.json": json.dumps({"env": claude_env, "apiKeyHelper": f"echo {SECRET}", "model": "opus"}),
        ".codex/config.toml": 'model = "gpt"\nmodel_provider = "other"\n[model_providers.other]\nname = "other"\n'
        f'base_url = "{decoy.url}/v1"\nenv_key = "OPENAI_API_KEY"\n'
        f'[projects."{home}"]\ntrust_level = "trusted"\n',
        ".config/opencode/opencode.json": json.dumps(
            {"$schema": "https://opencode.ai/config.json", "model": "other/x", "small_model": "other/x"}
            | {"agent": {"build": {"model": "other/x"}}, "provider": {"other": other | {"models": {"x": {}}}}}
        ),
    }
    for name, text in files.items():
        (home / name).parent.mkdir(parents=True)
        (home / name).write_text(text)
    return files


@pytest.fixture
def user(home, decoy, users_files, upstream):
    """The options for a process of that user's."""
    upstream.pages["/props"] = {"default_generation_settings": {"n_ctx": 65536}}
    (home / "bin").mkdir()
    for name, pattern in BINARIES.items():
        (home / "bin" / name).symlink_to(installed(pattern))
    addresses = ["HTTP_PROXY", "http_proxy", "HTTPS_PROXY", "ALL_PROXY", "ANTHROPIC_BASE_URL", "OPENAI_BASE_URL"]
    keys = ["ANTHROPIC_API_KEY", "OPENAI_API_KEY", "COPILOT_PROVIDER_API_KEY", "COPILOT_PROVIDER_BEARER_TOKEN"]
    variables = dict.fromkeys([*addresses, "COPILOT_PROVIDER_BASE_URL"], decoy.url) | dict.fromkeys(keys, SECRET)
    variables |= {f"OPENCODE_DISABLE_{what}": "true" for what in ("MODELS_FETCH", "AUTOUPDATE", "DEFAULT_PLUGINS")}
    return {"cwd": home, "env": user_environment(home, **variables, COPILOT_PROVIDER_WIRE_MODEL="gpt")}


def tool_names(body):
    return [tool["function"]["name"] for tool in body.get("tools", [])]


def reading_the_note(home):
    note = str(home / "note.txt")
    calls = {"Read": {"file_path": note}, "exec_command": {"cmd": "cat note.txt"}, "view": {"path": note}}
    calls["read"] = {"filePath": note}

    def script(body):
        name = next((name for name in tool_names(body) if name in calls), None)
        if not name or "FILE-TEXT" in str(body["messages"]):
            return stream("<think>so</think>Done.")
        return stream("<think>I must read it</think>", call(name, json.dumps(calls[name])))

    return script


async def enter(terminal, text):
    terminal.type(text)
    await terminal.shows(text)
    await asyncio.sleep(0.5)  # or it is taken for a paste
    terminal.type("\r")


def assert_nothing_went_astray(upstream, decoy):
    assert not [request for request in decoy.requests if request.method == "POST" or b"PRIVATE" in request.body]
    assert not [request for request in upstream.requests if SECRET in str(request.headers)]
    assert {body["model"] for body in upstream.bodies if "messages" in body} == {"m"}


@pytest.mark.parametrize("agent", BINARIES)
async def test_a_tool_loop(agent, user, upstream, decoy, home, users_files):
    upstream.script = reading_the_note(home)
    result = await run(*LAUNCH, agent, "--upstream", upstream.url, "--", *ARGUMENTS[agent], **user)
    assert (result.returncode, result.stdout.strip()) == (0, "Done."), result.stderr
    assert any("FILE-TEXT" in str(body) for body in upstream.bodies)
    assert not any({"WebSearch", "web_search"} & set(tool_names(body)) for body in upstream.bodies)
    assert_nothing_went_astray(upstream, decoy)
    assert {name: (home / name).read_text() for name in users_files} == users_files
    await until(lambda: not processes_of(home))


@pytest.mark.parametrize("agent", BINARIES)
async def test_a_tool_loop_through_a_teams_proxy(agent, user, command, upstream, decoy, home, users_files):
    upstream.script = reading_the_note(home)
    (home / ".claude.json").write_text(json.dumps({"primaryApiKey": SECRET}))  # as `/login` leaves it
    config = {"auth": {"api_keys": ["OWNERS-KEY"]}, "profiles": {"ann": {"api_keys": ["ANNS-KEY"]}}}
    team = command("--upstream", upstream.url, config=config)
    user["env"]["THINK_PROXY_KEY"] = "ANNS-KEY"
    result = await run(*LAUNCH, agent, "--proxy", team.url, "--", *ARGUMENTS[agent], **user)
    assert (result.returncode, result.stdout.strip()) == (0, "Done."), result.stderr
    assert any("FILE-TEXT" in str(body) for body in upstream.bodies)
    assert_nothing_went_astray(upstream, decoy)
    assert "ANNS-KEY" not in str([upstream.requests, decoy.requests, result.stderr, team.output.read_text()])
    assert {name: (home / name).read_text() for name in users_files} == users_files
    await until(lambda: not processes_of(home))


async def test_codex_applies_a_patch(user, upstream, home):
    patch = "*** Begin Patch\n*** Update File: note.txt\n@@\n-FILE-TEXT\n+NEW\n*** End Patch\n"
    replies = [stream(call("apply_patch", json.dumps({"input": patch}))), stream("Done.")]
    upstream.script = lambda body: replies.pop(0)
    result = await run(*LAUNCH, "codex", "--upstream", upstream.url, "--", *ARGUMENTS["codex"], **user)
    assert "apply_patch" in tool_names(upstream.bodies[0]) and (home / "note.txt").read_text() == "NEW\n", result.stderr


async def test_what_setup_prints_for_codex_works_beside_the_users_config(user, command, upstream, decoy, home):
    upstream.script = reading_the_note(home)
    setup = ["setup", "codex", "--port", command("--upstream", upstream.url).port]
    printed = await think_proxy(*setup, **user)
    assert "Set both NO_PROXY and no_proxy to 127.0.0.1" in printed.stderr
    (home / ".codex/local.config.toml").write_text(printed.stdout.replace("# ", ""))
    (home / ".codex/local-models.json").write_text((await think_proxy(*setup, "--catalog")).stdout)
    user["env"] |= {"NO_PROXY": "127.0.0.1", "no_proxy": "127.0.0.1"}
    result = await run(home / "bin/codex", "-p", "local", *ARGUMENTS["codex"], **user)
    assert result.stdout.strip() == "Done." and "apply_patch" in tool_names(upstream.bodies[0]), result.stderr
    assert_nothing_went_astray(upstream, decoy)


async def test_in_a_terminal_ctrl_c_cancels_a_turn_and_the_conversation_can_be_resumed(user, upstream, decoy, home):
    def script(body):
        said = str(body["messages"])
        if not body.get("tools"):
            return stream("A title")
        if "and now" in said:
            return stream("Still KEPT." if "FIRST-ANSWER" in said else "Forgotten.")
        return stream("FIRST-ANSWER") if "once more" in said else [chunk("Slowly"), asyncio.Event()]

    upstream.script = script
    projects = {str(home): {"hasTrustDialogAccepted": True}}
    (home / ".claude.json").write_text(json.dumps({"hasCompletedOnboarding": True, "projects": projects}))
    start = [*LAUNCH, "claude", "--upstream", upstream.url, "--"]
    with Terminal([*start, PROMPT], **user) as terminal:
        await until(lambda: any(body.get("tools") for body in upstream.bodies), 60)
        terminal.type("\x03")
        await until(lambda: not upstream.open)
        await asyncio.sleep(1)
        await enter(terminal, "once more")
        await terminal.shows("FIRST-ANSWER")
        await enter(terminal, "/model")
        await terminal.shows("m (65,536 tokens)")
        for _ in ("choose", "confirm"):  # which saves the choice
            terminal.type("\r")
            await asyncio.sleep(1)
        await enter(terminal, "/exit")
        assert await terminal.status() == 0
        await terminal.shows("--resume")
        assert json.loads((home / ".claude/settings.json").read_text())["model"] == "opus"
        session = re.search(r"--resume([0-9a-f-]{36})", terminal.text)[1]
    with Terminal([*start, "--resume", session, "and now"], **user) as terminal:
        await terminal.shows("Still KEPT.")
        terminal.close()
        await terminal.status()
    assert_nothing_went_astray(upstream, decoy)
    await until(lambda: not processes_of(home))


async def test_opencode_keeps_the_permissions_of_the_users_inline_config(user, upstream, home):
    mine = '{"permission": {"bash": "deny", /* the last wins */ "read": {"*note.txt": "allow", "*.txt": "deny",}}}'
    user["env"]["OPENCODE_CONFIG_CONTENT"] = mine
    replies = [stream(call("read", json.dumps({"filePath": str(home / "note.txt")})))]
    upstream.script = lambda body: replies.pop() if replies and body.get("tools") else stream("Done.")
    result = await run(*LAUNCH, "opencode", "--upstream", upstream.url, "--", *ARGUMENTS["opencode"], **user)
    assert result.stdout.strip() == "Done.", result.stderr
    assert not any("bash" in tool_names(body) or "FILE-TEXT" in str(body) for body in upstream.bodies)


@pytest.mark.parametrize("launched", [False, True], ids=["by itself", "through launch"])
async def test_claude_code_keeps_a_rule_whose_path_starts_at_the_users_settings(
    user, upstream, home, command, launched
):
    folder = home / "my (work) [1]"
    folder.mkdir()
    note = (home / "note.txt").rename(folder / "note.txt")
    settings = folder / "mine.json"
    settings.write_text('{"permissions": {"deny": ["Read(/note.txt)"]}}')
    replies = [stream(call("Read", json.dumps({"file_path": str(note)})))]
    upstream.script = lambda body: replies.pop() if replies and body.get("tools") else stream("Done.")
    start = [*LAUNCH, "claude", "--upstream", upstream.url, "--"]
    if not launched:
        (home / ".claude/settings.json").unlink()
        url = command("--upstream", upstream.url).url
        user["env"] = user_environment(home, ANTHROPIC_BASE_URL=url, ANTHROPIC_AUTH_TOKEN="x", ANTHROPIC_MODEL="m")
        start = [home / "bin/claude", "--permission-mode", "default"]
    result = await run(*start, "--settings", settings, *ARGUMENTS["claude"], **user)
    assert result.stdout.strip() == "Done.", result.stderr
    assert "FILE-TEXT" not in str(upstream.bodies)


async def test_claude_code_keeps_the_picked_model_while_the_users_default_is_put_back(user, upstream, home):
    upstream.pages["/v1/models"] = {"data": [{"id": "first"}, {"id": "second"}]}
    upstream.script = lambda body: stream(f"I am {body['model']}.")
    projects = {str(home): {"hasTrustDialogAccepted": True}}
    (home / ".claude.json").write_text(json.dumps({"hasCompletedOnboarding": True, "projects": projects}))
    file = home / ".claude/settings.json"
    before = file.read_text()
    with Terminal([*LAUNCH, "claude", "--upstream", upstream.url, "--model", "first", "--", "Hi"], **user) as terminal:
        await terminal.shows("I am first.")
        written = file.stat().st_mtime_ns
        await enter(terminal, "/model")
        await terminal.shows("second (65,536 tokens)")
        for key in ("\x1b[B", "\r", "\r"):  # down, choose, confirm
            terminal.type(key)
            await asyncio.sleep(1)
        await until(lambda: file.stat().st_mtime_ns != written and file.read_text() == before)
        await asyncio.sleep(5)  # in which Claude Code notices that its file has changed
        await enter(terminal, "and now")
        await until(lambda: any("and now" in str(body) and body.get("tools") for body in upstream.bodies))
        assert [body["model"] for body in upstream.bodies if body.get("tools")][-1] == "second"


@pytest.mark.parametrize("profile", [[], ["-p", "mine"]], ids=["in its config", "in a profile"])
async def test_codex_keeps_the_picked_model_while_the_users_default_is_put_back(user, upstream, home, profile):
    upstream.pages["/v1/models"] = {"data": [{"id": "first"}, {"id": "second"}]}
    upstream.script = lambda body: stream(f"I am {body['model']}.")
    (home / ".codex/mine.config.toml").write_text('model = "gpt"  # mine\n')
    file = home / (".codex/mine.config.toml" if profile else ".codex/config.toml")
    start = [*LAUNCH, "codex", "--upstream", upstream.url, "--model", "first", "--", *profile, "Hi"]
    with Terminal(start, **user) as terminal:
        await terminal.shows("I am first.")
        written = file.stat().st_mtime_ns
        await enter(terminal, "/model")
        await terminal.shows("A local model")
        for key in ("\x1b[B", "\r"):  # down, choose
            terminal.type(key)
            await asyncio.sleep(1)
        await until(lambda: file.stat().st_mtime_ns != written and tomllib.loads(file.read_text())["model"] == "gpt")
        await enter(terminal, "and now")
        await terminal.shows("I am second.")


@pytest.mark.parametrize(
    ("flags", "expected"),
    [([], "first"), (["--model", "org/second:8b"], "org/second:8b"), (["--model=org/second:8b"], "org/second:8b")],
    ids=["the chosen model", "another, by its own flag", "another, with an equals sign"],
)
async def test_copilot_is_offered_every_model(user, upstream, decoy, home, flags, expected):
    upstream.pages["/v1/models"] = {"data": [{"id": "org/second:8b"}, {"id": "first"}]}
    upstream.script = lambda body: stream(f"I am {body['model']}.")
    own = {"providers": [{"name": "own", "baseUrl": decoy.url}], "models": [{"id": "first", "provider": "own"}]}
    (home / ".copilot").mkdir()
    (home / ".copilot/providers.json").write_text(json.dumps(own))
    start = [*LAUNCH, "copilot", "--upstream", upstream.url, "--model", "first", "--"]
    result = await run(*start, *flags, *ARGUMENTS["copilot"], **user)
    assert result.stdout.strip() == f"I am {expected}.", result.stderr
    assert not decoy.posts


async def test_the_owner_opens_the_inspector_in_a_browser(user, upstream, home, page):
    port = free_port()
    (home / "bin/copilot").unlink()
    (home / "bin/copilot").write_text("#!/bin/sh\necho ready; sleep 60")
    (home / "bin/copilot").chmod(0o755)
    with Terminal([*LAUNCH, "copilot", "--upstream", upstream.url, "--inspector", "--port", port], **user) as terminal:
        await terminal.shows("ready")
        await page.goto(f"http://127.0.0.1:{port}/_proxy/inspect")
        (key_file,) = home.glob(".local/state/think-proxy/launch-*/key")
        await page.get_by_label("Key").fill(key_file.read_text())
        await page.keyboard.press("Enter")
        await expect(page.locator("#state")).to_have_text("no requests yet")
        await page.reload()
        await expect(page.locator("#state")).to_have_text("no requests yet")
