"""One response of an upstream, from its first byte to its outcome. A client's reply takes one or more of them."""

from collections.abc import Callable, Iterable

from proxy.failure import Failure
from proxy.jsonio import Json, decoded
from proxy.observe.stats import Stats
from proxy.reply.blocks import Blocks
from proxy.reply.choice_stream import ChoiceStream
from proxy.reply.completion import Completion
from proxy.reply.retry_rules import Case, find_fault, is_retry_allowed
from proxy.request.build import TIMINGS, UpstreamRequest
from proxy.request.flow import Outcome
from proxy.request.plan import OUTPUT_LIMITS, USAGE, Plan
from proxy.text.runaway import Runaway
from proxy.wire.delta import Delta, Token
from proxy.wire.dialects import CHAT, NATIVE
from proxy.wire.events import Usage, reported_tokens, usage_from_timings, with_reasoning_tokens
from proxy.wire.models import Finding


class UpstreamResponse:
    """The caller sends `request`, and passes what comes to `Reply.feed` and `Reply.end` until this `is_over`."""

    def __init__(self, plan: Plan, request: UpstreamRequest, stats: Stats, blocks_of: Callable[[int], Blocks]) -> None:
        self._plan = plan
        self.request = request
        self._stats = stats
        self.this_try = stats.latest
        self._blocks_of = blocks_of  # gives a choice's blocks in the client's reply
        self.reader = plan.new_reader(hide_timings=TIMINGS in request.added_fields)
        self.choices: dict[int, ChoiceStream] = {}
        self._ended_choices: set[int] = set()
        self.choices_ended = False  # usage or an error may still come
        self.is_from_llama_server = False  # the caller sets this and the next before it feeds
        self.finding: Finding = "none"
        self.reasoning_field: str | None = None  # in which split reasoning came
        self._whole_body: list[bytes] = []  # up to the first event, which in a whole reply is all
        self.is_over = False
        self.outcome: Outcome = None
        self.completion: Completion | None = None  # of its first choice; None unless it came to its end
        self.failure: Failure | None = None  # what the client gets, unless a retry succeeds

    def feed(self, data: bytes) -> None:
        if not (self._plan.writing.stream or self.reader.head) and (self._whole_body or data.startswith(b"{")):
            self._whole_body.append(data)
        self._rewrite(self.reader.feed(data))

    def end(self, *, body_complete: bool) -> None:
        """The upstream has no more to send."""
        self._rewrite(self.reader.end(body_complete=body_complete))
        if self.is_over:
            return
        if not (self.choices_ended or self.reader.failed_finish or (body_complete and self.reader.has_choices)):
            raise Failure(502, "The upstream sent no reply") if body_complete else Failure.broken_off()
        self._finish()

    def fail(self, failure: Failure) -> None:
        """Raises it again if it can only end the client's reply."""
        has_sent_calls = 0 in self.choices and self.choices[0].blocks.numbering.calls
        if failure.is_about_output and self._plan.tools.may_retry and not has_sent_calls:
            if self.choices:
                self.choices[0].end(complete=False)
            self.failure = failure
            self._judge(self.choices[0].completion(is_unparsed=True) if self.choices else Completion("unparsed"))
        elif self.reader.head is None or self.request.retries:
            self.is_over, self.outcome = True, failure if self.reader.head is None else None
            self.this_try.error = failure.cause
        else:
            raise failure

    def choice(self, index: int) -> ChoiceStream:
        if index not in self.choices:
            self.choices[index] = ChoiceStream(
                self._plan, self.request, self.finding, self._stats, self._blocks_of(index), self.is_from_llama_server
            )
        return self.choices[index]

    @property
    def has_output(self) -> bool:
        """An answer or a call; if it broke off, an answer that has been sent."""
        if self.completion and not self.failure:
            return not self.completion.is_empty
        return 0 in self.choices and self.choices[0].has_sent_answer

    @property
    def is_usable_correction(self) -> bool:
        """For a retry that was held: it has valid calls, or an answer that is whole."""
        reply = self.completion
        if reply is None or self.request.streams or self.this_try.fault:
            return False
        return bool(reply.calls or (reply.end == "stop" and reply.answer.strip()))

    def began_in_thought(self) -> bool | None:
        """As the reply itself shows; None if it does not."""
        return self.choices[0].began_in_thought() if 0 in self.choices else None

    def usage(self) -> Usage:
        reader = self.reader
        characters, tokens = self._stats.characters, reader.usage and _with_total(reader.usage)
        written = characters["reasoning"] + characters["answer"] + characters["call"] + characters["discarded"]
        share = characters["reasoning"] / written if written and self._plan.dialect is CHAT else 0
        if tokens and (not self._plan.writing.stream or "prompt_tokens_details" in tokens):
            tokens = with_reasoning_tokens(tokens, share)  # a stream's bare usage is passed on as it came
        came_alone = reader.usage_came_alone and USAGE not in self.request.added_fields
        whole_body = b"".join(self._whole_body) if self._whole_body else None
        return Usage(tokens, decoded(reader.timings), reader.closing_extras, came_alone, share, whole_body)

    def _rewrite(self, deltas: Iterable[Token | Delta]) -> None:
        for delta in deltas:
            if isinstance(delta, Token):
                choice = self.choices[delta.choice]
                choice.feed_piece(delta.piece, delta.extras)
            else:
                choice = self.choice(delta.choice)
                choice.reached_limit = delta.whole and self._reached_limit()
                choice.feed(delta)
                self.reasoning_field = delta.reasoning_field or self.reasoning_field
            if choice.finish or choice.is_over:
                self._ended_choices.add(delta.choice)
                self.choices_ended = len(self._ended_choices) == self._plan.choices
                if self.choices_ended and not all(one.finish for one in self.choices.values()):
                    return self._hang_up()
            elif choice.meter and choice.meter.runaway and choice.chain.parser.is_thinking:
                return self._cut_thought(choice, choice.meter.runaway)
        return self._finish() if self.reader.done else None

    def _cut_thought(self, choice: ChoiceStream, cause: Runaway) -> None:
        choice.finish, choice.runaway = "length", cause
        choice.end(complete=False)
        self._hang_up()

    def _hang_up(self) -> None:
        """The upstream is still generating, so its usage will not be waited for."""
        if self._plan.dialect is not NATIVE:
            self.reader.usage = self.reader.usage or usage_from_timings(decoded(self.reader.timings))
        self._finish()

    def _finish(self) -> None:
        """All that the model wrote is now known, and the client's reply is still open."""
        if reason := self.reader.failed_finish:
            raise Failure(502, f"The upstream ended the reply with finish_reason `{reason}`")
        for _, choice in sorted(self.choices.items()):
            choice.reached_limit = self._reached_limit()
            choice.end(complete=True)
        self._judge(self.choices[0].completion() if 0 in self.choices else Completion("stop"))

    def _reached_limit(self) -> bool:
        """Some servers say `tool_calls` or `stop` all the same. It matters only where a call might be completed."""
        if not self._plan.tools.callable or self._plan.choices > 1:
            return False
        sent = [self.request.workarounds.output_limits.get(key, self._plan.body.get(key)) for key in OUTPUT_LIMITS]
        limit = min((one for one in sent if type(one) is int and one > 0), default=0)
        return limit > 0 and (reported_tokens(self.reader.usage, decoded(self.reader.timings)).output or 0) >= limit

    def _judge(self, completion: Completion) -> None:
        self.is_over, self.completion, self.this_try.end = True, completion, completion.end
        if retry := find_fault(case := Case(self._plan, self.request, completion)):
            lacks_the_call = self.request.first_held_retry and not completion.calls and completion.end != "unparsed"
            if lacks_the_call and retry.reason not in ("no_answer", "call_demanded"):
                self.this_try.fault = "no_call"
            else:
                self.this_try.fault, self.this_try.problem = retry.reason, retry.problem
            self.outcome = retry if is_retry_allowed(case, retry) else None


def _with_total(usage: Json) -> Json:
    if usage.get("total_tokens"):
        return usage
    counts = [usage.get("prompt_tokens"), usage.get("completion_tokens")]
    return usage | {"total_tokens": sum(n for n in counts if isinstance(n, int))}
