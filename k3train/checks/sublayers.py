"""Holds a user's sub-layer to what training and decoding assume, and would not notice the lack of."""

import contextlib
from collections.abc import Iterator

import jax
import numpy as np

from k3train.checks.equivalence import Check
from k3train.config.model import ModelConfig
from k3train.core.params import fill, initialize
from k3train.errors import InputError
from k3train.execution.stack import trace_sublayer
from k3train.model.k3 import sublayer
from k3train.model.setup import Setup, Tokens
from k3train.model.sublayer import Sublayer

# Each of two rows' real tokens in each call: long and short pieces, with and without padding, and none.
_PIECES = ((20, 7), (1, 0), (0, 1), (2, 15), (1, 1))
_LENGTH, _CUT = 24, 13


def _decoded(module: Sublayer, x_BTD: np.ndarray) -> np.ndarray:
    cache, done_B, y_BTD = module.empty_cache(2, _LENGTH + 8, x_BTD.dtype), np.zeros(2, int), 0 * x_BTD
    for counts in _PIECES:
        rows, places = np.nonzero(real_BT := np.arange(max(counts)) < np.array(counts)[:, None])
        piece_BTD = np.ones((*real_BT.shape, x_BTD.shape[-1]), x_BTD.dtype)
        piece_BTD[rows, places] = x_BTD[rows, done_B[rows] + places]
        tokens = Tokens(jax.numpy.asarray(real_BT, int), Setup(), done_B)
        found_BTD, cache = jax.jit(type(module).decode)(module, piece_BTD, tokens, cache)
        y_BTD[rows, done_B[rows] + places], done_B = np.asarray(found_BTD)[rows, places], done_B + counts
    return y_BTD


def check_sublayer(cfg: ModelConfig, kind: str) -> Iterator[Check]:
    trace_sublayer(cfg, kind)
    rng, module = np.random.default_rng(0), sublayer(cfg, kind)
    # With noise, as a weight that starts at zero could hide a fault.
    fresh = jax.jit(lambda: initialize(module, jax.random.key(0)))()
    module = fill(module, {path: x + rng.normal(0, 0.02, x.shape).astype("f4") for path, x in fresh.items()})
    x_BTD, other_BTD = rng.standard_normal((2, 2, _LENGTH, cfg.hidden_size), np.float32)
    early_T = np.arange(_LENGTH) < _CUT
    one_BT, two_BT = np.ones((2, _LENGTH), np.int32), np.tile(2 - early_T, (2, 1)).astype(np.int32)
    forward = jax.jit(lambda module, x, ids: module(x, Tokens(ids, Setup()))[0])

    def check(name: str, got: np.ndarray, ids_BT: np.ndarray, where: np.ndarray | slice) -> Check:
        want = np.asarray(forward(module, x_BTD, ids_BT))[:, where]
        error = np.abs(np.asarray(got)[:, where] - want).max() / max(np.abs(want).max(), 1e-30)
        return Check(f"{kind}: {name}", float(error), 1e-4)

    for name, ids_BT, kept_T in (
        ("sees later tokens", one_BT, early_T),
        ("sees other documents", two_BT, ~early_T),
    ):
        yield check(
            name, forward(module, np.where(kept_T[:, None], x_BTD, other_BTD), ids_BT), ids_BT, kept_T
        )
    with contextlib.suppress(InputError):  # It need not decode.
        yield check("decoding against the full pass", _decoded(module, x_BTD), one_BT, slice(None))
