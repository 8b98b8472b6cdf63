"""Small models and batches whose every weight and boundary matters."""

import jax
import numpy as np

from k3train.config.files import load_config
from k3train.core.params import variables
from k3train.data.batch import Batch

UNSHARDED = {f"mesh__{key}": 1 for key in ("stage", "interleave", "expert", "context")} | {
    "train__microbatches": 1,
    "compute__offload_activations": False,
}


def config(preset="smoke", **overrides):
    """`train__steps=3` sets `train.steps`."""
    return load_config(preset, {key.replace("__", "."): str(value) for key, value in overrides.items()})


def random_weights(model, seed=0):
    """Unlike a fresh model's, with no zero queries, unit gains or negligible branches."""
    rng, weights = np.random.default_rng(seed), {}
    for path, node in variables(model).items():
        noise, spec = rng.standard_normal(node.get_value().shape), getattr(node, "spec", None)
        if spec is None:
            noise *= 0.05
        elif spec.dtype == "uint8":
            low, high = (0, 256) if spec.matrix else (122, 125)
            weights[path] = rng.integers(low, high, noise.shape, np.uint8)
            continue
        elif spec.matrix or path == "lm_head":
            noise /= np.sqrt(spec.shape[spec.matrix[0] if spec.matrix else 0])
        elif spec.init == "decay_bias":
            noise -= 3
        elif path != "embed_tokens":
            noise = noise * 0.3 + (spec.scale if spec.init == "constant" else 0)
        weights[path] = noise.astype(node.get_value().dtype)
    return weights


def random_state(program, seed=0):
    """Made on the host, so that nothing is compiled."""
    weights, zeros = random_weights(program.model, seed), program.abstract_state
    zeros = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), zeros)
    own = {name: {path: weights[path] for path in getattr(zeros, name)} for name in ("params", "biases")}
    return jax.device_put(zeros._replace(**own), program.state_shardings)


def segments(*rows, length):
    """Segment ids from each row's document lengths. What is left of a row is padding."""
    ids = [np.repeat(np.arange(1, len(row) + 1), row) for row in rows]
    return np.stack([np.pad(row, (0, length - len(row))) for row in ids]).astype(np.int32)


def random_batch(rows, length, vocabulary, seed=0):
    """Packed rows, each with a different amount of padding."""
    rng = np.random.default_rng(seed)
    tokens = rng.integers(0, vocabulary, (rows, length + 1), dtype=np.int32)
    ids = 1 + np.cumsum(rng.random((rows, length + 1)) < 0.08, axis=1, dtype=np.int32)
    ids *= np.arange(length + 1) < length + 1 - rng.integers(0, length // 2, (rows, 1))
    weights = (ids[:, :-1] == ids[:, 1:]) & (ids[:, 1:] != 0)
    return Batch(tokens[:, :-1], tokens[:, 1:], ids[:, :-1], weights.astype(np.float32))
