"""Reads a folder of arrays straight into shards, and proves that they are the ones that were saved."""

from collections.abc import Mapping

import jax
import numpy as np
import orbax.checkpoint as ocp
from etils import epath
from jax import Array
from jax.experimental import multihost_utils

from k3train.checkpoint.buckets import orbax_path
from k3train.checkpoint.checksum import checksums
from k3train.checkpoint.record import Damaged, Unavailable, is_transient


def array_handler() -> ocp.PyTreeCheckpointHandler:
    # Trained weights hardly compress.
    return ocp.PyTreeCheckpointHandler(use_compression=False)


def read_arrays(
    folder: epath.Path, wanted: Mapping[str, jax.ShapeDtypeStruct], expected: Mapping[str, int]
) -> dict[str, Array]:
    """Each host reads its own shards. If any finds damage, all raise `Damaged`; likewise `Unavailable`."""
    how = {
        name: ocp.ArrayRestoreArgs(sharding=x.sharding, global_shape=x.shape) for name, x in wanted.items()
    }
    failure, transient = None, False
    try:
        arrays = array_handler().restore(orbax_path(folder), args=ocp.args.PyTreeRestore(dict(wanted), how))
    except jax.errors.JaxRuntimeError:
        raise  # Such as running out of memory, which is not the checkpoint's fault.
    except Exception as error:  # Orbax wraps TensorStore's errors in the base class.
        failure = str(error.__cause__ or error).partition(" [")[0]
        transient = is_transient(error)
    if not all(x.sharding.is_fully_addressable for x in wanted.values()):
        found_by = multihost_utils.process_allgather(np.array([failure is not None, transient]))
        failed, transient = np.flatnonzero(found_by[:, 0]), bool(found_by[:, 1].any())
        if failed.size and failure is None:
            failure = f"process {failed[0]} could not read its shards"
    if transient:
        raise Unavailable(folder, failure)
    if failure is not None:
        raise Damaged(f"{folder} cannot be read: {failure}")
    for name, found in checksums(arrays).items():
        if found != expected.get(name):
            raise Damaged(f"{folder}: the array {name} does not match its checksum")
    return arrays
