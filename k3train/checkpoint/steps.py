"""A workdir's `checkpoints` folder: which steps are whole, and how one leaves it."""

import re

from etils import epath

from k3train import storage

# A bucket cannot rename a folder, so there Orbax writes this file last.
_COMMITTED = "commit_success.txt"
_NUMBER = re.compile(r"[1-9][0-9]*")
_LEFTOVER = re.compile(r"([1-9][0-9]*)(\.orbax-checkpoint-tmp.*|\.deleted)?")
UNDONE = "undone"


def _is_whole(path: epath.Path) -> bool:
    return bool(_NUMBER.fullmatch(path.name)) and (
        not storage.is_bucket(path) or (path / _COMMITTED).exists()
    )


def _entries(folder: epath.Path) -> list[epath.Path]:
    return list(folder.iterdir()) if folder.is_dir() else []


def whole_steps(folder: epath.Path) -> list[int]:
    """The steps whose save finished, oldest first."""
    return sorted(int(path.name) for path in _entries(folder) if _is_whole(path))


def undone_steps(folder: epath.Path) -> list[epath.Path]:
    """What rollbacks have set aside."""
    return sorted(path for path in _entries(folder) if path.suffix == f".{UNDONE}")


def was_interrupted(folder: epath.Path) -> bool:
    """Whether a save or a rollback explains why a folder has no whole step."""
    return bool(undone_steps(folder)) or any(_LEFTOVER.fullmatch(path.name) for path in _entries(folder))


def remove_leftovers(folder: epath.Path) -> list[int]:
    """Clears what a kill left of a save or a deletion. Returns the steps that were half-written."""
    leftovers = [path for path in _entries(folder) if _LEFTOVER.fullmatch(path.name) and not _is_whole(path)]
    for path in leftovers:
        path.rmtree()
    return sorted(int(path.name.partition(".")[0]) for path in leftovers if path.suffix != ".deleted")


def remove_step(folder: epath.Path, step: int) -> None:
    """The step stops being whole before any of its files go, so a kill cannot leave it looking whole."""
    path = folder / str(step)
    if storage.is_bucket(path):
        (path / _COMMITTED).unlink()
    else:
        path = path.rename(folder / f"{step}.deleted")
    path.rmtree()


def set_aside(folder: epath.Path, step: int, label: str) -> epath.Path:
    """Frees a step's name, and keeps its files as `STEP.label`."""
    path, aside = folder / str(step), folder / f"{step}.{label}"
    if aside.exists():
        aside.rmtree()
    if storage.is_bucket(path):
        storage.filesystem(path).copy(f"{path}/", f"{aside}/", recursive=True)
        remove_step(folder, step)
    else:
        path.rename(aside)
    return aside
