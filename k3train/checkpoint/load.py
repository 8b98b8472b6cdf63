"""A model from stored weights of any kind."""

import contextlib
import dataclasses
import os

import jax
import jax.numpy as jnp
from etils import epath
from jax.sharding import Mesh
from jax.typing import DTypeLike

from k3train.checkpoint.base import Base, find_base, in_base
from k3train.checkpoint.metadata import read_metadata
from k3train.checkpoint.source import ModelSource, open_source
from k3train.config.execution import ComputeConfig
from k3train.config.qat import QatConfig
from k3train.config.trust import trusting
from k3train.core.params import fill, shardings, values
from k3train.errors import InputError
from k3train.execution.build import unfilled
from k3train.execution.convert import converted
from k3train.execution.model import Model
from k3train.model.k3 import K3
from k3train.model.tuning import PACKED, SCALE, is_adapter
from k3train.tokenizers.base import Tokenizer


@dataclasses.dataclass(frozen=True)
class CarriedTokenizer:
    """Static in the model's pytree. Models whose tokenizers give the same ids share compiled programs."""

    identity: str
    chats: bool
    tokenizer: Tokenizer = dataclasses.field(compare=False)


def _from_released(source: ModelSource, model: Model) -> dict[str, jax.Array]:
    reader = source.released
    reader.report_unused()
    stored = model.in_forms(model.setup.tuning, reader.cfg)
    like, where = values(stored), shardings(stored, model.mesh) if model.mesh else {}
    rule, own = (model.setup.qat or QatConfig()).weight_rule, values(K3(reader.cfg))

    def read(path: str) -> jax.Array:
        if path in own:
            return reader.array(path, like[path], where.get(path))
        name, part = (
            (path.removesuffix(PACKED), 0) if path.endswith(PACKED) else (path.removesuffix(SCALE), 1)
        )
        return reader.array(name, like[path], where.get(path), (rule, part))

    # The model's own adapters are no part of it.
    return converted(read, stored, model, [path for path in like if not is_adapter(path)])


def _from_step(step: epath.Path, model: Model) -> dict[str, jax.Array]:
    from k3train.checkpoint.arrays import read_arrays  # Orbax takes seconds to import.

    metadata, exact = read_metadata(step), dataclasses.replace(model.setup.compute, dtype="float32")
    stored = model.with_setup(compute=exact, qat=metadata.qat).in_forms(metadata.tuning, metadata.model)
    where = shardings(stored, model.mesh) if model.mesh else {}
    here = jax.sharding.make_single_device_sharding(jax.local_devices()[0])
    frozen = stored.frozen_paths() if metadata.base else set()
    wanted = {
        path: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=where.get(path, here))
        for path, x in values(stored).items()
        if path not in frozen
    }
    arrays = read_arrays(step / "weights", wanted, metadata.checksums["weights"])
    if metadata.base:
        arrays = read_base(find_base(step, metadata), stored) | arrays
    return converted(arrays.pop, stored, model, set(arrays))


def read_weights(source: ModelSource, model: Model) -> dict[str, jax.Array]:
    """Those weights of `model` that `source` has, in the model's forms, read straight into its shards.

    An adapter is merged into its base.
    """
    if not source.steps:
        return _from_released(source, model)
    return source.from_newest(lambda step: _from_step(step.path, model))


def read_base(base: Base, model: Model) -> dict[str, jax.Array]:
    with in_base():
        return read_weights(base.source, model)


def load(
    src: str | os.PathLike,
    *,
    dtype: DTypeLike = jnp.float32,
    mesh: Mesh | None = None,
    trust_code: bool = False,
    packed: bool | None = None,
) -> Model:
    """The model in a workdir (its newest step), a step, a folder from `save` or a Hugging Face directory.

    One that was trained with QAT, or is stored as MXFP4, runs as QAT runs it. An adapter is merged.

    Args:
        dtype: The compute type, float32 or bfloat16. It does not change the weights' own.
        mesh: Shards the model. Its axes are named from `replica`, `stage`, `data`, `expert` and `context`.
        trust_code: Imports the sub-layers of users' own that the model names. Without it, one is refused.
        packed: Whether MXFP4 experts stay packed, at 0.53 bytes a weight. By default, they do if they are
            stored so. False makes every weight float32, as a training loop of your own needs.
    """
    if dtype not in (jnp.dtype(jnp.float32), jnp.dtype(jnp.bfloat16)):
        raise InputError(f"dtype must be float32 or bfloat16, got {getattr(dtype, '__name__', dtype)}")
    compute = ComputeConfig(dtype="float32" if jnp.dtype(dtype) == jnp.float32 else "bfloat16", remat="none")
    with trusting(trust_code):
        return open_source(src).from_newest(lambda source: _load(source, compute, mesh, packed))


def _load(source: ModelSource, compute: ComputeConfig, mesh: Mesh | None, packed: bool | None) -> Model:
    if packed and not source.qat():
        raise InputError(f"packed: {source.path} was not trained with QAT, so packing would change it.")
    packed = source.is_packed() if packed is None else packed
    model = unfilled(source.model_config(), compute, source.qat(), mesh, packed)
    with contextlib.suppress(InputError):  # The weights are of use without it.
        if tokenizer := source.tokenizer():
            model.own_tokenizer = CarriedTokenizer(tokenizer.identity, source.chats(tokenizer), tokenizer)
    return fill(model, read_weights(source, model))
