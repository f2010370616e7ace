"""The last that a client gets of one choice: the calls that were held, what a further try brought, and the finish."""

from proxy.observe.tally import Tally
from proxy.reply.call_check import CheckedCall, meaning
from proxy.reply.choice_turn import ChoiceTurn
from proxy.text.calls.runs import MOST_CALLS
from proxy.text.pieces import Piece
from proxy.wire.events import Finish


def end_choice(first: ChoiceTurn, further: ChoiceTurn | None, *, tally: Tally, complete: bool) -> Finish:
    """`further` is the try that succeeded, if one did (rule N4). `complete` is false if the reply failed."""
    first.end(complete=complete)
    blocks, extras, calls, last = first.blocks, first.latest_extras, first.calls, first
    pieces = []
    if further:
        calls = _corrected(calls, further.calls)[: 1 if first.sends_one_call_only else MOST_CALLS]
        pieces.append(Piece("answer", further.answer_for_client()))
        last = further
    pieces += map(_as_piece, calls)
    if complete and last.reason == "stop" and not (pieces or blocks.numbering.calls):
        pieces.append(Piece("answer", first.thought_as_answer()))
    tally.repairs = list(dict.fromkeys([*tally.repairs, *(repair for one in calls for repair in one.repairs)]))
    for piece in pieces:
        if piece.call:
            tally.recovered_calls += bool(piece.text)
            blocks.add_call(piece.call, extras, is_whole=True)
        elif piece.text:
            tally.characters["answer"] += len(piece.text) * (further is not None or bool(calls))
            blocks.add_text("answer", piece.text, extras)
        if tally.transcripts and blocks.choice == 0:
            tally.transcripts.note_sent(piece)
    blocks.end(extras, last.way_of_ending if complete else "broken_off")
    if first.chain.gate and tally.start_matched is not False:
        tally.start_matched = first.chain.gate.matched
    has_recovered_call = any(piece.call and piece.text for piece in pieces)
    ends_in_calls = blocks.numbering.calls and (last.reason == "stop" or has_recovered_call)
    tally.finish = "error" if not complete else "tool_calls" if ends_in_calls else last.reason
    return Finish(blocks.choice, tally.finish, last.stop_string, extras)


def _corrected(first: list[CheckedCall], further: list[CheckedCall]) -> list[CheckedCall]:
    """The new calls take the place of the first invalid one, since a client may run them in order."""
    kept = [one for one in first if not one.problem]
    place = next((place for place, one in enumerate(first) if one.problem), len(kept))
    meanings = set(map(_meaning, kept))
    return [*kept[:place], *(one for one in further if _meaning(one) not in meanings), *kept[place:]]


def _as_piece(checked: CheckedCall) -> Piece:
    """A call that is not valid is sent all the same, for the client to refuse. One that cannot be read stays text."""
    return (
        Piece("answer", checked.written) if checked.call.is_unreadable else Piece("call", checked.written, checked.call)
    )


def _meaning(checked: CheckedCall) -> tuple[str, str]:
    return meaning(checked.call.name, checked.call.arguments)
