"""Merges a retry's calls into those of the tries before it.

A client may run calls in order, and a later one may depend on an earlier one. So each new call takes the place of the
faulty one that it corrects. Here `cp?` is faulty:

    So far       The retry    Merged
    -----------  -----------  -----------------------------------------------------------------------
    cp? rm       cp           cp rm
    cp? rm       cp rm        cp rm         a valid call that is repeated, or restated, is left out
    cp? rm       rm           cp? rm        so here nothing is corrected
    cp? rm       cat          cp? cat rm    nor here: where calls wait, a correction keeps the words
    cp?          cat          cat           where none waits, the model may take another way
    cp? rm?      cp rm?       cp rm?        the next retry may correct the rest
    cp? rm       mkdir cp     mkdir cp rm   a call that corrects nothing stays with its neighbour
    rm?          cp? rm       cp? rm        a retry's own faulty call holds back what follows it, too
"""

import re
from typing import NamedTuple

from msgspec.structs import replace

from proxy.reply.call_check import CheckedCall

_KEYS_AND_TAGS = re.compile(r"""["'][\w-]+["']\s*:|<[^<>]*>|\[[A-Z_]+\]""")
_WORD = re.compile(r"[\w./-]+")
_COMPARED_CHARACTERS = 500
_MOST_COMPARED = 32  # calls of each kind, since all pairs are compared
_NEARLY_ALL = 0.75


class Merged(NamedTuple):
    calls: list[CheckedCall]
    has_corrected: bool  # a valid call has taken the place of a faulty one


def merged_calls(so_far: list[CheckedCall], again: list[CheckedCall]) -> Merged:
    valid_keys = {checked.key for checked in so_far if not checked.problem}
    new = [replace(checked, is_from_a_retry=True) for checked in again if checked.key not in valid_keys]
    faulty_places = [place for place, checked in enumerate(so_far) if checked.problem]
    if not faulty_places:  # there was no call, or the server could not read one
        return Merged(so_far + new, has_corrected=False)
    new = [checked for checked in new[:_MOST_COMPARED] if not _restates_a_valid_call(checked, so_far)]
    places = _places_of_corrections(so_far, new, faulty_places)

    calls_by_place = [[] if place in places.values() else [checked] for place, checked in enumerate(so_far)]
    neighbours_place = places[min(places)] if places else faulty_places[0]
    for number, checked in enumerate(new):
        neighbours_place = places.get(number, neighbours_place)
        is_faulty_again = checked.problem and number in places
        calls_by_place[neighbours_place].append(so_far[neighbours_place] if is_faulty_again else checked)
    calls = [checked for calls_at_a_place in calls_by_place for checked in calls_at_a_place]
    return Merged(calls, has_corrected=any(not new[number].problem for number in places))


def _restates_a_valid_call(new: CheckedCall, so_far: list[CheckedCall]) -> bool:
    """Whether it is a valid call again in other words, as `rm -f a` is `rm a`. It must not run before its time."""
    compared = [checked for checked in so_far[:_MOST_COMPARED] if _words(checked)]
    like = [checked for checked in compared if _share_kept(checked, new) >= _NEARLY_ALL]
    has_a_twin = any(checked.call.name == new.call.name for checked in like)
    return has_a_twin and not any(checked.problem for checked in like)


def _places_of_corrections(so_far: list[CheckedCall], new: list[CheckedCall], faulty: list[int]) -> dict[int, int]:
    """For each new call that is meant for a faulty one: its number among the new, and that one's place.

    Of several pairs, those that are most alike are made first.
    """
    pairs = []
    for number, checked in enumerate(new):
        for place in faulty[:_MOST_COMPARED]:
            is_awaited = place < len(so_far) - 1
            if not is_awaited or _is_surely_a_correction(checked, so_far[place]):
                is_same_tool = so_far[place].tool == _tool_of(checked)
                pairs.append((-_share_kept(so_far[place], checked), not is_same_tool, number, place))
    places: dict[int, int] = {}
    for _, _, number, place in sorted(pairs):
        if number not in places and place not in places.values():
            places[number] = place
    return places


def _is_surely_a_correction(new: CheckedCall, faulty: CheckedCall) -> bool:
    """It calls the same tool, unless one of the two names none that exists, and keeps the faulty call's words."""
    if faulty.tool and _tool_of(new) and faulty.tool != _tool_of(new):
        return False
    return not _words(faulty) or _share_kept(faulty, new) >= _NEARLY_ALL


def _tool_of(checked: CheckedCall) -> str | None:
    return checked.tool if checked.problem else checked.call.name


def _share_kept(earlier: CheckedCall, new: CheckedCall) -> float:
    """How many of the earlier call's words the new one has. Of an unreadable call, some are only markup."""
    words, new_words = _words(earlier), _words(new)
    count = min(len(words), len(new_words)) if earlier.call.is_unreadable else len(words)
    return len(words & new_words) / count if count else 0


def _words(checked: CheckedCall) -> frozenset[str]:
    """The words of its values, but for numbers."""
    values = _KEYS_AND_TAGS.sub(" ", checked.call.arguments[:_COMPARED_CHARACTERS])
    return frozenset(word for word in _WORD.findall(values) if word != checked.call.name and not word.isdecimal())
