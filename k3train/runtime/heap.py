"""Tunes glibc's allocator for CPU steps, in which each device asks for one huge buffer of temporaries.

By default that buffer is mapped and faulted in at every step, which takes about as long as the step's work.
"""

import ctypes
import functools
import os
import pathlib
import platform
from typing import Any

import jax

_M_TRIM_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -4, -8
_PAGE = 4096
_STEPS_IN_A_BERTH, _WORTH_A_BERTH = 2**14, 2**25
_IS_GLIBC = platform.libc_ver()[0] == "glibc"

_kept = False


@functools.cache
def _libc() -> ctypes.CDLL:
    libc, address, size = ctypes.CDLL(None), ctypes.c_void_p, ctypes.c_size_t
    libc.malloc.restype = libc.realloc.restype = address
    libc.malloc.argtypes, libc.realloc.argtypes, libc.free.argtypes = [size], [address, size], [address]
    return libc


def keep_freed_memory() -> None:
    """Makes all threads use the one heap, which never shrinks; unless the user has tuned the allocator."""
    global _kept
    chosen = any(name.startswith("MALLOC_") for name in os.environ) or "alloc" in os.getenv("LD_PRELOAD", "")
    if _IS_GLIBC and not chosen:
        for option, value in ((_M_MMAP_MAX, 0), (_M_TRIM_THRESHOLD, -1), (_M_ARENA_MAX, 1)):
            _libc().mallopt(option, value)
        _kept = True


def _plug_holes() -> None:
    """The compiler leaves so many holes that searching them would take a fifth of every step.

    The plugs are never touched, so they cost addresses and no memory.
    """
    libc = _libc()
    end = libc.malloc(2**30) or 0
    libc.free(end)
    for power in range(22, 11, -1):
        for _ in range(2**16):
            if (libc.malloc(2**power) or end) >= end:
                break


class _Berth:
    """A stretch of the heap that is free only during a step, for one device's buffer.

    An aligned allocation leaves a scrap behind itself, which is soon in use, so the hole that it frees is too
    small for the next one. A berth starts on a page, and grows backwards by a page at each step.
    """

    def __init__(self, size: int) -> None:
        self.size, self.spare, self.held = size, _STEPS_IN_A_BERTH * _PAGE, None
        self.start = _libc().malloc(self.spare + size)
        self.spare -= (self.start or 0) % _PAGE + 8  # A chunk's header takes 8 bytes.
        self.fence = _libc().malloc(size // 2)

    def open(self) -> None:
        held, self.held, self.spare = self.held, None, max(self.spare - _PAGE, 8)
        _libc().free(held)
        _libc().realloc(self.start, self.spare)  # Shrinking never moves a block.

    def close(self) -> None:
        self.held = _libc().malloc(self.size)

    def __del__(self) -> None:
        for address in (self.start, self.held, self.fence):
            _libc().free(address)


def _resident_bytes() -> int:
    return int(pathlib.Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


class SteadyStep:
    """A compiled CPU step whose temporaries keep their place, and so their pages.

    It waits for its result: a CPU gains nothing from a queued step, which would hold more temporaries.
    """

    def __init__(self, step: jax.stages.Compiled, devices: int) -> None:
        memory: Any = step.memory_analysis()
        self._step, self._devices, self._size = step, devices, memory.temp_size_in_bytes
        self._berths: list[_Berth] = []
        self._limit: float = 0

    def _make_room(self) -> None:
        libc, first, self._berths = _libc(), not self._berths, []
        libc.malloc_trim(0)
        if first:
            _plug_holes()
        # The step's other allocations take the smallest hole that fits, which must not be a berth.
        gap = libc.malloc(self._size // 2)
        self._berths = [_Berth(self._size) for _ in range(self._devices)]
        libc.free(gap)

    def __call__(self, *inputs: Any) -> Any:
        jax.block_until_ready(inputs)
        if not _kept or self._size < _WORTH_A_BERTH:
            return jax.block_until_ready(self._step(*inputs))
        moved = _resident_bytes() > self._limit
        if moved:
            self._make_room()
        for berth in self._berths:
            berth.open()
        result = jax.block_until_ready(self._step(*inputs))
        for berth in self._berths:
            berth.close()
        if moved:
            self._limit = _resident_bytes() + max(self._size * 3 // 4, 2**29)
        return result
