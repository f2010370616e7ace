"""Merges a retry's calls into those of the tries before it.

Theory of operation
-------------------
When one of a reply's calls is faulty, none is sent yet. The model is told what is wrong, and not to repeat the others.
It may do just that, or write them all again, in another order or in other words, or take another way. Nothing marks
which new call is meant for which old one. Yet the order matters: a client may run calls in order, and `rm a` must not
come before `cp a a.bak`, or twice. So the calls so far keep their order, and `merged_calls` fits the new ones in:

1. Drop repeats. A new call that equals a valid one so far is left out.
   If no call so far is faulty, there is nothing to correct: the other new calls are appended, and that is all.
2. Drop restatements. A new call that has the tool and the words of a valid one is left out, unless it may correct a
   faulty one. This errs on the safe side: beside `kill 100`, it also drops `kill 200`, and `kill 100 && ls`. The model
   sees from the results what has not run, whereas a call that runs twice, or too early, cannot be undone.
3. Pair new calls with faulty ones, each at most once, the most alike first. Where other calls wait behind the faulty
   one, its partner must surely be a correction: the same tool, and the same words. Where it is the last, any will do.
4. Put them in place. A valid partner replaces the faulty call. A partner that is faulty too is dropped, and the older
   call stays. A call with no partner follows the one before it in the retry. Those that lead the retry go just before
   its first paired call, or, if there is no pair, just after the first faulty call.

A call's *words* are those of its values, without keys, markup and numbers, so they survive a wrong key or broken JSON.
One call "has the words" of another if it has three quarters of them.

    So far                               The retry                            Merged
    -----------------------------------  -----------------------------------  ------------------------
    read(file="a.txt"), which is faulty  run(command="rm -f b.txt"), step 2   read(path="a.txt")
    run(command="rm b.txt")              read(path="a.txt"), steps 3 and 4    run(command="rm b.txt")

The result may still have a faulty call. `tries.py` keeps it as the calls so far, for the next retry to be merged into,
and `outcome.py` at last sends them up to the first that is faulty. In these examples, `?` marks a faulty call:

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
_MOST_COMPARED = 32  # calls of each kind, since all pairs are compared. Later ones are kept, but get no partner
_NEARLY_ALL = 0.75  # of a call's words


class Merged(NamedTuple):
    """The reply's calls after a merge, and whether the retry has made headway, which may earn it another."""

    calls: list[CheckedCall]
    has_corrected: bool  # a valid call has taken the place of a faulty one


def merged_calls(so_far: list[CheckedCall], of_retry: list[CheckedCall]) -> Merged:
    """Returns the reply's calls with a retry's fitted in, by the four steps above. It changes neither list."""
    valid_keys = {checked.key for checked in so_far if not checked.problem}
    new = [replace(checked, is_from_a_retry=True) for checked in of_retry if checked.key not in valid_keys]
    faulty_places = [place for place, checked in enumerate(so_far) if checked.problem]
    if not faulty_places:  # there was no call, or the server could not read one
        return Merged(so_far + new, has_corrected=False)
    new = [checked for checked in new if not _restates_a_valid_call(checked, so_far)]
    places = _places_of_corrections(so_far, new[:_MOST_COMPARED], faulty_places)
    calls = _put_in_place(so_far, new, places, first_faulty_place=faulty_places[0])
    return Merged(calls, has_corrected=any(not new[number].problem for number in places))


def _put_in_place(
    so_far: list[CheckedCall], new: list[CheckedCall], places: dict[int, int], first_faulty_place: int
) -> list[CheckedCall]:
    """Does step 4. Each call so far has a place, which is emptied if it has a partner, and which new calls join."""
    calls_by_place = [[] if place in places.values() else [checked] for place, checked in enumerate(so_far)]
    current_place = places[min(places)] if places else first_faulty_place
    for number, checked in enumerate(new):
        has_partner = number in places
        if has_partner:
            current_place = places[number]
        is_faulty_again = has_partner and checked.problem
        calls_by_place[current_place].append(so_far[current_place] if is_faulty_again else checked)
    return [checked for calls_at_a_place in calls_by_place for checked in calls_at_a_place]


def _restates_a_valid_call(new: CheckedCall, so_far: list[CheckedCall]) -> bool:
    """Whether it is a valid call again in other words, as `rm -f a` is `rm a`: step 2.

    Taken for a new call, `rm -f a` might run before the correction that `rm a` waits for. But it may also have the
    words of a faulty call. It counts as a correction of that if the tool is the same, or if `rm a` stands earlier.
    """
    alike = {
        place: checked
        for place, checked in enumerate(so_far[:_MOST_COMPARED])
        if _words(checked) and _share_kept(checked, new) >= _NEARLY_ALL
    }
    faulty = {place: checked for place, checked in alike.items() if checked.problem}
    restated = [place for place in alike if place not in faulty and alike[place].call.name == new.call.name]
    if not restated:
        return False
    may_correct = any(checked.tool == _tool_of(new) or place > max(restated) for place, checked in faulty.items())
    return not may_correct


def _places_of_corrections(so_far: list[CheckedCall], new: list[CheckedCall], faulty: list[int]) -> dict[int, int]:
    """Does step 3. For each new call that has a partner, it maps its index in `new` to the partner's in `so_far`.

    The pair that shares most words is made first. A tie goes to the same tool, and then to the earlier calls.
    """
    pairs = []
    for number, checked in enumerate(new):
        for place in faulty[:_MOST_COMPARED]:
            is_last = place == len(so_far) - 1  # so no call waits for it
            if is_last or _is_surely_a_correction(checked, so_far[place]):
                is_same_tool = so_far[place].tool == _tool_of(checked)
                pairs.append((-_share_kept(so_far[place], checked), not is_same_tool, number, place))
    places: dict[int, int] = {}
    for _, _, number, place in sorted(pairs):
        if number not in places and place not in places.values():
            places[number] = place
    return places


def _is_surely_a_correction(new: CheckedCall, faulty: CheckedCall) -> bool:
    """Whether the new call has the faulty one's words, and its tool. A tool that is not known fits any."""
    if faulty.tool and _tool_of(new) and faulty.tool != _tool_of(new):
        return False
    return not _words(faulty) or _share_kept(faulty, new) >= _NEARLY_ALL


def _tool_of(checked: CheckedCall) -> str | None:
    """Returns the tool that a call is meant for, or None if that is not clear."""
    return checked.tool if checked.problem else checked.call.name


def _share_kept(earlier: CheckedCall, new: CheckedCall) -> float:
    """Returns the share of the earlier call's words that the new one has, from 0 to 1.

    Some of an unreadable call's words are only markup, so there it is a share of the call that has fewer.
    """
    words = _words(earlier)
    new_words = _words(new)
    count = min(len(words), len(new_words)) if earlier.call.is_unreadable else len(words)
    return len(words & new_words) / count if count else 0


def _words(checked: CheckedCall) -> frozenset[str]:
    """Returns the words of a call's values, but for numbers: `rm` and `a.txt` for `{"command": "rm a.txt", "n": 2}`."""
    values = _KEYS_AND_TAGS.sub(" ", checked.call.arguments[:_COMPARED_CHARACTERS])
    return frozenset(word for word in _WORD.findall(values) if word != checked.call.name and not word.isdecimal())
