"""Mends the order of turns, for templates that refuse a conversation with words like "Roles must alternate".

mend                       | roles before            | roles after
---------------------------+-------------------------+--------------------------------
one_leading_system_message | system, developer, user | system, user
one_leading_system_message | user, system            | user, user
tool_images_as_user_turns  | tool with an image      | tool, user with the image
joined_neighbours          | user, user              | user
alternating                | system, assistant       | system, empty user, assistant
"""

from itertools import groupby, takewhile

from proxy.jsonio import Json, listed
from proxy.request.mends.messages import IMAGES, images_as_notes, joined_content, parts_of_type
from proxy.wire.body import is_system
from proxy.wire.dialects import MOVED_IMAGE_NOTE

_TEXT_FIELDS = ("content", "reasoning_content", "reasoning")


def one_leading_system_message(messages: list[Json]) -> list[Json]:
    """Joins the leading system messages into one. Later ones become user text where they stand."""
    leading = list(takewhile(is_system, messages))
    first = [message | {"role": "system"} for message in leading[:1]]
    if len(leading) > 1:
        first[0]["content"] = joined_content([message.get("content") for message in leading])
    later = messages[len(leading) :]
    return first + [message | {"role": "user"} if is_system(message) else message for message in later]


def tool_images_as_user_turns(messages: list[Json]) -> list[Json]:
    """Moves the images of tool results into a user's message, since few templates take one in a result.

    That message follows all results of the turn, which must stay together.
    """
    mended: list[Json] = []
    for is_result, group in groupby(messages, lambda message: message.get("role") == "tool"):
        run = list(group)
        images = [part for result in run for part in parts_of_type(result, IMAGES)] if is_result else []
        if images:
            run = [images_as_notes(result, MOVED_IMAGE_NOTE) for result in run]
            run.append({"role": "user", "content": images})
        mended += run
    return mended


def joined_neighbours(messages: list[Json]) -> list[Json]:
    """Joins neighbouring messages of the user, and those of the assistant, unless text would jump before a call."""
    runs: list[list[Json]] = []
    has_calls = False  # the latest run
    for message in messages:
        role = message.get("role")
        would_jump_a_call = has_calls and any(map(message.get, _TEXT_FIELDS))  # a message's text precedes its calls
        repeats_role = runs and role in ("user", "assistant") and role == runs[-1][0].get("role")
        if not repeats_role or would_jump_a_call:
            runs.append([])
            has_calls = False
        runs[-1].append(message)
        has_calls = has_calls or bool(message.get("tool_calls"))
    return [_joined(run) if run[1:] else run[0] for run in runs]


def alternating(messages: list[Json]) -> list[Json]:
    """Puts in empty turns, so that the user begins, and the user and the assistant take turns.

    Calls and their results count as no turn, but a user's turn comes before the first.
    """
    mended: list[Json] = []
    last_turn = None
    for message in messages:
        role = message.get("role")
        is_turn = role == "user" or (role == "assistant" and not message.get("tool_calls"))
        repeats_turn = is_turn and role == last_turn
        precedes_first_user = last_turn is None and role in ("assistant", "tool")
        if repeats_turn or precedes_first_user:
            last_turn = "assistant" if role == "user" else "user"
            mended.append({"role": last_turn, "content": ""})
        mended.append(message)
        if is_turn:
            last_turn = role
    if mended and last_turn is None:
        mended.append({"role": "user", "content": ""})
    return mended


def _joined(run: list[Json]) -> Json:
    """Returns one message with the texts and the calls of a run. Of any other field, the last value counts."""
    joined = {key: value for message in run for key, value in message.items()}
    joined |= {key: joined_content([message.get(key) for message in run]) for key in _TEXT_FIELDS if key in joined}
    calls = [call for message in run for call in listed(message, "tool_calls")]
    return joined | {"tool_calls": calls} if calls else joined
