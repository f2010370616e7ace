"""Keeps memory at hand while requests run, and returns it to the system when none does."""

import asyncio
import ctypes
import gc
import sys
from collections.abc import Callable

_CHECK_SECONDS = 5
# The parameters of `mallopt`, from glibc's malloc.h.
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_M_ARENA_MAX = -8
_LIBC = ctypes.CDLL(None) if sys.platform == "linux" else None
_GLIBC = _LIBC if hasattr(_LIBC, "malloc_trim") else None


def tune_allocator() -> None:
    """Has glibc use one arena, and reuse the memory of large requests. It does nothing with another C library.

    Left alone, glibc reserves 64 MiB a thread, and takes fresh pages for a large request, at a third of its CPU.
    """
    if _GLIBC:
        _GLIBC.mallopt(_M_MMAP_THRESHOLD, 4 * 2**20)
        _GLIBC.mallopt(_M_TRIM_THRESHOLD, 16 * 2**20)
        _GLIBC.mallopt(_M_ARENA_MAX, 1)


async def trim_memory_when_idle(busy: Callable[[], object]) -> None:
    """Collects garbage and returns free memory every few seconds, unless `busy`. It runs until it is cancelled.

    Left alone, glibc keeps a burst's memory for good.
    """
    gc.collect()
    gc.freeze()  # collections now skip what start-up made
    while True:
        if not busy():
            gc.collect()
            if _GLIBC:
                _GLIBC.malloc_trim(0)
        await asyncio.sleep(_CHECK_SECONDS)
