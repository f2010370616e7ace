"""Finds an agent's program on PATH."""

import os
import shutil
import sys
from pathlib import Path


def find_program(name: str, platform: str = sys.platform) -> str | None:
    """Gives its path. On Windows, `shutil.which` would first take a `claude.cmd` from the project's own folder."""
    if platform != "win32":
        return shutil.which(name)
    extensions = os.environ.get("PATHEXT", ".EXE;.BAT;.CMD").lower().split(";")
    for folder in filter(None, os.get_exec_path()):
        for extension in filter(None, extensions):
            if (file := Path(folder.strip('"'), name + extension)).is_file():
                return str(file)
    return None
