"""Runs an agent in the user's terminal, so that it never outlives the launcher, nor the launcher it."""

import asyncio
import contextlib
import os
import signal
import subprocess
import sys
from collections.abc import Callable, Mapping

from proxy.commands import sweeper

_SECONDS_TO_END = 5  # for an agent that was told to
_MARKER = "THINK_PROXY_LAUNCHER"  # a variable that the agent's children inherit


async def run_in_terminal(command: list[str] | str, environment: Mapping[str, str]) -> int:
    """Gives the exit status as a shell would."""
    loop = asyncio.get_running_loop()
    # The terminal sends these to the agent too. They are handled and not ignored, since ignoring is inherited.
    _on_signals(["SIGINT", "SIGQUIT", "SIGBREAK"], lambda _: None)
    with _sweeping():
        agent = subprocess.Popen(command, env={**environment, _MARKER: str(os.getpid())})

        def pass_on(number: int) -> None:
            agent.send_signal(number)
            loop.call_soon_threadsafe(loop.call_later, _SECONDS_TO_END, agent.kill)

        _on_signals(["SIGTERM", "SIGHUP"], pass_on)
        status = await asyncio.to_thread(agent.wait)
        _on_signals(["SIGTERM", "SIGHUP"], lambda _: None)
    return 128 - status if status < 0 else status


def _on_signals(names: list[str], handle: Callable[[int], None]) -> None:
    """One that is ignored, as under `nohup`, stays so."""
    for number in filter(None, [getattr(signal, name, None) for name in names]):
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, lambda caught, _: handle(caught))


def _sweeping() -> contextlib.AbstractContextManager[object]:
    if sys.platform != "linux":
        return contextlib.nullcontext()
    command = [sys.executable, "-I", "-S", sweeper.__file__, str(os.getpgrp()), f"{_MARKER}={os.getpid()}"]
    return subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True)
