"""Every backend of every op against a plain reference, in values and gradients.

The first test finds the ops by their folders. The rest are each op's hard cases, on all of its backends.
On an accelerator its kernels run natively. On a CPU all are interpreted, Triton's in float32 only.
"""

import functools
import importlib
import pathlib
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P
from jax.tree_util import Partial

from k3train.ops import backends
from k3train.ops.attention.api import Mask
from k3train.ops.attention.reference import square_attention
from k3train.ops.backends import FAST
from k3train.ops.grouped_matmul.tiles import sort_into_tiles
from k3train.ops.kda.api import Operands
from k3train.ops.kda.reference import recurrent_kda
from k3train.ops.trials import make_inputs
from k3train.parallel.context import incoming_state
from tests.ops.test_kda import NAMES, decay_floor_cases, inputs
from tests.plain_model import recurrence
from tests.toys import segments
from tests.vectors import error, vectors

ON_CPU = jax.default_backend() == "cpu"
IMPLS = ("xla", "pallas_interpret", "triton") if ON_CPU else ("xla", FAST[jax.default_backend()])
ROWS = P(None, "context")
EXAMPLES = [
    trial
    for file in sorted(pathlib.Path(backends.__file__).parent.glob("*/trial.py"))
    for trial in importlib.import_module(f"k3train.ops.{file.parent.name}.trial").EXAMPLES
]


@functools.cache
def find(op, impl):
    """The same function each time, so that tests share what they compile."""
    return backends.backend(next(trial for trial in EXAMPLES if trial.op == op).backends, impl)


@pytest.fixture
def backend(request):
    op, impl = request.param
    given = request.node.callspec.params
    if problem := backends.why_not(impl, jax.default_backend(), jnp.dtype(given.get("dtype", "f4")).name):
        pytest.skip(f"{impl} {problem}")
    if given.get("shards", 1) > jax.device_count():
        pytest.skip(f"needs {given['shards']} devices")
    return find(op, impl)


def every(op, slow=()):
    """`slow` names the backends that take too long in their interpreter for the default set."""
    marks = {impl: [pytest.mark.long] * (impl in slow and ON_CPU) for impl in IMPLS}
    cases = [pytest.param((op, impl), id=impl, marks=marks[impl]) for impl in IMPLS]
    return pytest.mark.parametrize("backend", cases, indirect=True)


kda, attention, experts = map(every, ("kda", "attention", "experts"))


def long(*values):
    return pytest.param(*values, marks=pytest.mark.long)


def normal(*shapes, dtype=np.float32):
    rng = np.random.default_rng(1)
    return [rng.standard_normal(shape, np.float32).astype(dtype) for shape in shapes]


def assert_close(got, want, tolerance):
    for (path, a), b in zip(jax.tree.leaves_with_path(got), jax.tree.leaves(want), strict=True):
        assert error(a, b) < tolerance, path


def sharded(function, shards, in_specs, out_specs):
    mesh = jax.make_mesh(
        (shards,), ("context",), (jax.sharding.AxisType.Auto,), devices=jax.devices()[:shards]
    )
    return jax.shard_map(function, mesh=mesh, in_specs=in_specs, out_specs=out_specs, check_vma=False)


def as_a_layer(function):
    """Recomputed, inside a scan, as the model runs it."""

    def run(*args):
        _, results = jax.lax.scan(lambda _, __: (None, jax.checkpoint(function)(*args)), None, length=1)
        return jax.tree.map(lambda x: x[0], results)

    return run


made_up = functools.cache(make_inputs)


@functools.cache
def with_gradients(trial, function, dtype):
    @jax.jit
    def both(inputs, fixed):
        if not inputs:
            return trial.apply(function, inputs, fixed)
        outputs, pull_back = jax.vjp(lambda inputs: trial.apply(function, inputs, fixed), inputs)
        return outputs, pull_back(jax.tree.map(lambda x: normal(x.shape, dtype=x.dtype)[0], outputs))

    return both(*made_up(trial, dtype))


def every_backend_of(trial):
    for name in sorted(trial.backends.keys() - {"reference"}):
        impl = "pallas_interpret" if name == "pallas" and ON_CPU else name
        yield pytest.param(trial, (trial.op, impl), id=f"{trial}-{impl}")


@pytest.mark.parametrize("dtype", [jnp.float32, long(jnp.bfloat16)])
@pytest.mark.parametrize(
    ("trial", "backend"),
    [case for trial in EXAMPLES for case in every_backend_of(trial)],
    indirect=["backend"],
)
def test_every_backend_of_every_op_equals_its_reference(trial, backend, dtype):
    got, want = (with_gradients(trial, op, dtype) for op in (backend, find(trial.op, "reference")))
    assert jax.tree.map(jnp.result_type, got) == jax.tree.map(jnp.result_type, want)
    assert_close(got, want, 1e-5 if dtype == jnp.float32 else 0.02)


def starts(ids):
    return np.diff(ids, prepend=ids[:, :1]) != 0


@functools.partial(jax.jit, static_argnums=0)
def kda_with_gradients(backend, args, starts_BT, cotangents):
    def op(args):
        return backend(Operands(*(args[name] for name in NAMES), starts_BT), args["initial_state"])

    outputs, pull_back = jax.vjp(op, args)
    return outputs, pull_back(cotangents)[0]


def kda_problem(length):
    state, d_state, d_out = normal((1, 2, 16, 16), (1, 2, 16, 16), (1, length, 2, 16))
    return inputs(length) | {"initial_state": state}, (d_out, d_state)


@kda
@pytest.mark.parametrize("case", ["basic", "state", "floor", "repeat", "packed"])
def test_kda_matches_the_reference_vectors(backend, case):
    want = vectors(f"kda.{case}.")
    args = {name: want.get(name, np.zeros_like(want["final_state"])) for name in (*NAMES, "initial_state")}
    ids = want.get("segment_ids", np.ones(want["q"].shape[:2]))
    outputs, grads = kda_with_gradients(backend, args, starts(ids), (want["do"], want["d_final_state"]))
    assert_close(outputs, (want["o"], want["final_state"]), 5e-5)
    for name in args.keys() & want.keys():
        assert error(grads[name], want[f"grad_{name}"]) < 5e-5, name


@kda
@decay_floor_cases
def test_kda_gradients_at_the_decay_floor(backend, scale, documents):
    args, cotangents = kda_problem(128)
    args["g"] = np.full_like(args["g"], -5)
    problem = args, starts(segments(documents, length=128)), tuple(scale * x for x in cotangents)
    got, want = (kda_with_gradients(op, *problem)[1] for op in (backend, recurrent_kda))
    for name in args:
        # The gate's gradient is a difference of terms e**5 times its own size.
        assert error(got[name], want[name]) < (1e-3 if name == "g" else 5e-5), name


@every("kda", slow=["triton"])
@pytest.mark.parametrize("edge", [1, 2, 3, 23, 24, 63, 64, 65, 126])
def test_kda_carries_nothing_from_one_document_into_the_next(backend, edge):
    (args, (d_out, d_state)), other = kda_problem(128), inputs(128, seed=2)
    starts_BT, d_out[:, :edge] = starts(segments([edge, 128 - edge], length=128)), 0
    changed = {name: np.concatenate([other[name][:, :edge], args[name][:, edge:]], 1) for name in NAMES}
    changed["initial_state"] = -args["initial_state"]
    (o, final), grads = kda_with_gradients(backend, args, starts_BT, (d_out, d_state))
    (changed_o, changed_final), _ = kda_with_gradients(backend, changed, starts_BT, (d_out, d_state))
    np.testing.assert_array_equal(o[:, edge:], changed_o[:, edge:])
    np.testing.assert_array_equal(final, changed_final)
    assert not grads["initial_state"].any()
    assert not any(np.asarray(grads[name])[:, :edge].any() for name in NAMES)
    assert_close(
        ((o, final), grads), kda_with_gradients(recurrent_kda, args, starts_BT, (d_out, d_state)), 5e-5
    )


@kda
@pytest.mark.parametrize("dtype", [jnp.bfloat16])
@pytest.mark.parametrize("decay", [-0.05, -5])
def test_kda_gradients_in_bfloat16(backend, dtype, decay):
    args, (d_out, d_state) = kda_problem(128)
    args |= {name: args[name].astype(dtype) for name in "qkv"} | {"g": np.full_like(args["g"], decay)}
    problem = args, starts(segments([90, 38], length=128)), (d_out.astype(dtype), d_state)
    assert_close(*(kda_with_gradients(op, *problem) for op in (backend, recurrent_kda)), 0.02)


@kda
@pytest.mark.parametrize("dtype", [jnp.bfloat16])
def test_kda_gate_gradient_summed_over_tokens_in_bfloat16(backend, dtype):
    """The gate's bias gets this sum, in which errors that each token's bound hides add up."""
    args = inputs(250, 2, 128)
    args |= {name: args[name].astype(dtype) for name in "qkv"}
    args["g"] = np.float32(np.random.default_rng(0).uniform(-5, -1, args["g"].shape))
    (d_out,), (state,) = normal((1, 250, 2, 128), dtype=dtype), normal((1, 2, 128, 128))
    problem = args | {"initial_state": state}, np.zeros((1, 250), bool), (d_out, 0 * state)
    got, want = (kda_with_gradients(op, *problem)[1]["g"].sum(1) for op in (backend, recurrent_kda))
    assert_close(got, want, 0.01)


@kda
@pytest.mark.parametrize("dtype", [jnp.bfloat16])
def test_kda_of_one_token_repeated_in_bfloat16(backend, dtype):
    args = {name: np.repeat(x, 256, axis=1) for name, x in inputs(1).items()}
    args |= {"g": np.full_like(args["g"], -1e-3), "beta": np.full_like(args["beta"], 0.99), "q": args["k"]}
    args |= {name: args[name].astype(dtype) for name in "qkv"}
    o, state = jax.jit(backend)(Operands(*args.values(), np.zeros((1, 256), bool)), jnp.zeros((1, 2, 16, 16)))
    assert o.dtype == jnp.bfloat16 and state.dtype == jnp.float32
    assert_close((o[0], state[0]), recurrence(*(np.float64(args[name][0]) for name in NAMES)), 0.02)


@kda
@pytest.mark.parametrize(
    ("dtype", "length", "heads", "key_size", "value_size"),
    [
        long(jnp.bfloat16, 70, 9, 24, 8),
        long(jnp.bfloat16, 200, 8, 128, 128),
        long(jnp.float32, 130, 2, 128, 128),
        long(jnp.float32, 1, 1, 8, 8),
        long(jnp.float32, 65, 2, 136, 40),
    ],
)
def test_kda_equals_the_recurrence_at_any_shape(backend, dtype, length, heads, key_size, value_size):
    rows = [inputs(length, heads, key_size, seed) for seed in (0, 1)]
    args = {name: np.concatenate([row[name] for row in rows]) for name in NAMES}
    args["v"], d_out = normal(*[(2, length, heads, value_size)] * 2, dtype=dtype)
    args["initial_state"], d_state = normal(*[(2, heads, key_size, value_size)] * 2)
    args |= {name: args[name].astype(dtype) for name in "qk"}
    starts_BT = np.arange(length) == np.int32([[0], [length // 2 + 1]])
    got, want = (kda_with_gradients(op, args, starts_BT, (d_out, d_state)) for op in (backend, recurrent_kda))
    assert jax.tree.map(jnp.result_type, got) == jax.tree.map(jnp.result_type, want)
    assert_close(got, want, 5e-5 if dtype == jnp.float32 else 0.02)


@every("kda", slow=IMPLS[1:])
@pytest.mark.parametrize("shards", [2, long(4)])
def test_kda_shards_match_the_whole_row_wherever_documents_end(backend, shards):
    def local(operands):
        o, final = as_a_layer(lambda operands: backend(operands, incoming_state))(operands)
        return o, final[None]

    def in_shards(operands, _):
        o, finals = sharded(local, shards, ROWS, (ROWS, P("context")))(operands)
        return o, finals[-1]

    args, cotangents = kda_problem(280)
    # Weak and distinct decays, so that every shard's state still matters at the row's end.
    args["g"] *= np.float32([[0.1], [0.01]])
    args["beta"] *= 0.2
    for first in (280, 137, 140, 141):
        problem = args | {"initial_state": 0 * cotangents[1]}, np.arange(280)[None] == first, cotangents
        got, want = (kda_with_gradients(op, *problem) for op in (in_shards, recurrent_kda))
        assert_close((got[0], [got[1][n] for n in NAMES]), (want[0], [want[1][n] for n in NAMES]), 2e-5)


def expand(weights, latent):
    return tuple(jnp.einsum("bsl,lhc->bshc", latent, w) for w in weights)


def on_one_row(backend, block=None):
    """For queries that are the row's own tokens from `offset` on."""

    def attend(q, latent, weights, ids, offset):
        own = jax.lax.dynamic_slice_in_dim(ids, offset, q.shape[1], axis=1)
        return backend(q, latent, Partial(expand, weights), Mask(own, ids, offset), block)

    return attend


square = on_one_row(square_attention)


def attention_with_gradients(op, q, latent, weights, cotangent):
    out, pull_back, peak = jax.vjp(op, q, latent, weights, has_aux=True)
    return out, peak, pull_back(cotangent)


def attention_problem(length, keys, dtype=np.float32):
    shapes = (2, length, 3, 6), (2, keys, 7), (7, 3, 6), (7, 3, 5)
    q, latent, w_k, w_v = normal(*shapes)
    ids = segments([1, 2, keys // 2 - 3, 3, keys - keys // 2 - 3], [keys // 8, keys * 3 // 4], length=keys)
    floats = jax.tree.map(lambda x: x.astype(dtype), (q, latent, (w_k / 3, w_v)))
    return (*floats, *normal((2, length, 3, 5))), ids


@attention
@pytest.mark.parametrize(
    ("dtype", "offset", "length", "keys", "block"),
    [
        (jnp.float32, 0, 150, 150, 128),
        (jnp.bfloat16, 130, 45, 300, None),
        long(jnp.float32, 0, 45, 45, 8),
        long(jnp.float32, 15, 15, 45, 4),
        long(jnp.float32, 137, 137, 411, None),
        long(jnp.float32, 299, 1, 300, None),
        long(jnp.float32, 0, 2600, 2600, None),
        long(jnp.bfloat16, 2100, 2100, 4300, None),
    ],
)
def test_attention_equals_the_square_matrix(backend, dtype, offset, length, keys, block):
    if ON_CPU and keys > 1000 and "triton" in getattr(backend, "__name__", ""):
        pytest.skip("takes minutes in Triton's interpreter")
    floats, ids = attention_problem(length, keys, dtype)

    def tested(q, latent, weights):
        return on_one_row(backend, block)(q, latent, weights, ids, offset)

    def plain(*floats):
        return square(*jax.tree.map(jnp.float32, floats), ids, offset)

    got, want = (jax.jit(attention_with_gradients, static_argnums=0)(op, *floats) for op in (tested, plain))
    assert jax.tree.map(jnp.result_type, got) == jax.tree.map(jnp.result_type, want)
    assert_close(got, want, 1e-5 if dtype == jnp.float32 else 0.02)


@attention
def test_attention_gives_a_negative_largest_logit_and_zero_for_a_query_that_sees_nothing(backend):
    (q, latent, weights, _), ids = attention_problem(45, 45)
    q, latent, weights = -np.abs(q), np.abs(latent), jax.tree.map(np.abs, weights)
    unseen = np.arange(45) == 30
    out, peak = jax.jit(
        lambda: backend(q, latent, Partial(expand, weights), Mask(np.where(unseen, 9, ids), ids))
    )()
    want = jax.jit(lambda: square(q, latent, weights, ids, 0)[1])()
    assert peak.max() < 0 and error(peak[:, ~unseen], want[:, ~unseen]) < 1e-5
    assert not out[:, unseen].any() and (peak[:, unseen] < -1e29).all()


@every("attention", slow=IMPLS[1:])
@pytest.mark.parametrize("shards", [2, long(4)])
def test_attention_shards_match_the_whole_row(backend, shards):
    floats, ids = attention_problem(280, 280)

    def local(q, latent, weights, ids):
        keys, key_ids = (jax.lax.all_gather(x, "context", axis=1, tiled=True) for x in (latent, ids))
        mask = Mask(ids, key_ids, jax.lax.axis_index("context") * q.shape[1])
        return backend(q, keys, Partial(expand, weights), mask, 128)

    in_shards = sharded(as_a_layer(local), shards, (ROWS, ROWS, P(), ROWS), ROWS)
    got, want = (
        jax.jit(attention_with_gradients, static_argnums=0)(op, *floats)
        for op in (lambda *x: in_shards(*x, ids), lambda *x: square(*x, ids, 0))
    )
    assert_close(got, want, 1e-5)


@functools.partial(jax.jit, static_argnums=0)
def matmul_with_gradients(backend, x, w, chosen, dy):
    tiles = sort_into_tiles(chosen, len(w), x.shape[1])
    empty = jnp.arange(len(x))[:, None, None] >= tiles.used
    layer = sharded(as_a_layer(backend), 1, P(), P())
    y, pull_back = jax.vjp(lambda x, w: layer(x, w, tiles), jnp.where(empty, jnp.nan, x), w)
    return tiles, y, *pull_back(jnp.where(empty, jnp.nan, dy))


@experts
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
@pytest.mark.parametrize("chosen", [[0, 1, 2, 3, 4, 4], [3], [1, 5, 5, 4], [5]], ids=str)
@pytest.mark.parametrize(("tile", "inputs", "outputs"), [(8, 12, 20), long(128, 256, 128)])
def test_experts_equal_dense_matmuls_and_never_read_empty_tiles(
    backend, dtype, chosen, tile, inputs, outputs
):
    x, dy = normal((19, tile, inputs), (19, tile, outputs), dtype=dtype)
    (w,), rows = normal((5, inputs, outputs)), (15 * tile // 2, 2)
    tiles, y, dx, dw = matmul_with_gradients(backend, x, w, np.resize(np.int32(chosen), rows), dy)
    assert (y.dtype, dx.dtype, dw.dtype) == (dtype, dtype, jnp.float32)

    owns_NE = np.eye(5)[np.asarray(tiles.expert_N)] * (np.arange(19) < int(tiles.used))[:, None]
    x, w, dy = np.float64(x), np.float64(w.astype(dtype)), np.float64(dy)
    dense = functools.partial(np.einsum, optimize=True)
    want = dense("ne,nti,eio->nto", owns_NE, x, w), dense("ne,nto,eio->nti", owns_NE, dy, w)
    assert_close((y, dx), want, 1e-5 if dtype == jnp.float32 else 2**-8)
    assert error(dw, dense("ne,nti,nto->eio", owns_NE, x, dy)) < 1e-5
    assert not np.asarray(dw)[~np.isin(np.arange(5), chosen)].any()
    assert not any(np.asarray(z)[int(tiles.used) :].any() for z in (y, dx))


@pytest.mark.long
def test_the_trainer_imports_no_kernel_library():
    libraries = {"jax.experimental.pallas", "triton"}
    code = f"import sys, k3train.trainer.run; assert not {libraries} & sys.modules.keys()"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
