"""What `test_backends.py` leaves of the Triton attention kernels: tilings, and what they skip."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from k3train.ops.attention.api import Mask
from k3train.ops.attention.slabs import seen_tiles
from tests.ops.test_backends import on_one_row, square
from tests.toys import segments
from tests.vectors import error

pytest.importorskip("triton")

from k3train.ops.attention import triton as attention
from k3train.ops.triton_call import compute_capability


@pytest.fixture
def backend():
    return attention.triton_attention


def inputs(ids, length, heads=2, key_size=6, value_size=5):
    rng, (rows, total) = np.random.default_rng(0), ids.shape
    shapes = (rows, length, heads, key_size), (rows, total, 7), (7, heads, key_size), (7, heads, value_size)
    q, latent, w_k, w_v = (rng.standard_normal(shape, np.float32) for shape in shapes)
    return (q, latent, (w_k / 2, w_v)), rng.standard_normal((rows, length, heads, value_size), np.float32)


def everything(attend, arrays, cotangent, ids, offset):
    """The output, the largest logits, and the gradients of queries, latents and both weights."""
    out, pull_back, peak = jax.vjp(lambda *x: attend(*x, ids, offset), *arrays, has_aux=True)
    return jax.tree.leaves((out, peak, pull_back(cotangent)))


def assert_matches(attend, arrays, cotangent, ids, offset=0):
    got = jax.jit(everything, static_argnums=0)(attend, arrays, cotangent, ids, offset)
    want = jax.jit(everything, static_argnums=(0, 4))(square, arrays, cotangent, ids, offset)
    for a, b in zip(got, want, strict=True):
        assert error(a, b) < 1e-5


@pytest.mark.parametrize(
    ("ids", "offset", "length", "block"),
    [
        pytest.param(np.repeat([[1, 0, 1]], [70, 40, 70], axis=1), 110, 70, None, id="a cache with a gap"),
        pytest.param(segments([1], length=1), 0, 1, None, id="one token"),
    ],
)
def test_values_and_gradients_equal_the_square_matrix(backend, ids, offset, length, block):
    assert_matches(on_one_row(backend, block), *inputs(ids, length), ids, offset)


def test_k3s_head_sizes(backend):
    ids = segments([19], length=19)
    assert_matches(on_one_row(backend), *inputs(ids, 19, 1, 192, 128), ids)


def test_large_and_negative_logits(backend):
    """Head 0 is hot, and all of head 1's logits are far below zero."""
    ids = segments([40], length=40)
    (q, latent, (w_k, w_v)), cotangent = inputs(ids, 40)
    q, latent, w_k = np.abs(q) * np.float32([[4], [-4]]), np.abs(latent), np.abs(w_k)
    assert_matches(on_one_row(backend, 32), (q, latent, (w_k, w_v)), cotangent, ids)


def test_what_no_query_sees_is_never_read(backend):
    """An earlier document and later keys hold NaN: tiles of the slab that is seen, and whole slabs."""
    ids = segments([384, 384], length=768)
    (q, latent, weights), cotangent = inputs(ids, 128, heads=1)
    seen = np.s_[:, 384:512]
    poisoned = np.full_like(latent, np.nan)
    poisoned[seen] = latent[seen]
    run = jax.jit(everything, static_argnums=0)
    got = run(on_one_row(backend, 256), (q, poisoned, weights), cotangent, ids, 384)
    want = everything(square, (q, latent[seen], weights), cotangent, ids[seen], 0)
    assert not np.asarray(got[3])[:, :384].any() and not np.asarray(got[3])[:, 512:].any()
    for a, b in zip((*got[:3], got[3][seen]), want[:4], strict=True):
        assert error(a, b) < 1e-5


@pytest.mark.parametrize(
    ("capability", "tiling"), [(90, 0), *(pytest.param(80, x, marks=pytest.mark.long) for x in range(3))]
)
def test_the_tiles_that_bfloat16_uses(backend, capability, tiling, monkeypatch):
    with compute_capability(capability):
        tilings = attention._tilings(jnp.dtype(jnp.bfloat16), 320, tiling)
    monkeypatch.setattr(attention, "_tilings", lambda *_: tilings)
    ids = segments([70, 410], length=500)
    assert_matches(on_one_row(backend), *inputs(ids, 500, heads=1), ids)


@given(st.lists(st.tuples(st.integers(0, 3), st.integers(1, 20)), min_size=1), st.integers(-30, 50))
def test_the_visits_cover_every_visible_pair_and_skip_the_mask_only_where_it_is_idle(runs, offset):
    ids = np.resize(np.repeat(*np.int32(runs).T), (1, 48))
    own = np.roll(ids, -offset)[:, :24]
    visible = (own[0, :, None] == ids) & (offset + np.arange(24)[:, None] >= np.arange(48))
    visible = visible.reshape(6, 4, 8, 6)
    visits = planned(Mask(own, ids, np.int32(offset)))[0]
    for i, (start, stop, clear, count) in enumerate(np.asarray(visits)):
        assert not visible[i, :, :start].any() and not visible[i, :, stop:].any()
        assert visible[i, :, clear : clear + count].all()
        assert count == 0 or start <= clear <= stop - count


@jax.jit
def planned(mask):
    return attention._visits(*seen_tiles(mask, 4, 6))


def test_padding_does_not_make_a_tile_visit_earlier_documents():
    ids = segments([12, 12, 22], length=48)
    np.testing.assert_array_equal(planned(Mask(ids, ids, np.int32(0)))[0, -2:], [[4, 8, 4, 2], [4, 8, 8, 0]])
