"""The last that a client gets of one choice: the calls that were held, what a retry brought, and the finish."""

import re

from proxy.observe.stats import Stats
from proxy.reply.call_check import CheckedCall
from proxy.reply.choice_stream import ChoiceStream
from proxy.request.text_tools import call_as_text
from proxy.text.calls.runs import MOST_CALLS
from proxy.text.pieces import Piece
from proxy.wire.events import Finish

_WORD = re.compile(r"[\w./-]+")
_COMPARED_CHARACTERS = 500
_MOST_CANDIDATES = 8


def end_choice(shown: ChoiceStream, correction: ChoiceStream | None, stats: Stats, *, complete: bool) -> Finish:
    """The client has seen the text of `shown`. `correction` is a later reply that was held, and found to be right."""
    blocks, extras, last = shown.blocks, shown.latest_extras, correction or shown
    calls, pieces, reason, has_cut_call = shown.calls, [], last.reason, last.has_cut_call
    if correction and correction.accepts_prose:
        answer = ("\n\n" if shown.has_sent_answer else "") + correction.completion().answer
        calls, pieces = correction.calls, [] if correction.calls else [Piece("answer", answer)]
    elif correction:
        calls = correction.calls = _corrected(calls, correction.calls)[: 1 if shown.sends_one_call_only else MOST_CALLS]
    pieces += _as_pieces(calls)
    stats.characters["answer"] += sum(len(piece.text) for piece in pieces if not piece.call)
    if complete and last.reason == "stop" and not (pieces or blocks.numbering.calls):
        pieces.append(Piece("answer", shown.thought_as_answer()))
    stats.repairs = list(dict.fromkeys([*stats.repairs, *(repair for one in calls for repair in one.repairs)]))
    for piece in pieces:
        if piece.call:
            stats.recovered_calls += bool(piece.text)
            blocks.add_call(piece.call, extras, is_whole=True)
        elif piece.text:
            blocks.add_text("answer", piece.text, extras)
        if stats.transcripts and blocks.choice == 0:
            stats.transcripts.sent.add_piece(piece, as_written=False)
    blocks.end(extras, last.way_of_ending if complete else "broken_off")
    if shown.chain.gate and stats.start_matched is not False:
        stats.start_matched = shown.chain.gate.matched
    has_recovered_call = any(piece.call and piece.text for piece in pieces)
    ends_in_calls = blocks.numbering.calls and (reason == "stop" or has_recovered_call) and not has_cut_call
    stats.finish = "error" if not complete else "tool_calls" if ends_in_calls else reason
    return Finish(blocks.choice, stats.finish, last.stop_string, extras)


def _as_pieces(calls: list[CheckedCall]) -> list[Piece]:
    """A call that is not valid is sent all the same, for the client to refuse.

    One that cannot be read stays text, and so do all after it, which may depend on it.
    """
    pieces: list[Piece] = []
    for one in calls:
        if one.call.is_unreadable or (pieces and not pieces[-1].call):
            pieces.append(Piece("answer", one.written or call_as_text(one.call.name, one.call.arguments)))
        else:
            pieces.append(Piece("call", one.written, one.call))
    return pieces


def _corrected(first: list[CheckedCall], again: list[CheckedCall]) -> list[CheckedCall]:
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
