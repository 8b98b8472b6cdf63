"""`workdir.json`: the mark that a folder is a run's, and how that run was last started."""

import contextlib
import dataclasses
import glob
import json
import os
from typing import Any

from etils import epath

from k3train import storage
from k3train.checkpoint.metadata import METADATA, Metadata, read_metadata, read_tokenizer
from k3train.checkpoint.source import ModelSource, open_source
from k3train.checkpoint.steps import whole_steps
from k3train.config.files import read_yaml
from k3train.errors import Damaged, InputError
from k3train.tokenizers.base import Tokenizer

MARK, VERSION = "workdir.json", 1
METRICS, EVENTS, CONFIG = "metrics.jsonl", "events.jsonl", "config.yaml"
UNDONE_METRICS, ROLLBACKS = "metrics.undone.jsonl", "recovery.json"
# All that a run writes to, renames or deletes.
_OURS = (MARK, CONFIG, METRICS, EVENTS, UNDONE_METRICS, ROLLBACKS, "checkpoints", "tensorboard", "profile")
_PATH_KEYS = ("path", "tokenizer", "environment", "reference")


def _without(values: dict[str, Any], section: str, key: str) -> dict[str, Any]:
    """For a key that was meant for one command, and not for the run."""
    if not isinstance(own := values.get(section), dict):
        return values
    return values | {section: {name: value for name, value in own.items() if name != key}}


@dataclasses.dataclass(frozen=True)
class Start:
    config: dict[str, Any]
    init_from: str | None = None
    branch_from: str | None = None
    directory: str | None = None
    """Where the command ran, and so where the config's relative paths start."""

    @classmethod
    def of(cls, metadata: Metadata, workdir: epath.Path) -> "Start":
        """The start that led to one of the workdir's checkpoints."""
        config = _without(metadata.config, "train", "allow_change")
        mark, progress = read_start(workdir), metadata.progress
        return cls(config, progress["init_from"], progress["branch_from"], mark and mark.directory or None)

    def write(self, workdir: epath.Path) -> None:
        storage.write_atomically(workdir / MARK, json.dumps({"k3train_workdir": VERSION, **vars(self)}))

    def anchored(self, values: Any, name: str = "") -> Any:
        """A config's values, with paths that lead to the same files from the present directory."""
        if isinstance(values, dict):
            return {key: self.anchored(value, key) for key, value in values.items()}
        if isinstance(values, list):
            return [self.anchored(value) for value in values]
        if name in _PATH_KEYS and isinstance(values, str) and self.directory not in (None, os.getcwd()):
            path = os.path.join(str(self.directory), values)
            # A Megatron prefix has no suffix, and a data set's folder may be followed by `#split=...`.
            if any(map(os.path.exists, (path, f"{path}.idx", path.rpartition("#")[0]))):
                return path
            return path if any(glob.iglob(path, recursive=True)) else values
        return values


def read_start(workdir: epath.Path) -> Start | None:
    """None if the folder has no mark, or a file of that name that is not one."""
    try:
        saved = dict(json.loads(storage.read_bytes(workdir / MARK)))
        if (version := saved.pop("k3train_workdir")) == VERSION:
            saved["config"] = dict(saved["config"])  # A string would name a file to run.
            return Start(**saved)
    except InputError:
        raise
    except (OSError, KeyError, TypeError, ValueError):
        return None
    raise InputError(f"{workdir / MARK} has version {version!r}; this k3train reads {VERSION}. Upgrade it.")


def newest_good(workdir: epath.Path) -> tuple[Metadata, Tokenizer] | None:
    """What the workdir's last checkpoint that can be read holds beside its arrays."""
    for step in reversed(whole_steps(workdir / "checkpoints")):
        with contextlib.suppress(Damaged):  # Restoring reports it.
            path = workdir / "checkpoints" / str(step)
            return (metadata := read_metadata(path)), read_tokenizer(path, metadata)
    return None


def open_branch(branch_from: str) -> ModelSource:
    if not (source := open_source(branch_from)).has_run():
        raise InputError(
            f"--branch-from: {branch_from} has no optimiser state to go on with. Use --init-from."
        )
    return source


def _began_a_run(workdir: epath.Path) -> bool:
    """Whether the first event is a trainer's, as in a workdir that has neither mark nor checkpoint."""
    with contextlib.suppress(OSError, ValueError), (workdir / EVENTS).open("rb") as file:
        row = json.loads(file.readline(2**16))
        is_start = isinstance(row, dict) and row.get("event") in ("start", "branch")
        return (
            is_start and list(row) == ["step", "event", "detail", "time"] and " from " in str(row["detail"])
        )
    return False


def refuse_foreign(workdir: epath.Path) -> None:
    """A folder is a run's if it has the mark or a checkpoint. Any other must hold nothing in the way."""
    taken = [path for path in storage.listing(workdir) if path.name in _OURS]
    taken = [path for path in taken if not storage.is_dir(path) or storage.listing(path)]
    if not taken or read_start(workdir):
        return
    steps = storage.listing(workdir / "checkpoints")
    if not (any(storage.exists(step / METADATA) for step in steps) or _began_a_run(workdir)):
        names = ", ".join(path.name for path in taken)
        raise InputError(
            f"{workdir} is not the workdir of a run, and its {names} would be overwritten. Use another."
        )


def as_saved(workdir: epath.Path, branch_from: str | None) -> Start:
    """For a command with no config: the workdir's `config.yaml`, or else that of the step to branch from."""
    start = read_start(workdir)
    if not start and (newest := newest_good(workdir)):
        start = Start.of(newest[0], workdir)
    if start:
        values = read_yaml(str(workdir / CONFIG)) if storage.exists(workdir / CONFIG) else start.config
        if isinstance(train := values.get("train"), dict) and train.get("epochs"):
            values = values | {"train": train | {"steps": None}}  # The run counted them, and not the user.
        return dataclasses.replace(start, config=_without(start.anchored(values), "data", "allow_change"))
    if branch_from is None:
        raise InputError(f"{workdir} holds no run to resume. To start one, give --config.")
    source = open_branch(branch_from)
    start = Start.of(source.metadata(), source.path)
    values = _without(start.anchored(start.config), "data", "allow_change")
    return Start(_without(values, "train", "stop_step"), branch_from=branch_from)
