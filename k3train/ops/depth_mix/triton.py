"""The mix in one pass over the bank, by an online softmax. Slots that are not filled are not read."""

import functools

import jax
import jax.numpy as jnp
import triton
import triton.language as tl
from jax import Array
from triton.language import constexpr, tensor

from k3train.ops.depth_mix.xla import mix_by
from k3train.ops.triton_call import launch


@triton.jit
def mix_over_depth(
    bank: tensor, partial: tensor, query_in: tensor, filled: tensor,
    mixed_out: tensor, logits_out: tensor, scales_out: tensor,
    N: constexpr, S: constexpr, D: constexpr, EPS: constexpr, BLOCK_S: constexpr, BLOCK_D: constexpr,
) -> None:  # fmt: skip
    token = tl.program_id(0).to(tl.int64) * BLOCK_S + tl.arange(0, BLOCK_S)[:, None]
    channel = tl.arange(0, BLOCK_D)[None, :]
    real, query = (token < S) & (channel < D), tl.load(query_in + channel, channel < D, 0.0)
    total, mass = tl.zeros((BLOCK_S, BLOCK_D), tl.float32), tl.zeros((BLOCK_S, 1), tl.float32)
    peak, row = tl.full((BLOCK_S, 1), -1e30, tl.float32), token
    for slot in range(N + 1):
        wanted = tl.load(filled + slot) != 0
        if slot < N:
            x = tl.load(bank + row * D + channel, real & wanted, 0.0).to(tl.float32)
        else:
            x = tl.load(partial + token * D + channel, real & wanted, 0.0).to(tl.float32)
        scale = tl.rsqrt(tl.sum(x * x, 1)[:, None] / D + EPS)
        logit = tl.sum(x * query, 1)[:, None] * scale
        tl.store(logits_out + row, logit, token < S)
        tl.store(scales_out + row, scale, token < S)
        logit = tl.where(wanted, logit, float("-inf"))
        higher = tl.maximum(peak, logit)
        kept, weight = tl.exp(peak - higher), tl.exp(logit - higher)
        total, mass, peak, row = total * kept + x * weight, mass * kept + weight, higher, row + S
    tl.store(mixed_out + token * D + channel, total / mass, real)


def _mix(
    bank: Array, partial: Array, query_D: Array, filled_M: Array, eps: float
) -> tuple[Array, Array, Array]:
    tokens, block = partial.size // len(query_D), triton.next_power_of_2(len(query_D))
    rows = max(2048 // block, 1)
    by_slot = jax.ShapeDtypeStruct((len(filled_M), *partial.shape[:-1]), jnp.float32)
    return launch(
        mix_over_depth,
        *(bank, partial, query_D, filled_M.astype(jnp.int32)),
        out_shape=(partial, by_slot, by_slot),
        grid=triton.cdiv(tokens, rows),
        num_warps=min(max(block // 1024, 4), 16),
        N=len(bank),
        S=tokens,
        D=len(query_D),
        EPS=eps,
        BLOCK_S=rows,
        BLOCK_D=block,
    )


triton_mix = functools.partial(mix_by, _mix)
