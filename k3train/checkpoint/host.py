"""Brings a sharded array to the host."""

import numpy as np
from jax import Array
from jax.experimental import multihost_utils


def on_host(x: Array | np.ndarray) -> np.ndarray:
    """The whole array, which may share its memory. If it spans hosts, all of them must call this."""
    is_local = getattr(x, "is_fully_addressable", True)
    return np.asarray(x if is_local else multihost_utils.process_allgather(x, tiled=True))
