"""Keeps memory at hand while requests run, and returns it to the system when none does."""

import asyncio
import ctypes
import gc
import sys
from collections.abc import Callable

_CHECK_SECONDS = 5
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # from glibc's malloc.h


async def trim_memory_when_idle(busy: Callable[[], object]) -> None:
    """Left alone, glibc takes fresh pages for every large request, and yet keeps a burst's memory for good."""
    libc = ctypes.CDLL(None) if sys.platform == "linux" else None
    glibc = libc if hasattr(libc, "malloc_trim") else None
    if glibc:
        glibc.mallopt(_M_MMAP_THRESHOLD, 4 * 2**20)
        glibc.mallopt(_M_TRIM_THRESHOLD, 16 * 2**20)
    gc.collect()
    gc.freeze()  # collections now skip what start-up made
    while True:
        await asyncio.sleep(_CHECK_SECONDS)
        if not busy():
            gc.collect()
            if glibc:
                glibc.malloc_trim(0)
