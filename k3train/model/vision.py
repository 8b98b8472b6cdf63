"""MoonViT-V2 and its projector.

Patches come in quads `Q`: the 2 x 2 of one frame that go into one token. Each quad has a `grid`: its item's
frames, height and width in patches, and the token's number in the item. Nothing else says where a patch is.
"""

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from k3train.config.vision import VisionConfig
from k3train.core.params import ParamSpec, matrix, param, stack, vector
from k3train.model.setup import Setup
from k3train.ops.attention.api import Mask, attention
from k3train.ops.elementwise import cheap, rms_norm
from k3train.ops.matmul import project

# The release builds the tower's norms with PyTorch's default.
EPS = 2.0**-23
_STD, _BASE = 0.02, 10_000.0


def coordinates(grids: Array) -> tuple[Array, Array]:
    """`[..., 4]`: the rows and the columns of a quad's patches."""
    down, across = jnp.divmod(grids[..., 3:], jnp.maximum(grids[..., 2:3] // 2, 1))
    return 2 * down + jnp.array([0, 0, 1, 1]), 2 * across + jnp.array([0, 1, 0, 1])


def _bilinear(index: Array, count: Array, size: int) -> Array:
    """`[..., size]`: how place `index` of `count` reads a table's axis. There is no antialiasing."""
    source = jnp.clip((index + 0.5) * size / jnp.maximum(count, 1) - 0.5, 0, size - 1)
    return jnp.maximum(1 - jnp.abs(source[..., None] - jnp.arange(size)), 0)


def _frequencies(count: int) -> Array:
    return _BASE ** (-jnp.arange(count) / count)


def _rotate(x_Q4HK: Array, grids_Q4: Array) -> Array:
    """2D RoPE: adjacent channels are pairs, which turn by the column and by the row alternately."""
    places = jnp.stack(coordinates(grids_Q4)[::-1], axis=-1)[:, :, None, None]
    angles = (places * _frequencies(x_Q4HK.shape[-1] // 4)[:, None]).reshape(len(grids_Q4), 4, 1, -1)
    a, b, cos, sin = x_Q4HK[..., ::2], x_Q4HK[..., 1::2], jnp.cos(angles), jnp.sin(angles)
    turned = jnp.stack([a * cos - b * sin, a * sin + b * cos], axis=-1)
    return turned.reshape(x_Q4HK.shape).astype(x_Q4HK.dtype)


def _attend(q: Array, k: Array, v: Array, items_Q: Array, setup: Setup, tile: int) -> Array:
    """Each patch sees all those of its item. XLA's backend takes `tile` quads at a time."""
    q_BTHK, k_BSHK, v_BSHV = (x.reshape(1, -1, *x.shape[2:]) for x in (q, k, v))
    ids_BT, impl = items_Q.repeat(4)[None], setup.compute.attention
    block = 4 * tile if impl in ("auto", "xla") else None
    # Queries that are placed after every key see them all.
    after, as_they_are = ids_BT.shape[1], jax.tree_util.Partial(tuple)
    o_BTHV, _ = attention(
        q_BTHK, (k_BSHK, v_BSHV), as_they_are, Mask(ids_BT, ids_BT, after), block, impl=impl
    )
    return o_BTHV.reshape(len(q), 4, -1).astype(q.dtype)


class Block(nnx.Module):
    """x += wo attention(rope(q), rope(k), v) of norm(x),    x += fc1 gelu(fc0 norm(x))"""

    def __init__(self, cfg: VisionConfig) -> None:
        width, inner, heads = cfg.vt_hidden_size, cfg.vt_intermediate_size, cfg.vt_num_attention_heads
        self.norm0, self.norm1 = (vector(1.0, embed=width) for _ in range(2))
        self.wqkv = matrix(_STD, embed=width, heads=3 * heads, channel=cfg.qkv_hidden_size // heads)
        self.wo = matrix(_STD, inner=cfg.qkv_hidden_size, embed=width)
        self.fc0 = matrix((2 / width) ** 0.5, embed=width, inner=inner)
        self.fc1 = matrix((2 / inner) ** 0.5, inner=inner, embed=width)

    def __call__(self, x_Q4D: Array, grids_Q4: Array, items_Q: Array, setup: Setup, tile: int) -> Array:
        q, k, v = jnp.split(project(rms_norm(x_Q4D, self.norm0[...], EPS), self.wqkv[...]), 3, axis=2)
        mixed = _attend(_rotate(q, grids_Q4), _rotate(k, grids_Q4), v, items_Q, setup, tile)
        x_Q4D += project(mixed, self.wo[...])
        inner = cheap(jax.nn.gelu)(project(rms_norm(x_Q4D, self.norm1[...], EPS), self.fc0[...]))
        return x_Q4D + project(inner, self.fc1[...])


class Tower(nnx.Module):
    """`embed`, then each of the `blocks`, then `merge`."""

    def __init__(self, cfg: VisionConfig) -> None:
        width, table = cfg.vt_hidden_size, (cfg.init_pos_emb_height, cfg.init_pos_emb_width)
        self.proj = param(ParamSpec((cfg.quad_size // 4, width), ("inner", "embed"), "normal", _STD))
        self.pos_emb = param(ParamSpec((*table, width), ("row", "column", "embed"), "normal", 1.0))
        self.blocks = stack(Block(cfg), cfg.vt_num_hidden_layers)
        self.final_layernorm = vector(1.0, embed=width)

    def embed(self, pixels_QI: Array, grids_Q4: Array, frame_Q: Array, setup: Setup) -> Array:
        """`pixels` are bytes, or already from -1 to 1."""
        proj, table = self.proj[...], self.pos_emb[...]
        if pixels_QI.dtype == jnp.uint8:
            pixels_QI = pixels_QI / 127.5 - 1
        x_Q4D = project(pixels_QI.reshape(len(pixels_QI), 4, -1).astype(setup.dtype), proj)
        rows, columns = coordinates(grids_Q4)
        down = _bilinear(rows, grids_Q4[:, 1:2], table.shape[0])
        across = _bilinear(columns, grids_Q4[:, 2:3], table.shape[1])
        weights = (down[..., None] * across[..., None, :]).reshape(*rows.shape, -1).astype(setup.dtype)
        angles = frame_Q[:, None] * _frequencies(x_Q4D.shape[-1] // 2)
        time_QD = jnp.concatenate([jnp.sin(angles), jnp.cos(angles)], axis=-1) * (grids_Q4[:, :1] > 1)
        x_Q4D += project(weights, table.reshape(-1, table.shape[-1]))
        return x_Q4D + time_QD[:, None].astype(setup.dtype)

    def merge(self, x_Q4D: Array) -> Array:
        """After the blocks: each quad's four outputs side by side."""
        return rms_norm(x_Q4D, self.final_layernorm[...], EPS).reshape(len(x_Q4D), -1)


class Projector(nnx.Module):
    def __init__(self, cfg: VisionConfig, text_width: int) -> None:
        self.eps, merged = cfg.projector_ln_eps, 4 * cfg.vt_hidden_size
        self.proj0 = matrix((2 / merged) ** 0.5, embed=merged, inner=merged)
        self.proj2 = matrix((2 / merged) ** 0.5, inner=merged, embed=text_width)
        self.post_norm = vector(1.0, embed=text_width)

    def __call__(self, merged: Array) -> Array:
        inner = jax.nn.gelu(project(merged, self.proj0[...]), approximate=False)
        return rms_norm(project(inner, self.proj2[...]), self.post_norm[...], self.eps)


class Vision(nnx.Module):
    """A token's embedding is `projector` of the mean of `tower`'s outputs over its frames."""

    def __init__(self, cfg: VisionConfig, text_width: int) -> None:
        self.cfg, self.tower, self.projector = cfg, Tower(cfg), Projector(cfg, text_width)
