"""What the processes of a run tell each other. Every host must make the same calls in the same order."""

import contextlib
import functools
import json
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from k3train.config.changes import as_lines, differences
from k3train.errors import Damaged, Diverged, InputError, K3Error, Preempted
from k3train.storage import Refused, Unavailable

# Messages are padded to a multiple of this, so that few exchanges need compiling.
_BLOCK = 4096
_SHARED = "shared_by_all_hosts"
# If hosts fail in different ways, the first of these is raised. A checkpoint counts as damaged, and is set
# aside, only if nothing else went wrong.
_KINDS: tuple[type[K3Error], ...] = (Unavailable, Refused, InputError, K3Error, Damaged)


def is_leader() -> bool:
    """Process 0 alone writes metrics and tidies the workdir."""
    return jax.process_index() == 0


def gather(value: Any) -> list[Any]:
    """Every host's `value`, which is anything that JSON can hold."""
    if jax.process_count() == 1:
        return [value]
    text = json.dumps(value).encode()
    size = _BLOCK * int(multihost_utils.process_allgather(np.int32(len(text) // _BLOCK + 1)).max())
    texts = multihost_utils.process_allgather(np.frombuffer(text.ljust(size), np.uint8))
    return [json.loads(row.tobytes()) for row in texts]


def broadcast(content: bytes) -> bytes:
    """Process 0's."""
    size = int(multihost_utils.broadcast_one_to_all(np.int32(len(content))))
    if not size:
        return b""
    padded = content[:size].ljust(max(_BLOCK, 1 << (size - 1).bit_length()))
    return multihost_utils.broadcast_one_to_all(np.frombuffer(padded, np.int32)).tobytes()[:size]


def on_host(x: jax.Array | np.ndarray) -> np.ndarray:
    """The whole array, which may share its memory. If it spans hosts, all of them must call this."""
    is_local = getattr(x, "is_fully_addressable", True)
    return np.asarray(x if is_local else multihost_utils.process_allgather(x, tiled=True))


def is_shared(error: BaseException) -> bool:
    """Whether all hosts raised it, and so can leave in good order."""
    return isinstance(error, Diverged | Preempted) or hasattr(error, _SHARED)


def shared(error: K3Error) -> K3Error:
    """Marks an error that every host is about to raise."""
    setattr(error, _SHARED, True)
    return error


@contextlib.contextmanager
def sync_errors() -> Iterator[None]:
    """A barrier at which a K3Error of any host's is raised on all. The block must not use the others."""
    own = None
    try:
        yield
    except K3Error as error:
        if isinstance(error, Diverged | Preempted):
            raise
        own = error
    found = gather(own and (_KINDS.index(next(k for k in type(own).__mro__ if k in _KINDS)), str(own)))
    failed = [(failure[0], index, failure[1]) for index, failure in enumerate(found) if failure]
    if not failed:
        return
    kind, index, message = min(failed)
    everywhere = sum(failure[0] == kind for failure in failed) == len(found)
    raise shared(_KINDS[kind](message if everywhere else f"process {index}: {message}")) from own


def leader_only(function: Callable) -> Callable:
    """Runs `function` in process 0 alone. Every host gets its result, through JSON, or raises its K3Error."""

    @functools.wraps(function)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        with sync_errors():
            result = function(*args, **kwargs) if is_leader() else None
        return gather(result)[0]

    return wrapped


def require_equal(facts: dict[str, Any]) -> None:
    """Refuses to go on unless `facts` are the same on every host."""
    first, *others = gather(facts)
    with sync_errors():
        for index, theirs in enumerate(others, 1):
            if changes := as_lines(differences(first, theirs)):
                raise InputError(
                    f"Processes 0 and {index} differ in:{changes}\nGive all one version, config and corpus."
                )


def any_host(mesh: Mesh) -> Callable[[bool], Any]:
    """A function that asks whether any host says yes. Nothing waits until its answer is read."""
    if jax.process_count() == 1:
        return bool
    spread = NamedSharding(mesh, PartitionSpec(mesh.axis_names))
    count = jax.jit(jnp.max, out_shardings=NamedSharding(mesh, PartitionSpec()))
    return lambda yes: count(
        jax.make_array_from_callback((mesh.size,), spread, lambda _: np.array([yes], np.int32))
    )
