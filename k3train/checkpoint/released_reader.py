"""Reads a Hugging Face K3 directory, one tensor at a time, straight into each device's shard."""

import contextlib
import itertools
import logging
import tempfile
from typing import Any

import jax
import numpy as np
import safetensors
from etils import epath

from k3train import storage
from k3train.checkpoint.released import PREFIX, from_released, released_shape, tensor_names
from k3train.checkpoint.released_config import read_json
from k3train.errors import InputError
from k3train.model.k3 import K3
from k3train.params import values

_INDEX = "model.safetensors.index.json"
_FLOATS = ("F32", "BF16", "F16")

log = logging.getLogger(__name__)


def _open_shards(directory: epath.Path, closing: contextlib.ExitStack) -> dict[str, Any]:
    """The open file that holds each tensor."""
    shards = ["model.safetensors"]
    if (directory / _INDEX).exists():
        weight_map = read_json(directory / _INDEX).get("weight_map")
        if not isinstance(weight_map, dict):
            raise InputError(f"{directory / _INDEX}: has no weight_map")
        shards = sorted(set(map(str, weight_map.values())))
    files: dict[str, Any] = {}
    for shard in shards:
        try:
            local = directory / shard
            if storage.is_bucket(directory):  # safetensors maps files into memory.
                local = epath.Path(closing.enter_context(tempfile.TemporaryDirectory())) / "shard"
                storage.filesystem(directory).get_file(str(directory / shard), str(local))
            file = closing.enter_context(safetensors.safe_open(local, "numpy"))
        except (OSError, safetensors.SafetensorError) as error:
            raise InputError(f"{directory / shard}: missing or damaged ({error}); copy it again") from error
        files |= dict.fromkeys(file.keys(), file)
    return files


def _check(directory: epath.Path, model: K3, files: dict[str, Any]) -> None:
    if packed := next((name for name in files if name.endswith(".weight_packed")), None):
        raise InputError(f"{directory}: {packed} is MXFP4, and only unquantised weights can be read")
    unused = {name for name in files if name.startswith(PREFIX)}
    if others := len(files) - len(unused):
        log.warning(f"{directory}: reading the text model only, and leaving {others} other tensors.")
    for path, x in values(model).items():
        for index, name in tensor_names(model.cfg, path).items():
            if name not in files:
                raise InputError(f"{directory}: tensor {name} is missing")
            stored, ours = files[name].get_slice(name), x.shape[len(index) :]
            shape, expected = tuple(stored.get_shape()), released_shape(model.cfg, path, ours)
            if shape != expected and not (name.endswith("A_log") and shape == ours):
                raise InputError(f"{directory}: {name} has shape {shape}, but config.json implies {expected}")
            if stored.get_dtype() not in _FLOATS:
                raise InputError(f"{directory}: {name} is {stored.get_dtype()}, not {' or '.join(_FLOATS)}")
            unused.discard(name)
    if unused:
        raise InputError(f"{directory}: tensor {min(unused)} has no place in the model of config.json")


def read_released(directory: epath.Path, model: K3, shardings: dict[str, Any]) -> dict[str, jax.Array]:
    """Float32 values for every Variable of `model`."""

    def read(path: str, shape: tuple[int, ...]) -> jax.Array:
        names = tensor_names(model.cfg, path)
        depth = len(next(iter(names)))

        def shard(region: Any) -> np.ndarray:
            ranges = [range(size)[part] for size, part in zip(shape, region, strict=True)]
            block = np.empty([len(part) for part in ranges], np.float32)
            for place, index in zip(
                np.ndindex(block.shape[:depth]), itertools.product(*ranges[:depth]), strict=True
            ):
                tensor = files[names[index]].get_tensor(names[index])
                block[place] = from_released(model.cfg, path, shape[depth:], tensor)[region[depth:]]
            return block

        if shardings.get(path) is None:
            return jax.device_put(shard((slice(None),) * len(shape)))
        return jax.make_array_from_callback(shape, shardings[path], shard)

    with contextlib.ExitStack() as closing:
        files = _open_shards(directory, closing)
        _check(directory, model, files)
        return {path: read(path, x.shape) for path, x in values(model).items()}
