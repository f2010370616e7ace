"""Carries one choice of one upstream response through the text filters, and into the reply's blocks.

    delta -> pieces -> text/chain.py -+-> thought and answer -> blocks.py, at once
                                      +-> calls -> blocks.py at once, or held_calls.py until the response ends

A call is held if it was recovered from text, if the policy has parsed calls checked, or if it would overtake a call
that is held or was left as text. What has come is noted in a `ChoiceState`, which judges how the choice ended.
"""

from functools import cached_property

from msgspec.structs import replace

from proxy.jsonio import is_strict_object
from proxy.reply.blocks import Blocks
from proxy.reply.call_limits import too_many_calls
from proxy.reply.choice_policy import ChoicePolicy
from proxy.reply.choice_state import ChoiceState
from proxy.reply.extras import TokenData, without_reasoning
from proxy.reply.held_calls import HeldCalls
from proxy.reply.stats import Stats
from proxy.text.calls.runs import MOST_CALLS
from proxy.text.chain import Chain
from proxy.text.pieces import Call, End, Piece
from proxy.text.runaway import ThoughtMeter
from proxy.wire.delta import NOTHING, Delta, Extras
from proxy.wire.events import Aside, Text
from proxy.wire.reader import FAILED_FINISHES

_OTHER_ANSWERS = ("refusal", "function_call", "audio", "images")


class ChoiceStream:
    """One choice's filters and held calls. `UpstreamResponse` feeds it, calls `end`, and then reads its `state`."""

    def __init__(self, policy: ChoicePolicy, blocks: Blocks, stats: Stats) -> None:
        self._policy = policy
        self._destinations = policy.destinations
        self.blocks = blocks
        blocks.numbering.watches_for_loops = policy.left_calls is not None
        is_metered = policy.budget or policy.cuts_loops
        self.meter = ThoughtMeter(policy.budget, policy.cuts_loops) if is_metered else None
        self.chain = Chain(policy.text, policy.parser_start, self.meter)
        self.state = ChoiceState(policy, self.chain, blocks)

        # For those who observe
        self._stats = stats
        self._characters = stats.characters if policy.destinations else Stats().characters
        self._transcript = stats.latest.text if blocks.choice == 0 else None

        # What it holds back
        self._has_content = False  # something other than split reasoning has gone to the filters
        self._repeated_thought: Piece | None = None  # the first content, while it is nothing but the thought again
        self._held_calls: HeldCalls | None = None  # until one comes
        self._token_data: TokenData | None = None  # likewise
        self._answer_searched = 0  # characters, for a call that was left as text
        self._has_ended = False

    def feed_piece(self, piece: Piece, extras: Extras, has_other_fields: bool = False) -> None:
        """Takes one piece of text or of a call. A plain token comes straight here, so this must stay cheap."""
        if self.state.is_over:
            return
        self._stats.has_token = True
        if not self.state.finish:
            self.state.latest_extras = extras
        if not self._has_content and self._holds_back(piece, extras):
            return
        if piece.call and not piece.call.name and self.state.has_parsed_call:
            self._add_call(piece, piece.call, extras, has_other_fields)  # the filters have seen its start
        else:
            self._put_in_blocks(self.chain.feed(piece), extras, has_other_fields)

    def _holds_back(self, piece: Piece, extras: Extras) -> bool:
        """Holds the first content if it is only the thought again, and returns whether it did.

        Some servers repeat a thought that the limit has cut as the answer, in one delta: `reasoning_content: "4"`, then
        `content: "4"`. But a model may also answer just what it thought. The finish will tell.
        """
        if piece.kind == "reasoning":
            self.state.thought_was_split = True
            return False
        if self.state.thought_was_split and not self._repeated_thought:
            thought = self.state.thought.text.strip()
            if thought and piece.kind == "answer" and piece.text.strip() == thought:
                self._repeated_thought = piece
                return True
        self._release_repeated_thought(extras)
        return False

    def _release_repeated_thought(self, extras: Extras) -> None:
        """Passes on what `_holds_back` has held: as the answer, unless the finish is `length`."""
        piece = self._repeated_thought
        self._repeated_thought = None
        self._has_content = True
        if piece:
            is_no_answer = self.state.finish == "length"
            self._put_in_blocks([Piece("discarded", piece.text)] if is_no_answer else self.chain.feed(piece), extras)

    @cached_property
    def _holds_parsed_calls(self) -> bool:
        return self._policy.holds_parsed_calls()

    def feed(self, delta: Delta) -> None:
        """Takes a delta that is more than a plain token: it may have several pieces, other fields or a finish.

        Fields that the proxy does not know go out with the delta's text, or in an `Aside` if it has none to send.
        """
        gate = self.chain.gate
        extras = delta.extras
        blocks = self.blocks
        first_new_event = len(blocks.events)
        if "reasoning" not in self._destinations or (gate and gate.matched is not False):
            extras = without_reasoning(extras)
        for_every_text = replace(extras, message=NOTHING) if extras.message else extras
        if not self.state.is_over and (delta.finish or not self.state.finish):
            self.state.latest_extras = for_every_text
        needs_role = self._policy.is_chat and not blocks.has_begun
        blocks.has_begun = True
        sends_nothing = not delta.pieces or (all(piece.call for piece in delta.pieces) and self._holds_parsed_calls)
        is_news = "prompt_progress" in extras.event or any(extras.message.values())
        has_news_without_text = sends_nothing and is_news and not self.state.is_over
        if needs_role or has_news_without_text:
            blocks.events.append(Aside(blocks.choice, extras))
        has_other_fields = bool(delta.token_data or extras.message)
        if any(map(extras.message.get, _OTHER_ANSWERS)):
            self.state.has_answer_in_other_field = True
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
        """Flushes the text that was held, and checks the calls. It is not `complete` if it failed or was abandoned."""
        if self._has_ended:
            return
        self._has_ended = True
        text_end = self.state.text_end if complete else "broken_off"
        extras = replace(self.state.latest_extras)  # a copy: what is flushed is a Text of its own
        self.state.latest_extras = extras
        self._flush_held_text(text_end, extras)
        if self._token_data and self.blocks.events:
            last = self.blocks.events[-1]
            if isinstance(last, Text) and last.extras is extras:
                self._token_data.attach_waiting(last)
        if self._held_calls:
            self.state.calls = self._held_calls.checked(self._policy.new_call_check(text_end))
            if len(self.state.calls) > MOST_CALLS:
                self.state.calls = []
                if complete:
                    raise too_many_calls()
        if self._policy.left_calls:
            self.state.calls = self._policy.left_calls.with_left_calls(self.state.answer_text, self.state.calls)
        if self._policy.sends_one_call_only:
            del self.state.calls[1:]
        self._stats.unopened_tag = self._stats.unopened_tag or self.state.unopened_tag

    def _flush_held_text(self, text_end: End, extras: Extras) -> None:
        """Sends all text that waits, here or in the filters, now that no more will come.

        LM Studio takes the JSON that a schema forces for a thought, where the template has opened the block: `{"a":1}`
        comes as reasoning, with no content. It is then sent as the answer too.
        """
        is_forced_json = self._policy.text.is_constrained or self._policy.text.json_answer
        if is_forced_json and not self._has_content:
            thought = self.state.thought.text
            if is_strict_object(thought):
                self._repeated_thought = Piece("answer", thought)
        self._release_repeated_thought(extras)
        is_cut = text_end == "broken_off" or self.state.may_be_cut
        is_known_as_answer = self.state.begins_with_answer or self._policy.has_prefill
        self.chain.parser.waiting_is_thought = is_cut and not is_known_as_answer
        self._put_in_blocks(self.chain.flush(text_end), extras)

    def _note_finish(self, finish: str, is_whole_reply: bool) -> None:
        """Takes the upstream's finish. For a response that is not streamed, it also ends the text and the blocks."""
        self.state.note_finish(finish)
        may_wait_for_a_probe = is_whole_reply and self.chain.parser.is_waiting and self.state.is_cut_before_any_tag
        if is_whole_reply and finish not in FAILED_FINISHES and not may_wait_for_a_probe:
            # Now, so that its logprobs stay with its text.
            self._flush_held_text(self.state.text_end, self.state.latest_extras)
            self.blocks.end(self.state.latest_extras, self.state.text_end)

    def _put_in_blocks(self, pieces: list[Piece], extras: Extras, has_other_fields: bool = False) -> None:
        """Sends what came out of the filters to its blocks, and notes it in the state and the stats."""
        for piece in pieces:
            kind = piece.kind
            text = piece.text
            if piece.call:
                self._add_call(piece, piece.call, extras, has_other_fields)
                continue
            self._characters[kind] += len(text)
            if kind == "answer":
                self._stats.has_answer = True
                self.state.answer.add(text)
                if not self.state.has_answer and text.strip():
                    self.state.has_answer = True
                    self.state.thought.forget()  # it is needed only in a reply with no answer
            elif kind == "reasoning":
                self.state.thought.add(text)
            if text:
                for block in self._destinations.get(kind, ()):
                    self.blocks.add_text(block, text, extras)
            if self._transcript:
                self._transcribe(piece, is_sent=kind in self._destinations)
        if self.chain.has_ended_reply:
            self.state.is_over = True
            self.state.stop_string = self.chain.cutter.match if self.chain.cutter else None

    def _add_call(self, piece: Piece, fragment: Call, extras: Extras, has_other_fields: bool) -> None:
        """Sends a call's fragment on, holds it for the check, or discards it if the client has forbidden calls."""
        if not piece.text:
            self.state.has_parsed_call = True
        if self._policy.withholds_calls:
            self.state.has_forbidden_call = True
            self._put_in_blocks([Piece("discarded", fragment.name + fragment.arguments)], extras)
            return
        self._stats.has_answer = True
        self._characters["call"] += len(fragment.name) + len(fragment.arguments)
        is_held = bool(piece.text or self._held_calls) or self._holds_parsed_calls  # a later call must not overtake
        if fragment.name and not is_held:
            is_held = self._follows_a_left_call()
        if self._transcript:
            self._transcribe(piece, is_sent=not is_held)
        if is_held:
            held = self._held_calls = self._held_calls or HeldCalls(self._policy.held_call_bytes)
            held.add(piece, fragment, self.state.answer.characters)
            if held.numbering.is_looping:
                self.state.is_over = True
        else:
            self.blocks.add_call(fragment, extras, has_other_fields=has_other_fields)
            if self.blocks.numbering.is_looping:
                self.state.is_over = True

    def _follows_a_left_call(self) -> bool:
        """Whether the answer since the latest call has one as text, on which the next may depend."""
        if not self._policy.left_calls or self.state.answer.characters == self._answer_searched:
            return False
        new_text = self.state.answer.text[self._answer_searched :]
        self._answer_searched = self.state.answer.characters
        return self._policy.left_calls.may_hold_back(new_text)

    def _transcribe(self, piece: Piece, *, is_sent: bool) -> None:
        """Adds a piece to the try's transcript, and to the client's if it `is_sent`."""
        if self._transcript and self._stats.transcripts:
            self._transcript.add_piece(piece, as_written=True)
            if is_sent:
                self._stats.transcripts.sent.add_piece(piece, as_written=False)
