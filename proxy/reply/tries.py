"""The list of tries for one reply, and the decision whether there is another.

Theory of operation
-------------------
A client gets one reply, but the model may be asked several times for it. Each time is a `Try`, and all that is known
about them is in one list. Whoever carries a reply (the server, `replay`, a test) runs this loop, through `Reply`:

    while request := tries.next_request():
        tries.begin(request)
        ...                              # send it, and read the response
        tries.record(completions, ...)   # or tries.record_refusal(failure)
    outcome_of(tries)                    # outcome.py: whose text, which calls, what finish, which fault is left

`next_request` looks only at the latest try:

    The latest try           The next request
    -----------------------  ---------------------------------------------------------------------------------------
    There is none            The client's own
    Was refused              The same with a workaround (request/refusals.py). The model has not run, so the new
                             request takes the refused one's place in the list
    Has a fault              A retry, if retry_rules.py allows one: the conversation, each faulty reply, and a note
    Failed, or has no fault  None

Text that a client has had cannot be taken back, and a call that it has had will be run. So the first try streams its
text, but holds its calls. A retry for a missing answer streams too, since the client has had none. Any other retry is
held whole, and only `outcome.py` decides what the client gets of it.

Each try hands on the reply's calls so far, in `Try.calls`, so that a correction counts whichever try brought it. What a
try does to them depends on what the model was asked for, which the first held retry says:

    The try                            Its calls
    ---------------------------------  ------------------------------------------------------------------------------
    Is the first, or streams           Are the calls so far
    Was asked for a call               Are merged into them: a correction takes a faulty call's place (corrections.py).
                                       If it has only words, it has declined, and the calls so far stand
    Was asked for a call or an answer  Replace them, if it is whole and has no fault, as after a repeated call

A retry cannot make things worse. If it is refused or fails, the list ends, and the tries before it stand. Only a
failure of the first try reaches the client, or the next upstream, which begins with an empty list.

The log, the metrics, the inspector and recordings read this list, and nothing reads them.
"""

import time
from itertools import takewhile

from msgspec import Struct, field

from proxy.failure import Failure
from proxy.reply.call_check import CheckedCall
from proxy.reply.completion import NOTHING_WRITTEN, Completion, Ending
from proxy.reply.corrections import merged_calls
from proxy.reply.retry_rules import Case, find_fault, is_retry_allowed
from proxy.reply.transcripts import BothEnds
from proxy.request.build import UpstreamRequest
from proxy.request.plan import Plan
from proxy.request.refusals import Mender
from proxy.request.retry import Reason, Retry
from proxy.text.think import ReplyStart
from proxy.wire.events import NO_USAGE, ReportedTokens, Usage, reported_tokens
from proxy.wire.models import Capabilities


class Try(Struct, eq=False):
    """One time that the model was asked, and what came of it."""

    reason: Reason | None = None  # for which it was asked again; None for the first try
    note: str = ""  # that the model was given
    is_held: bool = False  # nothing of it goes to the client as it comes
    mends: list[str] = []
    tools_as_text: bool = False
    reply_start: ReplyStart | None = None  # how it was read
    text: BothEnds | None = None  # only with transcripts
    began: float = field(default_factory=time.monotonic)
    first_token: float | None = None  # by the same clock, like the next
    ended: float | None = None
    tokens: ReportedTokens = field(default_factory=ReportedTokens)

    ending: Ending | None = None  # None while it runs
    error: str | None = None  # why it failed, for the log
    fault: str | None = None  # in what the model wrote, named as a reason for asking again
    problem: str = ""  # what was wrong with a call
    has_improved_reply: bool = False  # for a held retry: the client gets a call or an answer of its

    # These may be large, and may quote the prompt, so `forget_texts` drops them once the client has its reply.
    completions: dict[int, Completion] = {}  # by choice
    calls: list[CheckedCall] = []  # of the reply so far, with the corrections of all tries up to this one
    usage: Usage = NO_USAGE
    failure: Failure | None = None
    retry: Retry | None = None  # the one that follows it

    @property
    def completion(self) -> Completion:
        """The first choice's completion. Where there are several choices, the model is never asked again."""
        return self.completions.get(0, NOTHING_WRITTEN)

    def forget_texts(self) -> None:
        self.completions = {}
        self.calls = []
        self.usage = NO_USAGE
        self.failure = None
        self.retry = None


class Tries:
    """Keeps the list for one upstream, and says what to send next. `Reply` calls it."""

    def __init__(self, plan: Plan, capabilities: Capabilities, tries: list[Try]) -> None:
        self._plan = plan
        self._mender = Mender(plan, capabilities)
        self._tries = tries
        self._refused: tuple[UpstreamRequest, Failure] | None = None  # the latest request, if it was

    def next_request(self) -> UpstreamRequest | None:
        """Returns the request to send next, or None if there is none. Raises a refusal that no workaround answers."""
        if self._refused:
            return self._mender.mend(*self._refused)
        if not self._tries:
            return self._mender.build()
        if self._tries[-1].retry:
            return self._mender.build(tuple([earlier.retry for earlier in self._tries if earlier.retry]))
        return None

    def begin(self, request: UpstreamRequest) -> Try:
        """Adds the try for a request that is about to be sent."""
        this_try = Try(
            is_held=not request.streams,
            mends=request.mends,
            tools_as_text=request.tools_are_text,
        )
        if request.retries:
            this_try.reason = request.retries[-1].reason
            this_try.note = "" if request.continues_thought else request.retries[-1].note
        if self._refused:
            self._refused = None
            this_try.began = self._tries.pop().began
        if self._tries:
            this_try.calls = self._tries[-1].calls
        self._tries.append(this_try)
        return this_try

    def record_refusal(self, request: UpstreamRequest, refusal: Failure) -> None:
        """Ends the latest try with a failure that came before any of the reply."""
        self._refused = request, refusal
        self._tries[-1].ended = time.monotonic()
        self._tries[-1].ending = "failed"
        self._tries[-1].error = refusal.cause

    def record(
        self, request: UpstreamRequest, completions: dict[int, Completion], usage: Usage, failure: Failure | None
    ) -> None:
        """Ends the latest try with what the model wrote, and judges that."""
        this_try = self._tries[-1]
        this_try.completions = completions
        this_try.ended = time.monotonic()
        this_try.usage = usage
        this_try.tokens = reported_tokens(usage.tokens, usage.timings)
        this_try.failure = failure
        this_try.ending = this_try.completion.ending
        if failure and this_try.ending == "failed":
            this_try.error = failure.cause
            if not request.retries:
                this_try.calls = this_try.completion.calls
        else:
            self._judge(this_try, request)

    def _judge(self, this_try: Try, request: UpstreamRequest) -> None:
        """Sets the calls so far, the try's fault, and the retry that follows it."""
        completion = this_try.completion
        question = request.first_held_retry  # what the model was asked for; None for a try that streams
        case = Case(self._plan, request, completion, completion.calls, has_corrected=False)
        if question is None:
            this_try.calls = completion.calls
        elif not question.accepts_prose:  # the model was asked for a call
            case = _with_corrections(case, this_try)
        if retry := find_fault(case):
            this_try.fault = "not_corrected" if _only_keeps_an_earlier_fault(case) else retry.reason
            this_try.problem = retry.problem
            this_try.retry = retry if is_retry_allowed(case, retry) else None
        elif case.has_declined:
            this_try.fault = "declined"
        elif question and question.accepts_prose and _is_whole_reply(completion):
            this_try.calls = completion.calls  # the model was asked to think again, so its new reply replaces them
            this_try.has_improved_reply = True


def _with_corrections(case: Case, this_try: Try) -> Case:
    """Merges a retry's calls into the calls so far, which `begin` gave the try, and returns the case with those.

    The retry has improved the reply if it corrected a call, or if more calls can now be sent. One that declined or
    failed changes nothing.
    """
    if case.has_declined or this_try.failure:
        return case._replace(calls=this_try.calls)
    merged = merged_calls(this_try.calls, case.completion.calls)
    has_more_to_send = _count_sendable(merged.calls) > _count_sendable(this_try.calls)
    this_try.has_improved_reply = merged.has_corrected or has_more_to_send
    this_try.calls = merged.calls
    return case._replace(calls=merged.calls, has_corrected=merged.has_corrected)


def _only_keeps_an_earlier_fault(case: Case) -> bool:
    """Whether a try's own calls are all valid, while one from before is still faulty."""
    own_calls = case.completion.calls
    has_own_fault = case.completion.ending == "unparsed" or any(checked.problem for checked in own_calls)
    return bool(own_calls) and not has_own_fault and any(checked.problem for checked in case.calls)


def _count_sendable(calls: list[CheckedCall]) -> int:
    """Counts the calls before the first faulty one."""
    return len(list(takewhile(lambda checked: not checked.problem, calls)))


def _is_whole_reply(completion: Completion) -> bool:
    """Whether it has calls, or an answer that the model itself has ended."""
    return bool(completion.calls or (completion.ending == "stop" and completion.answer.strip()))
