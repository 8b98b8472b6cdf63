"""A model from stored weights of any kind."""

import dataclasses
import functools
import logging
import os
from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from etils import epath
from jax.sharding import Mesh
from jax.typing import DTypeLike

from k3train import storage
from k3train.checkpoint.record import RECORD, Damaged, read_record, read_tokenizer
from k3train.checkpoint.released_config import CONFIG, inherited_keys, read_json, read_model_config
from k3train.checkpoint.released_reader import ReleasedReader
from k3train.checkpoint.steps import whole_steps
from k3train.config.execution import ComputeConfig, MeshConfig
from k3train.config.model import ModelConfig
from k3train.config.qat import QatConfig
from k3train.data.tokenizers import SAVED_TOKENIZER, Tokenizer, load_tokenizer
from k3train.errors import InputError
from k3train.mesh import with_all_axes
from k3train.model.k3 import K3
from k3train.model.kernels import for_loading
from k3train.model.setup import Setup
from k3train.params import fill, shardings, values

Result = TypeVar("Result")

log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Source:
    """What commands call SRC: a workdir, one step's folder, or a Hugging Face directory."""

    path: epath.Path
    steps: list[epath.Path]
    """Newest first. Empty for a Hugging Face directory."""

    @functools.cached_property
    def released(self) -> ReleasedReader:
        """For a Hugging Face directory only."""
        return ReleasedReader(self.path)

    def from_newest(self, read: Callable[["Source"], Result]) -> Result:
        """`read` of the newest step that it does not find damaged, so that all it reads is of one step."""
        if not self.steps:
            return read(self)
        for step in self.steps[:-1]:
            try:
                return read(Source(step, [step]))
            except Damaged as error:
                log.warning(f"Skipping a damaged checkpoint: {error}")
        return read(Source(self.steps[-1], self.steps[-1:]))

    def model_config(self) -> ModelConfig:
        if not self.steps:
            has_tower = read_json(self.path / CONFIG).get("vision_config") is not None
            return self.released.cfg if has_tower else read_model_config(self.path / CONFIG)
        return self.from_newest(lambda step: read_record(step.path).model)

    def qat(self) -> QatConfig | None:
        """The rules that the model runs under, if it was trained with QAT or is stored as MXFP4."""
        if not self.steps:
            return self.released.qat
        return self.from_newest(lambda step: read_record(step.path).qat)

    def end_ids(self) -> set[int]:
        """Those at which a Hugging Face directory's config says that a sample ends."""
        found = [] if self.steps else inherited_keys(self.path / CONFIG).get("eos_token_id")
        return {x for x in (found if isinstance(found, list) else [found]) if isinstance(x, int) and x >= 0}

    def tokenizer(self) -> Tokenizer | None:
        """None for a Hugging Face directory that holds no tokenizer."""
        if self.steps:
            return self.from_newest(lambda step: read_tokenizer(step.path, read_record(step.path)))
        names = (SAVED_TOKENIZER, "tokenizer.json", "tiktoken.model")
        has_one = any(storage.exists(self.path / name) for name in names)
        return load_tokenizer(str(self.path)) if has_one else None

    def weights(self, model: K3) -> dict[str, jax.Array]:
        """Float32 values for every Variable of `model`, read straight into its mesh's shards."""
        where = shardings(model, model.mesh) if model.mesh else {}
        if not self.steps:
            self.released.report_unused()
            return {
                path: self.released.array(path, x.shape, where.get(path)) for path, x in values(model).items()
            }
        from k3train.checkpoint.arrays import read_arrays  # Orbax takes seconds to import.

        here = jax.sharding.make_single_device_sharding(jax.local_devices()[0])
        wanted = {
            path: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=where.get(path, here))
            for path, x in values(model).items()
        }
        return self.from_newest(
            lambda step: read_arrays(
                step.path / "weights", wanted, read_record(step.path).checksums["weights"]
            )
        )


def open_source(src: str | os.PathLike) -> Source:
    path = storage.as_path(src)
    if not storage.is_dir(path):
        raise InputError(
            f"{path}: no such folder; give a workdir, one of its steps or a Hugging Face directory"
        )
    if storage.is_dir((path / RECORD).parent) and storage.is_dir(path / "weights"):
        return Source(path, [path])
    folder = path / "checkpoints"
    steps = [folder / str(step) for step in reversed(whole_steps(folder))]
    if not steps and not storage.exists(path / CONFIG):
        raise InputError(f"{path} holds neither a whole checkpoint nor a Hugging Face config.json")
    return Source(path, steps)


def load(src: str | os.PathLike, *, dtype: DTypeLike = jnp.float32, mesh: Mesh | None = None) -> K3:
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


def _load(source: Source, compute: ComputeConfig, mesh: Mesh | None) -> K3:
    cfg, qat = source.model_config(), source.qat()
    layout, device = MeshConfig(data=1), jax.local_devices()[0]
    if mesh is not None:
        mesh = with_all_axes(mesh)
        layout, device = MeshConfig(**mesh.shape), mesh.local_devices[0]
        if problems := list(layout.problems_with(cfg)):
            raise InputError("; ".join(problems))
    compute = for_loading(cfg, compute, layout, mesh)
    model = K3(cfg, Setup(compute, layout, device.platform, qat=qat), mesh)
    return fill(model, source.weights(model))
