"""Attention on TPU with JAX's splash kernels, over keys that are expanded a slab at a time.

Splash's public call hides each query's largest logit, rounds its output, and has no gradient when it gives
the log-sum-exp that joins slabs. So its forward kernel and its backward call are used directly.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jax.experimental.pallas.ops.tpu.splash_attention import splash_attention_kernel as splash
from jax.experimental.pallas.ops.tpu.splash_attention.splash_attention_mask_info import MaskInfo
from jax.tree_util import Partial

from k3train.ops.attention.api import NO_LOGIT, Mask
from k3train.ops.attention.slabs import Kernels, seen_tiles, slab_attention

_LANES = 128
# The backward kernel writes a whole gradient of the queries for each tile of a slab's keys.
_SLAB_TILES = 4


def _settings(tile: int) -> dict[str, Any]:
    return {
        "bq": tile,
        "bkv": tile,
        "bkv_compute": next(size for size in (512, 256, _LANES) if tile % size == 0),
        "mask_value": 2 * NO_LOGIT,
        "mask_function": jnp.greater_equal,
        "attn_logits_soft_cap": None,
        **dict.fromkeys(("q_layout", "k_layout", "v_layout"), splash.QKVLayout.HEAD_DIM_MINOR),
    }


def _precision(dtype: Any) -> Any:
    """Splash names no precision, so float32 would be rounded to bfloat16."""
    return jax.default_matmul_precision("highest" if dtype == jnp.float32 else "bfloat16")


def _scaled(k_BSHK: Array) -> Array:
    """Splash takes no scale."""
    return (k_BSHK.astype(jnp.float32) * k_BSHK.shape[-1] ** -0.5).astype(k_BSHK.dtype)


def _tables(mask: Mask, tile: int, inner: int) -> Any:
    """The tiles that any row needs, for a kernel whose inner loop is over queries (0) or keys (1)."""
    needed = seen_tiles(mask, tile, tile)[0].any(0)
    index = jax.lax.broadcasted_iota(jnp.int32, needed.shape, inner)
    last = jnp.where(needed, index, 0).max(inner, keepdims=True)
    # A skipped step names a tile that is needed anyway, so that it fetches nothing extra.
    fetch = jax.lax.cummin(jnp.where(needed, index, last), inner, reverse=True)
    positions: Any = mask.query_offset + jnp.arange(mask.query_ids_BT.shape[1], dtype=jnp.int32)
    return MaskInfo(fetch[None], None, needed[None].astype(jnp.int32), None, positions)


def _forward_kernel(fetch: Any, needed: Any, *refs: Any) -> None:
    q, k, v, query_ids, key_ids, positions, out, log_mass, peak, running_out, running_peak, mass = refs
    splash.flash_attention_kernel(
        *(fetch, needed, None, q, k, v, query_ids, key_ids, None, None, positions),
        o_scratch_ref=running_out,
        m_scratch_ref=running_peak,
        l_scratch_ref=mass,
        o_ref=out,
        logsumexp_ref=None,
        grid_width=0,  # Splash never reaches its last step, which would discard the peak.
        head_dim_v=v.shape[-1],
        **_settings(q.shape[0]),
    )

    @pl.when(pl.program_id(2) == pl.num_programs(2) - 1)
    def _() -> None:
        largest, total = jnp.maximum(running_peak[...], NO_LOGIT), jnp.maximum(mass[...], 1)
        out[...] = running_out[...] * jnp.where(largest > NO_LOGIT, 1 / total, 0)[:, :1]
        log_mass[...], peak[...] = (largest + jnp.log(total)).T[:1], largest.T[:1]


def _forward(
    tile: int, interpret: bool, q_BTHK: Array, k_BSHK: Array, v_BSHV: Array, mask: Mask
) -> tuple[Array, Array, Array]:
    (rows, length, heads, key_size), value_size = q_BTHK.shape, v_BSHV.shape[-1]

    def by_query(width: int) -> pl.BlockSpec:
        return pl.BlockSpec((None, None, tile, width), lambda n, i, *_: (n // heads, n % heads, i, 0))

    def by_key(width: int) -> pl.BlockSpec:
        return pl.BlockSpec(
            (None, None, tile, width), lambda n, i, j, fetch, _: (n // heads, n % heads, fetch[0, i, j], 0)
        )

    statistic = pl.BlockSpec((None, None, 1, tile), lambda n, i, *_: (n // heads, n % heads, 0, i))
    grid = pltpu.PrefetchScalarGridSpec(
        num_scalar_prefetch=2,
        grid=(rows * heads, length // tile, k_BSHK.shape[1] // tile),
        in_specs=[
            *(by_query(key_size), by_key(key_size), by_key(value_size)),
            pl.BlockSpec((None, tile, _LANES), lambda n, i, *_: (n // heads, i, 0)),
            pl.BlockSpec((None, 1, tile), lambda n, i, j, fetch, _: (n // heads, 0, fetch[0, i, j])),
            pl.BlockSpec((tile, _LANES), lambda n, i, *_: (i, 0)),
        ],
        out_specs=[by_query(value_size), statistic, statistic],
        scratch_shapes=[pltpu.VMEM((tile, width), jnp.float32) for width in (value_size, _LANES, _LANES)],
    )
    tables, shapes = _tables(mask, tile, inner=1), [(length, value_size), (1, length), (1, length)]
    qkv = (x.swapaxes(1, 2) for x in (q_BTHK, _scaled(k_BSHK), v_BSHV))
    query_ids, positions = (x[..., None].repeat(_LANES, -1) for x in (mask.query_ids_BT, tables.q_sequence))
    with _precision(q_BTHK.dtype):
        out_BHTV, log_mass, peak = pl.pallas_call(
            _forward_kernel,
            out_shape=[jax.ShapeDtypeStruct((rows, heads, *shape), jnp.float32) for shape in shapes],
            grid_spec=grid,
            compiler_params=pltpu.CompilerParams(dimension_semantics=("parallel", "parallel", "arbitrary")),
            interpret=interpret,
            name="splash_forward",
        )(tables.data_next, tables.block_mask, *qkv, query_ids, mask.key_ids_BS[:, None], positions)
    return out_BHTV.swapaxes(1, 2), log_mass[:, :, 0], peak[:, :, 0]


def _backward(
    tile: int, interpret: bool, q_BTHK: Array, k_BSHK: Array, v_BSHV: Array, mask: Mask, *rest: Array
) -> tuple[Array, Array, Array]:
    tables, (d_out_BTHV, log_mass_BHT, shift_BHT) = _tables(mask, tile, inner=0), rest

    def one_head(arrays: tuple[Array, ...], ids: splash.SegmentIds) -> tuple[Array, ...]:
        q, k, v, d_out, log_mass, shift = (x[None] for x in arrays)
        gradients = splash._splash_attention_bwd_dkv(
            *(q, k, v, ids, None, log_mass, d_out, shift),
            is_mqa=False,
            mask_info=tables,
            use_fused_bwd_kernel=True,
            interpret=interpret,
            **_settings(tile),
        )
        return tuple(x[0] for x in gradients)

    arrays = (
        *(x.swapaxes(1, 2) for x in (q_BTHK, _scaled(k_BSHK), v_BSHV, d_out_BTHV)),
        log_mass_BHT,
        shift_BHT,
    )
    # Splash's own loop over heads is marked serial, which would leave one of a v5p's two cores idle.
    every_head = jax.vmap(jax.vmap(one_head), (1, None), 2)
    with _precision(q_BTHK.dtype):
        dq, dk, dv = every_head(arrays, splash.SegmentIds(mask.query_ids_BT, mask.key_ids_BS))
    return dq.astype(jnp.float32), _scaled(dk), dv


def splash_attention(
    q_BTHK: Array, keys: Any, expand: Partial, mask: Mask, block: int | None = None, interpret: bool = False
) -> tuple[Array, Array]:
    """`attention` as TPU kernels, which with `interpret` run on any device."""
    largest = 1024 if q_BTHK.dtype == jnp.bfloat16 else 512  # What fits a v5p's 16 MiB of VMEM.
    tile = pl.cdiv(min(q_BTHK.shape[1], largest, block or largest), _LANES) * _LANES
    kernels = Kernels(
        functools.partial(_forward, tile, interpret), functools.partial(_backward, tile, interpret), tile
    )
    return slab_attention(kernels, q_BTHK, keys, expand, mask, block or _SLAB_TILES * largest)
