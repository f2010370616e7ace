"""Merges a retry's calls into those of the tries before it.

A client may run calls in order, and a later one may depend on an earlier one. So each new call takes the place of the
faulty one that it corrects. Here `cp?` is faulty:

    So far       The retry    Merged
    -----------  -----------  -----------------------------------------------------------------------
    cp? rm       cp           cp rm
    cp? rm       cp rm        cp rm         a valid call that is repeated is left out
    cp? rm       rm           cp? rm        so here nothing is corrected
    cp? rm?      cp rm?       cp rm?        the next retry may correct the rest
    cp? rm       mkdir cp     mkdir cp rm   a call that corrects nothing stays with its neighbour
    rm?          cp? rm       cp? rm        a retry's own faulty call holds back what follows it, too
"""

import re

from msgspec.structs import replace

from proxy.reply.call_check import CheckedCall

_KEY_OR_WORD = re.compile(r'"[\w-]+"\s*:|([\w./-]+)')
_COMPARED_CHARACTERS = 500
_MOST_CANDIDATES = 8


def corrected(so_far: list[CheckedCall], again: list[CheckedCall]) -> list[CheckedCall]:
    """The calls so far, with those of a retry merged in. A call that nothing corrects stays the very same object."""
    valid = [checked for checked in so_far if not checked.problem]
    faulty_places = [place for place, checked in enumerate(so_far) if checked.problem]
    faulty = [so_far[place] for place in faulty_places]
    valid_keys = {checked.key for checked in valid}
    new = [
        replace(checked, is_from_a_retry=True)
        for checked in again
        if checked.key not in valid_keys and not _restates_a_valid_call(checked, valid, faulty)
    ]
    if not faulty_places:  # there was no call, or the server could not read one
        return so_far + new
    places = _places_of_corrections(so_far, new, faulty_places)
    merged = [[] if place in places.values() else [checked] for place, checked in enumerate(so_far)]
    place = places[min(places)] if places else faulty_places[0]
    for number, checked in enumerate(new):
        place = places.get(number, place)
        is_still_faulty = checked.problem and number in places
        merged[place].append(so_far[place] if is_still_faulty else checked)
    return [checked for calls_at_a_place in merged for checked in calls_at_a_place]


def _restates_a_valid_call(new: CheckedCall, valid: list[CheckedCall], faulty: list[CheckedCall]) -> bool:
    """Whether it is one of the valid calls in other words, as `rm -f a` is `rm a`. It must not run early."""
    like_a_faulty = max((_likeness(new, checked) for checked in faulty[:_MOST_CANDIDATES]), default=0)
    twins = [checked for checked in valid[-_MOST_CANDIDATES:] if checked.call.name == new.call.name]
    return any(_likeness(new, twin) > max(like_a_faulty, 0.5) for twin in twins)


def _places_of_corrections(so_far: list[CheckedCall], new: list[CheckedCall], faulty: list[int]) -> dict[int, int]:
    """For each new call that is meant for a faulty one: its number among the new, and that one's place.

    Of several pairs, those that are most alike are made first.
    """
    pairs = []
    for number, checked in enumerate(new):
        for place in faulty[max(0, number - _MOST_CANDIDATES) : number + _MOST_CANDIDATES]:
            if _may_correct(checked, so_far, place):
                is_same_tool = so_far[place].tool == (checked.tool or checked.call.name)
                pairs.append((-_likeness(checked, so_far[place]), not is_same_tool, number, place))
    places: dict[int, int] = {}
    taken = set()
    for _, _, number, place in sorted(pairs):
        if number not in places and place not in taken:
            places[number] = place
            taken.add(place)
    return places


def _may_correct(new: CheckedCall, so_far: list[CheckedCall], place: int) -> bool:
    """Where later calls wait for the faulty one, another must not pass for its correction, as `ls` for `cp a b`.

    So the two must share a word, unless the faulty one has too few to tell by.
    """
    faulty = so_far[place]
    if place == len(so_far) - 1:
        return True
    is_same_tool = faulty.tool == (new.tool or new.call.name)
    both_name_a_tool = faulty.tool and (new.tool or not new.problem)
    if both_name_a_tool and not is_same_tool:
        return False
    words = [word for word in _words(faulty) if not word.isdecimal()]
    return _likeness(new, faulty) > 0 or len(words) < (2 if is_same_tool else 1)


def _likeness(first: CheckedCall, second: CheckedCall) -> float:
    """The share of their values' words that two calls have in common."""
    words, other_words = _words(first), _words(second)
    return len(words & other_words) / (len(words | other_words) or 1)


def _words(checked: CheckedCall) -> set[str]:
    """Those of its values. Of a call that cannot be read, the name and the tags are left out too."""
    text = checked.call.arguments[:_COMPARED_CHARACTERS]
    if checked.call.is_unreadable:
        text = re.sub(r"<[^<>]*>", " ", text)
    return set(_KEY_OR_WORD.findall(text)) - {"", checked.call.name}
