"""One response of an upstream, from its first byte to its outcome. A client's reply takes one or more of them."""

from collections.abc import Callable, Iterable

from proxy.failure import Failure
from proxy.jsonio import Json, decoded
from proxy.observe.tally import Tally
from proxy.reply.blocks import Blocks
from proxy.reply.choice_turn import ChoiceTurn
from proxy.reply.verdict import Written, fault_of
from proxy.request.asker import Ask
from proxy.request.flow import Done, Outcome, Refused, ThoughtCut, TryFailed, Unusable
from proxy.request.plan import Plan
from proxy.text.runaway import Runaway
from proxy.wire.delta import Delta, Token
from proxy.wire.dialects import NATIVE
from proxy.wire.events import Usage, usage_from_timings
from proxy.wire.models import Finding


class Turn:
    """The caller sends `ask.body`, and passes the response to `Reply.feed` and `end` until there is an `outcome`."""

    def __init__(self, plan: Plan, ask: Ask, tally: Tally, blocks_of: Callable[[int], Blocks]) -> None:
        self._plan = plan
        self.ask = ask
        self._tally = tally
        self._blocks_of = blocks_of  # a choice, in the client's reply
        self.reader = plan.new_reader(hide_timings=ask.hides_timings)
        self.choices: dict[int, ChoiceTurn] = {}
        self._ended_choices: set[int] = set()
        self.choices_ended = False  # usage or an error may still come
        self.is_from_llama_server = False  # the caller sets this and the next before it feeds
        self.finding: Finding = "none"
        self.reasoning_field: str | None = None  # in which split reasoning came
        self.outcome: Outcome | None = None
        self.failure: Failure | None = None  # what the client gets, unless a further try succeeds

    def feed(self, data: bytes) -> None:
        self._rewrite(self.reader.feed(data))

    def end(self, *, body_complete: bool) -> None:
        """The upstream has no more to send."""
        self._rewrite(self.reader.end(body_complete=body_complete))
        if self.outcome:
            return
        if not (self.choices_ended or self.reader.failed_finish or (body_complete and self.reader.has_choices)):
            raise Failure(502, "The upstream sent no reply") if body_complete else Failure.broken_off()
        self._finish()

    def fail(self, failure: Failure) -> None:
        """Raises it again if it can only end the client's reply."""
        if failure.is_about_output and self._may_be_judged:
            if self.choices:
                self.choices[0].end(complete=False)
            self.failure, self.outcome = failure, self._judged(server_could_not_parse=True)
        elif self.reader.head is None:
            self.outcome = Refused(failure)
        elif self.ask.faults:
            self.outcome = TryFailed()
        else:
            raise failure

    def choice(self, index: int) -> ChoiceTurn:
        if index not in self.choices:
            blocks, holds = self._blocks_of(index), self._holds_parsed_calls
            self.choices[index] = ChoiceTurn(
                self._plan, self.ask, self.finding, self._tally, blocks, holds_parsed_calls=holds
            )
        return self.choices[index]

    @property
    def _holds_parsed_calls(self) -> bool:
        """Rule V1. llama-server's grammar holds its calls to names and types. A held call would lose its logprobs."""
        plan, rule = self._plan, self._plan.rules.check_calls
        if self.ask.faults or not plan.may_call:
            return bool(self.ask.faults)
        return rule == "always" or (rule == "auto" and not (self.is_from_llama_server or plan.body.get("logprobs")))

    @property
    def _may_be_judged(self) -> bool:
        """Not once a part of a call has been sent."""
        return self._plan.may_ask_again and not (self.choices and self.choices[0].blocks.numbering.calls)

    def began_in_thought(self) -> bool | None:
        """As the reply itself shows; None if it does not."""
        return self.choices[0].began_in_thought() if 0 in self.choices else None

    def usage(self) -> Usage:
        reader = self.reader
        tokens = reader.usage and _with_total(reader.usage)
        came_alone = reader.usage_came_alone and not self.ask.hides_usage_chunk
        return Usage(tokens, decoded(reader.timings), reader.closing_extras, came_alone)

    def _rewrite(self, deltas: Iterable[Token | Delta]) -> None:
        for delta in deltas:
            if isinstance(delta, Token):
                choice = self.choices[delta.choice]
                choice.feed_piece(delta.piece, delta.extras)
            else:
                choice = self.choice(delta.choice)
                choice.feed(delta)
                self.reasoning_field = delta.reasoning_field or self.reasoning_field
            if choice.finish or choice.is_over:
                self._ended_choices.add(delta.choice)
                self.choices_ended = len(self._ended_choices) == self._plan.choices
                if self.choices_ended and not all(one.finish for one in self.choices.values()):
                    return self._hang_up()
            elif choice.meter and choice.meter.runaway and choice.chain.labeller.is_thinking:
                return self._cut_thought(choice, choice.meter.runaway)
        return self._finish() if self.reader.done else None

    def _cut_thought(self, choice: ChoiceTurn, cause: Runaway) -> None:
        self._tally.thought_cut = self._tally.thought_cut or cause
        if self.ask.follows_cut:
            choice.finish = "length"
            self._hang_up()
        else:
            choice.end(complete=False)
            self.outcome = ThoughtCut()

    def _hang_up(self) -> None:
        """The upstream is still generating, so its usage will not be waited for."""
        if self._plan.dialect is not NATIVE:
            self.reader.usage = self.reader.usage or usage_from_timings(decoded(self.reader.timings))
        self._finish()

    def _finish(self) -> None:
        """All that the model wrote is now known, and the client's reply is still open. So here a turn is judged."""
        if reason := self.reader.failed_finish:
            raise Failure(502, f"The upstream ended the reply with finish_reason `{reason}`")
        for _, choice in sorted(self.choices.items()):
            choice.end(complete=True)
        self.outcome = self._judged() if self._may_be_judged else Done()

    def _judged(self, *, server_could_not_parse: bool = False) -> Outcome:
        written = self.choices[0].written() if self.choices else Written("", "", [], is_cut=False)
        written.server_could_not_parse = server_could_not_parse
        if (fault := fault_of(written, self._plan, self.ask)) is None:
            return Done()
        return (
            TryFailed() if self.ask.faults and written.is_cut and fault.reason != "call_demanded" else Unusable(fault)
        )


def _with_total(usage: Json) -> Json:
    if usage.get("total_tokens"):
        return usage
    counts = [usage.get("prompt_tokens"), usage.get("completion_tokens")]
    return usage | {"total_tokens": sum(n for n in counts if isinstance(n, int))}
