"""Mends of the order of turns."""

from itertools import groupby, takewhile

from proxy.jsonio import Json, listed
from proxy.request.mends.messages import IMAGES, images_as_notes, joined_content, parts_of_type
from proxy.wire.body import is_system
from proxy.wire.dialects import MOVED_IMAGE_NOTE

_TEXT_FIELDS = ("content", "reasoning_content", "reasoning")


def one_leading_system_message(messages: list[Json]) -> list[Json]:
    """The leading ones are joined, and later ones become user text where they stand."""
    leading = list(takewhile(is_system, messages))
    first = [message | {"role": "system"} for message in leading[:1]]
    if len(leading) > 1:
        first[0]["content"] = joined_content([message.get("content") for message in leading])
    return first + [one | {"role": "user"} if is_system(one) else one for one in messages[len(leading) :]]


def tool_images_as_user_turns(messages: list[Json]) -> list[Json]:
    """They follow all results of that turn, which must stay together."""
    mended: list[Json] = []
    for is_result, group in groupby(messages, lambda message: message.get("role") == "tool"):
        run = list(group)
        if is_result and (images := [part for one in run for part in parts_of_type(one, IMAGES)]):
            run = [*(images_as_notes(one, MOVED_IMAGE_NOTE) for one in run), {"role": "user", "content": images}]
        mended += run
    return mended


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


def _joined(run: list[Json]) -> Json:
    joined = {key: value for message in run for key, value in message.items()}
    joined |= {key: joined_content([message.get(key) for message in run]) for key in _TEXT_FIELDS if key in joined}
    calls = [call for message in run for call in listed(message, "tool_calls")]
    return joined | {"tool_calls": calls} if calls else joined
