"""The sections that the training loop reads: its length, its batch, its intervals and its guards."""

import dataclasses
from collections.abc import Iterator

from k3train.config.fields import key
from k3train.config.tuning import Part

# The steps of a run that is given in epochs, until its data have been opened.
UNCOUNTED = 2**30


@dataclasses.dataclass(frozen=True)
class TrainConfig:
    """The length of the run and the shape of a step."""

    steps: int | None = key(1000, "Length of the run and of its schedule.", least=1, below=2**31)
    tokens: float | None = key(
        None, "The same in tokens, padding included, in place of `steps`. Rounded up to a step.", above=0
    )
    epochs: float | None = key(
        None, "The same in passes over the training data. The run sets `steps` to what they come to.", above=0
    )
    stop_step: int | None = key(None, "Save and stop here, leaving the schedule alone.", least=1)
    seed: int = key(0, "Seeds the initial weights and the order of the data.", least=0, below=2**32)
    batch_size: int = key(8, "Rows in a step, over all hosts.", least=1)
    batch_tokens: int | None = key(
        None, "The same in tokens, in place of `batch_size`. A multiple of `seq_len`, such as `4Mi`.", least=2
    )
    seq_len: int = key(8192, "Tokens in a row.", least=2)
    microbatches: int = key(1, "Pieces that a step's rows are split into, to save memory.", least=1)
    mtp_weight: float = key(
        0.3, "Weight of the MTP layer's loss, if there is one; 0 leaves that layer out. Our choice.", least=0
    )
    freeze: tuple[Part, ...] = key((), "[Parts](finetuning.md#parts) that do not train.")
    allow_change: bool = key(
        False, "Resume although keys that change what is learnt differ, and the command does not name them."
    )

    def resolved(self) -> "TrainConfig":
        """With the rows that `batch_tokens` comes to."""
        rows = max(1, self.batch_tokens // self.seq_len) if self.batch_tokens else self.batch_size
        steps = UNCOUNTED if self.epochs and self.steps is None else self.steps
        return dataclasses.replace(self, batch_size=rows, steps=steps)

    def problems(self) -> Iterator[str]:
        if self.batch_size not in (self.resolved().batch_size, TrainConfig.batch_size):
            yield "train.batch_tokens: give either this or train.batch_size. Set the other to None."
        if self.tokens and self.epochs:
            yield "train.epochs: give either this or train.tokens. Set the other to None."
        if self.tokens and self.steps not in (None, TrainConfig.steps):
            yield "train.tokens: give either this or train.steps. Set the other to None."


@dataclasses.dataclass(frozen=True)
class EvalConfig:
    """Loss on held-out documents."""

    every: int = key(100, "Steps between evaluations, with one more at the last step; 0 for never.", least=0)
    batches: int = key(8, "Most batches to evaluate, for each source.", least=1)


@dataclasses.dataclass(frozen=True)
class CheckpointConfig:
    """When to save, and what to keep."""

    every: int = key(100, "Steps between saves; 0 for never. The last step is always saved.", least=0)
    keep: int = key(3, "How many of the newest checkpoints to keep.", least=1)
    milestone_every: int = key(
        0, "Steps between milestones, which are saved and then kept for good; 0 for none.", least=0
    )


@dataclasses.dataclass(frozen=True)
class RecoveryConfig:
    """What happens when the loss spikes or the run hangs."""

    patience: int = key(5, "Spiking or non-finite steps in a row that start a rollback.", least=1)
    spike_rise: float | None = key(
        0.5,
        "A spike is a loss this many nats, and six deviations, above the median of the last 64 healthy "
        "steps. None: only non-finite steps count.",
        above=0,
    )
    max_rollbacks: int = key(3, "Rollbacks for the same trouble before the run exits with code 3.", least=0)
    step_timeout: float | None = key(
        900.0, "Seconds without a finished step before the watchdog ends the run; None for never.", above=0
    )
    slow_timeout: float = key(
        7200.0, "The same, while the run restores, compiles, samples or saves.", above=0
    )


@dataclasses.dataclass(frozen=True)
class MonitorConfig:
    """What is recorded beside `metrics.jsonl`."""

    layers_every: int = key(
        100, "Steps between by-layer figures, which the first and last steps also have; 0 for never.", least=0
    )
    tensorboard: bool = key(True, "Write TensorBoard events to the workdir's `tensorboard` folder.")
    wandb_project: str | None = key(None, "Log to this Weights & Biases project. Needs the `wandb` extra.")
    profile_steps: tuple[int, ...] = key(
        (), "The first and last step to trace into the workdir's `profile` folder, such as (10, 12)."
    )

    def problems(self) -> Iterator[str]:
        steps = self.profile_steps
        if steps and (len(steps) != 2 or not 1 <= steps[0] <= steps[1]):
            yield f"monitor.profile_steps: {list(steps)} must be a first and a last step, such as (10, 12)"
