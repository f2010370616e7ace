"""One response of an upstream, from its first byte to its outcome. A client's reply takes one or more of them."""

from collections.abc import Callable, Iterable

from proxy.failure import Failure
from proxy.jsonio import Json, decoded
from proxy.observe.tally import Tally
from proxy.reply.beliefs import Expectation
from proxy.reply.blocks import Blocks
from proxy.reply.choice_turn import ChoiceTurn
from proxy.request.flow import Ask, Done, Outcome, Refused, ThoughtCut
from proxy.request.plan import Plan
from proxy.text.runaway import Runaway
from proxy.wire.delta import Delta, Token
from proxy.wire.dialects import NATIVE
from proxy.wire.events import Usage, usage_from_timings


class Turn:
    """The caller sends `ask.body`, and passes the response to `Reply.feed` and `end` until there is an `outcome`."""

    def __init__(
        self, plan: Plan, ask: Ask, expectation: Expectation, tally: Tally, blocks_of: Callable[[int], Blocks]
    ) -> None:
        self._plan = plan
        self.ask = ask
        self._expectation = expectation
        self._tally = tally
        self._blocks_of = blocks_of  # a choice, in the client's reply
        self.reader = plan.new_reader(hide_timings=ask.hides_timings)
        self.choices: dict[int, ChoiceTurn] = {}
        self._ended_choices: set[int] = set()
        self.choices_ended = False  # usage or an error may still come
        self.outcome: Outcome | None = None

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
        """Before the first event, a failure is a refusal. After it, it is raised again, and ends the client's reply."""
        if self.reader.head is not None:
            raise failure
        self.outcome = Refused(failure)

    def choice(self, index: int) -> ChoiceTurn:
        if index not in self.choices:
            blocks = self._blocks_of(index)
            self.choices[index] = ChoiceTurn(self._plan, self.ask, self._expectation, self._tally, blocks)
        return self.choices[index]

    def usage(self) -> Usage:
        reader = self.reader
        tokens = reader.usage and _with_total(reader.usage)
        return Usage(tokens, decoded(reader.timings), reader.closing_extras, reader.usage_came_alone)

    def _rewrite(self, deltas: Iterable[Token | Delta]) -> None:
        for delta in deltas:
            if isinstance(delta, Token):
                choice = self.choices[delta.choice]
                choice.feed_piece(delta.piece, delta.extras)
            else:
                choice = self.choice(delta.choice)
                choice.feed(delta)
            if choice.finish or choice.stop_string:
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
        self.outcome = Done()


def _with_total(usage: Json) -> Json:
    if usage.get("total_tokens"):
        return usage
    counts = [usage.get("prompt_tokens"), usage.get("completion_tokens")]
    return usage | {"total_tokens": sum(n for n in counts if isinstance(n, int))}
