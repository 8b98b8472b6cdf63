"""The `lora` section, and which weights a fine-tune leaves alone."""

import dataclasses
from collections.abc import Iterable, Iterator
from typing import Literal

from k3train.config.fields import key
from k3train.config.qat import QatConfig

Target = Literal["attention", "dense", "shared_experts", "latent", "routed_experts"]
Part = Literal[Target, "routers", "residuals", "embedding", "head", "mtp", "tower", "projector"]
PACKED = "_mx_codes"
"""It ends the path of a packed weight."""


@dataclasses.dataclass(frozen=True)
class LoraConfig:
    """Low-rank adapters on the frozen weights of `--init-from`: see [fine-tuning](finetuning.md)."""

    rank: int | None = key(None, "Of each adapter. Unset: all weights train.", least=1)
    alpha: float | None = key(
        None, "An adapter's product is scaled by this over the rank. Unset: twice the rank.", above=0
    )
    targets: tuple[Target, ...] = key(
        ("attention", "dense", "shared_experts"), "The parts whose matrices get adapters."
    )
    whole: tuple[Part, ...] = key((), "Parts that train in full, and are saved with the adapters.")
    token_ids: tuple[int, ...] | None = key(
        None,
        "Ids whose rows of the embedding and the head train too. Unset: the four chat tokens, if the run "
        "trains on conversations.",
    )

    @property
    def scale(self) -> float:
        return self.alpha / self.rank if self.alpha and self.rank else 2.0

    def problems(self) -> Iterator[str]:
        for name in ("alpha", "targets", "whole", "token_ids"):
            if not self.rank and getattr(self, name) != getattr(LoraConfig, name):
                yield f"lora.{name}: has no effect without lora.rank"
        if len(set(ids := self.token_ids or ())) < len(ids):
            yield "lora.token_ids: names an id twice"


@dataclasses.dataclass(frozen=True)
class Tuning:
    """Which weights are frozen, and in what form a device holds them. By default, none."""

    lora: LoraConfig = LoraConfig()
    freeze: tuple[Part, ...] = ()
    packed: bool = False
    """The routed experts, unless they train in full, are MXFP4's bytes."""
    master_experts: bool = False
    """They are rounded to MXFP4 from some later step, so they stay float32 until then."""

    @classmethod
    def of(cls, lora: LoraConfig, freeze: Iterable[Part], qat: QatConfig) -> "Tuning":
        plain = cls(lora, tuple(sorted(set(freeze))))
        if plain.trains({"routed_experts"}):
            return plain
        return dataclasses.replace(plain, packed=qat.covers(1), master_experts=(qat.start_step or 0) > 1)

    def trains(self, parts: set[str]) -> bool:
        """Whether a weight that belongs to these parts changes, itself."""
        is_chosen = not self.lora.rank or not parts.isdisjoint((*self.lora.whole, "draft"))
        return is_chosen and parts.isdisjoint(self.freeze)

    def adapts(self, parts: set[str]) -> bool:
        is_target = not parts.isdisjoint(self.lora.targets) and parts.isdisjoint(self.freeze)
        return bool(self.lora.rank) and is_target and not self.trains(parts)
