"""The tools that a model gets for its tasks. They act on a workspace in memory, and run nothing."""

import posixpath
from dataclasses import dataclass, field
from typing import Any, TypedDict, get_args, get_origin, get_type_hints

import msgspec

from proxy.jsonio import Json

TOOLS = ("list_files", "read_file", "search", "write_file", "edit_file", "create_ticket", "set_todos")
_MOST_FILE_CHARACTERS = 20_000  # so that edits cannot multiply a file without end
_JSON_TYPES = {str: "string", int: "integer", bool: "boolean"}


class _ToolError(Exception):
    """The model is shown the message, and may try again."""


class _Todo(TypedDict):
    text: str
    done: bool


@dataclass
class Workspace:
    """Each method is a tool. The model is told its parameters and its docstring."""

    files: dict[str, str]
    tickets: list[Json] = field(default_factory=list)
    todos: list[Json] = field(default_factory=list)

    def list_files(self) -> str:
        """List the paths of all files in the project."""
        return "\n".join(self.files)

    def read_file(self, path: str) -> str:
        """Show the content of a file."""
        if _plain(path) not in self.files:
            raise _ToolError(f"there is no file {path}. The files are: {', '.join(self.files)}")
        return self.files[_plain(path)]

    def search(self, text: str) -> str:
        """Find the lines that contain a text, in all files."""
        found = [
            f"{path}:{number}: {line}"
            for path, content in self.files.items()
            for number, line in enumerate(content.splitlines(), 1)
            if text.lower() in line.lower()
        ]
        return "\n".join(found) or "No line contains that text."

    def write_file(self, path: str, content: str) -> str:
        """Create a file, or replace all of its content."""
        if len(content) > _MOST_FILE_CHARACTERS:
            raise _ToolError(f"a file may have at most {_MOST_FILE_CHARACTERS} characters")
        self.files[_plain(path)] = content
        return f"Saved {path}."

    def edit_file(self, path: str, old_text: str, new_text: str) -> str:
        """Replace a text that occurs exactly once in a file."""
        content = self.read_file(path)
        if (count := content.count(old_text)) != 1:
            raise _ToolError(f"old_text occurs {count} times in {path}, and must occur once. Read the file first")
        return self.write_file(path, content.replace(old_text, new_text))

    def create_ticket(self, title: str, priority: int, urgent: bool, labels: list[str]) -> str:
        """Create a ticket in the bug tracker."""
        self.tickets.append({"title": title, "priority": priority, "urgent": urgent, "labels": labels})
        return f"Created ticket {len(self.tickets)}."

    def set_todos(self, todos: list[_Todo]) -> str:
        """Replace the to-do list."""
        self.todos = [{"text": one["text"], "done": one["done"]} for one in todos]  # the keys' order is compared
        return f"Saved {len(todos)} to-dos."


def _plain(path: str) -> str:
    return posixpath.normpath(path).lstrip("/")


def _parameters(tool: Any) -> dict[str, Any]:
    return {name: kind for name, kind in get_type_hints(tool).items() if name != "return"}


def _schema(kind: Any) -> Json:
    """With no `$ref`, unlike msgspec's own, since agents send none and some chat templates cannot show one."""
    if kind in _JSON_TYPES:
        return {"type": _JSON_TYPES[kind]}
    if get_origin(kind) is list:
        return {"type": "array", "items": _schema(get_args(kind)[0])}
    properties = {name: _schema(inner) for name, inner in _parameters(kind).items()}
    return {"type": "object", "properties": properties, "required": list(properties)}


def declarations() -> list[Json]:
    """A chat request's `tools`."""
    tools = [getattr(Workspace, name) for name in TOOLS]
    functions = [{"name": tool.__name__, "description": tool.__doc__, "parameters": _schema(tool)} for tool in tools]
    return [{"type": "function", "function": function} for function in functions]


def run_call(workspace: Workspace, name: str, arguments: str) -> str:
    """The result that the model is shown. As in an agent, a call that does not fit its schema is an error."""
    if name not in TOOLS:
        return f"Error: there is no tool {name}. The tools are: {', '.join(TOOLS)}."
    tool = getattr(workspace, name)
    try:
        checked = msgspec.json.decode(arguments or "{}", type=msgspec.defstruct(name, list(_parameters(tool).items())))
        return str(tool(*msgspec.structs.astuple(checked)))
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        return f"Error: the arguments are not valid: {error}."
    except _ToolError as error:
        return f"Error: {error}."
