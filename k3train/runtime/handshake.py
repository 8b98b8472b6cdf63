"""What processes settle once they are connected and before JAX starts: their GPUs, and the compile cache.

No collective can run yet, so they talk through the coordinator's key-value store.
"""

import contextlib
import hashlib
import os
import pathlib
import socket
import uuid
from collections.abc import Iterator
from typing import Any

import jax

from k3train.console import log
from k3train.errors import K3Error
from k3train.runtime import gpus, hosts


@contextlib.contextmanager
def _cache_mark(client: Any, process: int, milliseconds: int) -> Iterator[bool]:
    """Whether this process reads the compile cache that process 0 writes."""
    folder = jax.config.values["jax_compilation_cache_dir"] or ""
    is_local, mark = folder and "://" not in folder, None
    if process == 0:
        name = f".shared-{uuid.uuid4().hex}" if is_local else folder
        if is_local:
            with contextlib.suppress(OSError):
                os.makedirs(folder, exist_ok=True)
                pathlib.Path(folder, name).touch()
                mark = pathlib.Path(folder, name)
        client.key_value_set("k3train/cache", f"={name}")
    name = client.blocking_key_value_get("k3train/cache", milliseconds)[1:]
    try:
        yield (
            name.startswith(".shared-") and os.path.exists(f"{folder}/{name}") if is_local else name == folder
        )
    finally:
        if mark:
            mark.unlink(missing_ok=True)


def handshake(client: Any, process: int, seconds: int) -> None:
    """Every process must call it. What each reads does not grow with their number."""
    seen, host = gpus.visible(), f"process {process} on {socket.gethostname()}"
    group = "k3train/gpus/" + hashlib.sha256("".join(gpu.uuid for gpu in seen).encode()).hexdigest()
    if seen:
        client.key_value_set(f"{group}/{process}", str(process))
    client.key_value_set(f"k3train/some/{'with' if seen else 'without'}", host, allow_overwrite=True)
    with _cache_mark(client, process, 1000 * seconds) as is_shared:
        if not is_shared:
            client.key_value_set("k3train/some/apart", host, allow_overwrite=True)
        client.wait_at_barrier("k3train/handshake", 1000 * seconds)
    some = {key.rpartition("/")[2]: who for key, who in client.key_value_dir_get("k3train/some")}

    if "with" in some and "without" in some:
        # Not an InputError: the job may get another host when it is started again.
        raise hosts.shared(K3Error(f"{some['without']} finds no GPU, but {some['with']} does."))
    if seen and not os.environ.get("JAX_LOCAL_DEVICE_IDS"):
        # In place of JAX's choice, which is one GPU for each Slurm task, and elsewhere all for everyone.
        sharing = [int(index) for _, index in client.key_value_dir_get(group)]
        own = gpus.share(len(seen), sharing, process)
        jax.config.update("jax_cuda_visible_devices", ",".join(map(str, own)))
    if "apart" in some:
        # GPUs share out autotuning, so those that compile would wait for ever for one that had a cache hit.
        jax.config.update("jax_compilation_cache_dir", None)
        if process == 0:
            log.warning(
                f"The compile cache is off, as {some['apart']} does not share it. To restart without "
                "compiling, point JAX_COMPILATION_CACHE_DIR at storage that all hosts can use."
            )
