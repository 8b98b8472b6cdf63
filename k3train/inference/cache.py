"""The hybrid cache: for each row, KDA's state and convolution tails, and MLA's compressed latents.

On a mesh, every axis splits the rows. The weights stay sharded as in training, and layers gather them.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import NamedSharding, PartitionSpec

from k3train.core.mesh import AXES, device_count
from k3train.core.params import map_params
from k3train.execution.model import Model, ModelCache, on_shards, stored_specs

ROWS = PartitionSpec(AXES)


@jax.jit
def for_decoding(model: Model) -> Model:
    """A copy with all done that need not be done for each token: quantising, casting and unstacking."""
    model = on_shards(Model.quantized, model, (), stored_specs(model))(model)
    model = map_params(lambda spec, x: x if spec.precise else x.astype(model.setup.dtype), model)
    return model.unstacked()


@functools.partial(jax.jit, static_argnums=(1, 2))
def empty_cache(model: Model, rows: int, capacity: int) -> ModelCache:
    """For `rows`, a multiple of the devices, of up to `capacity` tokens. `model` is `for_decoding`."""
    rows //= device_count(model.setup.mesh)
    return on_shards(lambda model: model.empty_cache(rows, capacity), model, (), ROWS)(model)


def advance(
    model: Model, cache: ModelCache, ids_BT: Array, count_B: Array, embedded_BTD: Array | None = None
) -> tuple[Array, ModelCache]:
    """Feeds each row the first `count` of its ids. Returns the logits `[B, V]` that follow the last.

    `embedded` replaces the embedding of the ids.
    """

    def local(
        model: Model, cache: ModelCache, ids_BT: Array, count_B: Array, x_BTD: Array | None
    ) -> tuple[Array, ModelCache]:
        real_BT = jnp.arange(ids_BT.shape[1]) < count_B[:, None]
        features_BTD, cache = model.decode(ids_BT, real_BT, cache, embedded_BTD=x_BTD)
        last_B1D = jnp.take_along_axis(features_BTD, jnp.maximum(count_B - 1, 0)[:, None, None], axis=1)
        return model.logits(last_B1D)[:, 0], cache

    inputs = place(model, (ids_BT, count_B, embedded_BTD))
    return on_shards(local, model, (ROWS,) * 4, ROWS)(model, cache, *inputs)


def place(model: Model, rows: tuple[Array | None, ...], spec: PartitionSpec = ROWS) -> tuple[Any, ...]:
    return rows if model.mesh is None else jax.reshard(rows, NamedSharding(model.mesh, spec))
