"""Joins the other processes of a run, and leaves in a way that never keeps them waiting."""

import contextlib
import ipaddress
import logging
import os
import sys
import traceback
from collections.abc import Iterator
from typing import Any

import jax

from k3train.errors import InputError, K3Error
from k3train.trainer import hosts

HEARTBEAT_SECONDS = 15


def _is_loopback(host: str) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return False


def _initialize(coordinator: str | None, count: int | None, index: int | None) -> None:
    options: dict[str, Any] = {"heartbeat_timeout_seconds": HEARTBEAT_SECONDS}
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
def joined(coordinator: str | None, count: int | None, index: int | None, *, detect: bool) -> Iterator[None]:
    """With no coordinator and no `detect`, the process stays alone and opens no socket."""
    if coordinator is None and not detect:
        yield
        return
    _initialize(coordinator, count, index)
    if jax.default_backend() == "cpu":
        # On jax 0.12.1 a collective hangs if its program has other source locations in another process, as
        # it can when one of them finds the program in the compile cache.
        jax.config.update("jax_traceback_in_locations_limit", 0)
    if not hosts.is_leader():
        logging.getLogger("k3train").setLevel(logging.ERROR)
    try:
        with _stdout_to_stderr():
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
