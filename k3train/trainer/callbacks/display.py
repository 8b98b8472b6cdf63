"""Shows a run's progress: a bar on a terminal, and a line now and then in a log file."""

import contextlib
import time
from collections.abc import Iterator
from typing import Any

from rich import progress

from k3train.console import console, log
from k3train.trainer.callbacks.guard import Callback

_LINE_SECONDS = 10.0
_SHARED = {
    "loss": "loss {:.4f}",
    "mtp_loss": "MTP loss {:.4f}",
    "reward": "reward {:.3f}",
    "response_length": "{:.1f} tokens a response",
    "teacher_kl": "KL to the teachers {:.4f}",
    "preference_accuracy": "preference accuracy {:.1%}",
    "acceptance_rate": "acceptance {:.1%}",
}
_HELD_OUT = _SHARED | {"bits_per_byte": "{:.4f} bits per byte", "accuracy": "accuracy {:.1%}"}
_STEP = _SHARED | {"tokens_per_second": "{:,.0f} tokens/s", "mfu": "MFU {:.1%}"}


def _text(figures: dict[str, Any], forms: dict[str, str], prefix: str = "") -> str:
    known = {name: figures.get(prefix + name) for name in forms}
    return ", ".join(forms[name].format(x) for name, x in known.items() if x is not None)


def held_out_text(figures: dict[str, Any]) -> str:
    sets = figures.get("eval_sources") or {}
    losses = [f"{name} {own['loss']:.4f}" for name, own in sets.items() if own.get("loss") is not None]
    by_name = f" (loss on {', '.join(losses)})" if losses else ""
    return "held-out " + _text(figures, _HELD_OUT, "eval_") + by_name


@contextlib.contextmanager
def progress_bar(done: int, last: int) -> Iterator[Callback]:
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

    def show(step: int, row: dict[str, Any]) -> None:
        nonlocal next_line
        figures = _text(row, _STEP)
        bar.update(task, completed=step, description=figures)
        if bar.disable and (time.monotonic() > next_line or step == last):
            log.info(f"Step {step}/{last}: {figures}")
            next_line = time.monotonic() + _LINE_SECONDS
        if "eval_sources" in row and step < last:
            log.info(f"Step {step}: {held_out_text(row)}")

    with bar:
        yield show
