"""The one reply that a client gets.

The upstream's responses put their text into its blocks, and it gives the events that come of that to the client API's
Writer. Streamed or whole, on either side, a reply goes this one way. Finishes and usage wait for its end, so that they
come last even where the upstream sent text or an error after them.
"""

import time

from msgspec.structs import replace

from proxy.failure import Failure
from proxy.jsonio import Json, new_id
from proxy.reply.blocks import Blocks
from proxy.reply.explanations import about_the_reply
from proxy.reply.outcome import Outcome, is_made_good_by_a_retry, outcome_of
from proxy.reply.stats import Stats
from proxy.reply.transcripts import BothEnds
from proxy.reply.tries import Tries, Try
from proxy.reply.upstream_response import UpstreamResponse
from proxy.request.build import UpstreamRequest
from proxy.request.plan import Plan
from proxy.text.pieces import Piece
from proxy.wire.delta import NO_EXTRAS
from proxy.wire.dialects import CHAT
from proxy.wire.events import Aside, Event, Finish, Start, Usage, Writer, with_reasoning_tokens
from proxy.wire.models import Capabilities, Finding


class Reply:
    """Holds the tries, each choice's blocks, and the bytes that are ready for the client.

    Whoever has the upstream's bytes drives it in this way. `tries.py` explains what is decided meanwhile.

        reply.begin_at(capabilities)
        while request := reply.next_request():
            response = reply.begin_try(request, finding)
            ...    # send the request, then `feed` and `end_body` until `response.is_over`
            if response.needs_late_probe:
                response.settle(late_finding)
            reply.end_try(failure_if_any)
        reply.complete()

    If any of that raises a Failure, the caller begins again at another upstream, or calls `fall_back`.
    """

    def __init__(self, plan: Plan, writer: Writer, stats: Stats) -> None:
        self._plan = plan
        self._writer = writer
        self._stats = stats
        self._tries: Tries
        self._response: UpstreamResponse | None = None  # the one that is being read
        self._blocks: dict[int, Blocks] = {}  # by choice
        self._events: list[Event] = []  # not yet written
        self._unsent_events: list[Event] = []  # those of a retry that is held
        self._output: list[bytes] = []
        self._has_last_event = False
        self._writer_has_ended = False
        self.started = False

    def begin_at(self, capabilities: Capabilities) -> None:
        """Begins an empty list of tries, for an upstream with these capabilities."""
        self._stats.tries.clear()
        self._tries = Tries(self._plan, capabilities, self._stats.tries)

    def next_request(self) -> UpstreamRequest | None:
        """Returns the request to send next, or None if there is none. Raises a refusal that no workaround answers."""
        return self._tries.next_request()

    def begin_try(self, request: UpstreamRequest, finding: Finding) -> UpstreamResponse:
        """Adds a try for the request, and returns its response, to be fed. The `finding` decides its start."""
        this_try = self._tries.begin(request)
        if self._stats.transcripts:
            this_try.text = BothEnds()
        blocks_of = self._unsent_blocks if this_try.is_held else self._blocks_of
        self._response = UpstreamResponse(self._plan, request, finding, self._stats, blocks_of)
        return self._response

    def feed(self, response: UpstreamResponse, data: bytes) -> None:
        """Reads the next bytes of the response, and writes what the client may have of them."""
        try:
            response.feed(data)
        finally:  # what came before a failure is not lost
            self._write_events()

    def end_body(self, response: UpstreamResponse, *, body_complete: bool) -> None:
        """Tells the response that the upstream has no more to send, and writes what comes of that."""
        try:
            response.end_body(body_complete=body_complete)
        finally:
            self._write_events()

    def end_try(self, failure: Failure | None = None) -> None:
        """Records the running try: its response is over, or has met this failure."""
        if failure:
            self._stats.note_upstream_error(failure.upstream_words)
        self._record_try(failure)

    def complete(self) -> None:
        """Writes the reply's end. If the first try failed and no retry made up for it, it raises that failure."""
        tries = self._stats.tries
        if tries[0].failure and not is_made_good_by_a_retry(tries):
            raise tries[0].failure
        self._close(None)

    def fall_back(self, failure: Failure) -> Failure | None:
        """Completes the reply from the earlier tries, if the failure came while asking again.

        Returns the failure that the client must be told of, or None if the reply is now complete.
        """
        self._record_try(failure)
        tries = self._stats.tries
        if not (tries and tries[0].retry) or self._has_last_event:
            return failure
        try:
            self.complete()
        except Failure as first_failure:
            return first_failure
        return None

    def fail(self, failure: Failure) -> None:
        """Ends a stream that has begun with an error."""
        if not self._has_last_event:
            self._close(failure)
        elif not self._writer_has_ended:  # it found at the very end that it cannot write this reply
            self._output.append(self._writer.end(failure))

    def take_output(self) -> bytes:
        """Returns the bytes that have been written for the client since the last call."""
        output = self._output
        self._output = []
        return b"".join(output)

    def held_text(self) -> list[Piece]:
        """Returns the text that the first choice's filters hold right now."""
        choice = self._response.choices.get(0) if self._response else None
        return choice.chain.waiting() if choice else []

    def _record_try(self, failure: Failure | None) -> None:
        """Ends the running try, if there is one. A failure before the first event is a refusal, which may be mended."""
        response = self._response
        self._response = None
        if response is None:
            return
        if not failure:
            try:
                completions = response.completions()
                self._write_events()
            except Failure as late_failure:  # a limit was passed by what was held until now
                failure = late_failure
        if failure and response.reader.head is None and not response.may_be_asked_again_after(failure):
            self._tries.record_refusal(response.request, failure)
            return
        if failure:
            completions = response.completions_before(failure)
        self._tries.record(response.request, completions, response.usage(), failure)

    def _unsent_blocks(self, choice: int) -> Blocks:
        """Returns blocks for a held retry, whose events are thrown away."""
        return Blocks(choice, self._unsent_events, 0, self._plan.tools.declared)

    def _blocks_of(self, choice: int) -> Blocks:
        """Returns a choice's blocks in the client's reply, which all tries that stream share."""
        if choice not in self._blocks:
            self._start()
            limit = self._plan.limits.reply_bytes
            self._blocks[choice] = Blocks(choice, self._events, limit, self._plan.tools.declared)
        return self._blocks[choice]

    def _write_events(self) -> None:
        """Has the writer turn the events so far into bytes."""
        if not self.started and self._head:  # its first event had no choices
            self._start()
        try:
            self._output += map(self._writer.write, self._events)
        finally:
            self._events.clear()
            self._unsent_events.clear()

    @property
    def _head(self) -> Json:
        """The id, the time and the model in the first try's first event."""
        if self._response is None or self._response.request.retries:
            return {}
        return self._response.reader.head or {}

    def _start(self) -> None:
        """Adds the reply's first event, unless that has been done."""
        if not self.started:
            self.started = True
            head = self._head
            name = self._plan.asked_model or head.get("model") or self._plan.model or "unknown"
            created = head.get("created") or int(time.time())
            self._events.append(Start(str(head.get("id") or new_id("chatcmpl-")), created, name))

    def _close(self, failure: Failure | None) -> None:
        """Writes the reply's end: each choice's outcome and finish, then the usage, and the failure if there is one."""
        self._start()
        if not self._blocks and self._plan.dialect is CHAT:
            self._events.append(Aside(0, NO_EXTRAS))  # for the role
        tries = self._stats.tries or [Try()]
        outcomes = []
        for choice in sorted(self._blocks) or [0]:
            outcome = outcome_of(self._plan, tries, choice, has_failed=failure is not None)
            self._send(outcome, self._blocks_of(choice))
            self._events.append(Finish(choice, outcome.finish, outcome.stop_string, outcome.shown.extras))
            outcomes.append(outcome)
        self._note(outcomes)
        self._events.append(self._with_reasoning_share(outcomes[0].used_try.usage))
        self._write_events()
        self._has_last_event = True
        self._output.append(self._writer.end(failure))
        self._writer_has_ended = True

    def _send(self, outcome: Outcome, blocks: Blocks) -> None:
        """Puts what was held into the choice's blocks, and ends them."""
        extras = outcome.shown.extras
        transcripts = self._stats.transcripts
        for piece in outcome.pieces:
            if piece.call:
                blocks.add_call(piece.call, extras, is_whole=True)
            else:
                blocks.add_text("answer", piece.text, extras)
            if transcripts and blocks.choice == 0:
                transcripts.sent.add_piece(piece, as_written=False)
        blocks.end(extras, outcome.text_end)

    def _note(self, outcomes: list[Outcome]) -> None:
        """Tells those who observe what each choice came to."""
        stats = self._stats
        first = outcomes[0]
        stats.used_try = first.used_try
        stats.fault = first.fault
        for outcome in outcomes:
            stats.finish = outcome.finish
            stats.repairs += [repair for checked in outcome.calls for repair in checked.repairs]
            stats.recovered_calls += sum(bool(piece.call and piece.text) for piece in outcome.pieces)
            added = [piece.text for piece in outcome.pieces if not piece.call]
            stats.characters["answer"] += sum(len(text) for text in added if text != outcome.shown.thought_as_answer)
            if stats.start_matched is not False:
                stats.start_matched = outcome.shown.start_matched
        stats.repairs = list(dict.fromkeys(stats.repairs))
        if stats.transcripts:
            stats.transcripts.explanations += about_the_reply(self._plan, first, stats.transcripts.sent)

    def _with_reasoning_share(self, usage: Usage) -> Usage:
        """Adds how much of the output was reasoning, for the APIs that count it apart."""
        characters = self._stats.characters
        if not characters["reasoning"] or self._plan.dialect is not CHAT:
            return usage
        written = characters["reasoning"] + characters["answer"] + characters["call"] + characters["discarded"]
        share = characters["reasoning"] / written
        tokens = usage.tokens
        if tokens and (not self._plan.writing.stream or "prompt_tokens_details" in tokens):
            tokens = with_reasoning_tokens(tokens, share)  # a stream's bare usage is passed on as it came
        return replace(usage, tokens=tokens, reasoning_share=share)
