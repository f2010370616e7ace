"""Whether an agent can act on a turn (rule N1)."""

from msgspec import Struct
from msgspec.structs import replace

from proxy.jsonio import decoded, dig
from proxy.reply.call_check import CheckedCall, meaning
from proxy.request.asker import Ask
from proxy.request.further_try import Fault
from proxy.request.plan import Plan
from proxy.request.text_tools import call_as_text
from proxy.text.calls.runs import json_calls_in

_UNPARSED = "The server could not read your reply, probably because a tool call in it is not well formed."


class Written(Struct):
    """All that the model wrote in a turn."""

    answer: str
    thought: str
    calls: list[CheckedCall]
    is_cut: bool  # by a limit or a stop string
    server_could_not_parse: bool = False

    @property
    def has_answer(self) -> bool:
        return bool(self.answer.strip())

    def as_text(self) -> str:
        calls = [one.written or call_as_text(one.call.name, one.call.arguments) for one in self.calls]
        return "\n".join(filter(None, map(str.strip, [self.answer, *calls]))) or self.thought.strip() or "…"


def fault_of(turn: Written, plan: Plan, ask: Ask) -> Fault | None:
    earlier = ask.faults  # of the turns before, if this one is a further try
    invalid = [one for one in turn.calls if one.problem]
    has_valid_call = len(invalid) < len(turn.calls)
    if (invalid or turn.server_could_not_parse) and (earlier or not turn.is_cut):
        problem = " ".join(list(dict.fromkeys(one.problem or "" for one in invalid))[:5]) or _UNPARSED
        tool = invalid[0].tool if invalid else None
        return Fault("invalid_call", turn.as_text(), problem, tool, has_kept_calls=has_valid_call and not earlier)
    if has_valid_call:
        return None
    if earlier:
        is_answered = earlier[0].reason == "no_answer" and turn.has_answer
        return None if is_answered else replace(earlier[-1], turn=turn.as_text())
    if demanded := plan.demanded_tools():
        names = f"`{demanded[0]}`" if len(demanded) == 1 else "one of your tools"
        return Fault("call_demanded", turn.as_text(), names, only_thought=bool(turn.thought) and not turn.has_answer)
    if turn.is_cut:
        return None
    if not turn.has_answer:
        return Fault("no_answer", turn.as_text(), only_thought=True)
    if plan.text.tools and not plan.text.json_answer and _has_new_json_call(turn.answer, plan, ask):
        return Fault("call_as_text", turn.as_text())
    return Fault("colon", turn.as_text()) if plan.rules.ask_after_colon and turn.answer.rstrip().endswith(":") else None


def _has_new_json_call(answer: str, plan: Plan, ask: Ask) -> bool:
    """A model may quote the call that it has just made. Asked about it, it would make it a second time."""
    quoted = {meaning(*call[:2]) for call in json_calls_in(answer, plan.tools, anywhere=ask.tools_are_text)}
    messages = plan.body.objects("messages") if quoted else []
    latest = next(filter(None, (decoded(message.get("tool_calls")) for message in reversed(messages))), None)
    functions = [dig(call, "function") for call in latest] if isinstance(latest, list) else []
    return bool(quoted - {meaning(str(dig(one, "name")), str(dig(one, "arguments"))) for one in functions})
