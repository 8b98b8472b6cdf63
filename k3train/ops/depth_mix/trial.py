"""The mix's made-up inputs and its FLOPs."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax.typing import DTypeLike

from k3train.ops.depth_mix.api import BACKENDS
from k3train.ops.trials import Draw, Trial


@dataclasses.dataclass(frozen=True)
class Mix(Trial):
    op, backends = "attn_res", BACKENDS
    slots: int
    rows: int
    length: int
    width: int
    open_block: bool = True
    """Whether the running sum takes part."""

    @property
    def flops(self) -> float:
        return 18.0 * (self.slots + 1) * self.rows * self.length * self.width

    def inputs(self, draw: Draw, dtype: DTypeLike) -> tuple[Any, Any]:
        shape = self.rows, self.length, self.width
        # Slots of different sizes, the first so small that the norm's epsilon matters. Half are filled.
        bank = draw(self.slots, *shape) * jnp.geomspace(0.01, 1, self.slots)[:, None, None, None]
        filled = jnp.append(jnp.arange(self.slots) <= self.slots // 2, self.open_block)
        return (bank.astype(dtype), draw(*shape).astype(dtype), draw(self.width) * self.width**-0.5), filled

    def apply(self, function: Callable, inputs: Any, filled: Any) -> Any:
        return function(*inputs, filled, 1e-5)

    def smaller(self) -> Trial:
        return dataclasses.replace(self, rows=1, length=-(-self.length // 8))


EXAMPLES = Mix(5, 2, 37, 72), Mix(3, 1, 3, 2500, open_block=False)
