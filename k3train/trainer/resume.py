"""A run as a checkpoint holds it, and the search for the newest one that is good."""

import dataclasses
import json
import logging
import uuid
from collections.abc import Callable
from typing import Any

from etils import epath

from k3train import storage
from k3train.checkpoint import steps
from k3train.checkpoint.arrays import read_arrays
from k3train.checkpoint.metadata import read_metadata, read_tokenizer
from k3train.config.schema import Config
from k3train.errors import Damaged, InputError
from k3train.runtime import hosts
from k3train.trainer.recovery import Detours, Health
from k3train.trainer.start import DETOURS
from k3train.trainer.state import TrainState
from k3train.trainer.workdir import Workdir

DETOURS_VERSION = 1
# From the steps done to the abstract state that takes the next.
Layout = Callable[[int], TrainState]

log = logging.getLogger(__name__)


@dataclasses.dataclass
class Progress:
    """The host's side of a run. A field added here needs a default, which older checkpoints take."""

    step: int = 0
    tokens: int = 0
    data: dict[str, Any] | None = None
    """The stream's position."""
    init_from: str | None = None
    branch_from: str | None = None
    run_id: str = dataclasses.field(default_factory=lambda: uuid.uuid4().hex)
    held_out: dict[str, Any] = dataclasses.field(default_factory=dict)
    """The evaluation at `step`, if there was one."""
    health: Health = dataclasses.field(default_factory=Health)
    detours: Detours = dataclasses.field(default_factory=Detours)

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> "Progress":
        parts: dict[str, Any] = {"health": Health(**saved["health"]), "detours": Detours(**saved["detours"])}
        return cls(**saved | parts)


def stored(state: TrainState) -> dict[str, dict[str, Any]]:
    """The state's arrays by folder and name. These names are the checkpoint format: they must not change."""
    moments = state.optimizer
    training = {"rng": state.rng, "updates": moments.count, "skipped": state.skipped}
    training |= {f"momentum.{path}": x for path, x in moments.momentum.items()}
    training |= {f"variance.{path}": x for path, x in moments.variance.items() if x is not None}
    return {"weights": state.params | state.biases, "training": training}


def _unstored(like: TrainState, weights: dict[str, Any], training: dict[str, Any]) -> TrainState:
    moments = like.optimizer._replace(
        count=training["updates"],
        momentum={path: training[f"momentum.{path}"] for path in like.optimizer.momentum},
        variance={path: training.get(f"variance.{path}") for path in like.optimizer.momentum},
    )
    params, biases = ({path: weights[path] for path in group} for group in (like.params, like.biases))
    return TrainState(params, biases, moments, training["rng"], training["skipped"])


def read_step(path: epath.Path, like_after: Layout) -> tuple[TrainState, Progress]:
    with hosts.sync_errors():
        metadata = read_metadata(path)
        read_tokenizer(path, metadata)
    like = like_after(metadata.progress["step"])
    arrays = {
        item: read_arrays(path / item, wanted, metadata.checksums[item])
        for item, wanted in stored(like).items()
    }
    return _unstored(like, **arrays), Progress.from_json(metadata.progress)


def restore(workdir: Workdir, like_after: Layout) -> tuple[TrainState | None, Progress, dict[int, str]]:
    """The newest good checkpoint, if there is any, and what is wrong with each newer one. Writes nothing."""
    damage: dict[int, str] = {}
    with hosts.sync_errors():
        whole = steps.whole_steps(workdir.checkpoints) if hosts.is_leader() else None
    for step in reversed(hosts.gather(whole)[0]):
        path = workdir.checkpoints / str(step)
        try:
            with hosts.sync_errors():
                if (held := read_metadata(path).progress["step"]) != step:
                    raise Damaged(f"{path} holds step {held}")
            return *read_step(path, like_after), damage
        except Damaged as error:
            damage[step] = str(error)
    with hosts.sync_errors():
        if damage:
            undone = [
                f"{path} was set aside by a rollback. {steps.way_back(path)} to go on from it."
                for path in steps.undone_steps(workdir.checkpoints)
            ]
            found = "\n  ".join([*damage.values(), *undone])
            raise InputError(
                f"No checkpoint in {workdir.checkpoints} is good:\n  {found}\n"
                "Put back a copy of one, or move that folder away to start again from step 1."
            )
    return None, Progress(), damage


def write_detours(workdir: Workdir, detours: Detours, target: int) -> None:
    saved = {"format_version": DETOURS_VERSION, **vars(detours), "target": target}
    storage.write_atomically(workdir.path / DETOURS, json.dumps(saved))


def _last_rollback(workdir: Workdir) -> tuple[Detours | None, int]:
    """What it decided, and the step that it went back to."""
    path = workdir.path / DETOURS
    if not storage.exists(path):
        return None, 0
    content = storage.read_bytes(path)
    try:
        saved = dict(json.loads(content))
        if (version := saved.pop("format_version", 1)) == DETOURS_VERSION:
            target = int(saved.pop("target", 0))
            return Detours(**saved), target
    except (TypeError, ValueError) as error:
        raise InputError(f"{path} is damaged ({error}). Delete it to use the checkpoint's copy.") from error
    raise InputError(
        f"{path} has format_version {version!r}; this k3train reads {DETOURS_VERSION}. Upgrade it."
    )


def read_detours(workdir: Workdir, saved: Detours) -> Detours:
    """A rollback is newer than the checkpoint that it went back to, so the workdir's own file wins."""
    found = saved
    with hosts.sync_errors():
        if hosts.is_leader():
            found = _last_rollback(workdir)[0] or saved
    return Detours(**hosts.gather(vars(found))[0])


def retire_lost_run(workdir: Workdir, config: Config) -> None:
    """For a start with no checkpoint. Old metrics are kept; a run that lost its own passes on no skips."""
    cfg = config.checkpoint
    first_save = min(step for step in (cfg.every, cfg.milestone_every, config.spans[0].last) if step)
    with hosts.sync_errors():
        if hosts.is_leader():
            detours, target = _last_rollback(workdir)
            had_saved = workdir.logged_steps() > first_save
            lost = target > 0 or (had_saved and not steps.was_interrupted(workdir.checkpoints))
            gone = f"{workdir.checkpoints} has lost the checkpoints of an earlier run"
            if lost and detours:
                storage.remove(workdir.path / DETOURS)
                log.warning(f"{gone}, so the batches that it skipped are not skipped in this one.")
            if workdir.logged_steps():
                kept = workdir.retire_metrics()
                log.warning(
                    f"{workdir.checkpoints} has no step to go on from. The old metrics are in {kept}."
                )


def drop_undone(workdir: Workdir) -> None:
    """Deletes the steps that rollbacks set aside. Call it once a checkpoint has been restored."""
    with hosts.sync_errors():
        if hosts.is_leader():
            for path in steps.undone_steps(workdir.checkpoints):
                storage.remove(path)


def clear_wreckage(workdir: Workdir, damage: dict[int, str]) -> None:
    """Frees the names that later saves need, and says what was skipped."""
    with hosts.sync_errors():
        if hosts.is_leader():
            for step in steps.remove_leftovers(workdir.checkpoints):
                workdir.event(step, "damaged", f"Skipped the checkpoint of step {step}: it was half-written.")
            for step, reason in damage.items():
                aside = steps.set_aside(workdir.checkpoints, step, "damaged")
                detail = f"Skipped the damaged checkpoint of step {step}, kept in {aside}: {reason}"
                workdir.event(step, "damaged", detail)
