"""The `draft` section."""

import dataclasses

from k3train.config.fields import key


@dataclasses.dataclass(frozen=True)
class DraftConfig:
    """The EAGLE-3 fine-tune of the MTP layer, for `objective: draft`."""

    unroll: int = key(7, "Draft steps that are trained at each position.", least=1)
