"""Tools that an API's maker has defined, but that run in the client. A local model needs each as a function."""

from proxy.jsonio import Json

_TEXT: Json = {"type": "string"}
_NUMBER: Json = {"type": "integer"}
_TEXTS: Json = {"type": "array", "items": _TEXT}
_LINES: Json = {"type": "array", "items": _NUMBER, "description": "The first and the last line"}


def _tool(description: str, properties: Json, required: list[str]) -> tuple[str, Json]:
    return description, {"type": "object", "properties": properties, "required": required}


def _one_of(*values: str) -> Json:
    return {"type": "string", "enum": list(values)}


_EDITS = dict.fromkeys(["path", "file_text", "old_str", "new_str", "insert_text"], _TEXT)
_EDITS |= {"insert_line": _NUMBER, "view_range": _LINES}
_EDITING = ("view", "create", "str_replace", "insert")

# By the tool's type, without its date.
ANTHROPICS = {
    "bash": _tool(
        "Runs a command in a bash shell that keeps its state, or restarts that shell.",
        {"command": _TEXT, "restart": {"type": "boolean"}},
        [],
    ),
    "text_editor": _tool(
        "Shows, creates or edits a file. `str_replace` puts new_str in the place of old_str, which must occur once.",
        {"command": _one_of(*_EDITING), **_EDITS},
        ["command", "path"],
    ),
    "memory": _tool(
        "Keeps notes between conversations, as files under /memories.",
        {"command": _one_of(*_EDITING, "delete", "rename"), **_EDITS, "old_path": _TEXT, "new_path": _TEXT},
        ["command"],
    ),
}
OPENAIS = {
    "apply_patch": _tool(
        "Creates, changes or deletes one file. In `diff`, a line starts with + if it is added, with - if it is "
        "removed, and with a space if it is context. A line @@ starts each change. A new file has only + lines.",
        {"type": _one_of("create_file", "update_file", "delete_file"), "path": _TEXT, "diff": _TEXT},
        ["type", "path"],
    ),
    "shell": _tool("Runs shell commands, one after another.", {"commands": _TEXTS}, ["commands"]),
}
