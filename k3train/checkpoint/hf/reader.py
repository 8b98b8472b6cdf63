"""Reads a Hugging Face K3 directory, one tensor at a time, straight into each device's shard."""

import functools
import hashlib
import itertools
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np
from etils import epath
from jax.sharding import NamedSharding

from k3train import storage
from k3train.checkpoint.hf.config import CONFIG, read_json, read_model_config, read_qat
from k3train.checkpoint.hf.layout import PREFIX, Tensor, from_released, padded_a_log, released_tensors
from k3train.checkpoint.hf.plan import entries
from k3train.checkpoint.hf.shared_reading import read_together
from k3train.checkpoint.hf.tensor_files import Entry, Located, read_header, read_tensor
from k3train.checkpoint.hf.vision import PREFIXES
from k3train.config.qat import QatConfig, Rule, mx_problems
from k3train.console import log
from k3train.errors import InputError
from k3train.ops import mx

INDEX = "model.safetensors.index.json"
_FLOATS = ("F32", "BF16", "F16")
_NAN_SCALE = 255
# Up to so many bytes, a fingerprint covers all. Past that, this many of each tensor that it takes.
_READ_WHOLE, _SAMPLE = 2**30, 2**16

_decode, _encode = jax.jit(mx.decode_fp4), jax.jit(mx.encode, static_argnums=(1, 2))


def _locate(directory: epath.Path) -> dict[str, Located]:
    shards = ["model.safetensors"]
    if storage.exists(directory / INDEX):
        weight_map = read_json(directory / INDEX).get("weight_map")
        if not isinstance(weight_map, dict):
            raise InputError(f"{directory / INDEX}: has no weight_map")
        shards = sorted(set(map(str, weight_map.values())))
    elif not storage.exists(directory / shards[0]):
        raise InputError(f"{directory}: holds neither {INDEX} nor {shards[0]}")
    found: dict[str, Located] = {}
    for shard in shards:
        for located in read_header(directory / shard):
            if (first := found.setdefault(located.entry.name, located)) is not located:
                raise InputError(f"{directory}: {first.entry.name} is in both {first.file.name} and {shard}")
    if "lm_head.weight" in found and f"{PREFIX}lm_head.weight" not in found:  # A text model by itself.
        return {PREFIX + name: located for name, located in found.items()}
    return found


class ReleasedReader:
    """Opening it checks every name, shape and type against `config.json`, from the files' headers alone."""

    def __init__(self, directory: epath.Path) -> None:
        self._directory, self.cfg = directory, read_model_config(directory / CONFIG, tower=False)
        recorded, self._found = read_qat(directory / CONFIG), _locate(directory)
        # Text-only conversions often keep the `vision_config`. Part of a tower is an error.
        if any(name.startswith(PREFIXES) for name in self._found):
            self.cfg = read_model_config(directory / CONFIG)
        self.packed = any(name.endswith(".weight_packed") for name in self._found)
        self.qat = recorded or (QatConfig(start_step=0) if self.packed else None)
        if self.qat and (problems := list(mx_problems(self.cfg))):
            raise InputError(f"{directory}: its experts are MXFP4, but {'; '.join(problems)}")
        self._tensors = released_tensors(self.cfg)
        self._unused = set(self._found)
        for tensor in self._tensors:
            for entry in self._entries(tensor):
                self._check(entry)
                self._unused.remove(entry.name)
        read = (PREFIX, *PREFIXES) if self.cfg.vision else PREFIX
        if stray := [name for name in self._unused if name.startswith(read)]:
            raise InputError(f"{directory}: tensor {min(stray)} has no place in the model of {CONFIG}")

    def _entries(self, tensor: Tensor) -> list[Entry]:
        return entries(tensor, "mxfp4" if self.packed else "f32")

    def _check(self, wanted: Entry) -> None:
        if wanted.name not in self._found:
            raise InputError(f"{self._directory}: tensor {wanted.name} is missing")
        name, dtype, shape = self._found[wanted.name].entry
        is_unpadded = name.endswith("A_log") and shape == (self.cfg.kda_num_heads,)
        if shape != wanted.shape and not is_unpadded:
            raise InputError(
                f"{self._directory}: {name} has shape {shape}, but {CONFIG} implies {wanted.shape}"
            )
        if dtype not in (allowed := _FLOATS if wanted.dtype in _FLOATS else (wanted.dtype,)):
            raise InputError(f"{self._directory}: {name} is {dtype}, not {' or '.join(allowed)}")

    def report_unused(self) -> None:
        if count := len(self._unused):
            what = "the model" if self.cfg.vision else "the text model only"
            log.warning(f"{self._directory}: reading {what}, and leaving {count} other tensors.")
        if not self.cfg.vision and read_json(self._directory / CONFIG).get("vision_config"):
            log.warning(f"{self._directory} has a vision_config but no tower, so it is read as a text model.")

    def versions(self) -> dict[str, object]:
        """By file, what changes when it is written again."""
        return {file.name: storage.info(file) for file in {found.file for found in self._found.values()}}

    def fingerprint(self) -> str:
        """Of the weights, however files divide them. Of a large model, only some rows are read."""
        every = -(-sum(x.entry.nbytes for x in self._found.values()) // _READ_WHOLE)
        routed = [tensor for tensor in self._tensors if tensor.is_routed]
        chosen = [tensor for tensor in self._tensors if not tensor.is_routed] + routed[::every]

        def digest(entry: Entry) -> bytes:
            located = self._found[entry.name]
            height, size = located.entry.shape[0], located.entry.nbytes
            rows = None if every == 1 else range(min(height, -(-_SAMPLE * height // size)))
            return hashlib.sha256(read_tensor(located, rows).tobytes()).digest()

        with ThreadPoolExecutor(16) as pool:
            digests = pool.map(digest, (entry for tensor in chosen for entry in self._entries(tensor)))
            return hashlib.sha256(b"".join(digests)).hexdigest()

    def _stored(self, entry: Entry, rows: range | None) -> np.ndarray:
        x = read_tensor(self._found[entry.name], rows)
        if entry.name.endswith("_scale") and (x == _NAN_SCALE).any():
            raise InputError(f"{self._directory}: {entry.name} holds 255, which stands for NaN")
        return x

    def _bytes(self, rule: Rule, part: int, tensor: Tensor, rows: range | None = None) -> np.ndarray:
        """A routed expert's codes, or its scales."""
        if not self.packed:
            return np.asarray(_encode(self.read(tensor, rows), mx.FP4, rule)[part])
        return self._stored(self._entries(tensor)[part], rows)

    def read(self, tensor: Tensor, rows: range | None = None) -> np.ndarray:
        """In float32, in its released shape, or only `rows` of that."""
        x, *scale = (self._stored(entry, rows) for entry in self._entries(tensor))
        x = np.asarray(_decode(x, *scale) if scale else x, np.float32)
        if not np.isfinite(x).all():
            raise InputError(f"{self._directory}: {tensor.name} holds NaN or infinity")
        if not tensor.name.endswith("A_log"):
            return x
        if x[(heads := self.cfg.kda_num_heads) :].any():
            log.warning(f"{tensor.name} is not zero past its {heads} heads; K3 has one rate a head.")
        return padded_a_log(x[:heads])

    def array(
        self, path: str, like: Any, sharding: NamedSharding | None, packing: tuple[Rule, int] | None = None
    ) -> jax.Array:
        """Our Variable at `path`, in the shape and type of `like`. With `packing`, what `_bytes` gives of it.

        If `sharding` spans hosts, all of them must call this.
        """
        tensors = {tensor.place: tensor for tensor in self._tensors if path in tensor.paths}
        shape, read = like.shape, functools.partial(self._bytes, *packing) if packing else self.read
        if packing:
            tensors = {place: x._replace(shape=shape[:-3:-1]) for place, x in tensors.items()}
        depth, first = next((len(place), tensor) for place, tensor in tensors.items())
        if sharding and not sharding.is_fully_addressable and len(first.shape) > 1:
            convert = functools.partial(from_released, self.cfg, path, shape[depth:])
            return read_together(tensors, read, convert, like, sharding)

        def bounds(region: tuple[slice, ...] | None) -> tuple[range, ...]:
            cuts = region or (slice(None),) * len(shape)
            return tuple(range(size)[cut] for size, cut in zip(shape, cuts, strict=True))

        regions = sharding.addressable_devices_indices_map(shape).values() if sharding else [None]
        blocks = {box: np.empty([len(side) for side in box], like.dtype) for box in map(bounds, regions)}
        for index in sorted({index for box in blocks for index in itertools.product(*box[:depth])}):
            x = from_released(self.cfg, path, shape[depth:], read(tensors[index]))
            for box, block in blocks.items():
                if all(map(range.__contains__, box, index)):
                    cuts = tuple(slice(side.start, side.stop) for side in box[depth:])
                    block[tuple(map(range.index, box, index))] = x[cuts]
        if sharding is None:
            return jax.device_put(blocks[bounds(None)])
        return jax.make_array_from_callback(shape, sharding, lambda region: blocks[bounds(region)])
