"""The `optimizer` section."""

import dataclasses
from collections.abc import Iterator
from typing import Literal

from k3train.config.code import FORM, Options, absolute, is_code
from k3train.config.fields import key


@dataclasses.dataclass(frozen=True)
class OptimizerConfig:
    """How weights and router biases are updated. "Our choice" marks what Moonshot did not publish."""

    name: str = key(
        "muon",
        "`muon`: Per-Head Muon for matrices, AdamW for the rest. `adamw`. Or a function from the learning "
        f"rate to an optax transformation, as {FORM}.",
    )
    options: Options = key(Options(), "Keyword arguments of that function.")
    per_head: bool = key(True, "False: Muon takes a projection's heads together, as one matrix.")
    peak_lr: float = key(2e-4, "Highest learning rate, for Muon and AdamW alike. Our choice.", above=0)
    schedule: Literal["cosine", "wsd"] = key("cosine", "`wsd` holds the peak, then decays linearly.")
    warmup_fraction: float = key(0.01, "Share of the run spent in linear warm-up.", least=0, below=1)
    warmup_tokens: float | None = key(None, "Replaces `warmup_fraction`.", above=0)
    decay_fraction: float = key(0.2, "Share of the run in WSD's decay. Our choice.", least=0, most=1)
    decay_tokens: float | None = key(None, "Replaces `decay_fraction`.", above=0)
    final_lr_fraction: float = key(0.1, "Last learning rate over the peak. Our choice.", least=0, most=1)
    weight_decay: float = key(0.1, "Decoupled decay, of all but `A_log` and `dt_bias`.", least=0)
    momentum: float = key(0.95, "Muon's Nesterov momentum.", least=0, below=1)
    adam_b1: float = key(0.9, "AdamW's first-moment decay.", least=0, below=1)
    adam_b2: float = key(0.95, "AdamW's second-moment decay.", least=0, below=1)
    adam_eps: float = key(1e-8, "AdamW's epsilon.", above=0)
    clip_norm: float | None = key(
        1.0, "Largest global gradient norm; None for no limit. Our choice.", above=0
    )
    qk_clip: float | None = key(100.0, "QK-Clip's threshold; None for off. Our choice (K2's value).", above=0)
    balancing: Literal["quantile", "sign", "none"] = key(
        "quantile",
        "How router biases are set: by Quantile Balancing, by a fixed step towards the mean load, or never.",
    )
    balance_bins: int = key(1000, "Histogram bins of Quantile Balancing, for each expert.", least=2)
    balance_step: float = key(1e-3, "The step of the `sign` rule. DeepSeek-V3's value.", above=0)

    def resolved(self) -> "OptimizerConfig":
        return dataclasses.replace(self, name=absolute(self.name))

    def problems(self) -> Iterator[str]:
        if self.name not in ("muon", "adamw") and not is_code(self.name):
            yield f"optimizer.name: must be muon or adamw, or {FORM}, got {self.name!r}"
        adamw, cosine = self.name == "adamw", self.schedule == "cosine"
        for name, idle, reason in (
            ("momentum", adamw, "when optimizer.name is adamw; set optimizer.adam_b1"),
            ("per_head", adamw, "when optimizer.name is adamw"),
            ("options", not is_code(self.name), f"when optimizer.name is {self.name}"),
            ("decay_fraction", cosine, "unless optimizer.schedule is wsd"),
            ("decay_tokens", cosine, "unless optimizer.schedule is wsd"),
            ("balance_bins", self.balancing != "quantile", "unless optimizer.balancing is quantile"),
            ("balance_step", self.balancing != "sign", "unless optimizer.balancing is sign"),
        ):
            if idle and getattr(self, name) != getattr(OptimizerConfig, name):
                yield f"optimizer.{name}: has no effect {reason}"
        in_tokens = self.warmup_tokens or self.decay_tokens
        if not (cosine or in_tokens) and self.warmup_fraction + self.decay_fraction > 1:
            yield "optimizer.decay_fraction: with optimizer.warmup_fraction it covers more than the whole run"
