"""Merges a retry's calls into those of the tries before it."""

import re

from proxy.reply.call_check import CheckedCall

_WORD = re.compile(r"[\w./-]+")
_COMPARED_CHARACTERS = 500
_MOST_CANDIDATES = 8


def corrected(first: list[CheckedCall], again: list[CheckedCall]) -> list[CheckedCall]:
    """Puts a retry's calls in the places of those that they correct, since a client may run them in order.

    An invalid call that nothing corrects stays as it was. A call that only repeats a valid one is left out.
    """
    kept = {one.key for one in first if not one.problem}
    new = [one for one in again if one.key not in kept]
    uncorrected = [place for place, one in enumerate(first) if one.problem]
    if not uncorrected:  # the first reply had no call, or the server could not read one
        return first + new
    places: dict[int, int] = {}  # of each new call that corrects one
    for number, one in enumerate(new):
        if same_tool := [place for place in uncorrected if first[place].tool == one.call.name][:_MOST_CANDIDATES]:
            places[number] = max(same_tool, key=lambda place: len(_words(first[place]) & _words(one)))
            uncorrected.remove(places[number])
    # Another tool may stand in for one that does not exist, or where no later call can depend on it.
    open_places = (place for place in uncorrected if not first[place].tool or place == len(first) - 1)
    places |= dict(zip((number for number in range(len(new)) if number not in places), open_places, strict=False))
    slots = [[] if place in places.values() else [one] for place, one in enumerate(first)]
    place = places[min(places)] if places else uncorrected[0]
    for number, one in enumerate(new):  # one that corrects nothing stays with its neighbour
        slots[place := places.get(number, place)].append(one)
    return [one for slot in slots for one in slot]


def _words(checked: CheckedCall) -> set[str]:
    return set(_WORD.findall(checked.call.arguments, 0, _COMPARED_CHARACTERS))
