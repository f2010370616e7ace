"""Mends of the order of turns."""

from proxy.jsonio import Json
from proxy.request.mends.content import joined_content

_TEXT_FIELDS = ("content", "reasoning_content", "reasoning")


def joined_neighbours(messages: list[Json]) -> list[Json]:
    runs: list[list[Json]] = []
    has_calls = False  # the latest run
    for message in messages:
        role = message.get("role")
        would_jump_a_call = has_calls and any(map(message.get, _TEXT_FIELDS))  # a message's text precedes its calls
        if not (runs and role in ("user", "assistant") and role == runs[-1][0].get("role")) or would_jump_a_call:
            runs.append([])
            has_calls = False
        runs[-1].append(message)
        has_calls = has_calls or bool(message.get("tool_calls"))
    return [_joined(run) if run[1:] else run[0] for run in runs]


def alternating(messages: list[Json]) -> list[Json]:
    """Puts in empty turns. Calls and their results count as no turn, but a user's turn comes before the first."""
    mended: list[Json] = []
    last_turn = None
    for message in messages:
        role = message.get("role")
        is_turn = role == "user" or (role == "assistant" and not message.get("tool_calls"))
        if (is_turn and role == last_turn) or (last_turn is None and role in ("assistant", "tool")):
            last_turn = "assistant" if role == "user" else "user"
            mended.append({"role": last_turn, "content": ""})
        mended.append(message)
        last_turn = role if is_turn else last_turn
    return mended if last_turn or not mended else [*mended, {"role": "user", "content": ""}]


def space_in_empty_turns(messages: list[Json]) -> list[Json]:
    return [message | {"content": " "} if _is_empty_turn(message) else message for message in messages]


def _is_empty_turn(message: Json) -> bool:
    return message.get("role") in ("user", "assistant") and not (message.get("content") or message.get("tool_calls"))


def _joined(run: list[Json]) -> Json:
    joined = {key: value for message in run for key, value in message.items()}
    joined |= {key: joined_content([message.get(key) for message in run]) for key in _TEXT_FIELDS if key in joined}
    calls = [call for message in run if isinstance(message.get("tool_calls"), list) for call in message["tool_calls"]]
    return joined | {"tool_calls": calls} if calls else joined
