"""Reads one response of an upstream, from its first byte to a `Completion` for each choice."""

import time
from collections.abc import Callable, Iterable

from proxy.failure import Failure
from proxy.jsonio import Json, decoded
from proxy.reply.blocks import Blocks
from proxy.reply.choice_policy import choice_policy
from proxy.reply.choice_stream import ChoiceStream
from proxy.reply.completion import Completion, Ending
from proxy.reply.start import is_worth_a_late_probe
from proxy.reply.stats import Stats
from proxy.request.build import UpstreamRequest
from proxy.request.plan import OUTPUT_LIMITS, USAGE, Plan
from proxy.text.runaway import Runaway
from proxy.wire.delta import Delta, Token
from proxy.wire.dialects import CHAT, NATIVE
from proxy.wire.events import Usage, reported_tokens, usage_from_timings
from proxy.wire.models import UNTAGGED_IS_ANSWER, Finding
from proxy.wire.servers import SERVERS, ServerName


class UpstreamResponse:
    """One try's response: its reader, and a `ChoiceStream` for each choice. `Reply.begin_try` makes it.

    Whoever carries it passes what comes to `Reply.feed` and `Reply.end_body`, until this `is_over`.
    """

    def __init__(
        self, plan: Plan, request: UpstreamRequest, finding: Finding, stats: Stats, blocks_of: Callable[[int], Blocks]
    ) -> None:
        self._plan = plan
        self.request = request
        self.finding = finding
        self.late_finding: Finding | None = None
        self._events_with_text = 0
        self._stats = stats
        self._blocks_of = blocks_of  # gives a choice's blocks in the client's reply
        self.reader = request.new_reader(plan)
        self.choices: dict[int, ChoiceStream] = {}
        self._ended_choices: set[int] = set()
        self.choices_ended = False  # usage or an error may still come
        self.server_name: ServerName = "other"  # as its header says; the caller sets this before it feeds
        self.reasoning_field: str | None = None  # in which split reasoning came
        self._whole_body: list[bytes] = []  # up to the first event, which in a whole reply is all
        self.is_over = False  # nothing more need be read
        self.had_no_event = False  # though its body came to a proper end, so the server has not crashed

    def feed(self, data: bytes) -> None:
        """Reads the next bytes of the body into the reply's blocks. Raises Failure if they hold an error."""
        may_be_whole_body = not (self._plan.writing.stream or self.reader.head)
        if may_be_whole_body and (self._whole_body or data.startswith(b"{")):
            self._whole_body.append(data)
        self._rewrite(self.reader.feed(data))

    def end_body(self, *, body_complete: bool) -> None:
        """Reads what is left, once the upstream has no more to send. Raises Failure if that is no whole reply."""
        self._rewrite(self.reader.end(body_complete=body_complete))
        if self.is_over:
            return
        is_whole_reply = body_complete and self.reader.has_whole_choices  # only a stream needs a finish or [DONE]
        if not (self.choices_ended or self.reader.failed_finish or is_whole_reply):
            self.had_no_event = body_complete and self.reader.head is None
            is_empty = body_complete and not self.choices
            raise Failure(502, "The upstream sent no reply") if is_empty else Failure.broken_off()
        self._stop_reading()

    @property
    def is_done_without_a_finish(self) -> bool:
        """Whether [DONE] has come, but no finish. From most servers, that is a whole reply all the same."""
        return self.reader.done and not any(choice.state.finish for choice in self.choices.values())

    @property
    def needs_late_probe(self) -> bool:
        """Whether only a probe can tell if the text of a response that is over is a thought or the answer."""
        is_in_doubt = any(choice.state.is_cut_before_any_tag for choice in self.choices.values())
        return is_in_doubt and is_worth_a_late_probe(self._plan, self.finding)

    def settle(self, late_finding: Finding) -> None:
        """Takes what that probe found. Unless it shows the text to be the answer, the text is a thought."""
        self.late_finding = late_finding
        for choice in self.choices.values():
            choice.state.begins_with_answer = late_finding in UNTAGGED_IS_ANSWER

    def completions(self) -> dict[int, Completion]:
        """Ends each choice of a response that is over, and gives what the model wrote. Raises Failure."""
        for _, choice in sorted(self.choices.items()):
            choice.end(complete=True)
        return {index: choice.state.completion() for index, choice in self.choices.items()}

    def completions_before(self, failure: Failure) -> dict[int, Completion]:
        """Returns what the model wrote before a failure. A retry that fails gives up the text and calls it holds."""
        ending: Ending = "unparsed" if self.may_be_asked_again_after(failure) else "failed"
        if ending == "unparsed" or not self.request.retries:
            for _, choice in sorted(self.choices.items()):
                choice.end(complete=False)
        return {0: Completion(ending)} | {
            index: choice.state.completion(ending) for index, choice in self.choices.items()
        }

    def may_be_asked_again_after(self, failure: Failure) -> bool:
        """Whether the failure only says that the server could not parse a call, and the client has had none."""
        has_sent_calls = 0 in self.choices and self.choices[0].blocks.numbering.calls
        return failure.is_about_output and self._plan.tools.may_retry and not has_sent_calls

    def began_in_thought(self) -> bool | None:
        """Whether the first choice shows that it began inside a thought. None if it does not show."""
        return self.choices[0].state.began_in_thought() if 0 in self.choices else None

    def usage(self) -> Usage:
        """Returns the tokens and timings that the upstream has reported, and how it sent them."""
        reader = self.reader
        tokens = reader.usage and _with_total(reader.usage)
        came_alone = reader.usage_came_alone and USAGE not in self.request.added_fields
        whole_body = b"".join(self._whole_body) if self._whole_body else None
        return Usage(tokens, decoded(reader.timings), reader.closing_extras, came_alone, whole_body=whole_body)

    def _choice(self, index: int) -> ChoiceStream:
        """Returns the stream of that choice, which is made when its first delta comes."""
        if index not in self.choices:
            policy = choice_policy(self._plan, self.request, self.finding, index, SERVERS[self.server_name])
            self._stats.latest.reply_start = policy.start if self._plan.dialect is CHAT else None
            self.choices[index] = ChoiceStream(policy, self._blocks_of(index), self._stats)
        return self.choices[index]

    def _rewrite(self, deltas: Iterable[Token | Delta]) -> None:
        """Gives each delta to its choice, until the response is done or the proxy ends it. Every token passes here."""
        for delta in deltas:
            if isinstance(delta, Token):
                choice = self.choices[delta.choice]
                choice.feed_piece(delta.piece, delta.extras)
                self._events_with_text += 1
            else:
                choice = self._choice(delta.choice)
                if delta.pieces:
                    self._events_with_text += 1
                    self._stats.latest.first_token = self._stats.latest.first_token or time.monotonic()
                choice.state.reached_limit = delta.whole and self._reached_limit()
                choice.feed(delta)
                self.reasoning_field = delta.reasoning_field or self.reasoning_field
            if choice.state.finish or choice.state.is_over:
                self._ended_choices.add(delta.choice)
                self.choices_ended = len(self._ended_choices) == self._plan.choices
                if self.choices_ended and not all(other.state.finish for other in self.choices.values()):
                    return self._hang_up()
            elif choice.meter and choice.meter.runaway and choice.chain.parser.is_thinking:
                return self._cut_thought(choice, choice.meter.runaway)
        return self._stop_reading() if self.reader.done else None

    def _cut_thought(self, choice: ChoiceStream, cause: Runaway) -> None:
        """Ends the response amid a thought that has passed its budget, or goes round in a loop."""
        choice.state.finish = "length"
        choice.state.runaway = cause
        choice.end(complete=False)
        self._hang_up()

    def _hang_up(self) -> None:
        """Stops reading while the upstream still generates, so its usage is not waited for."""
        if self._plan.dialect is not NATIVE:
            self.reader.usage = self.reader.usage or usage_from_timings(decoded(self.reader.timings))
        self._stop_reading()

    def _stop_reading(self) -> None:
        """Marks the response as over. Raises Failure if its finish says that it has failed."""
        if finish := self.reader.failed_finish:
            raise Failure(502, f"The upstream ended the reply with finish_reason `{finish}`")
        self.is_over = True
        for choice in self.choices.values():
            choice.state.reached_limit = self._reached_limit()

    def _reached_limit(self) -> bool:
        """Whether the output limit ended a chat. Some servers say `tool_calls` or `stop` all the same.

        Where a stream reports no usage, each of its events is at least one token.
        """
        if self._plan.dialect is not CHAT or self._plan.choices > 1:
            return False
        sent = [self.request.workarounds.output_limits.get(key, self._plan.body.get(key)) for key in OUTPUT_LIMITS]
        limits = [tokens for tokens in sent if type(tokens) is int and tokens > 0]
        if not limits:
            return False
        reported = reported_tokens(self.reader.usage, decoded(self.reader.timings)).output
        return (reported or self._events_with_text) >= min(limits)


def _with_total(usage: Json) -> Json:
    """Returns the usage with `total_tokens`, which is added up if the upstream gave none."""
    if usage.get("total_tokens"):
        return usage
    counts = [usage.get("prompt_tokens"), usage.get("completion_tokens")]
    return usage | {"total_tokens": sum(count for count in counts if isinstance(count, int))}
