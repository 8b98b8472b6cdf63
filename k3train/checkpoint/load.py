"""A model from stored weights of any kind."""

import contextlib
import dataclasses
import os

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jax.typing import DTypeLike

from k3train.checkpoint.metadata import read_metadata
from k3train.checkpoint.source import ModelSource, open_source
from k3train.config.execution import ComputeConfig
from k3train.config.trust import trusting
from k3train.core.params import fill, shardings, values
from k3train.errors import InputError
from k3train.execution.build import unfilled
from k3train.execution.model import Model
from k3train.tokenizers.base import Tokenizer


@dataclasses.dataclass(frozen=True)
class CarriedTokenizer:
    """Static in the model's pytree. Models whose tokenizers give the same ids share compiled programs."""

    identity: str
    chats: bool
    tokenizer: Tokenizer = dataclasses.field(compare=False)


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


def load(
    src: str | os.PathLike,
    *,
    dtype: DTypeLike = jnp.float32,
    mesh: Mesh | None = None,
    trust_code: bool = False,
) -> Model:
    """The model in a workdir (its newest step), a step, a folder from `save` or a Hugging Face directory.

    One that was trained with QAT, or is stored as MXFP4, runs as QAT runs it.

    Args:
        dtype: The compute type, float32 or bfloat16. The weights are float32 either way.
        mesh: Shards the model. Its axes are named from `replica`, `stage`, `data`, `expert` and `context`.
        trust_code: Imports the sub-layers of users' own that the model names. Without it, one is refused.
    """
    if dtype not in (jnp.dtype(jnp.float32), jnp.dtype(jnp.bfloat16)):
        raise InputError(f"dtype must be float32 or bfloat16, got {getattr(dtype, '__name__', dtype)}")
    compute = ComputeConfig(dtype="float32" if jnp.dtype(dtype) == jnp.float32 else "bfloat16", remat="none")
    with trusting(trust_code):
        return open_source(src).from_newest(lambda source: _load(source, compute, mesh))


def _load(source: ModelSource, compute: ComputeConfig, mesh: Mesh | None) -> Model:
    model = unfilled(source.model_config(), compute, source.qat(), mesh)
    with contextlib.suppress(InputError):  # The weights are of use without it.
        if tokenizer := source.tokenizer():
            model.own_tokenizer = CarriedTokenizer(tokenizer.identity, source.chats(tokenizer), tokenizer)
    return fill(model, read_weights(source, model))
