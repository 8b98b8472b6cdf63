"""The `cluster` section: what a job expects of its machines. It may change when a run resumes."""

import dataclasses

from k3train.config.fields import key


@dataclasses.dataclass(frozen=True)
class ClusterConfig:
    """What a job checks of its machines before its first step."""

    accelerator: bool = key(
        False,
        "The run is sized for GPUs or TPUs, and stops if it finds none. `--cpu-devices` or "
        "`JAX_PLATFORMS=cpu` runs it on CPU all the same.",
    )
    check: bool = key(
        True, "On several devices, try the step's collectives against known answers, and time each host."
    )
