"""The one check for a tool call, recovered or parsed by the server. It gives a call, or a named problem.

No value is guessed at.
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
        return call_key(self.call.name, self.call.arguments)

    def as_text(self) -> str:
        return self.written or call_as_text(self.call.name, self.call.arguments)


class CallCheck:
    def __init__(
        self, tools: DeclaredTools, demanded: str | None, end: End, shown: Callable[[], list[str]] | None = None
    ) -> None:
        self._tools = tools
        self._demanded = demanded
        self._end = end
        self._shown = cache(shown or (lambda: list(tools.schemas)))
        self._steps = Steps()
        self._schemas = SchemaCheck(tools, Steps())

    def check(self, call: Call, written: str) -> list[CheckedCall]:
        """Objects that are glued into one call's arguments give several."""
        if call.extras.get("type") not in (None, "function") or not self._tools.schemas:  # there is nothing to go by
            return [CheckedCall(call, written)]
        tool = self._tools.find(without_marker(call.name, self._tools))
        if tool is None and (call.name or not call.is_unreadable):
            names = self._demanded or ", ".join(self._shown())[:_MOST_NAMES_CHARACTERS]
            problem = f"There is no tool `{call.name[:200]}`. You can call: {names}."
            return [CheckedCall(call, written, [], problem, self._demanded)]
        repairs = ["name"] * (tool not in (None, call.name)) + ["syntax"] * call.is_mended
        call = replace(call, name=tool or "")
        if tool and self._demanded not in (None, tool):
            return [CheckedCall(call, written, repairs, f"Only `{self._demanded}` may be called now.", self._demanded)]
        if not tool or not (objects := [] if call.is_unreadable else self._objects_in(call.arguments)):
            to_tool = f" to `{tool}`" if tool else ""
            problem = f"Your call{to_tool} cannot be read: it is not complete, or not well formed."
            if isinstance(keys := dig(self._tools.schemas.get(tool or ""), "properties"), dict) and keys:
                problem += f" Its only arguments are: {', '.join(keys)[:_MOST_NAMES_CHARACTERS]}."
            return [CheckedCall(call, written, repairs, problem, self._demanded or tool)]
        repairs += ["glued_calls"] if objects[1:] else ["syntax"] * (objects[0] != call.arguments)
        calls = [replace(call, arguments=one, id=None if n else call.id) for n, one in enumerate(objects)]
        return [self._held_to_schema(one, written, repairs) for one in calls]

    def doubted_if_cut(self, last: CheckedCall) -> CheckedCall:
        """Makes a reply's last call unreadable, if the server may have cut off its arguments.

        FastFlowLM calls a call that its limit has cut complete, and gives it `{}`. A tool may take that for "all".
        """
        has_none = last.call.arguments.strip() == "{}" and dig(self._tools.schemas.get(last.call.name), "properties")
        if last.problem or last.written or not (has_none and self._end == "cut_short"):
            return last
        problem = f"Your call to `{last.call.name}` was cut off."
        return replace(last, call=replace(last.call, is_unreadable=True), problem=problem, tool=last.call.name)

    def _objects_in(self, arguments: str) -> list[str]:
        """Each as valid JSON; none if they cannot be read.

        Some servers send `{}` before the arguments, or the arguments twice. So those are not taken for several calls.
        """
        if is_strict_object(arguments):
            return [arguments]
        text, is_uncut = whole_arguments(arguments, self._end), self._end == "finished"
        objects = parsed_arguments(text, self._tools, self._steps, is_uncut=is_uncut)
        different = {call_key("", one) for one in objects}
        if len(different) <= 1:
            return objects[:1]
        return objects if len(different) == len(objects) and call_key("", "{}") not in different else []

    def _held_to_schema(self, call: Call, written: str, repairs: list[str]) -> CheckedCall:
        try:
            arguments, more = self._schemas.checked(call.name, call.arguments)
        except Misfit as misfit:
            return CheckedCall(call, written, repairs, f"In your call to `{call.name}`, {misfit}.", call.name)
        except ValueError:  # nested too deeply to be judged
            return CheckedCall(call, written, repairs)
        return CheckedCall(replace(call, arguments=arguments), written, repairs + more)


def without_marker(name: str, tools: DeclaredTools) -> str:
    """A server's parser may leave one of the model's markers on a name, as in `read<|channel|>commentary`."""
    bare, marker, _ = name.partition("<|")
    return bare.rstrip() if marker and name not in tools.schemas and bare.rstrip() in tools.schemas else name


def whole_arguments(arguments: str, end: End) -> str:
    """Blank ones become `{}`, unless they were cut off. Those that were encoded twice are decoded once."""
    if not arguments.strip():
        return "{}" if end in ("finished", "unexplained") else ""
    try:
        decoded_once = loads(arguments) if arguments.lstrip().startswith('"') else None
    except ValueError:
        return arguments
    return decoded_once if isinstance(decoded_once, str) and exact_object(decoded_once) is not None else arguments
