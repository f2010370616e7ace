"""The one check for a tool call, recovered or parsed by the server. It gives a call, or a named problem.

It repairs what can have only one meaning, and guesses at no value. For a tool `f` that takes an integer `n`:

    The call              The result
    --------------------  --------------------------------------------------------
    functions.f {"n": 1}  f {"n": 1}, with the repair `name`
    f {'n': 1,}           the same as JSON, with the repair `syntax`
    f {"n": "1"}          n is 1, with the repair `quoted_value`
    f {"n": 1}{"n": 2}    two calls, with the repair `glued_calls`
    f {"n": "five"}       a problem: the argument `n` must be of type integer
    f {"n": 3             a problem: it cannot be read, as the number may be cut
"""

from collections.abc import Callable
from functools import cache

from msgspec import Struct
from msgspec.structs import replace

from proxy.jsonio import dig, exact_object, is_strict_object, loads
from proxy.reply.schema_check import Misfit, SchemaCheck
from proxy.request.repeats import CallKey, call_key
from proxy.request.text_tools import call_as_text
from proxy.text.calls.cursor import Steps
from proxy.text.calls.json_syntax import parsed_arguments
from proxy.text.calls.tools import DeclaredTools
from proxy.text.pieces import Call, End

_MOST_NAMES_CHARACTERS = 2000


class CheckedCall(Struct, frozen=True):
    """A whole call with its verdict. It is faulty if it has a `problem`, and valid otherwise."""

    call: Call  # with its repairs
    written: str  # the text that it was recovered from, if any
    repairs: list[str] = []  # by their names in the log
    problem: str | None = None  # in words for the model
    tool: str | None = None  # the one that the model should have called, if that is clear
    answer_before: int = 0  # how many characters of the answer came before it
    is_in_the_answer: bool = False  # it was left as text, and has gone out as that
    is_from_a_retry: bool = False

    @property
    def key(self) -> CallKey:
        """What two calls have in common if they are the same call."""
        return call_key(self.call.name, self.call.arguments)

    def as_text(self) -> str:
        """Returns the call as the model wrote it, or spelled out as text if the server parsed it."""
        return self.written or call_as_text(self.call.name, self.call.arguments)


class CallCheck:
    """Checks the held calls of one choice, at its end, against the tools that the request declares.

    `demanded` is the one tool that `tool_choice` names, if it does. `shown` gives the names to offer the model when it
    has called a tool that does not exist.
    """

    def __init__(
        self, tools: DeclaredTools, demanded: str | None, text_end: End, shown: Callable[[], list[str]] | None = None
    ) -> None:
        self._tools = tools
        self._demanded = demanded
        self._text_end = text_end
        self._shown = cache(shown or (lambda: list(tools.schemas)))
        self._steps = Steps()
        self._schemas = SchemaCheck(tools, Steps())

    def check(self, call: Call, written: str) -> list[CheckedCall]:
        """Returns the call with its repairs or its problem. Objects that are glued into its arguments give several.

        `written` is the text that it was recovered from, or empty if the server parsed it.
        """
        if call.extras.get("type") not in (None, "function") or not self._tools.schemas:  # there is nothing to go by
            return [CheckedCall(call, written)]
        tool = self._tools.find(without_marker(call.name, self._tools))
        if tool is None and (call.name or not call.is_unreadable):
            names = self._demanded or ", ".join(self._shown())[:_MOST_NAMES_CHARACTERS]
            problem = f"There is no tool `{call.name[:200]}`. You can call: {names}."
            return [CheckedCall(call, written, [], problem, self._demanded)]
        repairs = []
        if tool not in (None, call.name):
            repairs.append("name")
        if call.is_repaired:
            repairs.append("syntax")
        call = replace(call, name=tool or "")
        if tool and self._demanded not in (None, tool):
            return [CheckedCall(call, written, repairs, f"Only `{self._demanded}` may be called now.", self._demanded)]
        objects = self._objects_in(call.arguments) if tool and not call.is_unreadable else []
        if not objects:
            return [CheckedCall(call, written, repairs, self._cannot_be_read(tool), self._demanded or tool)]
        if len(objects) > 1:
            repairs.append("glued_calls")
        elif objects[0] != call.arguments:
            repairs.append("syntax")
        first, *others = objects
        calls = [replace(call, arguments=first)] + [replace(call, arguments=other, id=None) for other in others]
        return [self._held_to_schema(single_call, written, repairs) for single_call in calls]

    def _cannot_be_read(self, tool: str | None) -> str:
        """Returns the problem of an unreadable call, with the tool's arguments if they are known."""
        to_tool = f" to `{tool}`" if tool else ""
        problem = f"Your call{to_tool} cannot be read: it is not complete, or not well formed."
        keys = dig(self._tools.schemas.get(tool or ""), "properties")
        if isinstance(keys, dict) and keys:
            problem += f" Its only arguments are: {', '.join(keys)[:_MOST_NAMES_CHARACTERS]}."
        return problem

    def doubted_if_cut(self, last: CheckedCall) -> CheckedCall:
        """Makes a reply's last call unreadable, if the server may have cut off its arguments.

        FastFlowLM calls a call that its limit has cut complete, and gives it `{}`. A tool may take that for "all".
        """
        has_none = last.call.arguments.strip() == "{}" and dig(self._tools.schemas.get(last.call.name), "properties")
        may_have_lost_them = has_none and self._text_end == "cut_short"
        if last.problem or last.written or not may_have_lost_them:
            return last
        problem = f"Your call to `{last.call.name}` was cut off."
        return replace(last, call=replace(last.call, is_unreadable=True), problem=problem, tool=last.call.name)

    def _objects_in(self, arguments: str) -> list[str]:
        """Returns the objects in a call's arguments, each as valid JSON, or none if they cannot be read.

        Some servers send `{}` before the arguments, or the arguments twice. So those are not taken for several calls:
        `{"a":1}{"a":1}` is one, and `{}{"a":1}` is unreadable.
        """
        if is_strict_object(arguments):
            return [arguments]
        text = whole_arguments(arguments, self._text_end)
        is_uncut = self._text_end == "finished"
        objects = parsed_arguments(text, self._tools, self._steps, is_uncut=is_uncut)
        different = {call_key("", found) for found in objects}
        if len(different) <= 1:
            return objects[:1]
        return objects if len(different) == len(objects) and call_key("", "{}") not in different else []

    def _held_to_schema(self, call: Call, written: str, repairs: list[str]) -> CheckedCall:
        """Checks a readable call against its tool's schema, which may bring more repairs, or a problem."""
        try:
            arguments, more = self._schemas.checked(call.name, call.arguments)
        except Misfit as misfit:
            return CheckedCall(call, written, repairs, f"In your call to `{call.name}`, {misfit}.", call.name)
        except ValueError:  # nested too deeply to be judged
            return CheckedCall(call, written, repairs)
        return CheckedCall(replace(call, arguments=arguments), written, repairs + more)


def without_marker(name: str, tools: DeclaredTools) -> str:
    """Returns a tool's name without a marker of the model's that the server's parser has left on it.

    gpt-oss's `read<|channel|>commentary` becomes `read`, if that is a declared tool.
    """
    bare, marker, _ = name.partition("<|")
    return bare.rstrip() if marker and name not in tools.schemas and bare.rstrip() in tools.schemas else name


def whole_arguments(arguments: str, text_end: End) -> str:
    """Returns the arguments with two slips undone: blank ones become `{}`, and twice encoded ones are decoded once.

    Blank ones stay blank if the text was cut off, since the model may have had more to write.
    """
    if not arguments.strip():
        return "{}" if text_end in ("finished", "unexplained") else ""
    try:
        decoded_once = loads(arguments) if arguments.lstrip().startswith('"') else None
    except ValueError:
        return arguments
    return decoded_once if isinstance(decoded_once, str) and exact_object(decoded_once) is not None else arguments
