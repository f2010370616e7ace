"""A process that has a `Keeper` look at each change of an agent's settings. It outlasts a launcher that is killed.

The launcher sends it one line of JSON with its task, and waits for a line back before it starts the agent. A second
line says that the agent has ended. If the input closes without that, the launcher was killed.
"""

import contextlib
import json
import math
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from proxy.commands.default_model.keeper import Keeper

_POLL_SECONDS = 0.1
_SECONDS_AFTER_AN_END = 1.5 * _POLL_SECONDS  # so that two more looks see what the agent saved last
_SECONDS_AFTER_A_KILL = 3  # in which `sweeper.py` ends the agent, which may still save


class _Look(NamedTuple):
    content: bytes
    modified: int  # which tells a choice that was saved again from the one that was just undone


@contextlib.contextmanager
def keeping_own_default(
    file: Path, keys: list[str], local_models: list[str], state_folder: Path, log_file: Path
) -> Iterator[None]:
    """Runs the watcher for the length of the block. Raises OSError if it does not start."""
    task = {"file": str(file), "keys": keys, "local_models": local_models, "state_folder": str(state_folder)}
    command = [sys.executable, "-P", "-m", __name__]  # -P, since the user's project may have a `proxy` of its own
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    with (
        log_file.open("ab") as log,
        subprocess.Popen(
            command,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=log,
            env=environment,
            start_new_session=True,
            creationflags=getattr(subprocess, "CREATE_NO_WINDOW", 0),  # on Windows, a console of its own
        ) as watcher,
    ):
        assert watcher.stdin and watcher.stdout
        watcher.stdin.write(json.dumps(task).encode() + b"\n")
        watcher.stdin.flush()
        if not watcher.stdout.readline():
            raise OSError(f"its default model in {file} cannot be watched; {log_file} says why")
        try:
            yield
        finally:
            watcher.communicate(b"ended\n")


def _watch(keeper: Keeper) -> None:
    """Acts on a change once two looks agree, since an editor may empty the file before it writes it."""
    deadline = math.inf

    def wait_for_the_launcher() -> None:
        nonlocal deadline
        was_killed = not sys.stdin.readline()
        deadline = time.monotonic() + (_SECONDS_AFTER_A_KILL if was_killed else _SECONDS_AFTER_AN_END)

    threading.Thread(target=wait_for_the_launcher, daemon=True).start()
    previous = handled = None
    is_last_look = False
    while not is_last_look:
        time.sleep(_POLL_SECONDS)
        is_last_look = time.monotonic() > deadline
        look = _look_at(keeper)
        if look and look != handled and (look == previous or is_last_look):
            handled = look
            try:
                keeper.keep_own_default(look.content)
            except (OSError, ValueError) as error:  # its message might quote the settings
                _warn("the agent's default model cannot be kept", file=str(keeper.file), error=type(error).__name__)
        previous = look


def _look_at(keeper: Keeper) -> _Look | None:
    """Gives None for a file that cannot be read."""
    try:
        return _Look(keeper.read(), keeper.file.stat().st_mtime_ns if keeper.file.exists() else 0)
    except OSError:
        return None


def _warn(event: str, **fields: str) -> None:
    """Writes a line to the launch's log. Importing the proxy's logger would delay each launch."""
    print(json.dumps({"level": "warning", "event": event, **fields}), file=sys.stderr, flush=True)


def _main() -> None:
    for ending in (signal.SIGINT, signal.SIGTERM):  # the launcher gets these too, and this must end after it
        signal.signal(ending, signal.SIG_IGN)
    task = json.loads(sys.stdin.readline())
    keeper = Keeper(Path(task["file"]), task["keys"], Path(task["state_folder"]))
    with keeper.taking_part(task["local_models"]):
        print("watching", flush=True)
        _watch(keeper)


if __name__ == "__main__":
    _main()
