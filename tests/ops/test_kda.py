import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from k3train.ops import chunk_kda
from k3train.ops.kda.api import Operands
from k3train.ops.kda.chunk import block_inverse
from k3train.ops.kda.gate import decay_gate
from k3train.ops.kda.xla import chunked_kda
from tests.plain_model import recurrence
from tests.toys import segments
from tests.vectors import error, vectors

NAMES = ("q", "k", "v", "g", "beta")
decay_floor_cases = pytest.mark.parametrize(
    "scale, documents", [(scale, x) for scale in (1.0, 1e-6) for x in ([128], [51, 2, 3, 1, 70, 1])]
)


def inputs(length, heads=2, size=16, seed=0):
    rng = np.random.default_rng(seed)
    q, k, v, g = rng.standard_normal((4, 1, length, heads, size), np.float32)
    q, k = (x / np.linalg.norm(x, axis=-1, keepdims=True) for x in (q, k))
    return {"q": q, "k": k, "v": v, "g": -0.1 * np.abs(g), "beta": rng.random((1, length, heads), np.float32)}


def in_chunks_of(chunk):
    def op(q, k, v, g, beta, initial_state=None, segment_ids=None):
        ids = jnp.ones(q.shape[:2]) if segment_ids is None else segment_ids
        state = jnp.zeros((len(q), *q.shape[2:], v.shape[-1])) if initial_state is None else initial_state
        return chunked_kda(Operands(q, k, v, g, beta, jnp.diff(ids, prepend=ids[:, :1]) != 0), state, chunk)

    return op


OPS = {
    "reference": functools.partial(chunk_kda, impl="reference"),
    "chunk 64": in_chunks_of(64),
}


@functools.partial(jax.jit, static_argnums=0)
def with_gradients(op, args, cotangents, segment_ids=None):
    outputs, pull_back = jax.vjp(lambda args: OPS[op](**args, segment_ids=segment_ids), args)
    return outputs, pull_back(cotangents)[0]


@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize("case", ["basic", "state", "floor", "repeat", "packed"])
def test_matches_the_reference_vectors(case, op):
    want = vectors(f"kda.{case}.")
    args = {name: want[name] for name in (*NAMES, "initial_state") if name in want}
    (o, state), grads = with_gradients(op, args, (want["do"], want["d_final_state"]), want.get("segment_ids"))
    assert error(o, want["o"]) < 5e-5
    assert error(state, want["final_state"]) < 5e-5
    for name in args:
        assert error(grads[name], want[f"grad_{name}"]) < 5e-5, name


@pytest.mark.parametrize("op", ["chunk 64"])
@pytest.mark.parametrize("scale", [1.0, 1e-6])
@pytest.mark.parametrize("documents", [[128], [51, 2, 3, 1, 70, 1]])
def test_gradients_at_the_decay_floor(op, scale, documents):
    args = inputs(128)
    args["g"] = np.full_like(args["g"], -5)
    cotangents = scale * inputs(128, seed=1)["v"], scale * np.ones((1, 2, 16, 16), np.float32)
    ids = segments(documents, length=128)
    got, want = (with_gradients(name, args, cotangents, ids)[1] for name in (op, "reference"))
    for name in NAMES:
        # The gate's gradient is a difference of terms e**5 times its own size.
        assert error(got[name], want[name]) < (1e-3 if name == "g" else 5e-5), name


def test_several_runs_of_several_chunks_equal_the_recurrence():
    args = {name: np.concatenate([x, x[:, ::-1]]) for name, x in inputs(19 * 64 - 5).items()}
    ids = segments([634, 6, 571], [1, 1164, 46], length=19 * 64 - 5)
    cotangents = np.cos(args["v"]), np.ones((2, 2, 16, 16), np.float32)
    got, want = (with_gradients(name, args, cotangents, ids) for name in ("chunk 64", "reference"))
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        assert error(a, b) < 5e-5


@pytest.mark.parametrize("op", ["chunk 64"])
def test_one_token_repeated_in_bfloat16(op):
    args = {name: np.repeat(x, 256, axis=1) for name, x in inputs(1).items()}
    args |= {"g": np.full_like(args["g"], -1e-3), "beta": np.full_like(args["beta"], 0.99)}
    args |= {"q": args["k"]}
    args |= {name: args[name].astype(jnp.bfloat16) for name in "qkv"}
    o, state = jax.jit(OPS[op])(**args)
    want_o, want_state = recurrence(*(np.float64(args[name][0]) for name in NAMES))
    assert o.dtype == jnp.bfloat16 and state.dtype == jnp.float32
    assert error(o[0], want_o) < 0.02
    assert error(state[0], want_state) < 0.02


def test_padding_changes_nothing_and_a_returning_id_is_a_new_document():
    args, state = inputs(40), inputs(2, 16)["v"]
    ids = segments([3, 17, 2, 9], length=40)
    ids[:, :3], ids[:, 22:31] = 0, 2
    args = {
        name: np.where((ids == 0).reshape(1, 40, *[1] * (x.ndim - 2)), np.nan, x) for name, x in args.items()
    }
    o, final = jax.jit(chunk_kda)(**args, initial_state=state, segment_ids=ids)
    first, _ = recurrence(*(args[name][0, 3:20] for name in NAMES), state[0])
    last, want_final = recurrence(*(args[name][0, 22:31] for name in NAMES))
    assert error(o[0, 3:20], first) < 1e-5
    assert error(o[0, 22:31], last) < 1e-5
    assert error(final[0], want_final) < 1e-5
    assert not o[ids == 0].any()


def test_runs_in_a_default_shard_map():
    args = inputs(32, heads=jax.device_count())
    heads = jax.P(None, None, "heads")
    mesh = jax.make_mesh((jax.device_count(),), ("heads",), (jax.sharding.AxisType.Auto,))

    def output(args):
        return chunk_kda(**args, impl="xla")[0]

    sharded = jax.shard_map(output, mesh=mesh, in_specs=heads, out_specs=heads)
    got, want = (jax.jit(jax.grad(lambda x, op=op: jnp.sin(op(x)).sum()))(args) for op in (sharded, output))
    for name in NAMES:
        assert error(got[name], want[name]) < 1e-5, name


def test_block_inverse_of_identical_keys():
    a = np.tril(np.full((64, 64), 0.99, np.float32), -1)
    assert error(jax.jit(block_inverse)(a), np.linalg.inv(np.eye(64) + a)) < 1e-5


def test_gate_matches_the_reference_vector():
    want = vectors("kda_gate.")
    got = decay_gate(want["f"], want["A_log"], want["dt_bias"].reshape(3, 8), -5.0).log_decay()
    assert error(got, want["g"]) < 1e-6


def test_gate_gradients_are_finite_when_a_huge_rate_meets_a_saturated_sigmoid():
    f = np.broadcast_to(np.float32([-1e4, -1, 0, 1, 1e4]), (2, 4, 5))
    args = f, np.float32([0, 50, 89, 100]), np.zeros((4, 5), np.float32)
    g, grads = jax.value_and_grad(lambda args: decay_gate(*args, -5.0).log_decay().sum())(args)
    assert all(np.isfinite(x).all() for x in (g, *grads))


def test_bad_arguments_are_named():
    with pytest.raises(ValueError, match="impl must be one of"):
        chunk_kda(**inputs(4), impl="fast")
    with pytest.raises(ValueError, match="v must be float32 or bfloat16"):
        chunk_kda(**inputs(4) | {"v": inputs(4)["v"].astype(np.float16)})
    with pytest.raises(ValueError, match=r"beta must have shape \(1, 4, 2\)"):
        chunk_kda(**inputs(4) | {"beta": np.ones((1, 4))})
