"""Which shell the user pastes our commands into, and how it quotes."""

import os
import shlex
import sys
from pathlib import PureWindowsPath


def is_powershell() -> bool:
    """Whether this is Windows, outside Git Bash and its like. cmd cannot be told from PowerShell, the default."""
    named = PureWindowsPath(os.environ.get("SHELL", "")).stem
    return sys.platform == "win32" and "MSYSTEM" not in os.environ and named not in ("sh", "bash", "zsh")


def quoted(text: str) -> str:
    return "'{}'".format(text.replace("'", "''")) if is_powershell() else shlex.quote(text)
