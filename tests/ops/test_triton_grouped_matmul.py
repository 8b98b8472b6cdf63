import jax
import jax.numpy as jnp
import numpy as np
import pytest

from k3train.ops.grouped_matmul.tiles import sort_into_tiles
from tests.vectors import error

pytest.importorskip("triton")

from k3train.ops.grouped_matmul import triton as grouped_matmul


@pytest.fixture
def backend():
    return grouped_matmul.triton_grouped_matmul


def assert_matches(backend, sizes, tile, width, out):
    """`sizes` counts each expert's rows, and last the rows of no expert. Empty tiles hold NaN."""
    rng, experts = np.random.default_rng(0), len(sizes) - 1
    chosen = np.repeat(np.arange(len(sizes), dtype=np.int32), sizes)[:, None]
    tiles = jax.jit(sort_into_tiles, static_argnums=(1, 2))(chosen, experts, tile)
    shapes = (*tiles.row_of_slot_NT.shape, width), (experts, width, out), (*tiles.row_of_slot_NT.shape, out)
    x, w, dy = (rng.standard_normal(shape, np.float32) for shape in shapes)
    used, expert_N = int(tiles.used), np.asarray(tiles.expert_N)
    x[used:] = dy[used:] = np.nan

    want = y, dx, dw = [np.zeros(like.shape) for like in (dy, x, w)]
    for n, e in enumerate(expert_N[:used]):
        y[n], dx[n] = x[n] @ np.float64(w[e]), dy[n] @ np.float64(w[e]).T
        dw[e] += np.float64(x[n]).T @ dy[n]

    @jax.jit
    def everything(x, w, dy, tiles):
        y, pull_back = jax.vjp(lambda x, w: backend(x, w, tiles), x, w)
        return y, *pull_back(dy)

    got = y, dx, dw = [np.asarray(a) for a in everything(x, w, dy, tiles)]
    for a, b in zip(got, want, strict=True):
        assert error(a, b) < 1e-5
    assert not y[used:].any() and not dx[used:].any()
    assert not dw[np.equal(sizes[:-1], 0)].any()


def test_the_largest_tile(backend):
    assert_matches(backend, [1, 513, 0], 512, 3, 3)


@pytest.mark.parametrize("tiling", [0, *(pytest.param(x, marks=pytest.mark.long) for x in (1, 2))])
def test_the_blocks_that_bfloat16_uses(backend, monkeypatch, tiling):
    blocks = grouped_matmul.blocks_of
    monkeypatch.setattr(
        grouped_matmul, "blocks_of", lambda _, __, *sides: blocks(jnp.bfloat16, tiling, *sides)
    )
    assert_matches(backend, [257, 0, 5, 0], 256, 140, 500)
