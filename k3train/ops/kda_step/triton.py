"""The decoding step as one kernel, in float32. A program takes one head of one row."""

import jax
import jax.numpy as jnp
import triton
import triton.language as tl
from jax import Array
from triton.language import constexpr, tensor

from k3train.ops.elementwise import L2_EPS
from k3train.ops.kda.triton_tiles import opening
from k3train.ops.kda_step.api import State, Token
from k3train.ops.triton_call import launch

_L2_EPS = constexpr(L2_EPS)


@triton.jit
def _convolved(
    qkv_in: tensor, tail_in: tensor, taps_in: tensor, tail_out: tensor, real: tensor,
    PART: constexpr, H: constexpr, K: constexpr, TAPS: constexpr, BLOCK: constexpr,
) -> tensor:  # fmt: skip
    """This head's q, k or v after SiLU. It also moves that part of the tail on."""
    row, inside, width = tl.program_id(0).to(tl.int64) // H, tl.arange(0, BLOCK) < K, 3 * H * K
    channel = (PART * H + tl.program_id(0) % H) * K + tl.arange(0, BLOCK)
    later = tl.load(qkv_in + row * width + channel, inside, 0.0)
    z = later.to(tl.float32) * tl.load(taps_in + (TAPS - 1) * width + channel, inside, 0.0)
    for tap in tl.static_range(TAPS - 2, -1, -1):
        place = (row * (TAPS - 1) + tap) * width + channel
        x = tl.load(tail_in + place, inside, 0.0)
        z += x.to(tl.float32) * tl.load(taps_in + tap * width + channel, inside, 0.0)
        tl.store(tail_out + place, tl.where(real, later, x), inside)
        later = x
    return z * tl.sigmoid(z)


@triton.jit
def kda_step(
    qkv_in: tensor, f_in: tensor, rate_in: tensor, bias_in: tensor, beta_in: tensor, gate_in: tensor,
    real_in: tensor, taps_in: tensor, gain_in: tensor, state_in: tensor, tail_in: tensor,
    y_out: tensor, state_out: tensor, tail_out: tensor,
    H: constexpr, K: constexpr, TAPS: constexpr, FLOOR: constexpr, EPS: constexpr, BLOCK: constexpr,
) -> None:  # fmt: skip
    lane, channel = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    real, inside = tl.load(real_in + lane // H) != 0, channel < K
    own, of_head = lane * K + channel, lane % H * K + channel
    q = _convolved(qkv_in, tail_in, taps_in, tail_out, real, 0, H, K, TAPS, BLOCK)
    k = _convolved(qkv_in, tail_in, taps_in, tail_out, real, 1, H, K, TAPS, BLOCK)
    v = _convolved(qkv_in, tail_in, taps_in, tail_out, real, 2, H, K, TAPS, BLOCK)
    q *= tl.rsqrt(tl.sum(q * q) + _L2_EPS) * K**-0.5
    k *= tl.rsqrt(tl.sum(k * k) + _L2_EPS)
    f = tl.load(f_in + own, inside, 0.0).to(tl.float32) + tl.load(bias_in + of_head, inside, 0.0)
    decay = tl.where(real, tl.exp(FLOOR * opening(f * tl.load(rate_in + of_head, inside, 0.0))), 1.0)

    places, held = own[:, None] * K + channel[None, :], inside[:, None] & inside[None, :]
    state = tl.load(state_in + places, held, 0.0) * decay[:, None]
    error = tl.where(real, tl.load(beta_in + lane), 0.0) * (v - tl.sum(k[:, None] * state, 0))
    state += k[:, None] * error[None, :]
    tl.store(state_out + places, state, held)
    o = tl.sum(q[:, None] * state, 0)
    o *= tl.rsqrt(tl.sum(o * o) / K + EPS) * tl.load(gain_in + channel, inside, 0.0)
    tl.store(y_out + own, o * tl.sigmoid(tl.load(gate_in + own, inside, 0.0).to(tl.float32)), inside)


def triton_step(
    token: Token, state: State, taps_WHK: Array, gain_K: Array, eps: float
) -> tuple[Array, State]:
    """`kda_step` for NVIDIA GPUs. The state is read once and written once, in place."""
    qkv_B1HK, decay, beta_B1H, gate_B1HK, real_B1 = token
    (rows, _, heads, size), taps = gate_B1HK.shape, len(taps_WHK)
    tail = state.tail_BWHK if taps > 1 else jnp.zeros(1, qkv_B1HK.dtype)  # An empty array has no address.
    y_B1HK, s_BHKV, tail = launch(
        kda_step,
        *(qkv_B1HK, *jax.tree.leaves(decay), beta_B1H, gate_B1HK, real_B1.astype(jnp.int32)),
        *(taps_WHK, gain_K, state.s_BHKV, tail),
        out_shape=(gate_B1HK, state.s_BHKV, tail),
        grid=rows * heads,
        num_warps=8 if size > 64 else 4,
        aliases={9: 1},
        H=heads,
        K=size,
        TAPS=taps,
        FLOOR=float(decay.floor),
        EPS=eps,
        BLOCK=triton.next_power_of_2(size),
    )
    return y_B1HK, State(s_BHKV, tail if taps > 1 else state.tail_BWHK)
