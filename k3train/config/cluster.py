"""The `cluster` section: what a job expects of its machines. It may change when a run resumes."""

import dataclasses
import math

from k3train.config.fields import key


@dataclasses.dataclass(frozen=True)
class ClusterConfig:
    """How a job's processes wait for each other, and what it checks before its first step."""

    accelerator: bool = key(
        False,
        "The run is sized for GPUs or TPUs, and stops if it finds none. `--cpu-devices` or "
        "`JAX_PLATFORMS=cpu` runs it on CPU all the same.",
    )
    check: bool = key(
        True, "On several devices, try the step's collectives against known answers, and time each host."
    )
    heartbeat_timeout: int | None = key(
        None,
        "Seconds of silence after which a process counts as dead. Unset: 15 x log2 of the processes.",
        least=1,
    )
    start_timeout: int | None = key(
        None, "Seconds for all processes to connect. Unset: 300, and one more for every two.", least=1
    )

    def timeouts(self, processes: int) -> tuple[int, int]:
        """Seconds for a heartbeat, and for starting."""
        heartbeat = self.heartbeat_timeout or round(15 * math.log2(max(processes, 2)))
        return heartbeat, self.start_timeout or 300 + processes // 2
