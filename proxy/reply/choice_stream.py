"""One choice of one upstream response. Its deltas go through the text filters, and into the reply's blocks."""

from functools import cached_property

from msgspec.structs import replace

from proxy.jsonio import is_strict_object
from proxy.observe.stats import Ending, Stats
from proxy.reply.blocks import Blocks, Destinations, destinations
from proxy.reply.call_assembly import HeldCalls, too_many_calls
from proxy.reply.call_check import CallCheck, CheckedCall
from proxy.reply.completion import Completion, KeptText
from proxy.reply.extras import TokenData, without_reasoning
from proxy.reply.opening import may_be_wrongly_opened, opening_of
from proxy.request.build import UpstreamRequest
from proxy.request.mends.schemas import may_break_a_grammar
from proxy.request.plan import Plan
from proxy.request.repeats import calls_in_circles
from proxy.request.retry import EMPTY_TURN
from proxy.text.calls.runs import MOST_CALLS
from proxy.text.chain import Chain
from proxy.text.endings import without_fence
from proxy.text.pieces import Call, End, Piece
from proxy.text.runaway import Runaway, ThoughtMeter
from proxy.wire.delta import NO_EXTRAS, NOTHING, Delta, Extras
from proxy.wire.dialects import CHAT
from proxy.wire.events import Aside, Text
from proxy.wire.models import Finding
from proxy.wire.reader import FAILED_FINISHES

_KNOWN_FINISHES = ("stop", "length", "tool_calls", "content_filter")
_OTHER_ANSWERS = ("refusal", "function_call", "audio", "images")
_CUT_SHORT = (*FAILED_FINISHES, "length", "content_filter")
_ONLY_THE_ANSWER: Destinations = {"answer": ("answer",)}


class ChoiceStream:
    def __init__(
        self, plan: Plan, request: UpstreamRequest, finding: Finding, stats: Stats, blocks: Blocks, is_from_llama: bool
    ) -> None:
        self._plan = plan
        self._request = request
        self._stats = stats
        self._characters = stats.characters if request.streams else Stats().characters
        self._is_from_llama = is_from_llama
        self.this_try = stats.latest
        self.blocks = blocks
        blocks.numbering.watches_for_loops = plan.tools.callable
        self._transcript = self.this_try.text if blocks.choice == 0 else None
        self._destinations = destinations(plan.reasoning_format, plan.rules.reasoning_fields)
        if request.retries:  # the client has had one thought already
            self._destinations = _ONLY_THE_ANSWER if request.streams else {}
        opening = opening_of(plan, request, finding, blocks.choice)
        self._start = opening.start
        self.this_try.reply_start = opening.start if plan.dialect is CHAT else None
        # A model that cannot stop thinking must be left to finish when it is asked for its answer.
        budget = None if request.follows_empty_answer else plan.thinking.budget
        may_be_cut = plan.thinking.enabled is not False and (budget or plan.thinking.cuts_loops)
        self.meter = ThoughtMeter(budget, plan.thinking.cuts_loops) if may_be_cut else None
        rules = plan.text_for_a_call if request.is_constrained else plan.text
        if request.retries:
            rules = replace(rules, own_words=(EMPTY_TURN, *(retry.note for retry in request.retries)))
        if request.echoed_prefill:
            rules = replace(rules, prefill=request.echoed_prefill)
        self.chain = Chain(rules, opening, self.meter)
        keeps_thought = plan.dialect is CHAT or plan.rules.promote_reasoning
        self._thought = KeptText(plan.text.limit if keeps_thought else 0)
        self._answer = KeptText(plan.text.limit if plan.tools.may_retry else 0)
        self._has_answer = False  # which is more than whitespace
        self._thought_was_split = self._has_content = self._has_parsed_call = self._has_ended = False
        self._repeated_thought: Piece | None = None  # the first content, while it is nothing but the thought again
        self.sends_one_call_only = request.tools_are_text and plan.body.get("parallel_tool_calls") is False
        self._has_answer_in_other_field = False
        self._held_calls: HeldCalls | None = None  # until one comes
        self._token_data: TokenData | None = None  # likewise
        self.calls: list[CheckedCall] = []  # those that were held, once the response has ended
        self.latest_extras = NO_EXTRAS
        self.finish: str | None = None  # the upstream's; it is passed on only when the reply ends
        self.reached_limit = False  # by the usage, whatever the finish says
        self.runaway: Runaway | None = None  # for which the thought was cut
        self.stop_string: str | None = None  # the one that matched
        self.is_over = False  # by the proxy's decision, whatever more the upstream sends

    def feed_piece(self, piece: Piece, extras: Extras, has_other_fields: bool = False) -> None:
        if self.is_over:
            return
        self._stats.has_token = True
        if not self.finish:
            self.latest_extras = extras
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
        """llama-server's grammar holds its calls to names and types. A held call would lose its logprobs."""
        plan, rule = self._plan, self._plan.rules.check_calls
        if self._request.retries or not plan.tools.callable:
            return bool(self._request.retries)
        if rule != "auto" or plan.body.get("logprobs"):
            return rule == "always"
        has_grammar = self._is_from_llama and not may_break_a_grammar(plan.body.fully_decoded("tools"))
        return not has_grammar or (plan.tools.may_retry and bool(calls_in_circles(plan.body)))

    def feed(self, delta: Delta) -> None:
        gate, extras, blocks = self.chain.gate, delta.extras, self.blocks
        first_new_event = len(blocks.events)
        if "reasoning" not in self._destinations or (gate and gate.matched is not False):
            extras = without_reasoning(extras)
        for_every_text = replace(extras, message=NOTHING) if extras.message else extras
        if not self.is_over and (delta.finish or not self.finish):
            self.latest_extras = for_every_text
        needs_role, blocks.has_begun = self._plan.dialect is CHAT and not blocks.has_begun, True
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
        self._has_ended, events, end = True, self.blocks.events, self.way_of_ending if complete else "broken_off"
        extras = self.latest_extras = replace(self.latest_extras)  # a copy: what is flushed is a Text of its own
        self._flush_held_text(end, extras)
        if self._token_data and events and isinstance(last := events[-1], Text) and last.extras is extras:
            self._token_data.attach_waiting(last)
        if self._held_calls:
            check = CallCheck(self._plan.tools.declared, self._plan.tools.named, end, self._plan.shown_tools)
            self.calls = self._held_calls.checked(check)
            if len(self.calls) > MOST_CALLS:
                self.calls = []
                if complete:
                    raise too_many_calls()
            del self.calls[1 if self.sends_one_call_only else len(self.calls) :]
        self._stats.unopened_tag = self._stats.unopened_tag or self._unopened_tag

    def _flush_held_text(self, end: End, extras: Extras) -> None:
        """LM Studio takes the JSON that a schema forces for a thought, where the template has opened the block."""
        is_forced_json = self._request.is_constrained or self._plan.text.json_answer
        if is_forced_json and not self._has_content and is_strict_object(thought := self._thought.text):
            self._repeated_thought = Piece("answer", thought)
        self._release_repeated_thought(extras)
        self._put_in_blocks(self.chain.flush(end), extras)

    def cut_short(self) -> None:
        """For a retry that broke off, which is no error to the client. What it holds is dropped."""
        self._has_ended, self.finish, self.is_over = True, "length", False

    @property
    def accepts_prose(self) -> bool:
        """For a retry that was held: whether an answer will do in place of a call."""
        return bool((held := self._request.first_held_retry) and held.accepts_prose)

    @property
    def has_sent_answer(self) -> bool:
        return self._has_answer and self._request.streams

    @property
    def _unopened_tag(self) -> str | None:
        is_discarded = self.chain.recovery and self.chain.recovery.has_ended_reply
        return None if is_discarded else self.chain.parser.unopened.tag

    def began_in_thought(self) -> bool | None:
        """A reply that was held says nothing, since its request may have changed how it begins."""
        if self._start == "unsure":
            return None
        if self._unopened_tag:
            return True
        ended_normally = self.finish == "stop" and not (self.calls or self._has_parsed_call)
        return False if ended_normally and self.chain.parser.is_untagged_thought else None

    @property
    def way_of_ending(self) -> End:
        if self.finish is None or (self.is_over and not self.stop_string):
            return "unexplained"
        return "cut_short" if self.finish in _CUT_SHORT or self.reached_limit else "finished"

    @property
    def reason(self) -> str:
        """The finish, if no call changes it."""
        if self.reached_limit and self.has_cut_call:
            return "length"
        return self.finish if self.finish in _KNOWN_FINISHES and not self.is_over else "stop"

    @property
    def has_cut_call(self) -> bool:
        if self.way_of_ending != "cut_short":
            return False
        if self.calls and (self.calls[-1].call.is_unreadable or not is_strict_object(self.calls[-1].call.arguments)):
            return True
        return self.blocks.has_half_a_call or bool(self.chain.recovery and self.chain.recovery.left_text_at_end)

    def completion(self, *, is_unparsed: bool = False) -> Completion:
        gate = self.chain.gate
        is_removed = bool(self.stop_string or (gate and gate.answer_removed_by))
        answer = self._thought_if_it_may_serve() if self._was_no_thought else self._answer.text
        return Completion(
            end="unparsed" if is_unparsed else self._ending,
            has_answer=self._has_answer or is_removed or self._has_answer_in_other_field or bool(answer.strip()),
            answer=answer,
            has_thought=bool(self._thought.characters or (gate and gate.matched)),
            thought=self._thought.text.strip(),
            thought_was_split=self._thought_was_split,
            calls=self.calls,
            has_sent_calls=bool(self.blocks.numbering.calls),
        )

    @property
    def _ending(self) -> Ending:
        if self.runaway or self.stop_string:
            return self.runaway or "stop_string"
        if self.way_of_ending != "cut_short":
            return "stop"
        return "filtered" if self.finish == "content_filter" else "length"

    @property
    def _was_no_thought(self) -> bool:
        """The reply was read as starting inside a block, but it ended normally, and no tag ever closed one."""
        is_untagged = self._start == "opened" and self.chain.parser.is_untagged_thought
        return is_untagged and self.reason == "stop" and may_be_wrongly_opened(self._plan)

    def thought_as_answer(self) -> str:
        """For a reply that has no answer. It may be empty."""
        return self._thought_if_it_may_serve() if self._plan.rules.promote_reasoning or self._was_no_thought else ""

    def _thought_if_it_may_serve(self) -> str:
        """Not if it has gone out as content already, or if the server may have cut it at a stop string."""
        may_be_cut = self._plan.text.stops and not self._request.follows_empty_answer
        thought = "" if "markup" in self._destinations or may_be_cut else self._thought.text
        return without_fence(thought) if self._plan.text.json_answer else thought

    def _note_finish(self, reason: str, is_whole_reply: bool) -> None:
        # A later `stop` must not overwrite `length` or an error.
        if reason in FAILED_FINISHES or self.finish not in _CUT_SHORT:
            self.finish = reason
        if is_whole_reply and reason not in FAILED_FINISHES:  # now, so that its logprobs stay with its text
            self._flush_held_text(self.way_of_ending, self.latest_extras)
            self.blocks.end(self.latest_extras, self.way_of_ending)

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
            self.is_over, self.stop_string = True, self.chain.cutter.match if self.chain.cutter else None

    def _add_call(self, piece: Piece, fragment: Call, extras: Extras, has_other_fields: bool) -> None:
        self._stats.has_answer = True
        self._characters["call"] += len(fragment.name) + len(fragment.arguments)
        self._has_parsed_call |= not piece.text
        is_held = bool(piece.text or self._held_calls) or self._holds_parsed_calls  # a later call must not overtake
        if self._transcript:
            self._note(piece, is_sent=not is_held)
        if is_held:
            held = self._held_calls = self._held_calls or HeldCalls(self._plan.limits.reply_bytes)
            held.add(piece, fragment)
            self.is_over |= held.numbering.is_looping
        else:
            self.blocks.add_call(fragment, extras, has_other_fields=has_other_fields)
            self.is_over |= self.blocks.numbering.is_looping

    def _note(self, piece: Piece, *, is_sent: bool) -> None:
        if self._transcript and self._stats.transcripts:
            self._transcript.add_piece(piece, as_written=True)
            if is_sent:
                self._stats.transcripts.sent.add_piece(piece, as_written=False)
