"""Keeps memory at hand while requests run, and returns it to the system when none does."""

import asyncio
import ctypes
import gc
import sys
from collections.abc import Callable

_CHECK_SECONDS = 5
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8  # from glibc's malloc.h
_LIBC = ctypes.CDLL(None) if sys.platform == "linux" else None
_GLIBC = _LIBC if hasattr(_LIBC, "malloc_trim") else None


def tune_allocator() -> None:
    """Left alone, glibc reserves 64 MiB a thread, and takes fresh pages for a large request, at a third of its CPU."""
    if _GLIBC:
        _GLIBC.mallopt(_M_MMAP_THRESHOLD, 4 * 2**20)
        _GLIBC.mallopt(_M_TRIM_THRESHOLD, 16 * 2**20)
        _GLIBC.mallopt(_M_ARENA_MAX, 1)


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
