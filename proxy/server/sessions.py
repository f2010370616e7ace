"""What an agent's headers say about its session."""

from collections.abc import Mapping
from urllib.parse import unquote

from proxy.agents.codex import SMALL_MODEL_HEADER
from proxy.jsonio import Json, json_object

_SESSION_HEADERS = ("X-Claude-Code-Session-Id", "X-Session-Id", "X-Session-Affinity")  # the last two are opencode's


def session_id(headers: Mapping[str, str]) -> str | None:
    found = next(filter(None, map(headers.get, _SESSION_HEADERS)), None) or _codex_turn(headers).get("session_id")
    return found[:200] if isinstance(found, str) else None


def model_for_a_title(headers: Mapping[str, str]) -> str | None:
    """The small one that the client names, if this is Codex's request for a title."""
    small, turn = headers.get(SMALL_MODEL_HEADER), headers.get("X-Codex-Turn-Metadata", "")
    return unquote(small) if small and '"thread_title"' in turn else None


def _codex_turn(headers: Mapping[str, str]) -> Json:
    return (json_object(turn) or {}) if (turn := headers.get("X-Codex-Turn-Metadata")) else {}
