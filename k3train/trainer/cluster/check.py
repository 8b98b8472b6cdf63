"""The check that a job makes of its own cluster before it takes a step."""

import socket
import time
import weakref
from collections.abc import Sequence

from k3train.console import log
from k3train.errors import InputError
from k3train.runtime import hosts
from k3train.runtime.watchdog import Watchdog
from k3train.trainer.cluster import speeds
from k3train.trainer.cluster.collectives import Trials, used_by
from k3train.trainer.program import Program

_HOSTS_NAMED = 16


_passed: weakref.WeakSet[Program] = weakref.WeakSet()


def _refuse_wrong(own: Sequence[str]) -> None:
    """Exit 2, which no launcher restarts: a fault that comes and goes would pass the check in the end."""
    if failed := [(host, lines) for host, lines in hosts.gather((socket.gethostname(), own)) if lines]:
        names, first = list(dict.fromkeys(host for host, _ in failed)), failed[0][1]
        where = ", ".join(names[:_HOSTS_NAMED]) + f" and {len(names) - _HOSTS_NAMED} more" * (
            len(names) > _HOSTS_NAMED
        )
        lines = "".join(f"\n  {line}" for line in first)
        raise hosts.shared(
            InputError(
                f"Collectives give wrong answers on {where}. On {names[0]}:{lines}\nThe run cannot train on "
                "them. One bad sender spoils the answers of its whole group, so suspect the hosts and "
                "links of those groups, XLA_FLAGS, and the versions of JAX and NCCL."
            )
        )


def check_cluster(program: Program, watchdog: Watchdog) -> None:
    """Stops at a wrong answer, and warns of a slow host. All hosts must call it."""
    mesh = program.mesh
    has_links = mesh.is_multi_process or (mesh.size > 1 and program.setup.platform != "cpu")
    if not (has_links and program.config.cluster.check) or program in _passed:
        return
    watchdog.expect_slow("Preparing the cluster's check")
    with hosts.sync_errors():
        traced = program.trace()  # JAX keeps it for the compile.
    started, collectives, options = time.perf_counter(), used_by(traced, mesh), program.compiler_options()
    with hosts.sync_errors():
        trials = Trials(collectives, mesh, options)
    watchdog.expect_step("The cluster's check")
    _refuse_wrong(trials.wrong_answers())
    measured = speeds.measure(mesh, program.setup.dtype, options)
    median, slow = speeds.judge(measured)
    if program.setup.platform == "cpu" and len({speed.host for speed in measured.values()}) == 1:
        slow = []  # The processes were competing for the same cores.
    log.info(
        f"Checked the cluster in {time.perf_counter() - started:.1f} s: the step's {len(collectives)} "
        f"collectives are right. The median for a device is {median}."
    )
    for line in slow:
        log.warning(line)
    _passed.add(program)
