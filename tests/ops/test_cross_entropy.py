import jax
import numpy as np

from k3train.ops.cross_entropy import target_log_probs
from tests.vectors import error


def test_chunked_log_probs_equal_the_full_softmax():
    rng = np.random.default_rng(0)
    hidden, head, weights = (rng.standard_normal(shape, np.float32) for shape in ((37, 8), (8, 50), (37,)))
    targets = rng.integers(0, 50, 37)
    got = jax.value_and_grad(lambda x: target_log_probs(*x, targets, chunk=16) @ weights)((hidden, head))
    want = jax.value_and_grad(lambda x: jax.nn.log_softmax(x[0] @ x[1])[np.arange(37), targets] @ weights)
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(want((hidden, head))), strict=True):
        assert error(a, b) < 1e-5
