"""A run as a checkpoint holds it, and the search for the newest one that is good."""

import dataclasses
import json
import uuid
from collections.abc import Callable
from typing import Any

from etils import epath

from k3train import storage
from k3train.checkpoint import steps
from k3train.checkpoint.arrays import read_arrays
from k3train.checkpoint.metadata import read_metadata, read_tokenizer
from k3train.config.schema import Config
from k3train.console import log
from k3train.errors import Damaged, InputError
from k3train.runtime import hosts
from k3train.trainer.recovery import Health, Rollbacks
from k3train.trainer.start import ROLLBACKS
from k3train.trainer.state import TrainState, from_stored, stored
from k3train.trainer.workdir import Workdir

ROLLBACKS_VERSION = 1
# From the steps done to the abstract state that takes the next.
Layout = Callable[[int], TrainState]


@dataclasses.dataclass
class Progress:
    """The host's side of a run. A field added here needs a default, which older checkpoints take."""

    step: int = 0
    tokens: int = 0
    data: dict[str, Any] | None = None
    """The position of the objective's batches."""
    init_from: str | None = None
    branch_from: str | None = None
    base: dict[str, Any] | None = None
    """Under an adapter, where the frozen weights are."""
    run_id: str = dataclasses.field(default_factory=lambda: uuid.uuid4().hex)
    held_out: dict[str, Any] = dataclasses.field(default_factory=dict)
    """The evaluation at `step`, if there was one."""
    health: Health = dataclasses.field(default_factory=Health)
    rollbacks: Rollbacks = dataclasses.field(default_factory=Rollbacks)

    def to_json(self) -> dict[str, Any]:
        saved = dataclasses.asdict(self)
        saved["detours"] = saved.pop("rollbacks")  # Its name in the format.
        return saved

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> "Progress":
        fields: dict[str, Any] = saved | {"health": Health(**saved["health"])}
        return cls(rollbacks=Rollbacks(**fields.pop("detours")), **fields)


def read_step(path: epath.Path, like_after: Layout) -> tuple[TrainState, Progress]:
    with hosts.sync_errors():
        metadata = read_metadata(path)
        read_tokenizer(path, metadata)
    like = like_after(metadata.progress["step"])
    if odd := stored(like)["training"].keys() ^ metadata.checksums["training"].keys():
        raise hosts.shared(
            InputError(f"{path} has another optimiser's state, or other weights trained: see {min(odd)}.")
        )
    arrays = {
        item: read_arrays(path / item, wanted, metadata.checksums[item])
        for item, wanted in stored(like).items()
    }
    return from_stored(like, arrays), Progress.from_json(metadata.progress)


def restore(workdir: Workdir, like_after: Layout) -> tuple[TrainState | None, Progress, dict[int, str]]:
    """The newest good checkpoint, if there is any, and what is wrong with each newer one. Writes nothing."""
    damage: dict[int, str] = {}
    for step in reversed(hosts.leader_only(steps.whole_steps)(workdir.checkpoints)):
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


def write_rollbacks(workdir: Workdir, rollbacks: Rollbacks, target: int) -> None:
    saved = {"format_version": ROLLBACKS_VERSION, **vars(rollbacks), "target": target}
    storage.write_atomically(workdir.path / ROLLBACKS, json.dumps(saved))


def _last_rollback(workdir: Workdir) -> tuple[Rollbacks | None, int]:
    """What it decided, and the step that it went back to."""
    path = workdir.path / ROLLBACKS
    if not storage.exists(path):
        return None, 0
    content = storage.read_bytes(path)
    try:
        saved = dict(json.loads(content))
        if (version := saved.pop("format_version", 1)) == ROLLBACKS_VERSION:
            target = int(saved.pop("target", 0))
            return Rollbacks(**saved), target
    except (TypeError, ValueError) as error:
        raise InputError(f"{path} is damaged ({error}). Delete it to use the checkpoint's copy.") from error
    raise InputError(
        f"{path} has format_version {version!r}; this k3train reads {ROLLBACKS_VERSION}. Upgrade it."
    )


def read_rollbacks(workdir: Workdir, saved: Rollbacks) -> Rollbacks:
    """A rollback is newer than the checkpoint that it went back to, so the workdir's own file wins."""
    return Rollbacks(**hosts.leader_only(lambda: vars(_last_rollback(workdir)[0] or saved))())


@hosts.leader_only
def retire_lost_run(workdir: Workdir, config: Config) -> None:
    """For a start with no checkpoint. Old metrics are kept; a run that lost its own passes on no skips."""
    cfg, (rollbacks, target), logged = config.checkpoint, _last_rollback(workdir), workdir.logged_steps()
    first_save = min(step for step in (cfg.every, cfg.milestone_every, config.spans[0].last) if step)
    if rollbacks and (target > 0 or (logged > first_save and not steps.was_interrupted(workdir.checkpoints))):
        storage.remove(workdir.path / ROLLBACKS)
        log.warning(
            f"{workdir.checkpoints} has lost the checkpoints of an earlier run, so the batches that it "
            "skipped are not skipped in this one."
        )
    if logged:
        kept = workdir.retire_metrics()
        log.warning(f"{workdir.checkpoints} has no step to go on from. The old metrics are in {kept}.")


@hosts.leader_only
def tidy_checkpoints(workdir: Workdir, damage: dict[int, str], restored: bool) -> None:
    """Frees the names that later saves need. What rollbacks set aside goes only once a step is restored."""
    for path in steps.undone_steps(workdir.checkpoints) if restored else ():
        if not storage.exists(path / steps.MILESTONE):  # An adapter may need it.
            storage.remove(path)
    for step in steps.remove_leftovers(workdir.checkpoints):
        workdir.event(step, "damaged", f"Skipped the checkpoint of step {step}: it was half-written.")
    for step, reason in damage.items():
        aside = steps.set_aside(workdir.checkpoints, step, "damaged")
        detail = f"Skipped the damaged checkpoint of step {step}, kept in {aside}: {reason}"
        workdir.event(step, "damaged", detail)
