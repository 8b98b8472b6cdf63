"""The `cluster` section."""

import dataclasses


@dataclasses.dataclass(frozen=True)
class ClusterConfig:
    """How the processes of a job find and check each other."""
