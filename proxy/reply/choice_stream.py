"""One choice of one upstream response. Its deltas go through the text filters, and into the reply's blocks."""

from functools import cached_property

from msgspec.structs import replace

from proxy.jsonio import is_strict_object
from proxy.reply.blocks import Blocks
from proxy.reply.call_assembly import too_many_calls
from proxy.reply.call_check import CheckedCall
from proxy.reply.choice_policy import ChoicePolicy
from proxy.reply.completion import Completion, Ending, KeptText
from proxy.reply.extras import TokenData, without_reasoning
from proxy.reply.held_calls import HeldCalls
from proxy.reply.stats import Stats
from proxy.text.calls.runs import MOST_CALLS
from proxy.text.chain import Chain
from proxy.text.endings import without_fence
from proxy.text.pieces import Call, End, Piece
from proxy.text.runaway import Runaway, ThoughtMeter
from proxy.wire.delta import NO_EXTRAS, NOTHING, Delta, Extras
from proxy.wire.events import Aside, Text
from proxy.wire.reader import FAILED_FINISHES

_KNOWN_FINISHES = ("stop", "length", "tool_calls", "content_filter")
_OTHER_ANSWERS = ("refusal", "function_call", "audio", "images")
_CUT_SHORT = (*FAILED_FINISHES, "length", "content_filter")


class ChoiceStream:
    """`UpstreamResponse` feeds it, calls `end`, and then takes its `completion`."""

    def __init__(self, policy: ChoicePolicy, blocks: Blocks, stats: Stats) -> None:
        self._policy = policy
        self._destinations = policy.destinations
        self.blocks = blocks
        blocks.numbering.watches_for_loops = policy.left_calls is not None
        is_metered = policy.budget or policy.cuts_loops
        self.meter = ThoughtMeter(policy.budget, policy.cuts_loops) if is_metered else None
        self.chain = Chain(policy.text, policy.opening, self.meter)

        # For those who observe
        self._stats = stats
        self._characters = stats.characters if policy.destinations else Stats().characters
        self._transcript = stats.latest.text if blocks.choice == 0 else None

        # What has come
        self._thought = KeptText(policy.text.limit if policy.keeps_thought else 0)
        self._answer = KeptText(policy.text.limit if policy.left_calls or policy.withholds_calls else 0)
        self._has_answer = False  # which is more than whitespace
        self._has_answer_in_other_field = False
        self._has_content = False
        self._has_parsed_call = False
        self._has_forbidden_call = False
        self._answer_searched = 0  # characters, for a call that was left as text
        self._thought_was_split = False
        self._repeated_thought: Piece | None = None  # the first content, while it is nothing but the thought again
        self._held_calls: HeldCalls | None = None  # until one comes
        self._token_data: TokenData | None = None  # likewise
        self._latest_extras = NO_EXTRAS

        # How it ends
        self.finish: str | None = None  # the upstream's; it is passed on only when the reply ends
        self.reached_limit = False  # by the usage, whatever the finish says
        self.runaway: Runaway | None = None  # for which the thought was cut
        self.is_over = False  # by the proxy's decision, whatever more the upstream sends
        self._stop_string: str | None = None  # the one that matched
        self.begins_with_answer = False  # a probe has shown so, after the reply was cut before any tag
        self._has_ended = False
        self._calls: list[CheckedCall] = []  # those that were held, once they are checked

    def feed_piece(self, piece: Piece, extras: Extras, has_other_fields: bool = False) -> None:
        if self.is_over:
            return
        self._stats.has_token = True
        if not self.finish:
            self._latest_extras = extras
        if not self._has_content and self._holds_back(piece, extras):
            return
        if piece.call and not piece.call.name and self._has_parsed_call:
            self._add_call(piece, piece.call, extras, has_other_fields)  # the filters have seen its start
        else:
            self._put_in_blocks(self.chain.feed(piece), extras, has_other_fields)

    def _holds_back(self, piece: Piece, extras: Extras) -> bool:
        """Some servers repeat a thought that the limit has cut as the answer, in one delta. The finish will tell."""
        if piece.kind == "reasoning":
            self._thought_was_split = True
            return False
        if self._thought_was_split and not self._repeated_thought:
            thought = self._thought.text.strip()
            if thought and piece.kind == "answer" and piece.text.strip() == thought:
                self._repeated_thought = piece
                return True
        self._release_repeated_thought(extras)
        return False

    def _release_repeated_thought(self, extras: Extras) -> None:
        piece, self._repeated_thought, self._has_content = self._repeated_thought, None, True
        if piece:
            is_no_answer = self.finish == "length"
            self._put_in_blocks([Piece("discarded", piece.text)] if is_no_answer else self.chain.feed(piece), extras)

    @cached_property
    def _holds_parsed_calls(self) -> bool:
        return self._policy.holds_parsed_calls()

    def feed(self, delta: Delta) -> None:
        gate, extras, blocks = self.chain.gate, delta.extras, self.blocks
        first_new_event = len(blocks.events)
        if "reasoning" not in self._destinations or (gate and gate.matched is not False):
            extras = without_reasoning(extras)
        for_every_text = replace(extras, message=NOTHING) if extras.message else extras
        if not self.is_over and (delta.finish or not self.finish):
            self._latest_extras = for_every_text
        needs_role, blocks.has_begun = self._policy.is_chat and not blocks.has_begun, True
        sends_nothing = not delta.pieces or (all(piece.call for piece in delta.pieces) and self._holds_parsed_calls)
        is_news = "prompt_progress" in extras.event or any(extras.message.values())
        if needs_role or (sends_nothing and is_news and not self.is_over):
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
        """Flushes the text that was held, and checks the calls. Not `complete` if it failed, or was abandoned."""
        if self._has_ended:
            return
        self._has_ended, events, end = True, self.blocks.events, self._text_end if complete else "broken_off"
        extras = self._latest_extras = replace(self._latest_extras)  # a copy: what is flushed is a Text of its own
        self._flush_held_text(end, extras)
        if self._token_data and events and isinstance(last := events[-1], Text) and last.extras is extras:
            self._token_data.attach_waiting(last)
        if self._held_calls:
            self._calls = self._held_calls.checked(self._policy.new_call_check(end))
            if len(self._calls) > MOST_CALLS:
                self._calls = []
                if complete:
                    raise too_many_calls()
        if self._policy.left_calls:
            self._calls = self._policy.left_calls.with_left_calls(self._answer_text, self._calls)
        if self._policy.sends_one_call_only:
            del self._calls[1:]
        self._stats.unopened_tag = self._stats.unopened_tag or self._unopened_tag

    def _flush_held_text(self, end: End, extras: Extras) -> None:
        """LM Studio takes the JSON that a schema forces for a thought, where the template has opened the block."""
        is_forced_json = self._policy.text.is_constrained or self._policy.text.json_answer
        if is_forced_json and not self._has_content and is_strict_object(thought := self._thought.text):
            self._repeated_thought = Piece("answer", thought)
        self._release_repeated_thought(extras)
        is_cut = end == "broken_off" or self._may_be_cut
        self.chain.parser.waiting_is_thought = is_cut and not (self.begins_with_answer or self._policy.has_prefill)
        self._put_in_blocks(self.chain.flush(end), extras)

    @property
    def is_cut_before_any_tag(self) -> bool:
        """Whether the text so far may be a thought or the answer, and the response has ended without showing which."""
        parser = self.chain.parser
        is_untagged = (parser.is_waiting and not parser.has_tag_at_the_end()) or parser.is_untagged_thought
        return is_untagged and self._may_be_cut and not (self.runaway or self._policy.has_prefill)

    @property
    def _may_be_cut(self) -> bool:
        return self._text_end == "cut_short" or self._policy.server_has_stops

    @property
    def _unopened_tag(self) -> str | None:
        is_discarded = self.chain.recovery and self.chain.recovery.has_ended_reply
        return None if is_discarded else self.chain.parser.unopened.tag

    def began_in_thought(self) -> bool | None:
        """A reply that was held says nothing, since its request may have changed how it begins."""
        if self._policy.opening.start == "unsure":
            return None
        if self._unopened_tag:
            return True
        ended_normally = self.finish == "stop" and not (self._calls or self._has_parsed_call or self.reached_limit)
        return False if ended_normally and self.chain.parser.is_untagged_thought else None

    @property
    def _text_end(self) -> End:
        if self.is_over and not self._stop_string:
            return "unexplained"
        is_cut_all_the_same = self.reached_limit and (self._policy.left_calls or not self._has_answer)
        if self.finish in _CUT_SHORT or is_cut_all_the_same:
            return "cut_short"
        return "finished" if self.finish else "unexplained"

    @property
    def _finish_for_the_client(self) -> str:
        has_only_thought = not (self._has_answer or self._calls or self._has_parsed_call)
        if self.reached_limit and (self._has_cut_call or has_only_thought):
            return "length"
        return self.finish if self.finish in _KNOWN_FINISHES and not self.is_over else "stop"

    @property
    def _has_cut_call(self) -> bool:
        if self._text_end != "cut_short":
            return False
        if any(checked.problem or not is_strict_object(checked.call.arguments) for checked in self._calls):
            return True
        return self.blocks.has_half_a_call or bool(self.chain.recovery and self.chain.recovery.left_text_at_end)

    def completion(self, failed_as: Ending | None = None) -> Completion:
        """All that the model wrote in this choice."""
        gate = self.chain.gate
        start_string = gate.answer_removed_by if gate else None
        is_promoted = self._policy.promotes_thought and not self._may_be_cut
        answer = self._answer_text
        has_unseen_answer = bool(self._stop_string or start_string or self._has_answer_in_other_field)
        return Completion(
            end=failed_as or self._ending,
            has_answer=self._has_answer or has_unseen_answer or bool(answer.strip()),
            answer=answer,
            has_sent_answer=self._has_answer and bool(self._destinations),
            has_thought=bool(self._thought.characters or (gate and gate.matched)),
            thought=self._thought.text.strip(),
            thought_was_split=self._thought_was_split,
            thought_as_answer=self._thought_as_answer() if is_promoted or self._was_no_thought else "",
            calls=self._calls,
            has_sent_calls=bool(self.blocks.numbering.calls),
            has_forbidden_call=self._has_forbidden_call,
            has_cut_call=self._has_cut_call,
            finish=self._finish_for_the_client,
            text_end=self._text_end,
            stop_string=self._stop_string,
            start_string=start_string,
            start_matched=gate.matched if gate else None,
            extras=self._latest_extras,
        )

    @property
    def _answer_text(self) -> str:
        return self._thought_as_answer() if self._was_no_thought else self._answer.text

    @property
    def _ending(self) -> Ending:
        if self.runaway or self._stop_string:
            return self.runaway or "stop_string"
        if self._text_end != "cut_short":
            return "stop"
        return "filtered" if self.finish == "content_filter" else "length"

    @property
    def _was_no_thought(self) -> bool:
        """The reply was read as starting inside a block, but no tag closed one, and that is not for lack of room."""
        if not (self._policy.opening.start == "opened" and self.chain.parser.is_untagged_thought):
            return False
        ended_normally = self._finish_for_the_client == "stop" and not self._may_be_cut
        return self.begins_with_answer or (ended_normally and self._policy.may_be_wrongly_opened)

    def _thought_as_answer(self) -> str:
        """Empty if it has gone out as content already."""
        thought = "" if "markup" in self._destinations else self._thought.text
        return without_fence(thought) if self._policy.text.json_answer else thought

    def _note_finish(self, reason: str, is_whole_reply: bool) -> None:
        # A later `stop` must not overwrite `length` or an error.
        if reason in FAILED_FINISHES or self.finish not in _CUT_SHORT:
            self.finish = reason
        may_wait_for_a_probe = is_whole_reply and self.chain.parser.is_waiting and self.is_cut_before_any_tag
        if is_whole_reply and reason not in FAILED_FINISHES and not may_wait_for_a_probe:
            # Now, so that its logprobs stay with its text.
            self._flush_held_text(self._text_end, self._latest_extras)
            self.blocks.end(self._latest_extras, self._text_end)

    def _put_in_blocks(self, pieces: list[Piece], extras: Extras, has_other_fields: bool = False) -> None:
        """It also takes account of all that came out of the filters."""
        for piece in pieces:
            kind, text = piece.kind, piece.text
            if piece.call:
                self._add_call(piece, piece.call, extras, has_other_fields)
                continue
            self._characters[kind] += len(text)
            if kind == "answer":
                self._stats.has_answer = True
                self._answer.add(text)
                if not self._has_answer and text.strip():
                    self._has_answer = True
                    self._thought.forget()  # it is needed only in a reply with no answer
            elif kind == "reasoning":
                self._thought.add(text)
            if text:
                for block in self._destinations.get(kind, ()):
                    self.blocks.add_text(block, text, extras)
            if self._transcript:
                self._note(piece, is_sent=kind in self._destinations)
        if self.chain.has_ended_reply:
            self.is_over, self._stop_string = True, self.chain.cutter.match if self.chain.cutter else None

    def _add_call(self, piece: Piece, fragment: Call, extras: Extras, has_other_fields: bool) -> None:
        self._has_parsed_call |= not piece.text
        if self._policy.withholds_calls:
            self._has_forbidden_call = True
            self._put_in_blocks([Piece("discarded", fragment.name + fragment.arguments)], extras)
            return
        self._stats.has_answer = True
        self._characters["call"] += len(fragment.name) + len(fragment.arguments)
        is_held = bool(piece.text or self._held_calls) or self._holds_parsed_calls  # a later call must not overtake
        if fragment.name and not is_held:
            is_held = self._follows_a_left_call()
        if self._transcript:
            self._note(piece, is_sent=not is_held)
        if is_held:
            held = self._held_calls = self._held_calls or HeldCalls(self._policy.held_call_bytes)
            held.add(piece, fragment, self._answer.characters)
            self.is_over |= held.numbering.is_looping
        else:
            self.blocks.add_call(fragment, extras, has_other_fields=has_other_fields)
            self.is_over |= self.blocks.numbering.is_looping

    def _follows_a_left_call(self) -> bool:
        """Whether the answer since the latest call has one as text, on which the next may depend."""
        if not self._policy.left_calls or self._answer.characters == self._answer_searched:
            return False
        new_text = self._answer.text[self._answer_searched :]
        self._answer_searched = self._answer.characters
        return self._policy.left_calls.may_hold_back(new_text)

    def _note(self, piece: Piece, *, is_sent: bool) -> None:
        if self._transcript and self._stats.transcripts:
            self._transcript.add_piece(piece, as_written=True)
            if is_sent:
                self._stats.transcripts.sent.add_piece(piece, as_written=False)
