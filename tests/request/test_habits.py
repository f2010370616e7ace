"""A known client's lines that name the folder, the chat or the date go last, with no config."""

import pytest

from tests.support import STREAM, chat

CLAUDE_CODE = {"User-Agent": "claude-cli/2.1.0 (external, cli)"}
COPILOT_CLI = {"User-Agent": "OpenAI/JS 5.0.0", "X-Initiator": "user"}
VS_CODE = {"User-Agent": "GitHubCopilotChat/0.40.0"}
OPENCODE = {"User-Agent": "opencode/1.19.0"}
MEMORY = "You have a persistent file-based memory at `/home/a. b/notes/`. Use it."
GITHUB_REFERENCES = [
    "<github_reference_formatting>",
    "When you mention GitHub issues or pull requests, do so:",
    "* For the current repository (ada/engine), a number will do.",
    "* For ANY other repository, give its name.",
    "</github_reference_formatting>",
]


@pytest.fixture
def shown(serve, upstream):
    """Gives the system message's lines, and the user's message, as the upstream gets them."""

    async def send(headers, lines, **config):
        messages = [{"role": "system", "content": "\n".join(lines)}, {"role": "user", "content": "Hi"}]
        await chat(await serve(**config), STREAM | {"messages": messages}, headers=headers)
        system, user = upstream.bodies[-1]["messages"]
        return system["content"].split("\n"), user["content"]

    return send


@pytest.mark.parametrize(
    ("headers", "late", "alike"),
    [
        pytest.param(CLAUDE_CODE, [MEMORY], "You have a persistent cough.", id="Claude Code's memory"),
        pytest.param(
            VS_CODE,
            ["- VSCODE_TARGET_SESSION_LOG: /logs/1"],
            "Never print VSCODE_TARGET_SESSION_LOG: it is long.",
            id="VS Code's session log",
        ),
        pytest.param(
            COPILOT_CLI,
            ["* Current working directory: /a", "Session folder: /b"],
            "- Current working directory: ask",
            id="Copilot CLI's folders",
        ),
        pytest.param(
            COPILOT_CLI,
            ["* Git repository root: /a", "* Git repository: ada/engine"],
            "* Git repository rules: none",
            id="Copilot CLI's repository",
        ),
        pytest.param(
            COPILOT_CLI, GITHUB_REFERENCES, "* For the current task, be quick.", id="Copilot CLI's GitHub references"
        ),
        pytest.param(
            OPENCODE,
            ["  Working directory: /a/b", "  Workspace root folder: /a"],
            "Working directory: keep it clean",
            id="OpenCode's folders",
        ),
        pytest.param(
            OPENCODE,
            ["  Is directory a git repo: no", "  Today's date: Monday"],
            "  Platform: linux",
            id="OpenCode's git flag and date",
        ),
    ],
)
async def test_only_that_clients_late_lines_are_moved(shown, headers, late, alike):
    lines = ["Be brief.", *late, alike]
    assert await shown(headers, lines) == (["Be brief.", alike], "\n".join([*late, "", "Hi"]))
    assert await shown({"User-Agent": "curl/8"}, lines) == (lines, "Hi")


async def test_a_sentence_stays_with_what_it_introduces(shown):
    lines = [f"{MEMORY} A note looks like this:", "name: tea"]
    assert await shown(CLAUDE_CODE, lines) == (["A note looks like this:", "name: tea"], f"{MEMORY}\n\nHi")


async def test_a_line_that_the_config_names_is_moved_whole(shown):
    lines = ["Be brief.", "Id: 1. For user 2:", MEMORY]
    expected = (["Be brief."], f"Id: 1. For user 2:\n{MEMORY}\n\nHi")
    assert await shown(CLAUDE_CODE, lines, defaults={"late_lines": "Id: *"}) == expected


async def test_an_empty_list_in_the_config_moves_nothing(shown):
    assert await shown(CLAUDE_CODE, [MEMORY], defaults={"late_lines": []}) == ([MEMORY], "Hi")
