"""Says why a server read a prompt again, by comparing the request with an earlier one.

A prompt cache serves only up to the first difference, so the first of these that holds is the cause:

since the earlier request                                   | cause
------------------------------------------------------------+----------------
a tool differs                                              | tools_changed
a line of the instructions differs                          | system_changed
an earlier message differs                                  | history_changed
the user wrote again, and only the last turn was read again | history_changed, if that turn had thoughts
none of those                                               | lost_by_server
"""

from typing import Literal

from msgspec import Struct

from proxy.jsonio import decoded, dig
from proxy.wire.body import Body
from proxy.wire.outline import OpeningHashes, Outline

# Less is not worth a word. A recurrent model goes back by up to 516 tokens in any case.
NOTABLE_TOKENS = 1024


class CacheMiss(Struct, frozen=True):
    """The reason why a server read much of a prompt again, for the user to read."""

    cause: Literal["tools_changed", "system_changed", "history_changed", "lost_by_server"]
    detail: str  # where, or what helps. It quotes nothing but a tool's name
    is_rivalry: bool = False  # another conversation has taken the cache


class ReadPrompt(Struct, frozen=True):
    """What is remembered of a prompt that a server has read: hashes and counts, and no text."""

    outline: Outline
    opening: OpeningHashes
    tokens: int
    tokens_at_question: int  # of the first request after the user's last message


def miss_within_a_conversation(
    earlier: ReadPrompt, now: ReadPrompt, body: Body, cached: int, if_lost: CacheMiss
) -> CacheMiss | None:
    """Explains why only `cached` tokens were kept from the conversation's earlier request.

    Returns None if the server has read little more than what is new, and `if_lost` if nothing has changed.
    """
    if min(earlier.tokens, now.tokens) - cached < NOTABLE_TOKENS:
        return None
    if changed := _change_in_the_opening(earlier, now, body):
        return changed
    before = earlier.outline
    after = now.outline
    place = _first_difference(before.messages, after.messages)
    if place < min(len(before.messages), len(after.messages)):
        return CacheMiss("history_changed", f"Message {_number(after, place)} is not what it was.")
    is_new_turn = (after.last_question or 0) >= len(before.messages)
    kept_the_rest = earlier.tokens_at_question - cached < NOTABLE_TOKENS
    if is_new_turn and kept_the_rest and before.first_thought_of_turn is not None:
        number = _number(after, before.first_thought_of_turn)
        return CacheMiss(
            "history_changed", f"The template or the client dropped the thoughts from message {number} on."
        )
    return if_lost


def miss_in_a_new_conversation(earlier: ReadPrompt, now: ReadPrompt, body: Body, cached: int) -> CacheMiss | None:
    """Explains why a conversation's opening was read again, or returns None if little was, or nothing differs.

    `earlier` is from another conversation with the same tools, whose instructions the server could have kept.
    """
    if now.tokens * now.outline.opening_share - cached < NOTABLE_TOKENS:
        return None
    return _change_in_the_opening(earlier, now, body)


def _change_in_the_opening(earlier: ReadPrompt, now: ReadPrompt, body: Body) -> CacheMiss | None:
    """Names the first tool that differs, or else the first line of the instructions. None if all agree."""
    if earlier.opening.tools != now.opening.tools:
        place = _first_difference(earlier.opening.tools, now.opening.tools)
        if place == len(now.opening.tools):
            return CacheMiss("tools_changed", f"Tool {place + 1} is gone.")
        name = dig(decoded(body.objects("tools")[place].get("function")), "name")
        return CacheMiss("tools_changed", f"The tools differ from `{str(name)[:100]}` on.")
    if earlier.opening.lines != now.opening.lines:
        line = _first_difference(earlier.opening.lines, now.opening.lines) + 1
        return CacheMiss("system_changed", f"Line {line} of the system message differs. `late_lines` can move it.")
    return None


def _first_difference(before: tuple[int, ...], after: tuple[int, ...]) -> int:
    """Returns the first place at which the hashes differ, or the length of the shorter if they agree that far."""
    pairs = enumerate(zip(before, after, strict=False))
    return next((place for place, (old, new) in pairs if old != new), min(len(before), len(after)))


def _number(outline: Outline, place: int) -> int:
    """Turns a place in `outline.messages` into the message's number in the request, from 1."""
    return outline.system_messages + place + 1
