"""Everything on the devices that a step reads and writes, and the names that a checkpoint gives it."""

import re
from typing import Any, NamedTuple

import jax
from jax import Array


class TrainState(NamedTuple):
    """Arrays are keyed by their Variable's dotted path, and have the same shapes on every mesh."""

    params: dict[str, Array]
    biases: dict[str, Array]
    optimizer: Any
    rng: Array
    """Raw key data, for objectives that sample."""
    skipped: Array
    """Steps so far that were not finite, and so changed nothing."""


def _place(path: tuple) -> tuple[str, str]:
    """A leaf's folder and name. These are the checkpoint format: they must not change."""
    name = jax.tree_util.keystr(path, simple=True, separator=".")
    if path[0].name in ("params", "biases"):
        return "weights", path[1].key
    name = re.sub(r"^optimizer\.(?=(momentum|variance)\.)", "", name)
    return "training", "updates" if name == "optimizer.count" else name


def stored(state: TrainState) -> dict[str, dict[str, Any]]:
    """The state's arrays by folder and name."""
    found: dict[str, dict[str, Any]] = {"weights": {}, "training": {}}
    for path, x in jax.tree.leaves_with_path(state):
        folder, name = _place(path)
        found[folder][name] = x
    return found


def from_stored(like: TrainState, arrays: dict[str, dict[str, Any]]) -> TrainState:
    return jax.tree.map_with_path(lambda path, _: arrays[(place := _place(path))[0]][place[1]], like)
