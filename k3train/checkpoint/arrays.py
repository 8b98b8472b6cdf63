"""Folders of arrays: how Orbax writes one, and how one is read into shards and proved to be as saved."""

import contextlib
import math
from collections.abc import Mapping
from typing import Any

import jax
import orbax.checkpoint as ocp
from etils import epath
from jax import Array

from k3train import storage
from k3train.checkpoint.buckets import orbax_path
from k3train.checkpoint.checksum import checksums
from k3train.checkpoint.hf.layout import stacked_axes
from k3train.errors import Damaged, InputError, K3Error
from k3train.runtime import hosts

# The most that a host reads to get any one element, however few devices saved the array.
CHUNK_BYTES = 2**26
_LEAST_CHUNK_BYTES = 2**16


def array_handler() -> ocp.PyTreeCheckpointHandler:
    # By default each process writes a file of shapes, and to restore, each reads those of all the others.
    arrays = ocp.type_handlers.ArrayHandler(array_metadata_store=None)
    registry = ocp.type_handlers.create_type_handler_registry((jax.Array, arrays))
    # Trained weights hardly compress.
    return ocp.PyTreeCheckpointHandler(use_compression=False, type_handler_registry=registry)


def atomicity(folder: epath.Path) -> ocp.options.AtomicityOptions:
    mode = ocp.options.AtomicityMode
    return ocp.options.AtomicityOptions(mode.COMMIT_FILE if storage.is_bucket(folder) else mode.AUTO)


def orbax_checkpointer(handler: Any, folder: epath.Path, seconds: float = 3600) -> ocp.AsyncCheckpointer:
    timeout = max(600, round(seconds))
    return ocp.AsyncCheckpointer(handler, timeout_secs=timeout, atomicity_options=atomicity(folder))


def save_args(item: str, arrays: Mapping[str, Array]) -> ocp.args.PyTreeSave:
    """A chunk of weights keeps to one layer and one expert, so that an export reads no more than it needs."""

    def chunking(path: str, x: Array) -> ocp.SaveArgs:
        axes, shard = range(stacked_axes(path) if item == "weights" else 0), x.sharding.shard_shape(x.shape)
        apart = (axis for axis in axes if x.itemsize * math.prod(shard[axis + 1 :]) >= _LEAST_CHUNK_BYTES)
        return ocp.SaveArgs(chunk_byte_size=CHUNK_BYTES, shard_axes=tuple(apart))

    return ocp.args.PyTreeSave(arrays, {path: chunking(path, x) for path, x in arrays.items()})


def _restore(folder: epath.Path, wanted: Mapping[str, jax.ShapeDtypeStruct]) -> dict[str, Array]:
    how = {
        name: ocp.ArrayRestoreArgs(sharding=x.sharding, global_shape=x.shape) for name, x in wanted.items()
    }

    def attempt() -> dict[str, Array]:
        if not storage.exists(folder / "manifest.ocdbt"):  # Orbax reads a failed look-up as a missing file.
            raise FileNotFoundError("manifest.ocdbt is missing")
        with orbax_path(folder) as place:
            return array_handler().restore(place, args=ocp.args.PyTreeRestore(dict(wanted), how))

    try:
        return storage.retry(folder, attempt)
    except (K3Error, MemoryError, jax.errors.JaxRuntimeError):
        raise  # Not the checkpoint's fault.
    except Exception as error:  # Orbax wraps TensorStore's errors in the base class.
        raise Damaged(f"{folder} cannot be read: {storage.reason(error.__cause__ or error)}") from error


def _refuse_other_arrays(folder: epath.Path, wanted: Mapping[str, Any], expected: Mapping[str, int]) -> None:
    """An edit of a user's code is no damage, and must not have the checkpoint set aside."""
    changed = wanted.keys() ^ expected.keys()
    with contextlib.suppress(Exception), orbax_path(folder) as place:
        stored = array_handler().metadata(place).tree
        changed |= {
            name for name in wanted.keys() & stored.keys() if stored[name].shape != wanted[name].shape
        }
    if changed:
        raise InputError(
            f"{folder} does not fit the code that now reads it, which adds, drops or reshapes "
            f"{', '.join(sorted(changed)[:3])}. Undo the edit of your sub-layer, objective or optimiser."
        )


def read_arrays(
    folder: epath.Path, wanted: Mapping[str, jax.ShapeDtypeStruct], expected: Mapping[str, int]
) -> dict[str, Array]:
    """Each host reads its own shards. If any finds damage, or its storage fails, all raise the same."""
    is_local = all(x.sharding.is_fully_addressable for x in wanted.values())
    with contextlib.nullcontext() if is_local else hosts.sync_errors():
        try:
            arrays = _restore(folder, wanted)
        except Damaged:  # One failed look-up can pass for a lost file, so damage must show twice.
            _refuse_other_arrays(folder, wanted, expected)
            arrays = _restore(folder, wanted)
    for name, found in checksums(arrays).items():
        if found != expected.get(name):
            raise Damaged(f"{folder}: the array {name} does not match its checksum")
    return arrays
