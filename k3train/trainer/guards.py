"""Refuses a command whose run would not be the one that was asked for."""

from collections.abc import Collection
from typing import Any

from etils import epath

from k3train.checkpoint.metadata import Metadata
from k3train.checkpoint.steps import whole_steps
from k3train.config.changes import Changes, as_lines, changes, differences, is_named, unasked
from k3train.config.code import without_folder
from k3train.config.files import load_config
from k3train.config.parse import to_dict
from k3train.config.schema import Config
from k3train.config.unused import unused_keys
from k3train.errors import InputError
from k3train.objectives.data import Dataset
from k3train.trainer.start import Start


def refuse_other_state(config: Config, metadata: Metadata, workdir: epath.Path) -> None:
    """Changes that the checkpoint's arrays do not fit."""

    def fixed(run: Config) -> dict[str, Any]:
        return {
            "objective": without_folder(run.objective),
            "optimizer.name": without_folder(run.optimizer.name),
            "model": to_dict(run.model.simplified()),
            "lora": to_dict(run.lora) | {"alpha": run.lora.rank and run.lora.scale * run.lora.rank},
            "train.freeze": list(run.tuning.freeze),
            "the frozen experts (qat)": run.qat.weight_rule if run.tuning.packed else "not packed",
            # The optimiser holds moments only for what is trained.
            "the MTP layer (train.mtp_weight)": (
                "trained" if run.model.mtp_layers and run.train.mtp_weight else "left out"
            ),
        }

    old, new = fixed(load_config(metadata.config)), fixed(config)
    if found := as_lines(differences(old, new)):
        raise InputError(
            f"{workdir} holds a run that cannot go on with these changes:{found}\nUndo them, leave out "
            "--config to go on as saved, or use a new workdir."
        )


def refuse_unasked(config: Config, start: Start, named: Collection[str], run: epath.Path) -> None:
    """Changes to what is learnt, or to what is kept, that look like a forgotten flag."""
    before = load_config(start.config)
    # A relative path is unchanged if it reads the same, or leads to the same place.
    moved = unasked(load_config(start.anchored(start.config)), config, named)
    found: Changes = {key: pair for key, pair in unasked(before, config, named).items() if key in moved}
    keep, is_asked = config.checkpoint.keep, is_named("checkpoint.keep", named) or config.train.allow_change
    if not is_asked and keep < before.checkpoint.keep and keep < len(whole_steps(run / "checkpoints")):
        found["checkpoint.keep"] = before.checkpoint.keep, keep
    if found:
        key, (_, new) = next(iter(found.items()))
        flag = f" (--config.{key}={new})" if isinstance(new, int | float | None) and "[" not in key else ""
        raise InputError(
            f"This command would change the run in {run}, and does not say so:{as_lines(found)}\nTo go on as "
            f"saved, leave out --config. To make the change, name each key{flag}, or set "
            "train.allow_change=true."
        )


def refuse_other_model(asked: Config, taken: Config, named: Collection[str], source: str) -> None:
    """Flags for the model section, and any sub-layers of the user's, where the weights bring their own."""
    named = [*named, "model.sublayers"] if asked.model.sublayers else named
    found = changes(taken, asked)
    if found := {
        key: pair for key, pair in found.items() if key.startswith("model.") and is_named(key, named)
    }:
        raise InputError(
            f"--init-from: the weights of {source} bring their own model section, and these keys would "
            f"change it:{as_lines(found)}\nLeave them out."
        )


def refuse_unused(config: Config, named: Collection[str]) -> None:
    if problems := list(unused_keys(config, named)):
        raise InputError("\n".join(problems))


def refuse_idle(data: Dataset, named: Collection[str]) -> None:
    """Keys that have no effect on these data."""
    for key, when in data.idle_keys():
        if key in named:
            raise InputError(f"{key}: has no effect {when}")
