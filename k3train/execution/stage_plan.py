"""Cuts an irregular stack into pipeline chunks that all run the same program.

Every chunk runs one template of layer kinds. Where the real layers do not fit it, a slot is padding, whose
result is dropped. The leading dense layers stay outside, and each stage runs them for its own microbatches.
"""

import collections
import dataclasses
import functools
import itertools
from collections.abc import Iterator

import numpy as np

from k3train.config.model import ModelConfig
from k3train.execution.stack import PADDING

Layer = tuple[str, str]


@dataclasses.dataclass(frozen=True)
class StagePlan:
    leading: int
    """How many layers run before the pipeline."""
    template: tuple[Layer, ...]
    layers: np.ndarray
    """`[chunks, slots]`: the layer in each slot, or `PADDING`."""
    block_size: int

    @property
    def padding(self) -> float:
        """Padding layers over real ones."""
        return float(self.layers.size / (self.layers != PADDING).sum() - 1)

    @property
    def segments(self) -> tuple[tuple[str, ...], ...]:
        """The template's sub-layers, cut before each slot where some chunk starts an AttnRes block."""
        starts = ((self.layers != PADDING) & (self.layers % self.block_size == 0)).any(0)
        edges = sorted({0, *np.flatnonzero(starts), len(self.template)})
        return tuple(sum(self.template[start:end], ()) for start, end in itertools.pairwise(edges))

    def layers_of(self, kind: str) -> np.ndarray:
        """`[chunks, slots of this kind]`."""
        return self.layers[:, [kind in layer for layer in self.template]]


def _templates(layers: tuple[Layer, ...], slots: int) -> Iterator[tuple[Layer, ...]]:
    """Stretches of the real layers, and of each regular pattern of some like layers and then another."""
    yield from (layers[start : start + slots] for start in range(len(layers) - slots + 1))
    usual, *others = (layer for layer, _ in collections.Counter(layers).most_common())
    for other, period in itertools.product(others, range(2, slots + 1)):
        for shift in range(period):
            yield tuple(other if (slot + shift + 1) % period == 0 else usual for slot in range(slots))
    yield tuple(itertools.islice(itertools.cycle([usual, *others]), slots))


def _fit(
    layers: tuple[Layer, ...], first: int, template: tuple[Layer, ...], chunks: int
) -> np.ndarray | None:
    table = []
    number = first
    for slot in template * chunks:
        fits = number < len(layers) and layers[number] == slot
        table.append(number if fits else PADDING)
        number += fits
    return np.reshape(table, (chunks, -1)) if number == len(layers) else None


@functools.cache
def plan_stages(cfg: ModelConfig, chunks: int) -> StagePlan:
    """The shortest template that holds the model in `chunks` chunks; of those, the least cut up."""
    layers, leading = cfg.layers, cfg.first_k_dense_replace % cfg.num_hidden_layers
    slots = -(-(len(layers) - leading) // chunks)
    while True:  # With enough slots, all kinds of layer in turn hold anything.
        plans = [
            StagePlan(leading, template, table, cfg.attn_res_block_size)
            for template in dict.fromkeys(_templates(layers[leading:], slots))
            if (table := _fit(layers, leading, template, chunks)) is not None
        ]
        if plans:
            return min(plans, key=lambda plan: len(plan.segments))
        slots += 1
