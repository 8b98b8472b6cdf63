import jax
import jax.numpy as jnp
import numpy as np
import pytest

from k3train.ops.attention.xla import blockwise_attention
from k3train.ops.cross_entropy import target_log_probs
from tests.toys import segments
from tests.vectors import error


def expand(weights, latent):
    return tuple(jnp.einsum("bsl,lhc->bshc", latent, w) for w in weights)


def square_attention(q, latent, weights, ids, offset):
    k, v = expand(weights, latent)
    queries = np.s_[offset : offset + q.shape[1]]
    visible = ((ids[:, :, None] == ids[:, None, :]) & np.tri(ids.shape[1], dtype=bool))[:, queries, None]
    logits = jnp.where(visible, jnp.einsum("bthc,bshc->bths", q, k) / np.sqrt(q.shape[-1]), -jnp.inf)
    return jnp.einsum("bths,bshc->bthc", jax.nn.softmax(logits), v), logits.max(-1)


@pytest.mark.parametrize(("offset", "length", "block"), [(0, 45, 8), (0, 45, 45), (15, 15, 4)])
def test_blockwise_attention_equals_the_square_matrix(offset, length, block):
    rng = np.random.default_rng(0)
    shapes = (2, length, 3, 6), (2, 45, 7), (7, 3, 6), (7, 3, 5), (2, length, 3, 5)
    q, latent, w_k, w_v, cotangent = (rng.standard_normal(shape, np.float32) for shape in shapes)
    ids = segments([1, 2, 20, 3, 19], [18, 9, 10], length=45)

    def blockwise(q, latent, weights, ids, offset):
        return blockwise_attention(
            q, latent, expand, weights, ids[:, offset:][:, :length], ids, offset, block
        )

    def everything(attention):
        out, pull_back, peak = jax.vjp(
            lambda *x: attention(*x, ids, offset), q, latent, (w_k, w_v), has_aux=True
        )
        return jax.tree.leaves((out, peak, pull_back(cotangent)))

    run = jax.jit(everything, static_argnums=0)
    for got, want in zip(run(blockwise), run(square_attention), strict=True):
        assert error(got, want) < 1e-5


def test_chunked_log_probs_equal_the_full_softmax():
    rng = np.random.default_rng(0)
    hidden, head, weights = (rng.standard_normal(shape, np.float32) for shape in ((37, 8), (8, 50), (37,)))
    targets = rng.integers(0, 50, 37)
    got = jax.value_and_grad(lambda x: target_log_probs(*x, targets, chunk=16) @ weights)((hidden, head))
    want = jax.value_and_grad(lambda x: jax.nn.log_softmax(x[0] @ x[1])[np.arange(37), targets] @ weights)
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(want((hidden, head))), strict=True):
        assert error(a, b) < 1e-5
