"""Tunes glibc's allocator for CPU steps, in which each device asks for one huge buffer of temporaries.

By default that buffer is mapped and faulted in at every step, which makes a step a quarter slower. A step in
pieces has smaller ones, which fit the threads' own heaps.
"""

import ctypes
import os
import pathlib
import platform
from collections.abc import Callable, Sequence
from typing import Any

import jax

# Each is needed. A large block is mapped unless mapping is off, and even then if a thread has its own arena;
# and a block at the top of the heap is given back when it is freed.
_M_MMAP_MAX, _M_ARENA_MAX, _M_TRIM_THRESHOLD = -4, -8, -1
# A thread's own heap has 64 MiB, and is kept while it is empty only if so much is asked for as spare room.
_M_TOP_PAD, _THREADS_HEAP = -2, 2**26


def _may_tune() -> bool:
    chosen = any(name.startswith("MALLOC_") for name in os.environ) or "alloc" in os.getenv("LD_PRELOAD", "")
    return platform.libc_ver()[0] == "glibc" and not chosen


def keep_freed_memory(one_heap: bool) -> None:
    """Keeps heaps from shrinking, unless the user has tuned the allocator. One heap slows the compiler."""
    if _may_tune():
        sharing = (_M_ARENA_MAX, 1) if one_heap else (_M_TOP_PAD, _THREADS_HEAP)
        for option, value in ((_M_MMAP_MAX, 0), sharing, (_M_TRIM_THRESHOLD, -1)):
            ctypes.CDLL(None).mallopt(option, value)


def _resident_bytes() -> int:
    return int(pathlib.Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


class CpuStep:
    """A compiled step that waits for its result: a queued step would only hold more temporaries.

    The compiler leaves free pages in the heap, and so does a buffer that has moved. They are given back
    before the first step, and whenever the process has grown by most of a buffer.
    """

    def __init__(self, step: Callable, programs: Sequence[Any]) -> None:
        largest = max(program.memory_analysis().temp_size_in_bytes for program in programs)
        self._step, self._slack = step, max(largest * 3 // 4, 2**28)
        self._limit = 0 if _may_tune() else None

    def __call__(self, *inputs: Any) -> Any:
        jax.block_until_ready(inputs)
        if has_grown := self._limit is not None and _resident_bytes() > self._limit:
            ctypes.CDLL(None).malloc_trim(0)
        result = jax.block_until_ready(self._step(*inputs))
        if has_grown:
            self._limit = _resident_bytes() + self._slack
        return result
