"""What the processes that read one checkpoint tell each other."""

import contextlib
from collections.abc import Iterator

import jax
import numpy as np
from jax import Array
from jax.experimental import multihost_utils

from k3train import storage
from k3train.checkpoint.record import Damaged
from k3train.errors import InputError, K3Error

# Damage comes last: it sets a checkpoint aside, so it is believed only where the storage works for all.
_FAILURES = (storage.Unavailable, storage.Refused, Damaged, InputError)
_MESSAGE_BYTES = 1024


def on_host(x: Array | np.ndarray) -> np.ndarray:
    """The whole array, which may share its memory. If it spans hosts, all of them must call this."""
    is_local = getattr(x, "is_fully_addressable", True)
    return np.asarray(x if is_local else multihost_utils.process_allgather(x, tiled=True))


def raise_on_all(error: K3Error | None) -> None:
    """Every host calls this. If any has an error, all raise the same one."""
    kind = next((number for number, kind in enumerate(_FAILURES) if isinstance(error, kind)), len(_FAILURES))
    kinds = multihost_utils.process_allgather(np.uint8(kind)).reshape(-1)
    first = int(kinds.argmin())
    if kinds[first] < len(_FAILURES):
        own = np.frombuffer(str(error).encode()[:_MESSAGE_BYTES].ljust(_MESSAGE_BYTES), np.uint8)
        text = multihost_utils.broadcast_one_to_all(own, is_source=jax.process_index() == first)
        said = np.asarray(text, np.uint8).tobytes().decode(errors="replace").rstrip()
        raise _FAILURES[kinds[first]](f"process {first}: {said}") from error


@contextlib.contextmanager
def on_all(spans_hosts: bool) -> Iterator[None]:
    """If `spans_hosts`, a barrier at which all hosts raise what any met in the block."""
    failure = None
    try:
        yield
    except _FAILURES as error:
        if not spans_hosts:
            raise
        failure = error
    if spans_hosts:
        raise_on_all(failure)
