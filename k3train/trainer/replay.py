"""Finds the data of a past step from a workdir, through its rollbacks and its changes of data."""

import json
from typing import Any

from k3train import storage
from k3train.checkpoint.metadata import read_metadata
from k3train.checkpoint.steps import whole_steps
from k3train.errors import InputError
from k3train.trainer.start import ROLLBACKS


def locate_batch(workdir: str, step: int | None, batch: int) -> tuple[int, dict[str, Any]]:
    """The batch's number (the step's, if given), and the progress of a checkpoint with its settings."""
    root = storage.as_path(workdir)
    folder = root / "checkpoints"
    if not (steps := whole_steps(folder)):
        raise InputError(f"--workdir: {workdir} holds no checkpoint.")
    if step is None:
        saved = [read_metadata(folder / str(s)).progress for s in steps]
        progress = next((p for p in saved if p["data"]["next_batch"] > batch), saved[-1])
        if batch < progress["data"]["first_batch"]:
            raise InputError("--batch: the data settings changed after it, and their checkpoints are gone.")
        return batch, progress
    progress = read_metadata(folder / str(next((s for s in steps if s >= step), steps[-1]))).progress
    path = root / ROLLBACKS
    try:
        rollbacks = json.loads(storage.read_bytes(path)) if storage.exists(path) else progress["detours"]
    except ValueError as error:
        raise InputError(f"{path} is damaged ({error}). Delete it to use the checkpoint's copy.") from error
    n = step - 1
    for skipped in sorted(rollbacks["skipped_batches"]):
        n += skipped <= n
    if n < progress["data"]["first_batch"]:
        raise InputError(
            f"--step: the data settings changed after step {step}, and their checkpoints are gone."
        )
    return n, progress


def position_beside(config: str) -> dict[str, Any] | None:
    """If the config is a workdir's own, that run's data position, which settles what is held out."""
    path = storage.as_path(config)
    steps = whole_steps(path.parent / "checkpoints") if path.name == "config.yaml" else []
    return read_metadata(path.parent / "checkpoints" / str(steps[-1])).progress["data"] if steps else None
