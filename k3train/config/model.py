"""The `model` section. Names follow the released `config.json`, and so do the defaults: they are K3."""

import dataclasses
import functools
import re
from collections.abc import Iterator
from typing import Literal

from k3train.config.code import FORM, Options, absolute, is_code, without_folder
from k3train.config.fields import key, required
from k3train.config.vision import VisionConfig

BUILT_IN = ("kda", "mla", "dense", "moe")
SLOTS = ("attention", "ffn")


@dataclasses.dataclass(frozen=True)
class SublayerConfig:
    """A sub-layer of your own, in place of some of the model's."""

    code: str = required(f"A subclass of `k3train.Sublayer`, as {FORM}.")
    layers: tuple[int, ...] = required("The layers that have it, counted from 1.")
    replaces: Literal["attention", "ffn"] = key("attention", "Which of a layer's two sub-layers it is.")
    options: Options = key(Options(), "Keyword arguments of its constructor.")
    name: str | None = key(None, "Its key in checkpoints and metrics. Unset: its class's name in snake case.")

    @property
    def kind(self) -> str:
        return self.name or re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", self.code.rpartition(":")[2]).lower()

    def resolved(self) -> "SublayerConfig":
        return dataclasses.replace(self, code=absolute(self.code))


@dataclasses.dataclass(frozen=True)
class ModelConfig:
    """The network. It cannot change when a run resumes. Sizes of a kind of layer that it lacks are unused."""

    vocab_size: int = key(163840, "Rows of the embedding; at least the tokenizer's vocabulary.", least=2)
    hidden_size: int = key(7168, "Width of the trunk.", least=1)
    num_hidden_layers: int = key(93, "Layers, each an attention and a feed-forward sub-layer.", least=1)
    full_attn_layers: tuple[int, ...] | None = key(
        None, "The MLA layers, counted from 1; the others are KDA. Unset: as `full_attn_interval` says."
    )
    full_attn_interval: int = key(
        4, "Every such layer, and the last, is MLA: 4 is K3's 3 to 1, 1 is MLA only and 0 KDA only.", least=0
    )
    attention_residuals: bool = key(True, "False: a plain residual stream, which cannot be exported.")
    attn_res_block_size: int = key(12, "Layers in one AttnRes block.", least=1)
    rms_norm_eps: float = key(1e-5, "Epsilon of every norm but MLA's two latent norms.", above=0)
    initializer_range: float = key(0.02, "Standard deviation of matrices and the embedding.", above=0)

    kda_num_heads: int = key(96, "KDA heads.", least=1)
    kda_head_dim: int = key(128, "Size of a KDA head's keys and values, and the decay's rank.", least=1)
    short_conv_kernel_size: int = key(4, "Taps of KDA's convolution.", least=1)
    gate_lower_bound: float = key(
        -5.0, "Lowest log-decay of a token. Below -5, a 16-token tile overflows float32.", least=-5, below=0
    )

    num_attention_heads: int = key(96, "MLA heads.", least=1)
    q_lora_rank: int = key(1536, "Size of MLA's query latent.", least=1)
    kv_lora_rank: int = key(512, "Size of MLA's key and value latent.", least=1)
    qk_nope_head_dim: int = key(128, "Key channels that each MLA head has to itself.", least=1)
    qk_rope_head_dim: int = key(64, "Key channels that all MLA heads share. Never rotated.", least=1)
    v_head_dim: int = key(128, "Size of an MLA head's values.", least=1)

    first_k_dense_replace: int = key(1, "Leading layers with a dense feed-forward, not experts.", least=0)
    intermediate_size: int = key(33792, "Inner size of the dense feed-forward.", least=1)
    num_experts: int = key(896, "Routed experts in a layer.", least=1)
    num_experts_per_token: int = key(16, "Routed experts that each token uses.", least=1)
    routed_expert_hidden_size: int = key(3584, "Size of the latent that routed experts work in.", least=1)
    moe_intermediate_size: int = key(3072, "Inner size of one expert.", least=1)
    num_shared_experts: int = key(2, "Full-width experts that every token uses.", least=0)
    routed_scaling_factor: float = key(1.0, "Multiplies a token's routing weights.", above=0)
    activation_situ_beta: float = key(4.0, "SiTU's cap on the gate branch.", above=0)
    activation_situ_linear_beta: float = key(25.0, "SiTU's cap on the linear branch.", above=0)

    mtp_layers: int = key(0, "Multi-token prediction layers. K3 was trained with one.", least=0, most=1)
    draft: bool = key(False, "The MTP layer reads three depths, as a draft model. Set by `objective: draft`.")
    vision: VisionConfig | None = key(None, "The vision tower. Unset: a text model.")
    sublayers: tuple[SublayerConfig, ...] = key((), "Your own sub-layers: see [extending](extending.md).")

    @functools.cached_property
    def layers(self) -> tuple[tuple[str, str], ...]:
        """Each layer's attention kind (`kda`, `mla`) and feed-forward kind (`dense`, `moe`), or a user's."""
        depth, interval = self.num_hidden_layers, self.full_attn_interval
        regular = (*range(interval, depth, interval), depth) if interval else ()
        mla = regular if self.full_attn_layers is None else self.full_attn_layers
        own = {(layer, each.replaces): each.kind for each in self.sublayers if each for layer in each.layers}
        return tuple(
            (
                own.get((layer, "attention"), "mla" if layer in mla else "kda"),
                own.get((layer, "ffn"), "dense" if layer <= self.first_k_dense_replace else "moe"),
            )
            for layer in range(1, depth + 1)
        )

    @property
    def kinds(self) -> tuple[str, ...]:
        """Those that some layer has."""
        return tuple(x for x in (*BUILT_IN, *(each.kind for each in self.sublayers)) if self.layers_of(x))

    @property
    def user_code(self) -> list[str]:
        """What building this model imports."""
        return [each.code for each in self.sublayers]

    def layers_of(self, kind: str) -> list[int]:
        """The layers, counted from 0, that have a sub-layer of this kind."""
        return [index for index, layer in enumerate(self.layers) if kind in layer]

    @property
    def num_blocks(self) -> int:
        """How many AttnRes blocks get closed, the embedding's included."""
        return -(-self.num_hidden_layers // self.attn_res_block_size)

    def simplified(self) -> "ModelConfig":
        """The one spelling of this model, so that equal models compare equal."""
        own = tuple(dataclasses.replace(each, code=without_folder(each.code)) for each in self.sublayers)
        default = dataclasses.replace(self, full_attn_layers=None, full_attn_interval=4, sublayers=own)
        listed = tuple(layer + 1 for layer in self.layers_of("mla"))
        return (
            default
            if default.layers == self.layers
            else dataclasses.replace(default, full_attn_layers=listed)
        )

    def _sublayer_problems(self) -> Iterator[str]:
        names, places = set(BUILT_IN), set[tuple[int, str]]()
        for index, each in enumerate(self.sublayers):
            if each is None:  # It has been reported.
                continue
            where, own = f"model.sublayers[{index}]", {(layer, each.replaces) for layer in each.layers}
            if not is_code(each.code):
                yield f"{where}.code: must be {FORM}, got {each.code!r}"
            elif not (each.kind.isascii() and each.kind.isidentifier()) or each.kind in names:
                yield f"{where}.name: {each.kind!r} must be one word that no other sub-layer has"
            if not own or not set(each.layers) <= set(range(1, self.num_hidden_layers + 1)):
                yield f"{where}.layers: must be some layers from 1 to {self.num_hidden_layers}"
            elif own & places:
                yield f"{where}.layers: another entry already has layer {min(own & places)[0]}"
            names, places = names | {each.kind}, places | own

    def problems(self) -> Iterator[str]:
        yield from self._sublayer_problems()
        depth = self.num_hidden_layers
        listed = self.full_attn_layers or ()
        if any(not 1 <= layer <= depth for layer in listed) or len(set(listed)) < len(listed):
            yield (
                f"model.full_attn_layers: {list(listed)} must be distinct layers from 1 to "
                f"model.num_hidden_layers ({depth})"
            )
        if self.full_attn_layers is not None and self.full_attn_interval != ModelConfig.full_attn_interval:
            yield "model.full_attn_interval: has no effect unless model.full_attn_layers is None"
        if self.draft and not self.mtp_layers:
            yield "model.draft: needs model.mtp_layers to be 1"
        if self.first_k_dense_replace > depth:
            yield (
                f"model.first_k_dense_replace: {self.first_k_dense_replace} is more than "
                f"model.num_hidden_layers ({depth})"
            )
        if self.num_experts_per_token > self.num_experts:
            yield (
                f"model.num_experts_per_token: {self.num_experts_per_token} is more than "
                f"model.num_experts ({self.num_experts})"
            )
