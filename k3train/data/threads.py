"""Work on every core. Threads are enough: tokenizers and Pillow release the interpreter's lock."""

import collections
import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")


def usable_cores() -> int:
    # A cluster's scheduler grants a job some of the machine's cores.
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def parallel_map(
    function: Callable[[Item], Result], items: Iterable[Item], slots: Callable[[Item], int]
) -> Iterator[Result]:
    """`map`, with two slots in flight for each core. An item that takes none is not worth a thread."""
    cores, taken = usable_cores(), 0
    pending: collections.deque[tuple[int, Future[Result]]] = collections.deque()
    with ThreadPoolExecutor(cores) as pool:
        for item in items:
            if not (needed := slots(item)) and not pending:
                yield function(item)
                continue
            pending.append((needed, pool.submit(function, item)))
            taken += max(needed, 1)
            while pending and (taken > 2 * cores or not pending[0][0]):
                taken -= max(pending[0][0], 1)
                yield pending.popleft()[1].result()
        while pending:
            yield pending.popleft()[1].result()
