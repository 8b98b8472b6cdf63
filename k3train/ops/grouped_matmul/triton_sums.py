"""`sum_by_token` as a gather that skips absent pairs. It sums in float32, and needs no atomics."""

import jax
import jax.numpy as jnp
import triton
import triton.language as tl
from jax import Array
from triton.language import constexpr, tensor

from k3train.ops.grouped_matmul.tiles import Tiles
from k3train.ops.triton_call import launch

_BLOCK = 4096


@triton.jit
def sum_slots(
    y: tensor, slots: tensor, sums: tensor,
    SLOTS: constexpr, S: constexpr, K: constexpr, L: constexpr, ROWS: constexpr, COLUMNS: constexpr,
) -> None:  # fmt: skip
    token = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for pair in range(K):
        slot = tl.load(slots + token * K + pair, token < S, SLOTS).to(tl.int64)
        if tl.min(slot) < SLOTS:
            total += tl.load(y + slot * L + column, (slot < SLOTS) & (column < L), 0.0).to(tl.float32)
    tl.store(sums + token * L + column, total, (token < S) & (column < L))


def triton_sums(y_NTL: Array, tiles: Tiles) -> Array:
    (tokens, pairs), width = tiles.slot_SK.shape, y_NTL.shape[-1]
    columns = min(triton.next_power_of_2(width), _BLOCK)
    return launch(
        sum_slots,
        *(y_NTL, tiles.slot_SK.astype(jnp.int32)),
        out_shape=jax.ShapeDtypeStruct((tokens, width), y_NTL.dtype),
        grid=(triton.cdiv(tokens, _BLOCK // columns), triton.cdiv(width, columns)),
        SLOTS=y_NTL.size // width,
        S=tokens,
        K=pairs,
        L=width,
        ROWS=_BLOCK // columns,
        COLUMNS=columns,
    )
