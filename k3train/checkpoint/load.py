"""A model from stored weights of any kind."""

import os

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jax.typing import DTypeLike

from k3train.checkpoint.metadata import read_metadata
from k3train.checkpoint.source import ModelSource, open_source
from k3train.config.execution import ComputeConfig
from k3train.core.params import fill, shardings, values
from k3train.errors import InputError
from k3train.execution.build import unfilled
from k3train.execution.model import Model


def read_weights(source: ModelSource, model: Model) -> dict[str, jax.Array]:
    """Float32 values for every Variable of `model`, read straight into its mesh's shards."""
    where = shardings(model, model.mesh) if model.mesh else {}
    if not source.steps:
        source.released.report_unused()
        return {
            path: source.released.array(path, x.shape, where.get(path)) for path, x in values(model).items()
        }
    from k3train.checkpoint.arrays import read_arrays  # Orbax takes seconds to import.

    here = jax.sharding.make_single_device_sharding(jax.local_devices()[0])
    wanted = {
        path: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=where.get(path, here))
        for path, x in values(model).items()
    }
    return source.from_newest(
        lambda step: read_arrays(step.path / "weights", wanted, read_metadata(step.path).checksums["weights"])
    )


def load(src: str | os.PathLike, *, dtype: DTypeLike = jnp.float32, mesh: Mesh | None = None) -> Model:
    """The model in a workdir (its newest step), in one step's folder, or in a Hugging Face directory.

    One that was trained with QAT, or is stored as MXFP4, runs as QAT runs it.

    Args:
        dtype: The compute type, float32 or bfloat16. The weights are float32 either way.
        mesh: Shards the model. Its axes are named from `replica`, `stage`, `data`, `expert` and `context`.
    """
    if dtype not in (jnp.dtype(jnp.float32), jnp.dtype(jnp.bfloat16)):
        raise InputError(f"dtype must be float32 or bfloat16, got {getattr(dtype, '__name__', dtype)}")
    compute = ComputeConfig(dtype="float32" if jnp.dtype(dtype) == jnp.float32 else "bfloat16", remat="none")
    return open_source(src).from_newest(lambda source: _load(source, compute, mesh))


def _load(source: ModelSource, compute: ComputeConfig, mesh: Mesh | None) -> Model:
    model = unfilled(source.model_config(), compute, source.qat(), mesh)
    return fill(model, read_weights(source, model))
