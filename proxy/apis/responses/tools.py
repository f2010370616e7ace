"""The Responses API's kinds of tool, each offered to the model as a plain function, and its calls turned back."""

from collections.abc import Iterator
from typing import Literal, NamedTuple

from msgspec import Struct

from proxy.apis.chat_request import function_tool
from proxy.apis.client_tools import OPENAIS
from proxy.failure import Failure
from proxy.jsonio import Json, dig

SEARCH_NAME = "tool_search"
CUSTOM_ARGUMENT = "input"
ARGUMENTS_FIELDS = {"apply_patch": "operation", "shell": "action"}  # in a call to one of the API's own tools
_DROPPED = ("web_search", "web_search_preview")  # Codex declares it by default, and works without it


class Tool(Struct):
    """Every type of tool that a request may declare, in one."""

    type: str
    name: str | None = None
    description: str | None = None
    parameters: Json | None = None
    format: Json | None = None  # of a custom tool's input
    tools: "list[Tool] | None" = None  # in a namespace
    execution: str | None = None
    defer_loading: bool | None = None


class Target(NamedTuple):
    """A function, as the client knows it."""

    kind: Literal["function", "custom", "search", "built_in"]
    name: str
    namespace: str | None = None


class Toolbox:
    """One request's tools, under the flat names that the model sees: `read` in the namespace `files` is `files__read`.

    The translation declares them and sends `functions` upstream. The writer asks `target` what a call's name stands
    for.
    """

    def __init__(self, tools: list[Tool]) -> None:
        self.functions: list[Json] = []  # for the upstream
        self._targets: dict[str, Target] = {}  # by the name that the model sees
        self._flat_names: dict[tuple[str | None, str], str] = {}
        can_search = any(tool.type == "tool_search" and tool.execution == "client" for tool in tools)
        self.declare(tools, "tools", hide_deferred=can_search)

    def declare(
        self, tools: list[Tool], place: str, namespace: str | None = None, *, hide_deferred: bool = False
    ) -> None:
        """Offers the tools to the model. Raises a 400, which names `place`, for one that a local model cannot have."""
        for position, tool in enumerate(tools):
            here = f"{place}[{position}]"
            if tool.type == "tool_search":
                if tool.execution == "client":  # otherwise no tool is hidden, so there is nothing to search for
                    self._add(Target("search", SEARCH_NAME), tool.description, tool.parameters)
            elif tool.type.startswith(_DROPPED) or (tool.defer_loading and hide_deferred):
                continue
            elif known := OPENAIS.get(tool.type):
                self._add(Target("built_in", tool.type), *known)
            elif tool.type not in ("function", "custom", "namespace"):
                problem = f"`{tool.type[:100]}` is one of OpenAI's own tools, which a local model does not have"
                raise Failure.bad_field(f"{here}.type", problem)
            elif not tool.name:
                raise Failure.bad_field(f"{here}.name", "is required")
            elif tool.type == "namespace":
                self.declare(tool.tools or [], f"{here}.tools", tool.name, hide_deferred=hide_deferred)
            elif tool.type == "custom":
                self._add(Target("custom", tool.name, namespace), tool.description, _custom_parameters(tool))
            else:
                self._add(Target("function", tool.name, namespace), tool.description, tool.parameters)

    def flat_names(self, tools: list[Tool], namespace: str | None = None) -> Iterator[str]:
        for tool in tools:
            if tool.tools:
                yield from self.flat_names(tool.tools, tool.name)
            else:
                yield self.flat_name(tool.name or tool.type, namespace)

    def flat_name(self, name: str, namespace: str | None = None) -> str:
        return self._flat_names.get((namespace, name)) or (f"{namespace.rstrip('_')}__{name}" if namespace else name)

    def target(self, flat_name: str) -> Target:
        """Returns the tool that a call names. A model may leave out the namespace, if only one tool has the name."""
        if flat_name in self._targets:
            return self._targets[flat_name]
        named = [target for target in self._targets.values() if target.name == flat_name]
        return named[0] if len(named) == 1 else Target("function", flat_name)

    def _add(self, target: Target, description: str | None, parameters: Json | None) -> None:
        """Offers one function, unless it is there already. If another has its flat name, it gets a number too."""
        if (target.namespace, target.name) in self._flat_names:
            return
        flat_name = self.flat_name(target.name, target.namespace)
        if flat_name in self._targets:
            flat_name += f"_{len(self._targets)}"
        self._targets[flat_name] = target
        self._flat_names[target.namespace, target.name] = flat_name
        self.functions.append(function_tool(flat_name, description, parameters))


def _custom_parameters(tool: Tool) -> Json:
    """Returns the schema for a tool that takes plain text: one string, described with its grammar if it has one."""
    grammar = dig(tool.format, "definition")
    description = "The tool's input, as plain text." + (f" It must follow this grammar:\n{grammar}" if grammar else "")
    properties = {CUSTOM_ARGUMENT: {"type": "string", "description": description}}
    return {"type": "object", "properties": properties, "required": [CUSTOM_ARGUMENT]}
