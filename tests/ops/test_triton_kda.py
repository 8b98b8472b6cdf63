"""What `test_backends.py` leaves of the Triton KDA kernels: chunk sizes, pieces, the gate, bfloat16."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from k3train.ops.kda.api import Operands
from k3train.ops.kda.gate import decay_gate
from k3train.ops.kda.reference import recurrent_kda
from k3train.ops.kda.xla import chunked_kda
from tests.ops.test_kda import decay_floor_cases
from tests.plain_model import recurrence
from tests.toys import segments
from tests.vectors import error, vectors

triton = pytest.importorskip("triton")

from k3train.ops import triton_call  # noqa: E402
from k3train.ops.kda import triton as kda  # noqa: E402
from k3train.ops.kda.triton import count_pieces, triton_kda  # noqa: E402

NAMES = ("q", "k", "v", "g", "beta")
long = functools.partial(pytest.param, marks=pytest.mark.long)
BACKENDS = [
    pytest.param(triton_kda, id="whole"),
    long(functools.partial(triton_kda, chunk=32, pieces=3), id="pieces"),
    long(functools.partial(triton_kda, chunk=16), id="chunk 16"),
]
every_backend = pytest.mark.parametrize("backend", BACKENDS)
other_layouts = pytest.mark.parametrize("backend", BACKENDS[1:])


def inputs(length, rows=1, heads=1, key_size=16, value_size=16, decay=0.02, seed=0):
    """The arguments but for the starts, and cotangents. Each head has its own weak decay."""
    rng = np.random.default_rng(seed)
    q, k, g = rng.standard_normal((3, rows, length, heads, key_size), np.float32)
    q, k = (x / np.linalg.norm(x, axis=-1, keepdims=True) for x in (q, k))
    v, do = rng.standard_normal((2, rows, length, heads, value_size), np.float32)
    state, d_final = rng.standard_normal((2, rows, heads, key_size, value_size), np.float32)
    g = -decay * np.abs(g) / np.arange(1, heads + 1, dtype=np.float32)[:, None]
    beta = rng.random((rows, length, heads), np.float32) ** 3
    return {"q": q, "k": k, "v": v, "g": g, "beta": beta, "state": state}, (do, d_final)


def starts_of(*documents):
    ids = segments(*documents, length=sum(documents[0]))
    return np.diff(ids, prepend=ids[:, :1]) != 0


@functools.partial(jax.jit, static_argnums=0)
def with_gradients(backend, args, starts, cotangents):
    def run(args):
        return backend(Operands(*(args[name] for name in NAMES), starts), args["state"])

    (o, final), pull_back = jax.vjp(run, args)
    return {"o": o, "final": final} | pull_back(cotangents)[0]


def assert_matches(backend, *problem, reference=recurrent_kda, tolerance=5e-5, **tolerances):
    got, want = (with_gradients(op, *problem) for op in (backend, reference))
    for name in want:
        assert got[name].dtype == want[name].dtype, name
        assert error(got[name], want[name]) < tolerances.get(name, tolerance), name


@other_layouts
@pytest.mark.parametrize("case", ["basic", "state", "floor", "repeat", "packed"])
def test_matches_the_reference_vectors(case, backend):
    want = vectors(f"kda.{case}.")
    args = {name: want[name] for name in NAMES}
    args["state"] = want.get("initial_state", np.zeros_like(want["final_state"]))
    ids = want.get("segment_ids", np.ones(want["q"].shape[:2]))
    starts = np.diff(ids, prepend=ids[:, :1]) != 0
    got = with_gradients(backend, args, starts, (want["do"], want["d_final_state"]))
    assert error(got["o"], want["o"]) < 5e-5
    assert error(got["final"], want["final_state"]) < 5e-5
    for name in NAMES:
        assert error(got[name], want[f"grad_{name}"]) < 5e-5, name
    if "initial_state" in want:
        assert error(got["state"], want["grad_initial_state"]) < 5e-5


@every_backend
@pytest.mark.parametrize(
    "length, key_size, value_size",
    [(1, 3, 5), long(20, 40, 12), long(70, 128, 128), long(17, 24, 256), long(33, 256, 16)],
)
def test_any_length_and_head_size(length, key_size, value_size, backend):
    args, cotangents = inputs(length, 1, 2, key_size, value_size)
    assert_matches(backend, args, starts_of([length]), cotangents)


@other_layouts
@decay_floor_cases
def test_gradients_at_the_decay_floor(scale, documents, backend):
    args, cotangents = inputs(128)
    args["g"] = np.full_like(args["g"], -5)
    # The gate's gradient is a difference of terms e**5 times its own size.
    assert_matches(backend, args, starts_of(documents), tuple(scale * x for x in cotangents), g=1e-3)


@every_backend
def test_documents_may_start_anywhere(backend):
    args, cotangents = inputs(128, rows=2)
    starts = starts_of([7, 1, 1, 7, 15, 1, 1, 30, 1, 1, 63], [64, 3, 2, 58, 1])
    starts[1, 0] = True
    assert_matches(backend, args, starts, cotangents)


def test_pieces_of_a_row_pass_the_state_on_and_its_gradient_back():
    args, cotangents = inputs(45, rows=2)
    backend = functools.partial(triton_kda, chunk=16, pieces=3)
    assert_matches(backend, args, starts_of([45], [20, 25]), cotangents)


def test_rows_are_cut_only_when_long_and_too_few_to_fill_the_chip():
    assert count_pieces(lanes=96, chunks=128) == count_pieces(lanes=2, chunks=16) == 1
    assert count_pieces(lanes=12, chunks=2048) == 11
    assert count_pieces(lanes=1, chunks=128) == 16


@other_layouts
def test_the_state_may_be_any_function_of_the_summary(backend):
    def through_summary(op):
        return lambda operands, state: op(operands, lambda m, z: m.mT @ state + jnp.sin(z))

    args, cotangents = inputs(70, key_size=12, value_size=20)
    assert_matches(
        through_summary(backend), args, starts_of([70]), cotangents, reference=through_summary(chunked_kda)
    )


def gate_gradients(op, args, cotangents, a_log):
    """Of `f`, `A_log` and the bias. `f` reaches both ends of the sigmoid."""
    rng = np.random.default_rng(0)
    f = (rng.standard_normal(args["q"].shape) * np.geomspace(0.1, 100, args["q"].shape[-1])).astype(
        args["q"].dtype
    )

    def run(*gate):
        operands = Operands(
            *(args[x] for x in "qkv"), decay_gate(*gate, -4.0), args["beta"], starts_of([50, 20])
        )
        return op(operands, args["state"])

    @jax.jit
    def both(*gate):
        outputs, pull_back = jax.vjp(run, *gate)
        return *outputs, *pull_back(cotangents)

    return both(f, np.float32(a_log), np.float32(rng.standard_normal(f.shape[2:]) - 2))


@every_backend
def test_the_gate_inside_the_kernels_at_any_rate_and_with_padding(backend):
    args, cotangents = inputs(70, 1, 5, 12, 20)
    got, want = (
        gate_gradients(op, args, cotangents, [-100, -1, 0, 1, 100]) for op in (backend, recurrent_kda)
    )
    np.testing.assert_array_less(list(map(error, got, want)), 5e-5)


@pytest.mark.long
def test_the_gate_inside_the_kernels_in_bfloat16(bfloat16):
    args, (do, d_final) = inputs(70, 1, 3, 32, 32)
    problem = in_bfloat16(args), (do.astype(jnp.bfloat16), d_final), [-1, 0, 1]
    got, want = (gate_gradients(op, *problem) for op in (triton_kda, recurrent_kda))
    assert all(a.dtype == b.dtype and error(a, b) < 0.02 for a, b in zip(got, want, strict=True))


@pytest.mark.parametrize("tiling", [long(1), 2])
def test_narrower_state_passes(tiling):
    args, cotangents = inputs(40, value_size=128)
    assert_matches(functools.partial(triton_kda, tiling=tiling), args, starts_of([25, 15]), cotangents)


def test_bad_arguments_are_named():
    args = Operands(*(inputs(2)[0][name] for name in NAMES), starts_of([2])), inputs(2)[0]["state"]
    with pytest.raises(ValueError, match="chunk must be 16, 32 or 64, got 48"):
        triton_kda(*args, chunk=48)


@pytest.fixture
def bfloat16(monkeypatch):
    """Teaches the interpreter the two things that these kernels do with bfloat16: casts, and matmuls."""
    if jax.default_backend() == "gpu":
        return
    from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

    tl, cast, dot = triton.language, InterpreterBuilder.cast_impl, InterpreterBuilder.create_dot

    def widen(x):
        wide = x.data.view(jnp.bfloat16).astype(np.float32) if x.dtype.scalar == tl.bfloat16 else None
        return x if wide is None else TensorHandle(wide, tl.float32)

    def round_to_nearest(self, x, to):
        if to.scalar != tl.bfloat16:
            return cast(self, widen(x), to)
        return TensorHandle(x.data.astype(jnp.bfloat16).view(np.uint16), tl.bfloat16)

    def interpret(*arrays, **settings):
        traced = jax.make_jaxpr(lambda *xs: triton_call.launch(arrays[0], *xs, **settings))(*arrays[1:])
        (call,) = triton_call.launches(traced.jaxpr)
        outputs = jax.pure_callback(
            functools.partial(triton_call._interpret, call), call.outputs, *arrays[1:]
        )
        return jax.tree.structure(settings["out_shape"]).unflatten(outputs)

    monkeypatch.setattr(InterpreterBuilder, "cast_impl", round_to_nearest)
    monkeypatch.setattr(
        InterpreterBuilder, "create_dot", lambda self, a, b, *rest: dot(self, widen(a), widen(b), *rest)
    )
    monkeypatch.setattr(kda, "launch", interpret)


def in_bfloat16(args):
    return args | {name: args[name].astype(jnp.bfloat16) for name in "qkv"}


@every_backend
def test_one_token_repeated_in_bfloat16(backend, bfloat16):
    args = {name: np.repeat(inputs(1)[0][name], 256, axis=1) for name in NAMES}
    args |= {"g": np.full_like(args["g"], -1e-3), "beta": np.full_like(args["beta"], 0.99)}
    args = in_bfloat16(args | {"q": args["k"]})
    o, state = jax.jit(backend)(
        Operands(*args.values(), starts_of([256])), np.zeros((1, 1, 16, 16), np.float32)
    )
    want_o, want_state = recurrence(*(np.float64(args[name][0]) for name in NAMES))
    assert o.dtype == jnp.bfloat16 and state.dtype == jnp.float32
    assert error(o[0], want_o) < 0.02
    assert error(state[0], want_state) < 0.02


@every_backend
@pytest.mark.parametrize("floor", [False, True])
def test_gradients_in_bfloat16(floor, backend, bfloat16):
    args, (do, d_final) = inputs(128)
    args["g"] = np.full_like(args["g"], -5) if floor else args["g"]
    cotangents = do.astype(jnp.bfloat16), d_final
    assert_matches(backend, in_bfloat16(args), starts_of([90, 38]), cotangents, tolerance=0.02)


@pytest.mark.long
def test_the_gate_gradient_summed_over_tokens_in_bfloat16(bfloat16):
    """The gate's bias gets this sum, in which errors that each token's bound hides add up."""
    args, (do, d_final) = inputs(250, 1, 2, 128, 128)
    args["g"] = np.float32(np.random.default_rng(0).uniform(-5, -1, args["g"].shape))
    problem = in_bfloat16(args), starts_of([250]), (do.astype(jnp.bfloat16), 0 * d_final)
    got, want = (with_gradients(op, *problem)["g"].sum(1) for op in (triton_kda, recurrent_kda))
    assert error(got, want) < 0.01
