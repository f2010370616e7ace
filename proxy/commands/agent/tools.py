"""The tools that a model gets for its tasks. They act on a workspace in memory, and run nothing."""

import posixpath
from dataclasses import dataclass, field
from typing import Any, get_args, get_origin

import msgspec

from proxy.jsonio import Json

_MOST_FILE_CHARACTERS = 20_000  # so that edits cannot multiply a file without end
_JSON_TYPES = {str: "string", int: "integer", bool: "boolean"}


class ToolError(Exception):
    """The model is shown the message, and may try again."""


@dataclass
class Workspace:
    files: dict[str, str]
    tickets: list[Json] = field(default_factory=list)
    todos: list[Json] = field(default_factory=list)

    def read(self, path: str) -> str:
        if _plain(path) not in self.files:
            raise ToolError(f"there is no file {path}. The files are: {', '.join(self.files)}")
        return self.files[_plain(path)]

    def write(self, path: str, content: str) -> str:
        if len(content) > _MOST_FILE_CHARACTERS:
            raise ToolError(f"a file may have at most {_MOST_FILE_CHARACTERS} characters")
        self.files[_plain(path)] = content
        return f"Saved {path}."


def _plain(path: str) -> str:
    return posixpath.normpath(path).lstrip("/")


class _Tool(msgspec.Struct):
    """The fields are its arguments, and the docstring is what the model is told of it."""

    def run(self, workspace: Workspace) -> str:
        raise NotImplementedError


class _ListFiles(_Tool):
    """List the paths of all files in the project."""

    def run(self, workspace: Workspace) -> str:
        return "\n".join(workspace.files)


class _ReadFile(_Tool):
    """Show the content of a file."""

    path: str

    def run(self, workspace: Workspace) -> str:
        return workspace.read(self.path)


class _Search(_Tool):
    """Find the lines that contain a text, in all files."""

    text: str

    def run(self, workspace: Workspace) -> str:
        found = [
            f"{path}:{number}: {line}"
            for path, content in workspace.files.items()
            for number, line in enumerate(content.splitlines(), 1)
            if self.text.lower() in line.lower()
        ]
        return "\n".join(found) or "No line contains that text."


class _WriteFile(_Tool):
    """Create a file, or replace all of its content."""

    path: str
    content: str

    def run(self, workspace: Workspace) -> str:
        return workspace.write(self.path, self.content)


class _EditFile(_Tool):
    """Replace a text that occurs exactly once in a file."""

    path: str
    old_text: str
    new_text: str

    def run(self, workspace: Workspace) -> str:
        content = workspace.read(self.path)
        if (count := content.count(self.old_text)) != 1:
            raise ToolError(f"old_text occurs {count} times in {self.path}, and must occur once. Read the file first")
        return workspace.write(self.path, content.replace(self.old_text, self.new_text))


class _CreateTicket(_Tool):
    """Create a ticket in the bug tracker."""

    title: str
    priority: int
    urgent: bool
    labels: list[str]

    def run(self, workspace: Workspace) -> str:
        workspace.tickets.append(msgspec.to_builtins(self))
        return f"Created ticket {len(workspace.tickets)}."


class _Todo(msgspec.Struct):
    text: str
    done: bool


class _SetTodos(_Tool):
    """Replace the to-do list."""

    todos: list[_Todo]

    def run(self, workspace: Workspace) -> str:
        workspace.todos = msgspec.to_builtins(self.todos)
        return f"Saved {len(self.todos)} to-dos."


TOOLS: dict[str, type[_Tool]] = {
    "list_files": _ListFiles,
    "read_file": _ReadFile,
    "search": _Search,
    "write_file": _WriteFile,
    "edit_file": _EditFile,
    "create_ticket": _CreateTicket,
    "set_todos": _SetTodos,
}


def declarations() -> list[Json]:
    """A chat request's `tools`."""
    return [
        {"type": "function", "function": {"name": name, "description": tool.__doc__, "parameters": _schema(tool)}}
        for name, tool in TOOLS.items()
    ]


def _schema(kind: Any) -> Json:
    """With no `$ref`, unlike msgspec's own, since agents send none and some chat templates cannot show one."""
    if kind in _JSON_TYPES:
        return {"type": _JSON_TYPES[kind]}
    if get_origin(kind) is list:
        return {"type": "array", "items": _schema(get_args(kind)[0])}
    properties = {one.name: _schema(one.type) for one in msgspec.structs.fields(kind)}
    return {"type": "object", "properties": properties, "required": list(properties)}


def run_call(workspace: Workspace, name: str, arguments: str) -> str:
    """The result that the model is shown. As in an agent, a call that does not fit its schema is an error."""
    if name not in TOOLS:
        return f"Error: there is no tool {name}. The tools are: {', '.join(TOOLS)}."
    try:
        return msgspec.json.decode(arguments or "{}", type=TOOLS[name]).run(workspace)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        return f"Error: the arguments are not valid: {error}."
    except ToolError as error:
        return f"Error: {error}."
