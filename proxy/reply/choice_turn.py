"""One choice of one upstream response. Its deltas go through the text filters, and into the reply's blocks."""

from msgspec.structs import replace

from proxy.observe.tally import Tally
from proxy.reply.blocks import Blocks, destinations
from proxy.reply.call_check import CallCheck, CheckedCall
from proxy.reply.call_numbering import too_many_calls
from proxy.reply.extras import TokenData, without_reasoning
from proxy.reply.held_calls import HeldCalls
from proxy.reply.opening import may_be_wrongly_opened, opening_of
from proxy.reply.verdict import Written
from proxy.request.asker import Ask
from proxy.request.plan import Plan
from proxy.text.calls.runs import MOST_CALLS
from proxy.text.chain import Chain
from proxy.text.endings import without_fence
from proxy.text.pieces import Call, End, Held, Piece
from proxy.text.runaway import ThoughtMeter
from proxy.wire.delta import NO_EXTRAS, NOTHING, Delta, Extras
from proxy.wire.dialects import CHAT
from proxy.wire.events import Aside, Text
from proxy.wire.models import Finding
from proxy.wire.reader import FAILED_FINISHES

_KNOWN_FINISHES = ("stop", "length", "tool_calls", "content_filter")
_OTHER_ANSWERS = ("refusal", "function_call", "audio", "images")
_CUT_SHORT = (*FAILED_FINISHES, "length", "content_filter")


class ChoiceTurn:
    """`holds_parsed_calls`: those that the server parsed wait for the turn's end too, as recovered ones always do."""

    def __init__(
        self, plan: Plan, ask: Ask, finding: Finding, tally: Tally, blocks: Blocks, *, holds_parsed_calls: bool
    ) -> None:
        self._plan = plan
        self._tally = tally
        self.blocks = blocks
        blocks.numbering.watches_for_loops = plan.may_call
        self._transcripts = tally.transcripts if blocks.choice == 0 else None
        self._faults = ask.faults  # with any, it is a further try, and nothing of it is sent as it comes
        self._destinations = destinations(plan.reasoning_format, plan.rules.reasoning_fields)
        opening, budget = opening_of(plan, ask, finding, blocks.choice), None if ask.follows_cut else plan.budget
        self._start = opening.start
        if plan.dialect is CHAT:
            tally.reply_start = tally.reply_start or opening.start
        may_be_cut = plan.switch is not False and (budget or plan.cuts_loops)
        self.meter = ThoughtMeter(budget, plan.cuts_loops) if may_be_cut else None
        self.chain = Chain(plan.text_for_a_call if ask.is_constrained else plan.text, opening, self.meter)
        is_wanted = plan.rules.promote_reasoning or (opening.start == "opened" and may_be_wrongly_opened(plan))
        self._may_promote = is_wanted and "markup" not in self._destinations and not plan.text.stops
        # The answer, or until there is one the thought, for as long as it may be needed and stays within its limit.
        self._kept = Held() if self._may_promote or plan.may_ask_again else None
        self._has_answer = self._has_parsed_call = self._has_ended = False
        self.sends_one_call_only = ask.tools_are_text and plan.body.get("parallel_tool_calls") is False  # rule X3
        self._has_answer_in_other_field = False
        self._holds_parsed_calls = holds_parsed_calls
        self._held_calls: HeldCalls | None = None  # until one comes
        self._token_data: TokenData | None = None  # likewise
        self.calls: list[CheckedCall] = []  # those that were held, once the turn has ended
        self.latest_extras = NO_EXTRAS
        self.finish: str | None = None  # the upstream's; it is passed on only when the reply ends
        self.stop_string: str | None = None  # the one that matched
        self.is_over = False  # by the proxy's decision, whatever more the upstream sends

    def feed_piece(self, piece: Piece, extras: Extras, has_other_fields: bool = False) -> None:
        if self.is_over:
            return
        self._tally.has_token = True
        if not self.finish:
            self.latest_extras = extras
        if piece.call and not piece.call.name and self._has_parsed_call:
            self._add_call(piece, piece.call, extras, has_other_fields)  # the filters have seen its start
        else:
            self._put_in_blocks(self.chain.feed(piece), extras, has_other_fields)

    def feed(self, delta: Delta) -> None:
        gate, extras, blocks = self.chain.gate, delta.extras, self.blocks
        first_new_event = len(blocks.events)
        if "reasoning" not in self._destinations or (gate and gate.matched is not False):
            extras = without_reasoning(extras)
        for_every_text = replace(extras, message=NOTHING) if extras.message else extras
        if not self.is_over and (delta.finish or not self.finish):
            self.latest_extras = for_every_text
        needs_role, blocks.has_begun = self._plan.dialect is CHAT and not blocks.has_begun, True
        sends_nothing = not delta.pieces or (self._holds_parsed_calls and all(piece.call for piece in delta.pieces))
        if needs_role or (sends_nothing and not self.is_over and _is_news(extras)):
            blocks.events.append(Aside(blocks.choice, extras))
        has_other_fields = bool(delta.token_data or extras.message)
        self._has_answer_in_other_field |= any(map(extras.message.get, _OTHER_ANSWERS))
        for piece in delta.pieces:
            self.feed_piece(piece, for_every_text, has_other_fields)
        if delta.finish:
            self._note_finish(delta.finish, delta.whole)
        if has_other_fields:
            new_events = blocks.events[first_new_event:]
            texts = [event for event in new_events if isinstance(event, Text)]
            if texts and not isinstance(new_events[0], Aside):  # a message's unknown fields are sent once
                texts[0].extras = extras
            if delta.token_data:
                self._token_data = self._token_data or TokenData(self.chain)
                self._token_data.attach(delta.token_data, delta, texts)

    def end(self, *, complete: bool) -> None:
        """Gives up the text that was held, and checks the calls. Not `complete` if it failed, or was abandoned."""
        if self._has_ended:
            return
        self._has_ended, events, end = True, self.blocks.events, self.way_of_ending if complete else "broken_off"
        extras = self.latest_extras = replace(self.latest_extras)  # a copy: what is given up is a Text of its own
        self._put_in_blocks(self.chain.flush(end), extras)
        if self._token_data and events and isinstance(last := events[-1], Text) and last.extras is extras:
            self._token_data.attach_waiting(last)
        if self._held_calls:
            check = CallCheck(self._plan.tools, self._plan.named_tool, end, self._plan.shown_tools)
            self.calls = self._held_calls.checked(check)
            if len(self.calls) > MOST_CALLS:
                self.calls = []
                if complete:
                    raise too_many_calls()
            del self.calls[1 if self.sends_one_call_only else len(self.calls) :]
        self._tally.unopened_tag = self._tally.unopened_tag or self._unopened_tag

    @property
    def _unopened_tag(self) -> str | None:
        is_discarded = self.chain.recovery and self.chain.recovery.has_ended_reply
        return None if is_discarded else self.chain.labeller.unopened.tag

    def began_in_thought(self) -> bool | None:
        """A reply that was held says nothing, since its request may have changed how it begins."""
        if self._start == "unsure":
            return None
        if self._unopened_tag:
            return True
        ended_normally = self.finish == "stop" and not (self.calls or self._has_parsed_call)
        return False if ended_normally and self.chain.labeller.is_untagged_thought else None

    @property
    def way_of_ending(self) -> End:
        if self.finish is None or (self.is_over and not self.stop_string):
            return "unexplained"
        return "cut_short" if self.finish in _CUT_SHORT else "finished"

    @property
    def reason(self) -> str:
        """The finish, if no call changes it."""
        return self.finish if self.finish in _KNOWN_FINISHES and not self.is_over else "stop"

    def written(self) -> Written:
        text = self._kept.text() if self._kept else "…"
        is_answer = self._has_answer or (self._may_promote and self.chain.labeller.is_untagged_thought)
        is_cut = self.way_of_ending == "cut_short" or self.stop_string is not None
        if self._has_answer_in_other_field and not is_answer:
            text, is_answer = "…", True
        return Written(text if is_answer else "", "" if is_answer else text, self.calls, is_cut)

    def answer_for_client(self) -> str:
        """Of a further try, that is only an answer which the first turn lacked."""
        return self.written().answer if self._faults[0].reason == "no_answer" else ""

    def thought_as_answer(self) -> str:
        """For a reply that has no answer (`promote_reasoning`, or a wrong finding). It may be empty."""
        is_wanted = self._plan.rules.promote_reasoning or self.chain.labeller.is_untagged_thought
        thought = self._kept.text() if self._kept and self._may_promote and is_wanted and not self._has_answer else ""
        return without_fence(thought) if self._plan.text.json_answer else thought

    def _note_finish(self, reason: str, is_whole_reply: bool) -> None:
        # A later `stop` must not overwrite `length` or an error.
        if reason in FAILED_FINISHES or self.finish not in _CUT_SHORT:
            self.finish = reason
        if is_whole_reply and reason not in FAILED_FINISHES:  # now, so that its logprobs stay with its text
            self._put_in_blocks(self.chain.flush(self.way_of_ending), self.latest_extras)
            self.blocks.end(self.latest_extras, self.way_of_ending)

    def _put_in_blocks(self, pieces: list[Piece], extras: Extras, has_other_fields: bool = False) -> None:
        """It also takes account of all that came out of the filters."""
        for piece in pieces:
            kind, text = piece.kind, piece.text
            if piece.call:
                self._add_call(piece, piece.call, extras, has_other_fields)
                continue
            self._tally.characters[kind] += len(text)
            if kind == "answer" and not self._has_answer:
                self._has_answer = self._tally.has_answer = True
                self._kept = Held() if self._plan.may_ask_again else None
            if self._kept and kind == ("answer" if self._has_answer else "reasoning"):
                self._kept.add(kind, text)
                self._kept = self._kept if self._kept.size <= self._plan.text.limit else None
            if text:
                for block in self._destinations.get(kind, ()):
                    self.blocks.add_text(block, text, extras)
            if self._transcripts:
                self._transcripts.note_received(piece)
                if kind in self._destinations and not self._faults:
                    self._transcripts.note_sent(piece)
        if self.chain.has_ended_reply:
            self.is_over, self.stop_string = True, self.chain.cutter.match if self.chain.cutter else None

    def _add_call(self, piece: Piece, fragment: Call, extras: Extras, has_other_fields: bool) -> None:
        self._tally.has_answer = True
        self._has_parsed_call |= not piece.text
        if self._transcripts:
            self._transcripts.note_received(piece)
        if piece.text or self._holds_parsed_calls:
            held = self._held_calls = self._held_calls or HeldCalls(self._plan.limits.reply_bytes)
            held.add(piece, fragment)
            self.is_over |= held.numbering.is_looping
            return
        self.blocks.add_call(fragment, extras, has_other_fields=has_other_fields)
        self.is_over |= self.blocks.numbering.is_looping
        if self._transcripts:
            self._transcripts.note_sent(piece)


def _is_news(extras: Extras) -> bool:
    """Whether an event without text is worth passing on."""
    return "prompt_progress" in extras.event or any(extras.message.values())
