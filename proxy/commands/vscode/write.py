"""Reads VS Code's two files, and writes them only once both can be edited."""

import codecs
import contextlib
import stat
from collections.abc import Iterator
from pathlib import Path

from proxy.agents import vscode
from proxy.agents.base import Served
from proxy.commands.settings_file import replace_if_unchanged
from proxy.commands.terminal import printable, say
from proxy.commands.vscode.choices import choices
from proxy.commands.vscode.edits import ids_in_our_provider, model_settings, with_provider, with_settings
from proxy.failure import Failure

_BY_HAND = "Without --write, the command prints what to add"


def write_settings(served: Served, folder: Path, *, has_chosen_default: bool) -> int:
    """Puts the local models into the files in `folder`, says what it changed, and gives the exit status."""
    if not folder.exists():
        print(printable(f"{folder} is new. If VS Code has run here before, name its folder with --user-data-dir."))
    try:
        _edit_both_files(served, folder, has_chosen_default)
    except Failure as failure:
        say(failure.message)
        return 1
    print(*vscode.last_steps(served), sep="\n")
    return 0


def _edit_both_files(served: Served, folder: Path, has_chosen_default: bool) -> None:
    models_file = folder / vscode.MODELS_FILE
    settings_file = folder / vscode.SETTINGS_FILE
    contents = {}
    with _reading(models_file):
        contents[models_file] = _content(models_file)
        models_text = contents[models_file].decode("utf-8-sig")
        earlier_ids = ids_in_our_provider(models_text)
    with _reading(settings_file):
        contents[settings_file] = _content(settings_file)
        settings_text = contents[settings_file].decode("utf-8-sig")
        earlier_settings = model_settings(settings_text)
    chosen = choices(served, earlier_ids, earlier_settings, has_chosen_default=has_chosen_default)
    edits = {
        models_file: with_provider(models_text, chosen.provider),
        settings_file: with_settings(settings_text, chosen.settings, chosen.local_models),
    }
    for file, edited in edits.items():
        if edited.changes and file.exists() and not file.stat().st_mode & stat.S_IWUSR:
            raise Failure(400, f"Nothing was changed, since {file} is read-only. {_BY_HAND}")
    for file, edited in edits.items():
        try:
            if edited.changes:
                _write(file, contents[file], edited.text)
        except OSError as error:
            raise Failure(400, f"{file} cannot be written: {_cause(error)}. {_BY_HAND}") from None
        lines = [f"{file}:", *(f"  {change}" for change in edited.changes or ["nothing to change"])]
        print(*map(printable, [*lines, *(f"Warning: {warning}" for warning in edited.warnings)]), sep="\n")


@contextlib.contextmanager
def _reading(file: Path) -> Iterator[None]:
    """Turns whatever goes wrong in reading the file into a Failure that names it."""
    try:
        yield
    except (OSError, ValueError, RecursionError) as error:
        raise Failure(400, f"Nothing was changed, since {file} cannot be read: {_cause(error)}") from None


def _content(file: Path) -> bytes:
    return file.read_bytes() if file.exists() else b""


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
