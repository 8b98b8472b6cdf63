"""The `qat` section."""

import dataclasses
from collections.abc import Iterator
from typing import Literal

from k3train.config.fields import key
from k3train.config.model import ModelConfig

# How many values share a scale.
GROUP = 32

Rule = Literal["floor", "even", "rceil"]


@dataclasses.dataclass(frozen=True)
class QatConfig:
    """Quantisation-aware training of the routed experts: MXFP4 weights, and MXFP8 inputs."""

    start_step: int | None = key(None, "The first quantised step. Unset: off.", least=0)
    weight_rule: Rule = key("floor", "How a group of weights gets its scale. Our choice.")
    activation_rule: Literal["floor", "rceil"] = key(
        "rceil", "The same for the experts' inputs; `even` is defined for 4 bits only. Our choice."
    )

    def covers(self, step: int) -> bool:
        return self.start_step is not None and step >= self.start_step


def mx_problems(model: ModelConfig) -> Iterator[str]:
    """Why this model's experts cannot be quantised."""
    if not (model.layers_of("moe") or any(each.replaces == "ffn" for each in model.sublayers)):
        yield "model.first_k_dense_replace: leaves no routed experts, and only those are quantised"
        return
    for name in ("routed_expert_hidden_size", "moe_intermediate_size"):
        if (size := getattr(model, name)) % GROUP:
            yield f"model.{name}: {size} must be a multiple of {GROUP} for the experts to be quantised"
