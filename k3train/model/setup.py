"""What every sub-layer needs beside its weights and its input."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from k3train.config.execution import ComputeConfig, MeshConfig
from k3train.config.qat import QatConfig
from k3train.config.tuning import Tuning
from k3train.core.mesh import STORAGE_AXES, active
from k3train.parallel import context
from k3train.parallel.pipeline import Schedule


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
    tuning: Tuning = Tuning()
    speculative: bool = False
    """When decoding: some of the tokens may be taken back."""
    hidden_states: bool = False
    """What each layer reads is returned among its statistics."""

    @property
    def dtype(self) -> jnp.dtype:
        automatic = "float32" if self.platform == "cpu" else "bfloat16"
        return jnp.dtype(automatic if self.compute.dtype == "auto" else self.compute.dtype)

    @property
    def passes(self) -> int:
        """Forward, backward and, if there is one, the recomputation."""
        return 2 + (self.compute.remat != "none")

    @property
    def streams(self) -> bool:
        """Whether the layers are outside, and the microbatches inside, with the next weights on their way."""
        sharded = self.mesh.stage == 1 and bool(active(self.mesh, STORAGE_AXES))
        return sharded and not self.mesh.keep_weights and self.compute.remat != "none"

    @property
    def schedule(self) -> Schedule:
        together = self.streams or self.mesh.stage > 1
        return Schedule(
            self.mesh if together else dataclasses.replace(self.mesh, in_flight=1), self.microbatches
        )


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Tokens:
    """This device's tokens. Each document in a row has its own segment id, and 0 is padding."""

    segment_ids_BT: Array
    setup: Setup = dataclasses.field(metadata={"static": True})
    cached_B: Any = None
    """When decoding, how many tokens came before. Each row is then one document, with its padding last."""

    @property
    def real_BT(self) -> Array:
        """Only these tokens count in statistics."""
        return self.segment_ids_BT != 0

    @property
    def positions_BT(self) -> Array:
        """Each token's place in its row."""
        shape = self.segment_ids_BT.shape
        if self.cached_B is not None:
            return self.cached_B[:, None] + jnp.arange(shape[1])
        return jnp.broadcast_to(
            context.first_position(shape[1], self.setup.mesh) + jnp.arange(shape[1]), shape
        )

    def write(self, entries_BS: Array, new_BT: Array) -> Array:
        """When decoding: a cache's `entries`, with those of these tokens in their places."""
        places_BT = jnp.where(self.real_BT, self.positions_BT, entries_BS.shape[1])
        new_BT = new_BT.astype(entries_BS.dtype)
        return entries_BS.at[jnp.arange(len(new_BT))[:, None], places_BT].set(new_BT, mode="drop")
