"""What each known client does that matters to a server's prompt cache. It holds whichever profile a request has."""

from collections.abc import Mapping
from typing import NamedTuple

from proxy.agents import vscode
from proxy.config.schema import COPILOT_LATE_LINES
from proxy.wire.dialects import ClientNeeds


class Habits(NamedTuple):
    late_lines: tuple[str, ...] = ()  # globs of the system lines that name the folder, the chat or the date
    drops_thoughts: bool = False  # of earlier turns, once the user writes again


_CLAUDE_CODE = Habits(("You have a persistent*file-based memory* at *",))
# Copilot CLI has this section only in a clone from GitHub. One line names the repository, and needs the others.
_GITHUB_REFERENCES = (
    "<github_reference_formatting>",
    "When you mention GitHub issues or pull requests*:",
    "[*] For the current repository (*",
    "[*] For ANY other repository, *",
    "</github_reference_formatting>",
)
_COPILOT_CLI = Habits((*COPILOT_LATE_LINES, "[*] Git repository root: *", "[*] Git repository: *", *_GITHUB_REFERENCES))
_OPENCODE = Habits(
    ("  Working directory: *", "  Workspace root folder: *", "  Is directory a git repo: *", "  Today's date: *")
)
_VS_CODE = Habits(COPILOT_LATE_LINES, drops_thoughts=True)
# By how the User-Agent begins. Codex needs no row: it names its folder in the user's first message.
_BY_USER_AGENT = {"claude-cli/": _CLAUDE_CODE, vscode.USER_AGENT: _VS_CODE, "opencode/": _OPENCODE}


def with_habits(needs: ClientNeeds, headers: Mapping[str, str]) -> ClientNeeds:
    """Adds the habits of the client that sends these headers, if it is a known one."""
    habits = _habits_of(headers)
    return needs._replace(late_lines=habits.late_lines, drops_thoughts=habits.drops_thoughts) if habits else needs


def _habits_of(headers: Mapping[str, str]) -> Habits | None:
    user_agent = headers.get("User-Agent", "")
    for beginning, habits in _BY_USER_AGENT.items():
        if user_agent.startswith(beginning):
            return habits
    return _COPILOT_CLI if "X-Initiator" in headers else None
