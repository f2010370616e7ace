"""Decides which of the calls that an answer has as text the model may have meant, and so count as faulty calls.

Text that looks like a call, but was not recovered, may be an example. It has gone out as part of the answer, and is
never run. But if the model meant it, the task stalls, or a later call runs without the step before it. So it counts as
a faulty call, about which the model is asked, in these cases:

    The text                                                 Since
    -------------------------------------------------------  --------------------------------------------------
    Ends the answer, and is not quoted                       The model may now wait for its result
    Is bare JSON, even in a fence, with the tools as text    Such a model writes its calls anywhere
    Is not quoted, and a call follows it                     That call may depend on it
    Is not quoted, and the model is asked again anyway       The retry's calls may depend on it

It does not count if it only announces a call that the reply then makes.
"""

from collections.abc import Callable

from msgspec import Struct

from proxy.reply.call_check import CheckedCall
from proxy.request.repeats import CallKey, call_key
from proxy.text.calls.left_as_text import LeftCall, ends_in_markup, find_left_calls
from proxy.text.calls.quotations import Markdown, ToolResults
from proxy.text.calls.tools import DeclaredTools
from proxy.text.pieces import Call


class LeftCallCheck(Struct, frozen=True):
    """Judges the calls that were left as text. `ChoiceStream` asks it when a call comes, and at the end."""

    tools: DeclaredTools
    results: ToolResults
    latest_calls: Callable[[], set[CallKey]]  # those of the model's previous turn
    asks_about_the_end: bool  # of the answer, where no call follows
    asks_about_any_json: bool  # a model that has its tools as text writes its calls anywhere, and in fences

    def may_hold_back(self, text: str) -> bool:
        """Whether a call that follows this text has to wait for the reply's end."""
        return any(map(self._may_be_meant, find_left_calls(text, self.tools, self.results)))

    def with_left_calls(self, answer: str, calls: list[CheckedCall]) -> list[CheckedCall]:
        """Returns the calls, with a faulty one in the place of each that was left as text and may have been meant."""
        is_worth_a_search = answer and (calls or self.asks_about_any_json or ends_in_markup(answer))
        if not is_worth_a_search:
            return calls
        left_calls = find_left_calls(answer, self.tools, self.results)
        asked_about = [left for left in left_calls if self._is_asked_about(left, answer, has_calls=bool(calls))]
        # If the model is asked anyway, each may be a step that the retry's calls depend on, or one that it brings.
        is_asked_anyway = bool(asked_about) or any(checked.problem for checked in calls)
        keys_of_calls = {checked.key for checked in calls} if left_calls else set()
        all_calls = []
        later = list(calls)
        for left in left_calls:
            while later and later[0].answer_before <= left.start:
                all_calls.append(later.pop(0))
            is_announcement = bool(later) and _key(left) in keys_of_calls
            matters = self._may_be_meant(left) and bool(later or is_asked_anyway)
            if (matters or left in asked_about) and not is_announcement:
                all_calls.append(_as_faulty_call(left, answer))
                is_asked_anyway = True
        return all_calls + later

    def _may_be_meant(self, left: LeftCall) -> bool:
        """Whether it is neither a quotation, nor data, nor a report of a call that was made."""
        return not (left.quotation or left.may_be_data) and self._is_about_a_new_call(left)

    def _is_about_a_new_call(self, left: LeftCall) -> bool:
        """Whether it has a call's tags, or else names a tool and is not a call of the previous turn.

        Bare JSON that names no tool is data. And with bare JSON, a model may tell of the call that it just made.
        """
        return left.is_tagged or (left.tool is not None and _key(left) not in self.latest_calls())

    def _is_asked_about(self, left: LeftCall, answer: str, *, has_calls: bool) -> bool:
        """Whether the model is asked about it for its own sake, and not only because another call follows."""
        if not (self.asks_about_the_end and left.tool and self._is_about_a_new_call(left)):
            return False
        is_json_call = left.call is not None and not left.is_tagged
        if self.asks_about_any_json and is_json_call and not has_calls:
            return left.quotation in (None, "code_fence", "inline_code")
        if left.quotation == "code_fence":  # the model may only have forgotten to close it
            return left.ends_answer and left.is_tagged and Markdown().after(answer).is_in_fence
        return left.ends_answer and not left.quotation


def _key(left: LeftCall) -> CallKey | None:
    return call_key(left.tool, left.call.arguments) if left.call and left.tool else None


def _as_faulty_call(left: LeftCall, answer: str) -> CheckedCall:
    """Makes a stand-in for the text, which holds its place among the calls, and is never sent."""
    arguments = left.call.arguments if left.call else answer[left.start : left.end]
    to_tool = f" to `{(left.tool or left.name)[:200]}`" if left.name else ""
    return CheckedCall(
        Call(left.tool or left.name, arguments, is_unreadable=True),
        written="",
        problem=f"Your call{to_tool} was only text.",
        tool=left.tool,
        answer_before=len(answer[: left.start].strip(" \t\r\n")),
        is_in_the_answer=True,
    )
