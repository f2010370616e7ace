"""Runs an agent with the settings for a proxy, which it keeps in a folder that is made for the launch."""

import contextlib
import json
import os
import shutil
import tempfile
import time
from collections.abc import Iterator, Mapping
from pathlib import Path

from proxy.agents.base import KEY_VARIABLE, Program, Served
from proxy.commands.agent_process import run_in_terminal
from proxy.commands.batch_files import exact_command
from proxy.commands.default_model.watcher import keeping_own_default
from proxy.commands.find_program import find_program
from proxy.commands.terminal import say

LOG_NAME = "proxy.log"
NO_KEY = "unused"  # in place of a key, without which some agents ask for a login
_KEPT_SECONDS = 30 * 24 * 3600  # for which a launch's folder stays


async def run_agent(program: Program, served: Served, folder: Path, arguments: list[str], first_line: str) -> int:
    """Gives the agent's exit status. The first line is said once nothing in the user's settings can stop the start."""
    settings = program.launch(served, folder, arguments)
    variables = {**served.environment, **served.no_proxy, **settings.variables}
    environment = {name: text for name, text in variables.items() if text is not None}
    command = exact_command(find_program(program.command) or program.command, settings.arguments, environment)
    with contextlib.ExitStack() as stack:
        stack.enter_context(_written(settings.files, served.environment[KEY_VARIABLE]))
        say(first_line)
        if saved := settings.saved_choice:
            names = [model.name for model in served.models]
            stack.enter_context(keeping_own_default(saved.file, saved.keys, names, folder.parent, folder / LOG_NAME))
        return await run_in_terminal(command, environment)


@contextlib.contextmanager
def _written(files: Mapping[Path, str], key: str) -> Iterator[None]:
    """Writes the JSON files, and takes the key out of them after the block: they stay, and a team's key stays valid."""
    for file, text in files.items():
        file.write_text(text, "utf-8")
    try:
        yield
    finally:
        for file, text in files.items():
            with contextlib.suppress(OSError):  # the user may have removed the folder
                file.write_text(text.replace(json.dumps(key), json.dumps(NO_KEY)), "utf-8")


def new_folder() -> Path:
    """Makes one that only the user can read. It stays, since Claude Code's hint for resuming names a file in it."""
    launches = Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state", "think-proxy").absolute()
    launches.mkdir(parents=True, exist_ok=True)
    for old_log in list(launches.glob(f"launch-*/{LOG_NAME}")):
        if old_log.stat().st_mtime < time.time() - _KEPT_SECONDS:
            shutil.rmtree(old_log.parent, ignore_errors=True)
    folder = Path(tempfile.mkdtemp(prefix=time.strftime("launch-%Y%m%d-%H%M%S-"), dir=launches))
    (folder / LOG_NAME).touch()  # its age says when the folder goes
    return folder
