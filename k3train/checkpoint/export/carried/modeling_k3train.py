"""Kimi K3's text model for transformers, in plain PyTorch. k3train copies this file into each export.

    model = AutoModelForCausalLM.from_pretrained(path, trust_remote_code=True)

It reads no images, and has no fused kernels. Packed experts stay packed, and are decoded at each use. A model
that was trained with QAT runs as it was trained: the experts' weights and inputs are rounded.

Shapes: B rows, T new tokens, S all tokens so far, H heads, D a width, N AttnRes sources.
"""

from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import GenerationMixin, PretrainedConfig, PreTrainedModel
from transformers.modeling_outputs import CausalLMOutputWithPast

Sizes = SimpleNamespace
State = dict[str, Tensor]

GROUP, CHUNK = 32, 16
# Fraction bits, the least and the largest exponent, and the largest value.
FP4, FP8 = (1, 0, 2, 6.0), (3, -6, 8, 448.0)
FP4_VALUES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
# transformers renamed this field.
CACHE = "cache" if "cache" in CausalLMOutputWithPast.__dataclass_fields__ else "past_key_values"


class KimiK3Config(PretrainedConfig):
    """The released `config.json`. `text_config` stays a dict, so that no quantiser takes the experts over."""

    model_type = "kimi_k3"
    keys_to_ignore_at_inference = [CACHE]

    def __init__(self, text_config: dict[str, Any] | None = None, **kwargs: Any) -> None:
        if text_config is None and "linear_attn_config" in kwargs:  # The flat config of `--layout vllm`.
            own = ("architectures", "auto_map", "dtype", "k3train")
            text_config = {name: x for name, x in kwargs.items() if name not in own}
            kwargs = {name: x for name, x in kwargs.items() if name in own or name.endswith("_token_id")}
        self.text_config = text_config or {}
        super().__init__(**kwargs)

    def get_text_config(self, *args: Any, **kwargs: Any) -> "KimiK3Config":
        return self

    def __getattr__(self, name: str) -> Any:
        if name in ("vocab_size", "hidden_size", "num_hidden_layers", "max_position_embeddings"):
            text = self.__dict__.get("text_config", {})
            if name in text:
                return text[name]
        raise AttributeError(name)


class K3Cache:
    """For each layer, KDA's state and its convolutions' last inputs, or MLA's latents. It cannot rewind."""

    is_compileable = is_croppable = False

    def __init__(self, layers: int) -> None:
        self.states: list[State] = [{} for _ in range(layers)]
        self.length = 0

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return self.length

    def reorder_cache(self, rows: Tensor) -> None:
        self.states = [{name: x[rows.to(x.device)] for name, x in state.items()} for state in self.states]


def mx_round(x: Tensor, element: tuple[int, int, int, float], rule: str) -> Tensor:
    """The values that a Microscaling format would store: each 32 neighbours share a power of two."""
    bits, least, most, largest = element
    groups = x.detach().float().unflatten(-1, (-1, GROUP))
    half, exponent = torch.frexp(groups.abs().amax(-1, keepdim=True))
    doubles_past = {"floor": 2.0, "even": 2 - 0.5 ** (bits + 1) - 0.5**23, "rceil": largest / 2**most}[rule]
    scale = torch.exp2((exponent - 1 - most + (2 * half > doubles_past)).clamp(min=-126).float())
    y = (groups / scale).clamp(-largest, largest)
    step = torch.exp2((torch.frexp(y).exponent - 1).clamp(min=least).float() - bits)
    return ((y / step).round() * step * scale).flatten(-2).to(x.dtype) + (x - x.detach())


def linear(inputs: int, outputs: int) -> nn.Linear:
    return nn.Linear(inputs, outputs, bias=False)


class RMSNorm(nn.Module):
    def __init__(self, width: int, eps: float) -> None:
        super().__init__()
        self.weight, self.eps = nn.Parameter(torch.ones(width)), eps

    def forward(self, x: Tensor) -> Tensor:
        return F.rms_norm(x.float(), x.shape[-1:], self.weight.float(), self.eps).to(x.dtype)


class DepthMix(nn.Linear):
    """AttnRes: a softmax over the closed blocks and the open one, in place of their sum."""

    def __init__(self, width: int) -> None:
        super().__init__(width, 1, bias=False)

    def forward(self, sources_NBTD: Tensor, norm: RMSNorm) -> Tensor:
        wide = sources_NBTD.float()
        return (F.linear(norm(wide), self.weight.float()).softmax(0) * wide).sum(0).to(sources_NBTD.dtype)


class ShortConv(nn.Conv1d):
    def __init__(self, width: int, taps: int) -> None:
        super().__init__(width, width, taps, groups=width, bias=False)

    def forward(self, x_BTD: Tensor, before: Tensor | None) -> tuple[Tensor, Tensor]:
        """Also gives the inputs that the next call needs as `before`."""
        x = x_BTD.float().mT
        x = F.pad(x, (self.kernel_size[0] - 1, 0)) if before is None else torch.cat([before, x], -1)
        y = F.conv1d(x, self.weight.float(), groups=self.groups)
        return F.silu(y).mT, x[..., x_BTD.shape[1] :].clone()


def delta_rule(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, S: Tensor) -> tuple[Tensor, Tensor]:
    """S_t = (I - β_t k_t k_tᵀ) Diag(exp g_t) S_{t-1} + β_t k_t v_tᵀ, o_t = S_tᵀ q_t, over one chunk."""
    G = g.cumsum(-2)
    # Only the lower triangle is used, where the difference is at most 0.
    faded_k = (G[..., :, None, :] - G[..., None, :, :]).clamp(max=0).exp() * k[..., None, :, :]
    A_qk, A_kk = ((x[..., None, :] * faded_k).sum(-1) for x in (q, k))
    errors = beta * (v - (k * G.exp()) @ S)
    new_v = torch.linalg.solve_triangular(beta * A_kk.tril(-1), errors, upper=False, unitriangular=True)
    last = G[..., -1:, :]
    return (q * G.exp()) @ S + A_qk.tril() @ new_v, last.mT.exp() * S + (k * (last - G).exp()).mT @ new_v


class KDA(nn.Module):
    """Kimi Delta Attention: a delta rule whose state decays by key channel."""

    def __init__(self, c: Sizes) -> None:
        super().__init__()
        own = SimpleNamespace(**c.linear_attn_config)
        self.heads, self.bound, inner = own.num_heads, own.gate_lower_bound, own.num_heads * own.head_dim
        self.q_proj, self.k_proj, self.v_proj, self.g_proj = (linear(c.hidden_size, inner) for _ in "qkvg")
        taps = own.short_conv_kernel_size
        self.q_conv1d, self.k_conv1d, self.v_conv1d = (ShortConv(inner, taps) for _ in "qkv")
        self.f_a_proj, self.f_b_proj = linear(c.hidden_size, own.head_dim), linear(own.head_dim, inner)
        self.b_proj, self.o_proj = linear(c.hidden_size, self.heads), linear(inner, c.hidden_size)
        self.A_log = nn.Parameter(torch.zeros(self.heads + -self.heads % 128))  # The files pad it.
        self.dt_bias = nn.Parameter(torch.zeros(inner))
        self.o_norm = RMSNorm(own.head_dim, c.rms_norm_eps)

    def forward(self, x: Tensor, real_BS: Tensor, state: State) -> Tensor:
        def by_head(y: Tensor) -> Tensor:
            return y.float().unflatten(-1, (self.heads, -1)).transpose(1, 2)

        # Padding is all before or all after a row's tokens, so as zeros it adds nothing to their state.
        real = real_BS[:, -x.shape[1] :, None]
        q, state["q"] = self.q_conv1d(self.q_proj(x) * real, state.get("q"))
        k, state["k"] = self.k_conv1d(self.k_proj(x) * real, state.get("k"))
        v, state["v"] = self.v_conv1d(self.v_proj(x) * real, state.get("v"))
        q, k = (y * (y.square().sum(-1, keepdim=True) + 1e-6).rsqrt() for y in (by_head(q), by_head(k)))
        rate = self.A_log[: self.heads, None, None].float().exp()
        g = self.bound * (rate * by_head(self.f_b_proj(self.f_a_proj(x)).float() + self.dt_bias)).sigmoid()
        width = q.shape[-1]
        inputs = (q * width**-0.5, k, by_head(v), g, by_head(self.b_proj(x)).sigmoid())
        S, outputs = state["S"] if "S" in state else q.new_zeros(len(x), self.heads, width, width), []
        with torch.autocast(x.device.type, enabled=False):
            for chunk in zip(*(y.split(CHUNK, -2) for y in inputs), strict=True):
                o, S = delta_rule(*chunk, S)
                outputs.append(o)
        state["S"] = S
        y = self.o_norm(torch.cat(outputs, -2)) * by_head(self.g_proj(x)).sigmoid()
        return self.o_proj(y.transpose(1, 2).flatten(2).to(x.dtype))


class MLA(nn.Module):
    """Gated multi-head latent attention. No channel is rotated."""

    def __init__(self, c: Sizes) -> None:
        super().__init__()
        self.c, heads = c, c.num_attention_heads
        self.q_a_proj = linear(c.hidden_size, c.q_lora_rank)
        self.q_a_layernorm, self.kv_a_layernorm = RMSNorm(c.q_lora_rank, 1e-6), RMSNorm(c.kv_lora_rank, 1e-6)
        self.q_b_proj = linear(c.q_lora_rank, heads * (c.qk_nope_head_dim + c.qk_rope_head_dim))
        self.kv_a_proj_with_mqa = linear(c.hidden_size, c.kv_lora_rank + c.qk_rope_head_dim)
        self.kv_b_proj = linear(c.kv_lora_rank, heads * (c.qk_nope_head_dim + c.v_head_dim))
        self.g_proj = linear(c.hidden_size, heads * c.v_head_dim)
        self.o_proj = linear(heads * c.v_head_dim, c.hidden_size)

    def forward(self, x: Tensor, real_BS: Tensor, state: State) -> Tensor:
        def by_head(y: Tensor) -> Tensor:
            return y.unflatten(-1, (c.num_attention_heads, -1)).transpose(1, 2)

        c, latents = self.c, self.kv_a_proj_with_mqa(x)
        state["latents"] = torch.cat([state["latents"], latents], 1) if state else latents
        latents, shared = state["latents"].split([c.kv_lora_rank, c.qk_rope_head_dim], -1)
        q = by_head(self.q_b_proj(self.q_a_layernorm(self.q_a_proj(x))))
        kv = by_head(self.kv_b_proj(self.kv_a_layernorm(latents)))
        k, v = kv.split([c.qk_nope_head_dim, c.v_head_dim], -1)
        k = torch.cat([k, shared[:, None].expand(*k.shape[:-1], -1)], -1)
        keys = torch.arange(k.shape[2], device=x.device)
        queries = keys[-x.shape[1] :, None]
        seen = ((keys < queries) & real_BS[:, None, None]) | (keys == queries)
        y = F.scaled_dot_product_attention(q, k, v, seen).transpose(1, 2).flatten(2)
        return self.o_proj(y * self.g_proj(x).sigmoid())


def situ(c: Sizes, gate: Tensor, up: Tensor) -> Tensor:
    a, u, cap_a, cap_u = gate.float(), up.float(), c.activation_situ_beta, c.activation_situ_linear_beta
    return (cap_a * (a / cap_a).tanh() * a.sigmoid() * cap_u * (u / cap_u).tanh()).to(gate.dtype)


class FeedForward(nn.Module):
    def __init__(self, c: Sizes, inner: int) -> None:
        super().__init__()
        self.c, self.down_proj = c, linear(inner, c.hidden_size)
        self.gate_proj, self.up_proj = linear(c.hidden_size, inner), linear(c.hidden_size, inner)

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(situ(self.c, self.gate_proj(x), self.up_proj(x)))


class ExpertMatrix(nn.Module):
    def __init__(self, c: Sizes, inputs: int, outputs: int) -> None:
        super().__init__()
        self.qat, self.is_packed = c.qat, c.is_packed
        if self.is_packed:
            self.register_buffer("weight_packed", torch.zeros(outputs, inputs // 2, dtype=torch.uint8))
            self.register_buffer("weight_scale", torch.zeros(outputs, inputs // GROUP, dtype=torch.uint8))
        else:
            self.weight = nn.Parameter(torch.zeros(outputs, inputs))

    def forward(self, x: Tensor) -> Tensor:
        if self.is_packed:
            codes = torch.stack([self.weight_packed & 15, self.weight_packed >> 4], -1).long()
            values = x.new_tensor([*FP4_VALUES, *(-value for value in FP4_VALUES)])[codes]
            scale = torch.exp2(self.weight_scale[..., None].float() - 127).to(x.dtype)
            weight = (values.view(len(values), -1, GROUP) * scale).flatten(1)
        else:
            weight = mx_round(self.weight, FP4, self.qat["weight_rule"]) if self.qat else self.weight
        return F.linear(mx_round(x, FP8, self.qat["activation_rule"]) if self.qat else x, weight)


class Expert(nn.Module):
    def __init__(self, c: Sizes) -> None:
        super().__init__()
        self.c, sizes = c, (c.routed_expert_hidden_size, c.moe_intermediate_size)
        self.w1, self.w3, self.w2 = (ExpertMatrix(c, *each) for each in (sizes, sizes, sizes[::-1]))

    def forward(self, x: Tensor) -> Tensor:
        return self.w2(situ(self.c, self.w1(x), self.w3(x)))


class Router(nn.Module):
    def __init__(self, c: Sizes) -> None:
        super().__init__()
        self.c, self.weight = c, nn.Parameter(torch.zeros(c.num_experts, c.hidden_size))
        self.register_buffer("e_score_correction_bias", torch.zeros(c.num_experts))

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Each token's experts and their weights."""
        scores = F.linear(x.float(), self.weight.float()).sigmoid()
        chosen = (scores + self.e_score_correction_bias).topk(self.c.num_experts_per_token).indices
        weights = scores.gather(-1, chosen)
        if self.c.num_experts_per_token > 1:
            weights = weights / (weights.sum(-1, keepdim=True) + 1e-20)
        return chosen, weights * self.c.routed_scaling_factor


class LatentMoE(nn.Module):
    """Routed experts that work in a narrower latent, beside shared ones at full width."""

    def __init__(self, c: Sizes) -> None:
        super().__init__()
        latent, shared = c.routed_expert_hidden_size, c.num_shared_experts * c.moe_intermediate_size
        self.gate, self.experts = Router(c), nn.ModuleList(Expert(c) for _ in range(c.num_experts))
        self.routed_expert_down_proj = linear(c.hidden_size, latent)
        self.routed_expert_norm = RMSNorm(latent, c.rms_norm_eps)
        self.routed_expert_up_proj = linear(latent, c.hidden_size)
        self.shared_experts = FeedForward(c, shared) if shared else None

    def forward(self, x: Tensor) -> Tensor:
        chosen, weights = self.gate(x.flatten(0, 1))
        latent = self.routed_expert_down_proj(x.flatten(0, 1))
        total = torch.zeros_like(latent, dtype=torch.float32)
        for expert in chosen.unique().tolist():
            tokens, slots = torch.where(chosen == expert)
            total.index_add_(
                0, tokens, self.experts[expert](latent[tokens]).float() * weights[tokens, slots, None]
            )
        y = self.routed_expert_up_proj(self.routed_expert_norm(total).to(x.dtype)).view_as(x)
        return y if self.shared_experts is None else y + self.shared_experts(x)


class K3Layer(nn.Module):
    def __init__(self, c: Sizes, index: int) -> None:
        super().__init__()
        self.closes_block, self.is_dense = index % c.attn_res_block_size == 0, index < c.first_k_dense_replace
        self.self_attn = MLA(c) if index + 1 in c.linear_attn_config["full_attn_layers"] else KDA(c)
        if self.is_dense:
            self.mlp = FeedForward(c, c.intermediate_size)
        else:
            self.block_sparse_moe = LatentMoE(c)
        self.self_attention_res_proj, self.mlp_res_proj = DepthMix(c.hidden_size), DepthMix(c.hidden_size)
        for name in (
            "self_attention_res_norm",
            "input_layernorm",
            "mlp_res_norm",
            "post_attention_layernorm",
        ):
            self.add_module(name, RMSNorm(c.hidden_size, c.rms_norm_eps))

    def forward(self, sources: Tensor, real_BS: Tensor, cache: K3Cache, index: int) -> Tensor:
        """`sources` is the closed blocks, then the running sum of the open one."""
        h = self.self_attention_res_proj(sources, self.self_attention_res_norm)
        y = self.self_attn(self.input_layernorm(h), real_BS, cache.states[index])
        closed, partial = (sources, y) if self.closes_block else (sources[:-1], sources[-1] + y)
        h = self.mlp_res_proj(torch.cat([closed, partial[None]]), self.mlp_res_norm)
        y = (self.mlp if self.is_dense else self.block_sparse_moe)(self.post_attention_layernorm(h))
        return torch.cat([closed, (partial + y)[None]])


class Trunk(nn.Module):
    def __init__(self, c: Sizes) -> None:
        super().__init__()
        self.embed_tokens = nn.Embedding(c.vocab_size, c.hidden_size)
        self.layers = nn.ModuleList(K3Layer(c, index) for index in range(c.num_hidden_layers))
        self.output_attn_res_proj = DepthMix(c.hidden_size)
        self.output_attn_res_norm, self.norm = (RMSNorm(c.hidden_size, c.rms_norm_eps) for _ in range(2))

    def forward(self, x: Tensor, real_BS: Tensor, cache: K3Cache) -> Tensor:
        sources = x[None]
        for index, layer in enumerate(self.layers):
            sources = layer(sources, real_BS, cache, index)
        cache.length += x.shape[1]
        return self.norm(self.output_attn_res_proj(sources, self.output_attn_res_norm))


def real_tokens(mask: Tensor | None, x: Tensor, earlier: int) -> Tensor:
    """The mask of all tokens so far, checked."""
    shape = (len(x), earlier + x.shape[1])
    if mask is None:
        return x.new_ones(shape, dtype=torch.bool)
    if mask.shape != shape:
        raise ValueError(f"attention_mask must be {shape}, cached tokens included, not {tuple(mask.shape)}.")
    real = mask.bool()
    if ((real & ~F.pad(real, (1, -1))).sum(-1) > 1).any():
        raise ValueError(
            "attention_mask has a gap inside a row. Pad at the ends only: to generate, on the left."
        )
    return real


class KimiK3ForConditionalGeneration(PreTrainedModel, GenerationMixin):
    config_class = KimiK3Config
    base_model_prefix = "language_model"
    accepts_loss_kwargs = False
    _is_stateful = _supports_sdpa = True
    _no_split_modules = ["K3Layer"]
    _keys_to_ignore_on_load_unexpected = [r"^vision_tower\.", r"^mm_projector\."]
    _keep_in_fp32_modules_strict = ["A_log", "dt_bias", "conv1d", "o_norm", "e_score_correction_bias"]

    def __init__(self, config: KimiK3Config) -> None:
        super().__init__(config)
        qat, is_packed = (
            getattr(config, "k3train", {}).get("qat"),
            "quantization_config" in config.text_config,
        )
        c = Sizes(**config.text_config | {"qat": qat, "is_packed": is_packed})
        head = linear(c.hidden_size, c.vocab_size)
        self.language_model = nn.ModuleDict({"model": Trunk(c), "lm_head": head})
        self.post_init()

    @classmethod
    def _supports_default_dynamic_cache(cls) -> bool:
        return False

    def get_input_embeddings(self) -> nn.Module:
        return self.language_model.model.embed_tokens

    def get_output_embeddings(self) -> nn.Module:
        return self.language_model.lm_head

    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        labels: Tensor | None = None,
        cache: K3Cache | None = None,
        past_key_values: K3Cache | None = None,
        use_cache: bool | None = None,
        logits_to_keep: int = 0,
        return_dict: bool | None = None,
        **others: Any,
    ) -> CausalLMOutputWithPast | tuple[Any, ...]:
        if given := [name for name, value in others.items() if value is not None and value is not False]:
            raise ValueError(f"This model reads text alone, and does not take {', '.join(given)}.")
        cache = past_key_values if cache is None else cache
        if cache is None:
            cache = K3Cache(self.config.num_hidden_layers)
        elif not isinstance(cache, K3Cache):
            raise TypeError(f"The cache must be one that this model returned, not a {type(cache).__name__}.")
        x = self.get_input_embeddings()(input_ids) if inputs_embeds is None else inputs_embeds
        hidden = self.language_model.model(x, real_tokens(attention_mask, x, cache.length), cache)
        logits, loss = self.language_model.lm_head(hidden[:, -logits_to_keep:]), None
        if labels is not None:
            loss = F.cross_entropy(
                logits[:, :-1].float().flatten(0, 1), labels[:, 1:].flatten().to(logits.device)
            )
        output = CausalLMOutputWithPast(
            loss=loss, logits=logits, **{CACHE: None if use_cache is False else cache}
        )
        return output.to_tuple() if return_dict is False else output
