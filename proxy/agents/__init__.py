"""The coding agents that the proxy can set up: one table for `launch`, `setup`, `check` and the status page."""

from proxy.agents.claude_code import CLAUDE_CODE
from proxy.agents.codex import CODEX
from proxy.agents.copilot import COPILOT_CLI, VS_CODE
from proxy.agents.opencode import OPENCODE

CLIENTS = (VS_CODE, COPILOT_CLI, CLAUDE_CODE, CODEX, OPENCODE)
TERMINAL_AGENTS = tuple(agent for agent in CLIENTS if agent.program)
BY_NAME = {name: agent for agent in CLIENTS for name in (agent.program and agent.program.command, agent.name) if name}
