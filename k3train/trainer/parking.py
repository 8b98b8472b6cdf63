"""Keeps the optimiser's state on a local disk while rollouts use its memory."""

import os
import tempfile
import zlib
from typing import Any

import jax
import numpy as np

from k3train.errors import K3Error


class Parked:
    """Each host writes its own shards to a file with no name, so a kill leaves nothing behind."""

    def __init__(self, arrays: Any, folder: str) -> None:
        """It leaves `arrays` alone until `free`."""
        self._leaves, self._structure = jax.tree.flatten(arrays)
        self._folder, self._checksum = folder, 0
        self._shards = [[(s.data.shape, s.data.sharding) for s in x.addressable_shards] for x in self._leaves]
        on_host = (x.addressable_shards[0].data for x in self._leaves if self._is_on_host(x.sharding))
        self.host_bytes = sum(x.nbytes for x in on_host)
        """The host memory that `free` frees, for each device."""
        try:
            os.makedirs(folder, exist_ok=True)
            self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
            for shard in (shard for x in self._leaves for shard in x.addressable_shards):
                # Of a copy, since an array keeps what has been fetched of it.
                content = np.asarray(jax.device_put(shard.data, may_alias=False)).tobytes()
                self._checksum = zlib.crc32(content, self._checksum)
                self._file.write(content)
            self._file.flush()
        except OSError as error:
            raise K3Error(f"rl.optimizer_folder: {folder} cannot be written: {error.strerror}") from error

    @staticmethod
    def _is_on_host(sharding: Any) -> bool:
        return "host" in sharding.memory_kind or next(iter(sharding.device_set)).platform == "cpu"

    def free(self) -> None:
        arrays = self._leaves
        self._leaves = [jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding) for x in arrays]
        for x in arrays:
            x.delete()

    def restored(self) -> Any:
        leaves, checksum = [], 0
        with self._file as file:
            file.seek(0)
            for like, shards in zip(self._leaves, self._shards, strict=True):
                parts = []
                for shape, sharding in shards:
                    file.readinto(
                        content := (part := np.zeros(shape, like.dtype)).reshape(-1).view(np.uint8).data
                    )
                    checksum = zlib.crc32(content, checksum)
                    parts.append(jax.device_put(part, sharding))
                leaves.append(jax.make_array_from_single_device_arrays(like.shape, like.sharding, parts))
        if checksum != self._checksum:
            raise K3Error(
                f"rl.optimizer_folder: the disk of {self._folder} gave back other bytes than it took"
            )
        return jax.tree.unflatten(self._structure, leaves)
