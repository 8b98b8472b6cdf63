"""Shows an evaluation's progress: a bar on a terminal, and a line now and then in a log file."""

import time
from collections.abc import Iterable, Iterator
from typing import TypeVar

from rich import progress

from k3train.console import console, log
from k3train.runtime import hosts

Item = TypeVar("Item")

_LINE_SECONDS = 10.0


def tracked(batches: Iterable[Item], total: int, name: str) -> Iterator[Item]:
    bar = progress.Progress(
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TimeRemainingColumn(),
        progress.TextColumn("{task.description}", markup=False),
        console=console,
        disable=not (console.is_terminal and hosts.is_leader()),
        refresh_per_second=2,
        redirect_stdout=False,
    )
    task, next_line = bar.add_task(name, total=total), 0.0
    with bar:
        for done, batch in enumerate(batches, 1):
            bar.update(task, completed=done)
            if bar.disable and (time.monotonic() > next_line or done == total):
                log.info(f"Batch {done}/{total}: {name}")
                next_line = time.monotonic() + _LINE_SECONDS
            yield batch
