"""Runs an agent in the user's terminal, so that it never outlives the launcher, nor the launcher it."""

import asyncio
import contextlib
import ctypes
import os
import signal
import subprocess
import sys
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path

_SECONDS_TO_END = 5  # for an agent that was told to
_MARKER = "THINK_PROXY_LAUNCHER"  # a variable that the agent's children inherit


async def run_in_terminal(command: list[str], environment: Mapping[str, str]) -> int:
    """Gives the exit status as a shell would."""
    loop = asyncio.get_running_loop()
    # The terminal sends these to the agent too. They are handled and not ignored, since ignoring is inherited.
    _on_signals(["SIGINT", "SIGQUIT", "SIGBREAK"], lambda _: None)
    agent = subprocess.Popen(command, env={**environment, _MARKER: str(os.getpid())}, preexec_fn=_end_with_parent())

    def pass_on(number: int) -> None:
        agent.send_signal(number)
        loop.call_soon_threadsafe(loop.call_later, _SECONDS_TO_END, agent.kill)

    _on_signals(["SIGTERM", "SIGHUP"], pass_on)
    status = await asyncio.to_thread(agent.wait)
    _on_signals(["SIGTERM", "SIGHUP"], lambda _: None)
    _kill_leftovers()
    return 128 - status if status < 0 else status


def _on_signals(names: list[str], handle: Callable[[int], None]) -> None:
    """One that is ignored, as under `nohup`, stays so."""
    for number in filter(None, [getattr(signal, name, None) for name in names]):
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, lambda caught, _: handle(caught))


def _end_with_parent() -> Callable[[], object] | None:
    """To run in the child. Linux then ends it even if the launcher gets SIGKILL."""
    set_parent_death_signal = 1
    return (
        partial(ctypes.CDLL(None).prctl, set_parent_death_signal, signal.SIGTERM) if sys.platform == "linux" else None
    )


def _kill_leftovers() -> None:
    """The agent's children, on Linux. One with a process group of its own, such as an editor, was meant to stay."""
    marker = f"{_MARKER}={os.getpid()}".encode()
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            number = int(process.name)
            if os.getpgid(number) == os.getpgrp() and marker in (process / "environ").read_bytes().split(b"\0"):
                os.kill(number, signal.SIGKILL)
