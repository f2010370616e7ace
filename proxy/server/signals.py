"""Turns signals, and the closing of the terminal, into events that `run.py` waits for."""

import asyncio
import os
import signal


def event_for_signals(*names: str) -> asyncio.Event:
    """Returns an event that any of these signals sets. A signal that the system lacks is passed over.

    It uses `signal.signal`, which unlike the loop's handlers works on Windows too.
    """
    event = asyncio.Event()
    loop = asyncio.get_running_loop()

    def on_signal(*_: object) -> None:
        if not loop.is_closed():
            loop.call_soon_threadsafe(event.set)

    for name in names:
        if hasattr(signal, name):
            signal.signal(getattr(signal, name), on_signal)
    return event


def _has_terminal() -> bool:
    try:
        os.close(os.open("/dev/tty", os.O_RDONLY | getattr(os, "O_NONBLOCK", 0)))
    except OSError:
        return False
    return True


async def stop_once_the_terminal_closes(stop: asyncio.Event) -> None:
    """Sets `stop` once the terminal is gone.

    It has to keep looking, since the SIGHUP of a closed terminal cannot be told from one that asks for a reload.
    """
    while _has_terminal():
        await asyncio.sleep(1)
    stop.set()


def should_end_with_terminal() -> bool:
    """Returns whether the process has a terminal, and was not told to outlive it, as `nohup` does by ignoring SIGHUP.

    It must be asked before a handler for SIGHUP is set.
    """
    return _has_terminal() and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN
