"""Shows a run's progress: a bar on a terminal, and a line now and then in a log file."""

import contextlib
import logging
import math
import time
from collections.abc import Iterator
from typing import Any

from rich import progress

from k3train.console import console
from k3train.trainer.dashboards import Sink

_LINE_SECONDS = 10.0

log = logging.getLogger(__name__)


def held_out_text(figures: dict[str, Any]) -> str:
    loss, bits = (
        math.nan if figures[name] is None else figures[name] for name in ("eval_loss", "eval_bits_per_byte")
    )
    accuracy = f", accuracy {figures['eval_accuracy']:.1%}" if "eval_accuracy" in figures else ""
    return f"held-out loss {loss:.4f}, {bits:.4f} bits per byte{accuracy}"


@contextlib.contextmanager
def progress_bar(done: int, last: int) -> Iterator[Sink]:
    columns = (progress.BarColumn(), progress.MofNCompleteColumn(), progress.TimeRemainingColumn())
    text = progress.TextColumn("{task.description}")
    bar = progress.Progress(
        *columns,
        text,
        console=console,
        disable=not console.is_terminal,
        refresh_per_second=2,
        redirect_stdout=False,
    )
    task, next_line = bar.add_task("", total=last, completed=done), 0.0

    def show(row: dict[str, Any]) -> None:
        nonlocal next_line
        step = row["step"]
        figures = f"loss {row['loss']:.4f}, {row['tokens_per_second']:,.0f} tokens/s, MFU {row['mfu']:.1%}"
        bar.update(task, completed=step, description=figures)
        if bar.disable and (time.monotonic() > next_line or step == last):
            log.info(f"Step {step}/{last}: {figures}")
            next_line = time.monotonic() + _LINE_SECONDS
        if "eval_loss" in row and step < last:
            log.info(f"Step {step}: {held_out_text(row)}")

    with bar:
        yield show
