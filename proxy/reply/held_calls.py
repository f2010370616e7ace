"""The calls of one choice that wait for the response's end, to be checked."""

from msgspec import Struct, field
from msgspec.structs import replace

from proxy.failure import Failure
from proxy.reply.call_assembly import CallNumbering
from proxy.reply.call_check import CallCheck, CheckedCall
from proxy.reply.call_limits import up_to_a_loop
from proxy.text.pieces import Call, Piece


class HeldCalls(Struct):
    """Collects fragments into whole calls, up to a limit on their size. `ChoiceStream` makes it once one is held."""

    _limit: int
    numbering: CallNumbering = field(default_factory=CallNumbering)
    _written: dict[int, str] = {}  # the text of those that were recovered, by their index
    _answer_before: dict[int, int] = {}  # how many characters of the answer came before each
    _characters: int = 0

    def add(self, piece: Piece, fragment: Call, answer_before: int) -> None:
        """Keeps a fragment that came after `answer_before` characters of the answer. Raises Failure past a limit."""
        self._characters += len(fragment.arguments)
        try:
            if self._characters > self._limit:
                raise Failure.reply_too_large(self._limit)
            call = self.numbering.assign(fragment, recovered=piece.text != "", has_other_fields=False)
        except Failure:
            self.numbering.calls.clear()  # a client must not run a thousand calls of a reply that failed
            raise
        if call:
            self._answer_before.setdefault(call.index, answer_before)
            call.arguments.write(fragment.arguments)
            if call.first_fragment is not fragment and fragment.extras:
                call.first_fragment = replace(call.first_fragment, extras=fragment.extras | call.first_fragment.extras)
            if piece.text:
                self._written[call.index] = piece.text

    def checked(self, check: CallCheck) -> list[CheckedCall]:
        """Returns each call with its repairs or its problem. Of a loop, one call is left, and nothing after it."""
        checked: list[CheckedCall] = []
        for held in self.numbering.calls:
            call = replace(
                held.first_fragment, name=held.name, arguments=held.arguments.getvalue(), id=held.id, index=None
            )
            for result in check.check(call, self._written.get(held.index, "")):
                checked.append(replace(result, answer_before=self._answer_before[held.index]))
        if checked:
            checked[-1] = check.doubted_if_cut(checked[-1])
        return up_to_a_loop(checked)
