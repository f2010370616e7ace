"""Makes the paths in a Claude Code settings file absolute, so that they mean the same in a copy elsewhere.

In /project/mine.json, the rule `Read(/secrets/**)` is about /project/secrets. Copied as it is into a launch's folder,
it would protect nothing. `Read(//project/secrets/**)` is its absolute form.
"""

import copy
import re
from collections.abc import Callable
from pathlib import Path

from proxy.jsonio import Json, dig

_RULE_FROM_THE_FILES_FOLDER = re.compile(r"(Read|Edit|Write|MultiEdit|NotebookEdit|Glob|Grep)\((/(?!/).*)\)", re.DOTALL)


def with_absolute_paths(settings: Json, folder: Path) -> Json:
    """Gives the settings of a file in `folder`, with absolute paths in their permissions and their sandbox."""

    def absolute_rule(rule: str) -> str:
        found = _RULE_FROM_THE_FILES_FOLDER.fullmatch(rule)
        return f"{found[1]}(/{_as_pattern(folder)}{found[2]})" if found else rule

    def absolute_sandbox_path(path: str) -> str:
        return path if path.startswith(("/", "~")) else str(folder / path)

    settings = copy.deepcopy(settings)
    for name in ("allow", "ask", "deny"):
        _edit_strings(dig(settings, "permissions", name), absolute_rule)
    for name in ("allowRead", "denyRead", "allowWrite", "denyWrite"):
        _edit_strings(dig(settings, "sandbox", "filesystem", name), absolute_sandbox_path)
    credential_files = dig(settings, "sandbox", "credentials", "files")
    if isinstance(credential_files, list):
        for entry in credential_files:
            if isinstance(dig(entry, "path"), str):
                entry["path"] = absolute_sandbox_path(entry["path"])
    return settings


def _edit_strings(entries: object, edit: Callable[[str], str]) -> None:
    """Edits a list in place. Whatever has another type is left for Claude Code to complain of."""
    if isinstance(entries, list):
        entries[:] = [edit(entry) if isinstance(entry, str) else entry for entry in entries]


def _as_pattern(folder: Path) -> str:
    """Spells a folder as rules do: as in .gitignore, and with /c/ for Windows' C:."""
    path = re.sub(r"^(\w):", lambda drive: f"/{drive[1].lower()}", folder.as_posix())
    return re.sub(r"[*?\[\]]", r"\\\g<0>", path).rstrip("/")
