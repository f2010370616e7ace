"""What has come of one choice so far, and what that says about how it began and ended.

The upstream's finish is not taken on trust: a server may say `stop` or `tool_calls` for a reply that its output limit
has cut, and the proxy may itself have ended the reply. `proxy/reply/__init__.py` defines the words.
"""

from proxy.jsonio import is_strict_object
from proxy.reply.blocks import Blocks
from proxy.reply.call_check import CheckedCall
from proxy.reply.choice_policy import ChoicePolicy
from proxy.reply.completion import Completion, Ending, KeptText
from proxy.text.chain import Chain
from proxy.text.endings import without_fence
from proxy.text.pieces import End
from proxy.text.runaway import Runaway
from proxy.wire.delta import NO_EXTRAS
from proxy.wire.reader import FAILED_FINISHES

_KNOWN_FINISHES = ("stop", "length", "tool_calls", "content_filter")
_CUT_SHORT = (*FAILED_FINISHES, "length", "content_filter")


class ChoiceState:
    """`ChoiceStream` and `UpstreamResponse` write the facts here. It draws the conclusions, and sends nothing."""

    def __init__(self, policy: ChoicePolicy, chain: Chain, blocks: Blocks) -> None:
        self._policy = policy
        self._chain = chain
        self._blocks = blocks

        # What has come
        self.thought = KeptText(policy.text.limit if policy.keeps_thought else 0)
        self.answer = KeptText(policy.text.limit if policy.left_calls or policy.withholds_calls else 0)
        self.has_answer = False  # which is more than whitespace
        self.has_answer_in_other_field = False  # such as `refusal`
        self.has_parsed_call = False
        self.has_forbidden_call = False
        self.thought_was_split = False  # by the server, into a field of its own
        self.calls: list[CheckedCall] = []  # those that were held, once they are checked
        self.latest_extras = NO_EXTRAS

        # How it ends
        self.finish: str | None = None  # the upstream's; it is passed on only when the reply ends
        self.reached_limit = False  # by the usage, whatever the finish says
        self.runaway: Runaway | None = None  # for which the thought was cut
        self.is_over = False  # by the proxy's decision, whatever more the upstream sends
        self.stop_string: str | None = None  # the one that matched
        self.begins_with_answer = False  # a probe has shown so, after the reply was cut before any tag

    def note_finish(self, finish: str) -> None:
        """Takes the upstream's finish. A later `stop` does not overwrite `length` or an error."""
        if finish in FAILED_FINISHES or self.finish not in _CUT_SHORT:
            self.finish = finish

    @property
    def text_end(self) -> End:
        """Whether the text is whole, for a response that has not failed.

        Where only the usage shows that the limit was reached, that counts if a call may have been cut, or if there is
        no answer.
        """
        if self.is_over and not self.stop_string:
            return "unexplained"
        is_cut_all_the_same = self.reached_limit and (self._policy.left_calls or not self.has_answer)
        if self.finish in _CUT_SHORT or is_cut_all_the_same:
            return "cut_short"
        return "finished" if self.finish else "unexplained"

    @property
    def _ending(self) -> Ending:
        """Why the choice stopped, for a response that has not failed."""
        if self.runaway or self.stop_string:
            return self.runaway or "stop_string"
        if self.text_end != "cut_short":
            return "stop"
        return "filtered" if self.finish == "content_filter" else "length"

    @property
    def _finish_for_the_client(self) -> str:
        """The upstream's finish, but `length` if the limit took a call or the answer, and `stop` if it is unknown."""
        has_only_thought = not (self.has_answer or self.calls or self.has_parsed_call)
        if self.reached_limit and (self._has_cut_call or has_only_thought):
            return "length"
        return self.finish if self.finish in _KNOWN_FINISHES and not self.is_over else "stop"

    @property
    def may_be_cut(self) -> bool:
        """Whether the model may have had more to write. A server says `stop` for a stop string, too."""
        return self.text_end == "cut_short" or self._policy.server_has_stops

    @property
    def _has_cut_call(self) -> bool:
        """Whether the text was cut short, and a call, held, sent or left as text, may have suffered."""
        if self.text_end != "cut_short":
            return False
        if any(checked.problem or not is_strict_object(checked.call.arguments) for checked in self.calls):
            return True
        return self._blocks.has_half_a_call or bool(self._chain.recovery and self._chain.recovery.left_text_at_end)

    @property
    def is_cut_before_any_tag(self) -> bool:
        """Whether the text so far may be a thought or the answer, and the response has ended without showing which."""
        parser = self._chain.parser
        is_untagged = (parser.is_waiting and not parser.has_tag_at_the_end()) or parser.is_untagged_thought
        is_known_anyway = self.runaway or self._policy.has_prefill
        return is_untagged and self.may_be_cut and not is_known_anyway

    @property
    def unopened_tag(self) -> str | None:
        """The closing tag that came with no opening one, as in `plan</think>Paris`, unless a call ended the reply."""
        is_discarded = self._chain.recovery and self._chain.recovery.has_ended_reply
        return None if is_discarded else self._chain.parser.unopened.tag

    def began_in_thought(self) -> bool | None:
        """Whether the reply shows that it began inside a thought, for comparing with the finding. None if unclear.

        A reply whose start was `unsure` shows nothing, since its request may have changed how it begins.
        """
        if self._policy.start == "unsure":
            return None
        if self.unopened_tag:
            return True
        has_calls = self.calls or self.has_parsed_call
        ended_normally = self.finish == "stop" and not (has_calls or self.reached_limit)
        return False if ended_normally and self._chain.parser.is_untagged_thought else None

    @property
    def _was_no_thought(self) -> bool:
        """Whether what was read as a thought was the answer: the start was `opened`, but no tag ever closed it.

        That holds only if the model had room to close it, or if a late probe says so.
        """
        if not (self._policy.start == "opened" and self._chain.parser.is_untagged_thought):
            return False
        ended_normally = self._finish_for_the_client == "stop" and not self.may_be_cut
        return self.begins_with_answer or (ended_normally and self._policy.may_be_wrongly_opened)

    def completion(self, failed_as: Ending | None = None) -> Completion:
        """Sums up all that the model wrote, once the stream has ended. `failed_as` is a failed try's ending."""
        gate = self._chain.gate
        start_string = gate.answer_removed_by if gate else None
        is_promoted = self._policy.promotes_thought and not self.may_be_cut
        answer = self.answer_text
        has_unseen_answer = bool(self.stop_string or start_string or self.has_answer_in_other_field)
        return Completion(
            ending=failed_as or self._ending,
            has_answer=self.has_answer or has_unseen_answer or bool(answer.strip()),
            answer=answer,
            has_sent_answer=self.has_answer and bool(self._policy.destinations),
            has_thought=bool(self.thought.characters or (gate and gate.matched)),
            thought=self.thought.text.strip(),
            thought_was_split=self.thought_was_split,
            thought_as_answer=self._thought_as_answer() if is_promoted or self._was_no_thought else "",
            calls=self.calls,
            has_sent_calls=bool(self._blocks.numbering.calls),
            has_forbidden_call=self.has_forbidden_call,
            has_cut_call=self._has_cut_call,
            finish=self._finish_for_the_client,
            text_end=self.text_end,
            stop_string=self.stop_string,
            start_string=start_string,
            start_matched=gate.matched if gate else None,
            extras=self.latest_extras,
        )

    @property
    def answer_text(self) -> str:
        return self._thought_as_answer() if self._was_no_thought else self.answer.text

    def _thought_as_answer(self) -> str:
        """Returns the thought, to stand in for the answer. It is empty if it has gone out as content already."""
        thought = "" if "markup" in self._policy.destinations else self.thought.text
        return without_fence(thought) if self._policy.text.json_answer else thought
