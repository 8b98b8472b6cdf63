"""A training loop of your own: python examples/loop.py TEXT_FILE OUT [STEPS]"""

import pathlib
import sys

import jax
import numpy as np
import optax
from flax import nnx

import k3train

ROWS, LENGTH = 8, 64
optimizer = optax.adamw(3e-3)


@jax.jit
def step(model, moments, ids):
    structure, params, biases = nnx.split(model, nnx.Param, ...)

    def loss_of(params):
        logits, stats = nnx.merge(structure, params, biases)(ids[:, :-1], return_stats=True)
        return optax.softmax_cross_entropy_with_integer_labels(logits, ids[:, 1:]).mean(), stats

    (loss, stats), grads = jax.value_and_grad(loss_of, has_aux=True)(params)
    updates, moments = optimizer.update(grads, moments, params)
    model = nnx.merge(structure, optax.apply_updates(params, updates), biases)
    # The routers' biases have no gradient. Without this, a few experts soon take all the tokens.
    return k3train.update_router_biases(model, stats), moments, loss


def main(text_file, out, steps=100):
    text, rng = np.frombuffer(pathlib.Path(text_file).read_bytes(), np.uint8), np.random.default_rng(0)
    model = k3train.build("smoke")  # Its tokens are bytes.
    moments = optimizer.init(nnx.state(model, nnx.Param))
    for number in range(1, int(steps) + 1):
        starts = rng.integers(len(text) - LENGTH, size=(ROWS, 1))
        model, moments, loss = step(model, moments, text[starts + np.arange(LENGTH + 1)].astype(np.int32))
        print(f"step {number}: loss {loss:.3f}")
    k3train.save(model, out)


if __name__ == "__main__":
    main(*sys.argv[1:])
