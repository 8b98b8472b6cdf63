"""Five steps on a mesh against the same five on one device."""

import dataclasses
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax
import numpy as np

from k3train.data.batch import Batch
from k3train.optim.muon import MuonState
from k3train.optim.schedules import learning_rate
from k3train.runtime.hosts import on_host
from k3train.trainer.program import Program
from k3train.trainer.state import TrainState

STEPS = 5

Tensors = dict[str, np.ndarray]


class Check(NamedTuple):
    name: str
    error: float
    bound: float
    worst: str = ""
    """The tensor that has this error."""

    @property
    def passed(self) -> bool:
        return self.error <= self.bound


@dataclasses.dataclass(frozen=True)
class Trajectory:
    losses: np.ndarray
    first_gradients: Tensors
    changes: Tensors
    """Since the start."""
    biases: Tensors
    bins: int
    reports: list[Tensors]


def _on_host(tree: dict) -> Tensors:
    return jax.tree.map(lambda x: on_host(x).copy(), tree)


def run_steps(program: Program, state: TrainState, batches: Sequence[Batch]) -> Trajectory:
    """Runs the real training step. The first gradients are what it leaves in our optimiser's momentum."""
    config, cfg, start = program.config, program.config.optimizer, _on_host(state.params)
    reports, gradients = [], {}
    for step, batch in enumerate(batches, 1):
        rate = np.float32(learning_rate(config, min(step, config.steps)))
        state, report = program.start_compiling().result()(state, program.put(batch), rate)
        reports.append(_on_host(report))
        if step == 1 and isinstance(state.optimizer, MuonState):
            unclip = max(1, reports[0]["grad_norm"] / cfg.clip_norm) if cfg.clip_norm else 1
            for path, x in _on_host(state.optimizer.momentum).items():
                share = 1 if state.optimizer.variance[path] is None else 1 - cfg.adam_b1
                gradients[path] = x * unclip / share
    changes = {path: x - start[path] for path, x in _on_host(state.params).items()}
    losses = np.array([report["loss"] for report in reports])
    return Trajectory(losses, gradients, changes, _on_host(state.biases), cfg.balance_bins, reports)


def _by_layer(got: Tensors, want: Tensors) -> Iterator[tuple[str, np.ndarray, np.ndarray]]:
    """Each tensor's name, its difference from what is wanted, and what is wanted."""
    for path, x in want.items():
        if path.startswith("stack."):
            for index, layer in enumerate(x):
                yield f"{path}[{index}]", got[path][index] - layer, layer
        else:
            yield path, got[path] - x, x


def _worst(name: str, bound: float, errors: dict[str, float]) -> Check:
    errors = {path: float(np.nan_to_num(error, nan=np.inf, posinf=np.inf)) for path, error in errors.items()}
    path = max(errors, key=errors.__getitem__, default="")
    return Check(name, errors.get(path, 0.0), bound, path)


def compare(got: Trajectory, want: Trajectory) -> list[Check]:
    tiny, losses = 1e-30, np.abs(got.losses - want.losses)
    gradients = {
        name: np.abs(difference).max() / (np.abs(x).max() + tiny)
        for name, difference, x in _by_layer(got.first_gradients, want.first_gradients)
    }
    changes = {
        name: float(np.linalg.norm(difference) / (np.linalg.norm(x) + tiny))
        for name, difference, x in _by_layer(got.changes, want.changes)
    }
    biases = {
        name: np.abs(difference).max() / ((np.ptp(x) + 2) / want.bins)
        for name, difference, x in _by_layer(got.biases, want.biases)
    }
    return [
        _worst("loss at step 1", 1e-4, {"": losses[0]}),
        _worst("gradients at step 1, relative", 1e-4, gradients),
        _worst(f"losses over {len(losses)} steps", 1e-3, {"": losses.max()}),
        _worst("change of weights, relative", 0.02, changes),
        _worst("router biases, in bins", 1, biases),
    ]


def routing_flips(got: Trajectory, want: Trajectory) -> list[int]:
    """For each step, the fewest changed choices that explain the difference in the experts' loads."""
    return [
        sum(int(np.abs(a[name] - b[name]).sum()) for name in a if re.fullmatch(r"stack\.\w+\.load", name))
        // 2
        for a, b in zip(got.reports, want.reports, strict=True)
    ]
