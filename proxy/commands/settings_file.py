"""Reads and rewrites a user's settings file, in JSON or TOML, which other programs may write at any time."""

import contextlib
import errno
import json
import os
import shutil
import sys
import tempfile
import tomllib
from pathlib import Path
from typing import Any

import tomlkit

Settings = dict[str, Any]
# The file may be writable all the same: it is mounted by itself into a container, or its folder is read-only.
_CANNOT_BE_REPLACED = (errno.EBUSY, errno.EACCES, errno.EPERM, errno.EROFS)


def parse(file: Path, content: bytes) -> Settings:
    """Gives the settings in `content`, in the format that the file's name says. Raises ValueError."""
    text = content.decode("utf-8-sig")
    settings = tomllib.loads(text) if file.suffix == ".toml" else json.loads(text.strip() or "{}")
    if not isinstance(settings, dict):
        raise ValueError("the settings are not an object")
    return settings


def edited(file: Path, content: bytes, changes: Settings) -> bytes:
    """Gives `content` with these top-level values, of which None removes a key. TOML keeps its comments and layout."""
    is_toml = file.suffix == ".toml"
    document = tomlkit.parse(content.decode("utf-8-sig")) if is_toml else parse(file, content)
    for key, value in changes.items():
        if value is None:
            document.pop(key, None)
        elif document.get(key) != value:
            document[key] = value
    text = tomlkit.dumps(document) if is_toml else json.dumps(document, indent=2, ensure_ascii=False) + "\n"
    return text.encode(errors="backslashreplace")


def replace_if_unchanged(file: Path, old: bytes, new: bytes) -> None:
    """Puts `new` in the file in one step, unless somebody has changed it from `old`. Links, mode and owner stay."""
    target = file.resolve()
    try:
        _replace_by_renaming(target, old, new)
    except OSError as error:
        if error.errno not in _CANNOT_BE_REPLACED:
            raise
        if target.read_bytes() == old:
            target.write_bytes(new)


def _replace_by_renaming(target: Path, old: bytes, new: bytes) -> None:
    descriptor, draft = tempfile.mkstemp(prefix=f".{target.name}.", dir=target.parent)
    try:
        with open(descriptor, "wb") as writer:
            writer.write(new)
            writer.flush()
            os.fsync(descriptor)
        if sys.platform != "win32":
            status = target.stat()
            os.chown(draft, status.st_uid, status.st_gid)
        shutil.copymode(target, draft)
        if target.read_bytes() == old:  # checked last, since the agents take no lock that could be shared
            os.replace(draft, target)
    finally:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(draft)
