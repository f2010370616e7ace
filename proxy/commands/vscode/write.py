"""Reads VS Code's two files, and writes them only once both can be edited."""

import codecs
from collections.abc import Callable
from functools import partial
from pathlib import Path

from proxy.agents import vscode
from proxy.agents.base import Served
from proxy.commands.settings_file import replace_if_unchanged
from proxy.commands.terminal import printable, say
from proxy.commands.vscode.edits import Edited, with_provider, with_settings


def write_settings(served: Served, folder: Path, *, has_chosen_a_model: bool) -> int:
    """Gives the exit status. With a model chosen on the command line, it replaces another local one as the default."""
    provider = vscode.provider(served)
    ids = [model["id"] for model in provider["models"]]
    replaceable = [*ids, *(f"{vscode.VENDOR}/{name}{end}" for name in ids for end in ("", vscode.NO_THINKING_SUFFIX))]
    editors: dict[Path, Callable[[str], Edited]] = {
        folder / vscode.MODELS_FILE: partial(with_provider, provider=provider),
        folder / vscode.SETTINGS_FILE: partial(
            with_settings, wanted=vscode.settings(served), replaceable=replaceable if has_chosen_a_model else []
        ),
    }
    edited: dict[Path, tuple[bytes, Edited]] = {}
    for file, edit in editors.items():
        try:
            content = file.read_bytes() if file.exists() else b""
            edited[file] = content, edit(content.decode("utf-8-sig"))
        except (OSError, ValueError, RecursionError) as error:
            say(f"Nothing was changed, since {file} cannot be read: {_cause(error)}")
            return 1
    for file, (content, result) in edited.items():
        try:
            if result.changes:
                _write(file, content, result.text)
        except OSError as error:
            say(f"{file} cannot be written: {_cause(error)}")
            return 1
        lines = [f"{file}:", *(f"  {change}" for change in result.changes or ["nothing to change"])]
        print(*map(printable, [*lines, *(f"Warning: {warning}" for warning in result.warnings)]), sep="\n")
    print(*vscode.last_steps(served), sep="\n")
    return 0


def _write(file: Path, old: bytes, text: str) -> None:
    new = (codecs.BOM_UTF8 if old.startswith(codecs.BOM_UTF8) else b"") + text.encode()
    if not file.exists():
        file.parent.mkdir(parents=True, exist_ok=True)
        file.touch()
    replace_if_unchanged(file, old, new)
    if file.read_bytes() != new:
        raise OSError("another program changed it meanwhile. Try again")


def _cause(error: Exception) -> str:
    if isinstance(error, UnicodeDecodeError):
        line = error.object.count(b"\n", 0, error.start) + 1
        return f"line {line}: it is not UTF-8. Save it as that"
    if isinstance(error, RecursionError):
        return "it is nested too deeply"
    return getattr(error, "strerror", None) or str(error)
