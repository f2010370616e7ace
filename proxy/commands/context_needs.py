"""The context that each coding agent needs. docs/models.md says where the figures come from."""

from typing import NamedTuple


class AgentNeed(NamedTuple):
    title: str
    first_prompt: int  # tokens, for a request of a few words
    context: int  # tokens


AGENT_NEEDS = {
    "copilot-cli": AgentNeed("Copilot", 12_300, 24_576),
    "claude-code": AgentNeed("Claude Code", 12_700, 65_536),
    "codex": AgentNeed("Codex", 9_300, 18_432),
}
ENOUGH_FOR_ALL = max(need.context for need in AGENT_NEEDS.values())
