import jax
import numpy as np
import scipy.special

from k3train.ops.cross_entropy import logsumexp_in_one_pass, target_log_probs
from tests.vectors import error


def test_chunked_log_probs_equal_the_full_softmax():
    rng = np.random.default_rng(0)
    hidden, head, weights = (rng.standard_normal(shape, np.float32) for shape in ((37, 8), (8, 50), (37,)))
    targets = rng.integers(0, 50, 37)
    got = jax.value_and_grad(lambda x: target_log_probs(*x, targets, chunk=16) @ weights)((hidden, head))
    want = jax.value_and_grad(lambda x: jax.nn.log_softmax(x[0] @ x[1])[np.arange(37), targets] @ weights)
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(want((hidden, head))), strict=True):
        assert error(a, b) < 1e-5


def test_a_gpus_one_pass_gives_the_log_of_the_sum_at_any_scale_and_hides_no_nan():
    sizes = np.float32([[1e-3], [1], [1e4], [1], [1]])
    logits = np.random.default_rng(0).standard_normal((5, 3000), np.float32) * sizes - 300
    logits[3, :99], logits[4, 7] = -np.inf, np.nan
    np.testing.assert_allclose(logsumexp_in_one_pass(logits), scipy.special.logsumexp(logits, 1), 1e-6)
