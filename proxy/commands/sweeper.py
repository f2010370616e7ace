"""A script that ends what an agent has left running, once its own input closes: so even if the launcher is killed.

It finds processes in /proc, so it does nothing where there is none.
"""

import contextlib
import os
import signal
import sys
import time
from pathlib import Path

_SECONDS_TO_END = 1


def _leftovers(group: int, marker: str) -> list[int]:
    """Those with that variable. One with a process group of its own, such as an editor, was meant to stay."""
    found = []
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            number = int(process.name)
            if os.getpgid(number) == group and marker.encode() in (process / "environ").read_bytes().split(b"\0"):
                found.append(number)
    return found


def _sweep(group: int, marker: str) -> None:
    for ending in (signal.SIGTERM, signal.SIGKILL):
        for number in _leftovers(group, marker):
            with contextlib.suppress(OSError):
                os.kill(number, ending)
        deadline = time.monotonic() + _SECONDS_TO_END
        while _leftovers(group, marker) and time.monotonic() < deadline:
            time.sleep(0.05)


if __name__ == "__main__":
    sys.stdin.read()
    _sweep(int(sys.argv[1]), sys.argv[2])
