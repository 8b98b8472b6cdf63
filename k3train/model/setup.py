"""What every layer needs beside its weights and its input."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from k3train.config.execution import ComputeConfig, MeshConfig
from k3train.config.qat import QatConfig


@dataclasses.dataclass(frozen=True)
class Setup:
    """How the model runs. With several devices, layers run inside one `shard_map` over the whole mesh."""

    compute: ComputeConfig = ComputeConfig(dtype="float32")
    mesh: MeshConfig = MeshConfig(data=1)
    platform: str = "cpu"
    microbatches: int = 1
    balance_bins: int | None = None
    """Bins of the routers' histograms; None when the bias is frozen."""
    qat: QatConfig | None = None
    """Set when the routed experts run quantised."""
    tentative: bool = False
    """When decoding: tokens may be taken back, so a KDA layer hands on a `Replay` in place of its memory."""

    @property
    def dtype(self) -> jnp.dtype:
        automatic = "float32" if self.platform == "cpu" else "bfloat16"
        return jnp.dtype(automatic if self.compute.dtype == "auto" else self.compute.dtype)


class Past(NamedTuple):
    """When decoding: what an attention layer has kept of the tokens before these."""

    length_B: Array
    memory: Any


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Tokens:
    """This device's tokens. Each document in a row has its own segment id, and 0 is padding."""

    segment_ids_BT: Array
    setup: Setup = dataclasses.field(metadata={"static": True})
    past: Past | None = None
    """With it, each row goes on with one document, has its padding last, and is whole on this device."""

    @property
    def real_BT(self) -> Array:
        """Only these tokens count in statistics."""
        return self.segment_ids_BT != 0
