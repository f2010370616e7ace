"""The coding agents that the proxy can set up: one table for `launch`, `setup`, `check` and the status page."""

from collections.abc import Mapping

from proxy.agents.claude_code import CLAUDE_CODE
from proxy.agents.codex import CODEX, TURN_HEADER
from proxy.agents.copilot import COPILOT_CLI
from proxy.agents.opencode import OPENCODE
from proxy.agents.vscode import VS_CODE
from proxy.jsonio import dig, json_object

CLIENTS = (VS_CODE, COPILOT_CLI, CLAUDE_CODE, CODEX, OPENCODE)
TERMINAL_AGENTS = tuple(agent for agent in CLIENTS if agent.program)
BY_NAME = {name: agent for agent in CLIENTS for name in (agent.program and agent.program.command, agent.name) if name}
_SESSION_HEADERS = ("X-Claude-Code-Session-Id", "X-Session-Id", "X-Session-Affinity")  # the last two are opencode's


def session_id(headers: Mapping[str, str]) -> str | None:
    found = next(filter(None, map(headers.get, _SESSION_HEADERS)), None)
    if not found and TURN_HEADER in headers:
        found = dig(json_object(headers[TURN_HEADER]), "session_id")
    return found[:200] if isinstance(found, str) else None
