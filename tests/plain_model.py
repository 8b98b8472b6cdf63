"""K3 as the formulas state it: NumPy float64, one document, one layer and one token at a time.

It shares no code with the package, and reads weights by their released names.
"""

import itertools

import numpy as np


def sigmoid(x):
    return 0.5 * (1 + np.tanh(x / 2))


def softmax(x, axis):
    e = np.exp(x - x.max(axis, keepdims=True))
    return e / e.sum(axis, keepdims=True)


def rms(x, gain, eps):
    return gain * x / np.sqrt((x * x).mean(-1, keepdims=True) + eps)


def recurrence(q, k, v, g, beta, state=None):
    """For one document: `[T, H, ...]` in, the output and the final state out."""
    state = np.zeros((*k.shape[1:], v.shape[-1])) if state is None else state
    out = []
    for t in range(len(q)):
        state = np.exp(g[t])[..., None] * state
        surprise = v[t] - np.einsum("hk,hkv->hv", k[t], state)
        state = state + np.einsum("h,hk,hv->hkv", beta[t], k[t], surprise)
        out.append(np.einsum("hk,hkv->hv", q[t], state) / np.sqrt(q.shape[-1]))
    return np.stack(out), state


def kda(cfg, w, x):
    heads = (len(x), cfg.kda_num_heads, cfg.kda_head_dim)

    def branch(name):
        y, taps = x @ w(f"{name}_proj").T, w(f"{name}_conv1d")[:, 0].T
        y = np.concatenate([np.zeros((len(taps) - 1, y.shape[1])), y])
        y = sum(tap * y[j : j + len(x)] for j, tap in enumerate(taps))
        return (y * sigmoid(y)).reshape(heads)

    q, k = (y / np.sqrt((y * y).sum(-1, keepdims=True) + 1e-6) for y in (branch("q"), branch("k")))
    f = (x @ w("f_a_proj").T @ w("f_b_proj").T + w("dt_bias")).reshape(heads)
    g = cfg.gate_lower_bound * sigmoid(np.exp(w("A_log")[: heads[1], None]) * f)
    o, _ = recurrence(q, k, branch("v"), g, sigmoid(x @ w("b_proj").T))
    o = rms(o, w("o_norm"), cfg.rms_norm_eps).reshape(len(x), -1)
    return (o * sigmoid(x @ w("g_proj").T)) @ w("o_proj").T


def mla(cfg, w, x):
    heads, own = (len(x), cfg.num_attention_heads, -1), cfg.qk_nope_head_dim
    q = (rms(x @ w("q_a_proj").T, w("q_a_layernorm"), 1e-6) @ w("q_b_proj").T).reshape(heads)
    latent, shared = np.split(x @ w("kv_a_proj_with_mqa").T, [cfg.kv_lora_rank], axis=1)
    kv = (rms(latent, w("kv_a_layernorm"), 1e-6) @ w("kv_b_proj").T).reshape(heads)
    logits = np.einsum("thc,shc->hts", q[..., :own], kv[..., :own])
    logits = (logits + np.einsum("thc,sc->hts", q[..., own:], shared)) / np.sqrt(q.shape[-1])
    p = softmax(np.where(np.tri(len(x), dtype=bool), logits, -np.inf), -1)
    o = np.einsum("hts,shc->thc", p, kv[..., own:]).reshape(len(x), -1)
    return (o * sigmoid(x @ w("g_proj").T)) @ w("o_proj").T


def ffn(cfg, w, x, prefix, names=("gate_proj", "up_proj", "down_proj")):
    gate, up, down = (w(f"{prefix}.{name}") for name in names)
    a, u, cap, up_cap = x @ gate.T, x @ up.T, cfg.activation_situ_beta, cfg.activation_situ_linear_beta
    return (cap * np.tanh(a / cap) * sigmoid(a) * up_cap * np.tanh(u / up_cap)) @ down.T


def moe(cfg, w, x):
    scores, k = sigmoid(x @ w("gate").T), cfg.num_experts_per_token
    places = np.argsort(np.argsort(-(scores + w("gate.e_score_correction_bias")), axis=1), axis=1)
    p = scores * (places < k)
    p = cfg.routed_scaling_factor * (p / p.sum(1, keepdims=True) if k > 1 else p)
    z = x @ w("routed_expert_down_proj").T
    u = sum(p[:, e, None] * ffn(cfg, w, z, f"experts.{e}", ("w1", "w3", "w2")) for e in range(p.shape[1]))
    y = rms(u, w("routed_expert_norm"), cfg.rms_norm_eps) @ w("routed_expert_up_proj").T
    return y + ffn(cfg, w, x, "shared_experts") if cfg.num_shared_experts else y


def under(tensors, prefix):
    prefix = f"language_model.{prefix}"
    return lambda name: np.float64(tensors.get(prefix + name, tensors.get(f"{prefix}{name}.weight")))


def document_features(cfg, tensors, ids):
    """Before the final norm."""

    def mix(sources, w, site):
        if not cfg.attention_residuals:
            return sum(sources)
        keys = rms(np.stack(sources), w(f"{site}_res_norm"), cfg.rms_norm_eps)
        return (softmax(keys @ w(f"{site}_res_proj").T, 0) * np.stack(sources)).sum(0)

    def read(sources, w, site, norm):
        return rms(mix(sources, w, site), w(norm), cfg.rms_norm_eps)

    blocks, partial = [], under(tensors, "model.")("embed_tokens")[ids]
    for index in range(cfg.num_hidden_layers):
        prefix = f"model.layers.{index}."
        x = read([*blocks, partial], under(tensors, prefix), "self_attention", "input_layernorm")
        if index % cfg.attn_res_block_size == 0:
            blocks, partial = [*blocks, partial], 0
        partial = partial + (mla if index + 1 in cfg.full_attn_layers else kda)(
            cfg, under(tensors, prefix + "self_attn."), x
        )
        x = read([*blocks, partial], under(tensors, prefix), "mlp", "post_attention_layernorm")
        if index < cfg.first_k_dense_replace:
            partial = partial + ffn(cfg, under(tensors, prefix), x, "mlp")
        else:
            partial = partial + moe(cfg, under(tensors, prefix + "block_sparse_moe."), x)
    return mix([*blocks, partial], under(tensors, "model."), "output_attn")


def document_logits(cfg, tensors, ids):
    hidden = rms(document_features(cfg, tensors, ids), under(tensors, "model.")("norm"), cfg.rms_norm_eps)
    return hidden @ under(tensors, "")("lm_head").T


def logits(cfg, tensors, ids, segment_ids):
    """Each document is run alone."""
    rows = []
    for row, segments in zip(ids, segment_ids, strict=True):
        edges = [0, *(np.flatnonzero(np.diff(segments)) + 1), len(row)]
        rows.append(
            np.concatenate([document_logits(cfg, tensors, row[a:b]) for a, b in itertools.pairwise(edges)])
        )
    return np.stack(rows)
