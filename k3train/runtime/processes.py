"""Joins the other processes of a run, and leaves in a way that never keeps them waiting."""

import contextlib
import ipaddress
import logging
import os
import sys
import traceback
from collections.abc import Callable, Iterator
from typing import Any

import jax
from jax._src import distributed

from k3train.config.cluster import ClusterConfig
from k3train.console import log
from k3train.errors import InputError, K3Error
from k3train.runtime import hosts
from k3train.runtime.devices import start_devices
from k3train.runtime.handshake import handshake
from k3train.runtime.watchdog import Watchdog

# On TPUs and Kubernetes, JAX learns their number only as it connects.
_PROCESSES_IF_UNKNOWN = 1024


def _is_loopback(host: str) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return False


def _initialize(coordinator: str | None, count: int | None, index: int | None, cfg: ClusterConfig) -> int:
    """Returns the seconds that starting may take."""
    heartbeat, start = cfg.timeouts(count or int(os.environ.get("SLURM_NTASKS", _PROCESSES_IF_UNKNOWN)))
    options: dict[str, Any] = {
        "heartbeat_timeout_seconds": heartbeat,
        "initialization_timeout": start,
        "shutdown_timeout_seconds": max(start, 300),
    }
    if coordinator:
        options["cluster_detection_method"] = "deactivate"
        if _is_loopback(coordinator.rpartition(":")[0]):
            options["coordinator_bind_address"] = coordinator  # JAX's default is every interface.
    elif "SLURM_STEP_NODELIST" in os.environ:
        # Named, so that JAX does not go on to ask a cloud's metadata server.
        options["cluster_detection_method"] = "slurm"
    # Its handler would take SIGTERM away from ours.
    jax.config.update("jax_enable_preemption_service", False)
    try:
        jax.distributed.initialize(coordinator, count, index, **options)
    except ValueError as error:
        raise InputError(
            f"--distributed found no Slurm step, TPU slice or Kubernetes job ({error}). Start the command "
            "with srun, or give --coordinator, --num-processes and --process-id."
        ) from error
    return start


@contextlib.contextmanager
def _stdout_to_stderr() -> Iterator[None]:
    """Gloo announces its connections on standard output, which is for `--json` alone."""
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        os.dup2(saved, 1)
        os.close(saved)


@contextlib.contextmanager
def joined(
    coordinator: str | None,
    count: int | None,
    index: int | None,
    *,
    detect: bool,
    cluster: ClusterConfig | None = None,
    start: Callable[[], None] | None = None,
) -> Iterator[None]:
    """With no coordinator and no `detect`, the process stays alone and opens no socket.

    `start` takes the place of `start_devices`, once the processes have shared out the GPUs.
    """
    if coordinator is None and not detect:
        if start:
            start()
        yield
        return
    seconds = _initialize(coordinator, count, index, cluster or ClusterConfig())
    try:
        with _stdout_to_stderr():
            handshake(distributed.global_state.client, distributed.global_state.process_id, seconds)
            # Over a dead link the first collective waits for ever, while the heartbeats go on.
            with Watchdog() as watchdog:
                watchdog.expect(
                    seconds,
                    f"the devices did not answer each other in cluster.start_timeout ({seconds:g} s). Check "
                    "the links between hosts and NCCL_SOCKET_IFNAME; NCCL_DEBUG=INFO says more",
                )
                (start or start_devices)()
            if not hosts.is_leader():
                log.setLevel(logging.ERROR)
            yield
    except BaseException as error:
        if hosts.is_shared(error):
            jax.distributed.shutdown()
            raise
        # An orderly exit would wait for the other hosts, while they wait for this one in a collective.
        try:
            message = f"k3train train: {error}" if isinstance(error, K3Error) else traceback.format_exc()
            print(message, file=sys.stderr, flush=True)
        finally:
            os._exit(getattr(error, "exit_code", 1))
    jax.distributed.shutdown()
