"""Returns memory to the system when no request runs."""

import asyncio
import ctypes
import gc
import sys
from collections.abc import Callable

_CHECK_SECONDS = 5
_LIBC = ctypes.CDLL(None) if sys.platform == "linux" else None
_GLIBC = _LIBC if hasattr(_LIBC, "malloc_trim") else None


async def trim_memory_when_idle(busy: Callable[[], object]) -> None:
    """Left alone, glibc keeps a burst's memory for good."""
    gc.collect()
    gc.freeze()  # collections now skip what start-up made
    while True:
        if not busy():
            gc.collect()
            if _GLIBC:
                _GLIBC.malloc_trim(0)
        await asyncio.sleep(_CHECK_SECONDS)
