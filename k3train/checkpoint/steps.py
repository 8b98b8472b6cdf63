"""A workdir's `checkpoints` folder: which steps are whole, and how one leaves it."""

import functools
import re

from etils import epath

from k3train import storage

# A bucket cannot rename a folder, so there Orbax writes this file last.
_COMMITTED = "commit_success.txt"
_NUMBER = re.compile(r"[1-9][0-9]*")
_LEFTOVER = re.compile(r"([1-9][0-9]*)(\.orbax-checkpoint-tmp.*|\.deleted)?")
# An empty file in the folder of a step that no later command may delete.
MILESTONE = "milestone"
UNDONE, DAMAGED = "undone", "damaged"
_WHOLE, _PARTIAL = "whole", "partial"


def _state(path: epath.Path) -> str | None:
    """Whole, partial, undone or damaged. None for what is not a step."""
    if path.suffix[1:] in (UNDONE, DAMAGED):
        return path.suffix[1:]
    if not _NUMBER.fullmatch(path.name):
        return _PARTIAL if _LEFTOVER.fullmatch(path.name) else None
    names = {file.name for file in storage.listing(path)}
    if _COMMITTED in names:
        return _WHOLE
    marks = (label for label in (UNDONE, DAMAGED) if f"{label}.txt" in names)
    return next(marks, _PARTIAL if storage.is_bucket(path) else _WHOLE)


def _found(folder: epath.Path, *states: str) -> list[epath.Path]:
    return [path for path in storage.listing(folder) if _state(path) in states]


def whole_steps(folder: epath.Path) -> list[int]:
    """The steps whose save finished, oldest first."""
    return sorted(int(path.name) for path in _found(folder, _WHOLE))


def undone_steps(folder: epath.Path) -> list[epath.Path]:
    """What rollbacks have set aside."""
    return _found(folder, UNDONE)


def was_interrupted(folder: epath.Path) -> bool:
    """Whether a save or a rollback explains why a folder has no whole step."""
    return bool(_found(folder, UNDONE, _PARTIAL))


def remove_leftovers(folder: epath.Path) -> list[int]:
    """Clears what a kill left of a save or a deletion. Returns the steps that were half-written."""
    leftovers = _found(folder, _PARTIAL)
    for path in leftovers:
        storage.remove(path)
    return sorted(int(path.name.partition(".")[0]) for path in leftovers if path.suffix != ".deleted")


def remove_step(folder: epath.Path, step: int) -> None:
    """The step stops being whole before any of its files go, so a kill cannot leave it looking whole."""
    path = folder / str(step)
    if storage.is_bucket(path):
        storage.remove(path / _COMMITTED)
    else:
        path = storage.retry(path, functools.partial(path.rename, folder / f"{step}.deleted"))
    storage.remove(path)


def set_aside(folder: epath.Path, step: int, label: str) -> epath.Path:
    """Makes a step no longer whole, and returns where its files are kept: in `STEP.label`.

    A bucket could only copy them there, so they stay, with `label.txt` in place of the mark of a whole step.
    """
    path, aside = folder / str(step), folder / f"{step}.{label}"
    if storage.is_bucket(path):
        storage.write_atomically(
            path / f"{label}.txt", f"This step is {label}, and k3train passes over it.\n"
        )
        storage.remove(path / _COMMITTED)
        return path
    storage.remove(aside)
    return storage.retry(path, lambda: path.rename(aside))


def way_back(aside: epath.Path) -> str:
    """Tells the user how to make an undone step whole again."""
    return f"Rename it to {aside.stem}" if aside.suffix else f"Rename its {UNDONE}.txt to {_COMMITTED}"


def make_room(folder: epath.Path, step: int) -> None:
    """Deletes what was set aside under the name that this step is about to be saved to."""
    if _state(path := folder / str(step)) in (UNDONE, DAMAGED):
        storage.remove(path)
